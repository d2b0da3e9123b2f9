// The largest logits of a span, found from the maxima that the entropy pass leaves behind.
#pragma once

#include "kernel.h"
#include "simd.h"

namespace ulens::cpu {
namespace {

// Keeps what lies above a floor, below which the twentieth largest logit is known not to be.
class Largest {
 public:
  // `maxima` has each lane's largest logit, for each of the span's `steps`.
  Largest(const Vec* maxima, int64_t steps) {
    // These are the maxima of kRoom separate sets of logits. In a row of no particular order,
    // about 30 logits lie above the twentieth of them.
    for (Vec& kept : kept_) kept = splat(-kInfinity);
    for (int64_t step = 0; step + kVectors <= steps; step += kVectors) {
      for (int i = 0; i < kVectors; ++i) kept_[i] = max(kept_[i], maxima[step + i]);
    }
    floor_ = twentieth();
  }

  uint64_t lanes_above(Vec x) const { return greater(x, splat(floor_)); }

  void add(float x) {
    if (x > floor_) at(count_++) = x;
    if (count_ == kRoom) raise_floor();
  }

  // Writes kTopLogits values in no order. Those that were not kept all equal the floor.
  void finish(float* top) {
    raise_floor();
    for (int i = 0; i < kTopLogits; ++i) top[i] = i < count_ ? at(i) : floor_;
  }

 private:
  static constexpr int kRoom = 32, kVectors = kRoom / kLanes;

  float& at(int i) { return reinterpret_cast<float*>(kept_)[i]; }

  // By counting, which has no branch to mispredict.
  float twentieth() {
    Vec best = splat(-kInfinity);
    for (const Vec& x : kept_) {
      Integers ranks = {};
      for (int i = 0; i < kRoom; ++i) ranks -= x <= at(i);
      best = max(best, ranks >= kTopLogits ? x : best);
    }
    return max_of_lanes(best);
  }

  void raise_floor() {
    const int before = count_;
    while (count_ < kRoom) at(count_++) = floor_;
    floor_ = twentieth(), count_ = 0;
    for (int i = 0; i < before; ++i) {
      const float x = at(count_) = at(i);
      count_ += x > floor_;
    }
  }

  Vec kept_[kVectors];
  float floor_;
  int count_ = 0;
};

// Only the few steps whose maxima reach above the floor are read again.
template <class Format>
void find_top(const typename Format::Element* logits, int64_t size, const Vec* maxima, float* top) {
  const int64_t steps = (size + kStep - 1) / kStep;
  Largest largest(maxima, steps);
  constexpr int kAtOnce = kStep < 64 ? kStep : 64;
  for (int64_t step = 0; step < steps; ++step) {
    if (!largest.lanes_above(maxima[step])) continue;
    for (int64_t start = step * kStep; start < (step + 1) * kStep; start += kAtOnce) {
      float values[kAtOnce];
      uint64_t above = 0;
      for (int i = 0; i < kAtOnce; i += kLanes) {
        const Vec x = load_within<Format>(logits, start + i, size, Format::kMinusInfinity);
        __builtin_memcpy(values + i, &x, sizeof x);
        above |= largest.lanes_above(x) << i;
      }
      for (; above; above &= above - 1) largest.add(values[__builtin_ctzll(above)]);
    }
  }
  largest.finish(top);
}

// The lowest index of the `largest` logit. Only the first step that holds it is read again.
template <class Format>
int64_t find_first(const typename Format::Element* logits, int64_t size, const Vec* maxima,
                   float largest) {
  const auto lanes_with_it = [&](Vec x) { return ~greater(splat(largest), x) % (1u << kLanes); };
  int64_t start = 0;
  while (start + kStep < size && !lanes_with_it(maxima[start / kStep])) start += kStep;
  for (; start < size; start += kLanes) {
    const Vec x = load_within<Format>(logits, start, size, Format::kMinusInfinity);
    if (const uint64_t lanes = lanes_with_it(x)) return start + __builtin_ctzll(lanes);
  }
  return 0;  // the largest was a denormal, and was taken for zero
}

}  // namespace
}  // namespace ulens::cpu
