// The readout kernel. It includes no CUDA header, so the tests can also run it on the host.
//
// A row is cut into tiles: 4 KiB of logits each, then 256 dimensions of the state each. One warp
// reduces one tile to a few partial sums, and the row's last warp to finish merges them in a fixed
// order. Tiles depend on V and D alone, so a row gives the same bits in any batch; only the
// number of warps to a block varies.
#pragma once

#include "load.cuh"
#include "readout.h"

namespace ulens::cuda {

constexpr int kMostWarpsPerBlock = 4;
constexpr int kBlocksPerMultiprocessor = 5;  // 96 registers a thread; at 6, sm_100 spills
constexpr int kStatePerLane = 8;
constexpr int kStatePerTile = kWarp * kStatePerLane;
constexpr unsigned kAllLanes = 0xffffffffu;
constexpr float kLog2E = 1.44269504088896341f;
constexpr float kLn2 = 0.693147180559945309f;

// A tile of logits leaves these, where t = (x - max) * log2(e): the sums of 2^t, t * 2^t and x,
// and how many logits are not -inf. NaN or +inf makes the count NaN.
enum Partial : int { kMax, kMass, kWeighted, kSum, kCount, kPartials };

// A row's partials are [kPartials, logit_tiles], then [1 + K, state_tiles]: |h|^2 and U^T h.
struct Tiling {
  int logit_tiles, state_tiles;
  int64_t partials_per_row;

  Tiling(DType logits, int64_t vocabulary, int64_t width, int directions) {
    const int per_tile = logits == DType::kFloat32 ? Format<DType::kFloat32>::kPerTile
                                                   : Format<DType::kFloat16>::kPerTile;
    logit_tiles = static_cast<int>((vocabulary + per_tile - 1) / per_tile);
    state_tiles = static_cast<int>((width + kStatePerTile - 1) / kStatePerTile);
    partials_per_row = int64_t{kPartials} * logit_tiles + int64_t{1 + directions} * state_tiles;
  }
};

struct Launch {
  Tiling tiling;
  int64_t blocks;
  int threads;

  // A small batch gets a block for each warp, which spreads it over every multiprocessor.
  Launch(const ReadoutArgs& args, int multiprocessors)
      : tiling(args.logits.dtype, args.logits.width, args.hidden.width, args.directions) {
    const int64_t warps = args.batch * (tiling.logit_tiles + tiling.state_tiles);
    const int per_block = warps > 4 * kMostWarpsPerBlock * multiprocessors ? kMostWarpsPerBlock : 1;
    blocks = (warps + per_block - 1) / per_block;
    threads = per_block * kWarp;
  }
};

template <class T>
__device__ __forceinline__ T warp_sum(T value) {
#pragma unroll
  for (int step = kWarp / 2; step > 0; step /= 2) value += __shfl_xor_sync(kAllLanes, value, step);
  return value;
}

__device__ __forceinline__ float warp_max(float value) {
#pragma unroll
  for (int step = kWarp / 2; step > 0; step /= 2) {
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, step));
  }
  return value;
}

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

template <class F>
__device__ __forceinline__ void reduce_logits(const char* row, int64_t width, int tile, int tiles,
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
}

// In double, where no square of a float overflows or underflows.
__device__ __forceinline__ void project_state(const ReadoutArgs& args, int64_t row, int tile,
                                              int tiles, int lane, double* partials) {
  const Rows& hidden = args.hidden;
  const char* state = static_cast<const char*>(hidden.data) +
                      row * hidden.stride * (hidden.dtype == DType::kFloat32 ? 4 : 2);
  const int64_t first = int64_t{tile} * kStatePerTile + lane;
  float h[kStatePerLane];
  if (hidden.dtype == DType::kFloat32) {
    load_strided<Format<DType::kFloat32>>(state, hidden.width, first, h);
  } else if (hidden.dtype == DType::kBFloat16) {
    load_strided<Format<DType::kBFloat16>>(state, hidden.width, first, h);
  } else {
    load_strided<Format<DType::kFloat16>>(state, hidden.width, first, h);
  }

  const int directions = args.directions;
  const bool in_fours = directions % 4 == 0 && reinterpret_cast<uintptr_t>(args.basis) % 16 == 0;
  for (int k = 0; k < directions; k += 4) {
    float4 u[kStatePerLane] = {};
#pragma unroll
    for (int i = 0; i < kStatePerLane; ++i) {
      const int64_t d = first + i * kWarp;
      if (d >= hidden.width) continue;
      const float* from = args.basis + d * directions + k;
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

// The merge is on a small batch's critical path, so its loads are issued before any is used: one
// round trip covers 128 tiles of logits, 32 of the state, and four directions. They go through
// __ldcg, to L2: other multiprocessors wrote what they read.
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

// This lane's tile of state sums `first` to `first` + kCount - 1, where there is one.
template <int kCount>
__device__ __forceinline__ void load_state_sums(const double* partials, int tiles, int tile,
                                                int first, int directions, double (&sums)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const bool present = tile < tiles && first + i <= directions;
    sums[i] = present ? __ldcg(partials + (first + i) * tiles + tile) : 0;
  }
}

__device__ __forceinline__ void write_logit_readings(LogitSums sums, int lane, float* out) {
  sums.raise_max(warp_max(sums.max));
  const float mass = warp_sum(sums.mass), weighted = warp_sum(sums.weighted);
  const float sum = warp_sum(sums.sum), count = warp_sum(sums.count);
  if (lane != 0) return;
  const bool valid = count == count;
  // With every logit masked there is no distribution, and 0 / 0 makes the entropy NaN.
  out[kEntropy] = valid ? logf(mass) - kLn2 * weighted / mass : NAN;
  out[kLogSumExp] = valid ? sums.max + logf(mass) : NAN;
  out[kLogitMax] = valid ? sums.max : NAN;
  out[kLogitSum] = valid ? sum : NAN;
  out[kLogitCount] = count;
}

// Lane k holds the dot product of direction k.
__device__ __forceinline__ void write_state_readings(double squares, double dot, int directions,
                                                     int lane, float* out) {
  static_assert(kMaxDirections <= kWarp);
  const bool used = lane < directions;
  const double alignment = squares == 0 ? 0 : squares < INFINITY ? dot * rsqrt(squares) : NAN;
  const double length_squared = warp_sum(used ? alignment * alignment : 0);
  const double unit = length_squared == 0 ? 0 : alignment * rsqrt(length_squared);
  const float softplus = log1pf(expf(sqrtf(directions) * static_cast<float>(unit)));
  const float cone = sqrtf(warp_sum(used ? softplus * softplus : 0));
  if (used) out[kAlignment + lane] = static_cast<float>(alignment);
  if (lane == 0) out[kCone] = cone;
}

__device__ __forceinline__ void merge(const double* of_logits, const double* of_state,
                                      const Tiling& tiling, int directions, int lane, float* out) {
  constexpr int kAtOnce = 5;  // |h|^2 and the usual four directions
  double state[kAtOnce];
  load_state_sums(of_state, tiling.state_tiles, lane, 0, directions, state);
  LogitSums logits;
#pragma unroll 1
  for (int first = 0; first < tiling.logit_tiles; first += kMergedPerLane * kWarp) {
    logits.add(of_logits, tiling.logit_tiles, first + lane);
  }
  write_logit_readings(logits, lane, out);

  double squares = 0, dot = 0;
  for (int first = 0; first <= directions; first += kAtOnce) {
    for (int tile = 0; tile < tiling.state_tiles; tile += kWarp) {
      if (first + tile > 0) {
        load_state_sums(of_state, tiling.state_tiles, tile + lane, first, directions, state);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const double total = warp_sum(state[i]);
        if (first + i == 0) squares += total;
        if (first + i == 1 + lane) dot += total;
      }
    }
  }
  write_state_readings(squares, dot, directions, lane, out);
}

// atomicInc, with release and acquire order at device scope. __threadfence on both sides would
// do the same at the price of two sequentially consistent fences.
__device__ __forceinline__ unsigned draw_ticket(unsigned* counter, unsigned last) {
#ifdef __CUDA_ARCH__
  unsigned ticket;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(ticket)
               : "l"(__cvta_generic_to_global(counter)), "r"(last)
               : "memory");
  return ticket;
#else
  return atomicInc(counter, last);
#endif
}

template <DType kLogits>
__global__ void __launch_bounds__(kMostWarpsPerBlock* kWarp, kBlocksPerMultiprocessor)
    readout_kernel(const ReadoutArgs args, const Tiling tiling, const Scratch scratch) {
  using F = Format<kLogits>;
  const int lane = threadIdx.x % kWarp;
  const unsigned tiles = tiling.logit_tiles + tiling.state_tiles;
  // The launcher keeps this below 2^31. Addresses are computed in 64 bits.
  const unsigned warp = blockIdx.x * (blockDim.x / kWarp) + threadIdx.x / kWarp;
  const int64_t row = warp / tiles;
  const int tile = warp % tiles;
  if (row >= args.batch) return;

  double* of_logits = scratch.partials + row * tiling.partials_per_row;
  double* of_state = of_logits + int64_t{kPartials} * tiling.logit_tiles;
  if (tile < tiling.logit_tiles) {
    const char* logits =
        static_cast<const char*>(args.logits.data) + row * args.logits.stride * F::kBytes;
    reduce_logits<F>(logits, args.logits.width, tile, tiling.logit_tiles, lane, of_logits);
  } else {
    project_state(args, row, tile - tiling.logit_tiles, tiling.state_tiles, lane, of_state);
  }

  // The last-block pattern of CUDA's threadFenceReduction sample, with warps for blocks.
  //  - Lane 0 wrote all of this warp's partials. Drawing the ticket releases them to the whole
  //    device, so whoever draws the last ticket follows every write of the row.
  //  - The draw also acquires, which orders the merge's reads after it. __syncwarp extends that
  //    order to the other lanes.
  //  - The counter wraps to zero on the last ticket, ready for the next launch or graph replay.
  // No warp waits for another, so the order in which blocks are scheduled does not matter.
  const unsigned ticket = lane == 0 ? draw_ticket(scratch.tickets + row, tiles - 1) : 0;
  __syncwarp();
  if (__shfl_sync(kAllLanes, ticket, 0) == tiles - 1) {
    float* out = args.out + row * (kAlignment + args.directions);
    merge(of_logits, of_state, tiling, args.directions, lane, out);
  }
}

using KernelFunction = void (*)(ReadoutArgs, Tiling, Scratch);

inline KernelFunction kernel_for(DType logits) {
  if (logits == DType::kBFloat16) return readout_kernel<DType::kBFloat16>;
  if (logits == DType::kFloat16) return readout_kernel<DType::kFloat16>;
  return readout_kernel<DType::kFloat32>;
}

}  // namespace ulens::cuda
