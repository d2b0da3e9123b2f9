// The alignments of a space's state, and the cone: what one tile leaves, and how tiles are merged.
#pragma once

#include "load.cuh"

namespace ulens::cuda {

constexpr int kStatePerLane = 8;
constexpr int kStatePerTile = kWarp * kStatePerLane;

__host__ __device__ inline int tiles_of(const Space& space) {
  return static_cast<int>(static_cast<uint64_t>(space.states.width + kStatePerTile - 1) /
                          kStatePerTile);
}

// A space's partials are [1 + K, tiles]: |h|^2 and U^T h.
__host__ __device__ inline int64_t partials_of(const Space& space) {
  return (1 + space.directions) * tiles_of(space);
}

// In double, where no square of a float overflows or underflows. A negative `row` reads as NaN.
__device__ __forceinline__ void project_state(const Space& space, int64_t row, int tile, int lane,
                                              double* partials) {
  const Rows& states = space.states;
  const int tiles = tiles_of(space);
  const int64_t d = int64_t{tile} * kStatePerTile + lane, first = row * states.stride + d;
  const int left =
      static_cast<int>(states.width - d < kStatePerTile ? states.width - d : kStatePerTile);
  float h[kStatePerLane];
  if (row < 0) {
#pragma unroll
    for (float& x : h) x = NAN;
  } else if (states.dtype == DType::kFloat32) {
    load_strided<Format<DType::kFloat32>>(states.data, first, left, h);
  } else if (states.dtype == DType::kBFloat16) {
    load_strided<Format<DType::kBFloat16>>(states.data, first, left, h);
  } else {
    load_strided<Format<DType::kFloat16>>(states.data, first, left, h);
  }

  const int directions = static_cast<int>(space.directions);
  const bool in_fours = directions % 4 == 0 && reinterpret_cast<uintptr_t>(space.basis) % 16 == 0;
  const float* basis = space.basis + d * directions;
  for (int k = 0; k < directions; k += 4) {
    float4 u[kStatePerLane] = {};
#pragma unroll
    for (int i = 0; i < kStatePerLane; ++i) {
      if (i * kWarp >= left) continue;
      const float* from = basis + (i * kWarp * directions + k);
      if (in_fours) {
        u[i] = __ldg(reinterpret_cast<const float4*>(from));
      } else {
        u[i].x = __ldg(from);
        if (k + 1 < directions) u[i].y = __ldg(from + 1);
        if (k + 2 < directions) u[i].z = __ldg(from + 2);
        if (k + 3 < directions) u[i].w = __ldg(from + 3);
      }
    }
    double dots[4] = {};
#pragma unroll
    for (int i = 0; i < kStatePerLane; ++i) {
      const double x = h[i];
      dots[0] += x * u[i].x, dots[1] += x * u[i].y, dots[2] += x * u[i].z, dots[3] += x * u[i].w;
    }
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const double dot = warp_sum(dots[j]);
      if (lane == 0 && k + j < directions) partials[int64_t{1 + k + j} * tiles + tile] = dot;
    }
  }

  double squares = 0;
#pragma unroll
  for (int i = 0; i < kStatePerLane; ++i) squares += static_cast<double>(h[i]) * h[i];
  squares = warp_sum(squares);
  if (lane == 0) partials[tile] = squares;
}

constexpr int kSumsAtOnce = 5;  // |h|^2 and the usual four directions
using StateSums = double[kSumsAtOnce];

// This lane's tile of the sums from `first` on, where there is one.
__device__ __forceinline__ void load_state_sums(const Space& space, const double* partials,
                                                int tile, int first, StateSums& sums) {
  const int tiles = tiles_of(space), directions = static_cast<int>(space.directions);
#pragma unroll
  for (int i = 0; i < kSumsAtOnce; ++i) {
    const bool present = tile < tiles && first + i <= directions;
    sums[i] = present ? __ldcg(partials + (first + i) * tiles + tile) : 0;
  }
}

// Gives lane k the alignment of direction k. `sums` holds the first of the loads, already issued.
__device__ __forceinline__ double merge_state(const Space& space, const double* partials, int lane,
                                              StateSums& sums) {
  static_assert(kMaxDirections <= kWarp);
  double squares = 0, dot = 0;
#pragma unroll 1
  for (int first = 0; first <= static_cast<int>(space.directions); first += kSumsAtOnce) {
#pragma unroll 1
    for (int tile = 0; tile < tiles_of(space); tile += kWarp) {
      if (first + tile > 0) load_state_sums(space, partials, tile + lane, first, sums);
#pragma unroll
      for (int i = 0; i < kSumsAtOnce; ++i) {
        const double total = warp_sum(sums[i]);
        if (first + i == 0) squares += total;
        if (first + i == 1 + lane) dot += total;
      }
    }
  }
  return squares == 0 ? 0 : squares < INFINITY ? dot * rsqrt(squares) : NAN;
}

__device__ __forceinline__ float cone_of(double alignment, int directions, int lane) {
  const bool used = lane < directions;
  const double length_squared = warp_sum(used ? alignment * alignment : 0);
  const double unit = length_squared == 0 ? 0 : alignment * rsqrt(length_squared);
  const float softplus = log1pf(expf(sqrtf(directions) * static_cast<float>(unit)));
  return sqrtf(warp_sum(used ? softplus * softplus : 0));
}

}  // namespace ulens::cuda
