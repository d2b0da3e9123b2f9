// Grouped-query attention for the tokens of many sequences, whose caches differ in length.
//
// PyTorch's CPU attention would read a padded cache once for each query head. This reads each key
// and value once, and computes in float32.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

namespace {

template <long Width>
void widen(const uint16_t* bfloat16s, float* floats) {
  uint32_t bits[Width];
  for (long i = 0; i < Width; ++i) bits[i] = uint32_t(bfloat16s[i]) << 16;
  std::memcpy(floats, bits, sizeof bits);
}

// `queries` and `out` are [group, Width]. `cache` is [length, 2, Width]: a key, then its value.
template <long Width>
void attend_head(const float* queries, const uint16_t* cache, long length, long group,
                 float* __restrict out) {
  std::vector<float> weights(group * length);
  float row[Width];
  for (long t = 0; t < length; ++t) {
    for (long i = 0; i < 2 * Width; i += 32) __builtin_prefetch(cache + (t + 8) * 2 * Width + i);
    widen<Width>(cache + t * 2 * Width, row);
    for (long g = 0; g < group; ++g) {
      float dot = 0;
#pragma omp simd reduction(+ : dot)
      for (long i = 0; i < Width; ++i) dot += queries[g * Width + i] * row[i];
      weights[g * length + t] = dot;
    }
  }
  for (long g = 0; g < group; ++g) {
    float *weight = &weights[g * length], total = 0, sums[Width] = {};
    const float largest = *std::max_element(weight, weight + length);
    for (long t = 0; t < length; ++t) total += weight[t] = std::exp(weight[t] - largest);
    for (long t = 0; t < length; ++t) {
      widen<Width>(cache + (t * 2 + 1) * Width, row);
      for (long i = 0; i < Width; ++i) sums[i] += weight[t] * row[i];
    }
    for (long i = 0; i < Width; ++i) out[g * Width + i] = sums[i] / total;
  }
}

}  // namespace

struct Token {
  uint16_t* cache;  // its sequence's: [layers, heads, room, 2, width]
  long room, position;
};

// Stores each token's `fresh` [count, heads, 2, width] in its cache, and then attends up to it with
// `queries` [count, heads, group, width], which are scaled already.
extern "C" void attend(const Token* tokens, const float* queries, const uint16_t* fresh, float* out,
                       long count, long layer, long heads, long group) {
  const auto cache = [&](long at) {
    const Token& token = tokens[at / heads];
    return token.cache + (layer * heads + at % heads) * token.room * 2 * WIDTH;
  };
#pragma omp parallel
  {
#pragma omp for
    for (long at = 0; at < count * heads; ++at)
      std::copy_n(fresh + at * 2 * WIDTH, 2 * WIDTH,
                  cache(at) + tokens[at / heads].position * 2 * WIDTH);
#pragma omp for schedule(dynamic, 8)
    for (long at = 0; at < count * heads; ++at)
      attend_head<WIDTH>(queries + at * group * WIDTH, cache(at), tokens[at / heads].position + 1,
                         group, out + at * group * WIDTH);
  }
}
