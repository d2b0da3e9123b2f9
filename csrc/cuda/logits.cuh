// Entropy and the other sums over a row of logits: what one tile leaves, and how tiles are merged.
#pragma once

#include "load.cuh"

namespace ulens::cuda {

constexpr float kLog2E = 1.44269504088896341f;
constexpr float kLn2 = 0.693147180559945309f;

// A tile of logits leaves these, where t = (x - max) * log2(e): the sums of 2^t, t * 2^t and x,
// and how many logits are not -inf. NaN or +inf makes the count NaN.
enum Partial : int { kMax, kMass, kWeighted, kSum, kCount, kPartials };

// (x - max) * log2(e), kept finite so that t * 2^t is 0 for a masked logit. fmaxf drops a NaN,
// so this also holds when max is -inf.
__device__ __forceinline__ float exponent(float x, float max) {
  return fmaxf((x - max) * kLog2E, -1000.0f);
}

// One instruction. exp2f would spend three more on results below 2^-126.
__device__ __forceinline__ float fast_exp2(float t) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(t));
  return t;
#else
  return exp2f(t);
#endif
}

// Makes the compiler unpack 16-bit logits again for the next pass. Keeping them as floats would
// take twice the registers, and so leave fewer warps to hide the loads' latency.
__device__ __forceinline__ void forget_unpacked(LaneWords& words) {
#pragma unroll
  for (unsigned& word : words) asm volatile("" : "+r"(word));
}

// `partials` is [kPartials, tiles]. Returns the largest of this lane's logits.
template <class F>
__device__ __forceinline__ float reduce_logits(const char* row, int64_t width, int tile, int tiles,
                                               int lane, double* partials) {
  LaneWords words;
  load_tile<F>(row, width, int64_t{tile} * F::kPerTile, lane, words);

  float max = -INFINITY, sum = 0, count = F::kPerLane;
#pragma unroll
  for (int i = 0; i < F::kPerLane; ++i) max = fmaxf(max, F::at(words, i)), sum += F::at(words, i);
  if (!(fabsf(sum) < INFINITY)) {  // some logit is masked or invalid
    sum = count = 0;
    forget_unpacked(words);
#pragma unroll
    for (int i = 0; i < F::kPerLane; ++i) {
      const float x = F::at(words, i);
      if (x != -INFINITY) sum += x, count += x < INFINITY ? 1.0f : NAN;
    }
  }
  const float lane_max = max;
  max = warp_max(max);
  forget_unpacked(words);

  float mass = 0, weighted = 0;
#pragma unroll
  for (int i = 0; i < F::kPerLane; ++i) {
    const float t = exponent(F::at(words, i), max), e = fast_exp2(t);
    mass += e, weighted += e * t;
  }
  const float totals[kPartials] = {max, warp_sum(mass), warp_sum(weighted), warp_sum(sum),
                                   warp_sum(count)};
  if (lane == 0) {
#pragma unroll
    for (int i = 0; i < kPartials; ++i) partials[int64_t{i} * tiles + tile] = totals[i];
  }
  return lane_max;
}

constexpr int kMergedPerLane = 4;

// One lane's share of a row's logit sums.
struct LogitSums {
  float max = -INFINITY, mass = 0, weighted = 0, sum = 0, count = 0;

  __device__ __forceinline__ void raise_max(float higher) {
    const float t = exponent(max, higher), scale = fast_exp2(t);
    weighted = (weighted + t * mass) * scale, mass *= scale, max = higher;
  }

  // Takes in tiles `first`, `first` + kWarp, and so on.
  __device__ __forceinline__ void add(const double* partials, int tiles, int first) {
    double parts[kMergedPerLane][kPartials];
#pragma unroll
    for (int j = 0; j < kMergedPerLane; ++j) {
      const int tile = first + j * kWarp;
#pragma unroll
      for (int i = 0; i < kPartials; ++i) {
        const double absent = i == kMax ? -INFINITY : 0;
        parts[j][i] = tile < tiles ? __ldcg(partials + i * tiles + tile) : absent;
      }
    }
#pragma unroll
    for (const auto& part : parts) {
      const float its_max = part[kMax], its_mass = part[kMass], its_weighted = part[kWeighted];
      raise_max(fmaxf(max, its_max));
      const float t = exponent(its_max, max), scale = fast_exp2(t);
      mass += its_mass * scale, weighted += (its_weighted + t * its_mass) * scale;
      sum += static_cast<float>(part[kSum]), count += static_cast<float>(part[kCount]);
    }
  }
};

// Returns whether the row is free of NaN and +inf.
__device__ __forceinline__ bool merge_logits(const double* partials, int tiles, int lane,
                                             float* out) {
  LogitSums sums;
#pragma unroll 1
  for (int first = 0; first < tiles; first += kMergedPerLane * kWarp) {
    sums.add(partials, tiles, first + lane);
  }
  sums.raise_max(warp_max(sums.max));
  const float mass = warp_sum(sums.mass), weighted = warp_sum(sums.weighted);
  const float sum = warp_sum(sums.sum), count = warp_sum(sums.count);
  const bool valid = count == count;
  if (lane != 0) return valid;
  // With every logit masked there is no distribution, and 0 / 0 makes the entropy NaN.
  out[kEntropy] = valid ? logf(mass) - kLn2 * weighted / mass : NAN;
  out[kLogSumExp] = valid ? sums.max + logf(mass) : NAN;
  out[kLogitMax] = valid ? sums.max : NAN;
  out[kLogitSum] = valid ? sum : NAN;
  out[kLogitCount] = count;
  return valid;
}

// The lowest id of the largest logit, in a row with no NaN or +inf whose `width` is below 2^31.
// Only the first tile that holds it is read again.
template <class F>
__device__ __forceinline__ int first_choice(const char* row, int64_t width,
                                            const double* tile_maxima, int tiles, int lane) {
  float best = -INFINITY;
  int best_tile = 0;
#pragma unroll 4
  for (int tile = lane; tile < tiles; tile += kWarp) {
    const float max = __ldcg(tile_maxima + tile);
    if (max > best) best = max, best_tile = tile;
  }
  const float largest = warp_max(best);
  const int start = __reduce_min_sync(kAllLanes, best == largest ? best_tile : tiles) * F::kPerTile;
  const int last = static_cast<int>(width - 1 - start);
  int first = F::kPerTile;
#pragma unroll 16
  for (int i = F::kPerLane - 1; i >= 0; --i) {
    const int index = i * kWarp + lane < last ? i * kWarp + lane : last;
    if (F::widen(F::bits(row, start + index)) == largest) first = index;
  }
  return start + __reduce_min_sync(kAllLanes, first);
}

}  // namespace ulens::cuda
