// The readout kernel. It includes no CUDA header, so the tests can also run it on the host.
//
// A row is cut into tiles: 4 KiB of logits each, then 256 dimensions of a space's state each. A
// warp reduces each of its tiles to a few partial sums, and the row's last warp to finish merges
// them in a fixed order. Tiles depend on V and D alone, and one function serves every call of a
// dtype, so a row gives the same bits in any batch and whatever else is read; only the warps to a
// block, and the tiles to a warp, vary.
#pragma once

#include "../tail.h"
#include "logits.cuh"
#include "readout.h"
#include "state.cuh"
#include "top.cuh"

namespace ulens::cuda {

constexpr int kMostWarpsPerBlock = 4;
// The most at which no register spills. Four blocks still keep 64 KiB of loads in flight.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 900
constexpr int kBlocksPerMultiprocessor = 4;
#else
constexpr int kBlocksPerMultiprocessor = 5;
#endif
constexpr int kMostTilesPerTicket = 4, kLeastWaves = 4;

__host__ __device__ inline bool has_top_mean(const ReadoutArgs& args) {
  return args.tail >= -kTopMean;
}

__host__ __device__ inline bool finds_first(const ReadoutArgs& args) {
  return args.first_choices || args.scores.data;
}

// A row's partials are those of the logits, of each space in turn, and then any lane maxima.
struct Tiling {
  int logit_tiles, tiles;
  int logit_warps = 0,
      tickets = 0;  // of a row; each warp draws one, and a state's tile has its own
  int64_t lane_maxima_at, partials_per_row;

  explicit Tiling(const ReadoutArgs& args) {
    const int per_tile = args.logits.dtype == DType::kFloat32 ? Format<DType::kFloat32>::kPerTile
                                                              : Format<DType::kFloat16>::kPerTile;
    tiles = logit_tiles = static_cast<int>((args.logits.width + per_tile - 1) / per_tile);
    partials_per_row = int64_t{kPartials} * logit_tiles;
    for (int i = 0; i < args.space_count; ++i) {
      tiles += tiles_of(args.spaces[i]), partials_per_row += partials_of(args.spaces[i]);
    }
    lane_maxima_at = partials_per_row;
    if (has_top_mean(args)) partials_per_row += int64_t{logit_tiles} * kWarp / 2;  // as floats
  }
};

struct Launch {
  Tiling tiling;
  int64_t blocks;
  int threads;

  // A small batch gets a block for each warp, which spreads it over every multiprocessor. In one
  // that fills the chip many times over, a warp takes several tiles of logits for one ticket.
  Launch(const ReadoutArgs& args, int multiprocessors, int tiles_per_ticket) : tiling(args) {
    const int64_t resident = multiprocessors * kBlocksPerMultiprocessor * kMostWarpsPerBlock;
    const bool is_large = args.batch * tiling.tiles >= kLeastWaves * kMostTilesPerTicket * resident;
    if (tiles_per_ticket <= 0) tiles_per_ticket = is_large ? kMostTilesPerTicket : 1;
    tiling.logit_warps = (tiling.logit_tiles - 1) / tiles_per_ticket + 1;
    tiling.tickets = tiling.logit_warps + tiling.tiles - tiling.logit_tiles;
    const int64_t warps =
        args.only_tail ? (args.batch + kWarp - 1) / kWarp : args.batch * tiling.tickets;
    const int per_block = warps > 4 * kMostWarpsPerBlock * multiprocessors ? kMostWarpsPerBlock : 1;
    blocks = (warps + per_block - 1) / per_block;
    threads = per_block * kWarp;
  }
};

// `tile` counts through the tiles of all spaces.
__device__ __forceinline__ void project_states(const ReadoutArgs& args, int64_t row, int tile,
                                               int lane, double* partials) {
  const int64_t place = load_index(args.places, row, row);
  int i = 0;
  for (; tile >= tiles_of(args.spaces[i]); ++i) {
    tile -= tiles_of(args.spaces[i]), partials += partials_of(args.spaces[i]);
  }
  project_state(args.spaces[i], place >= 0 && place < args.state_rows ? place : -1, tile, lane,
                partials);
}

// The merge is on a small batch's critical path, so its loads are issued before any is used: one
// round trip covers 128 tiles of logits, and 32 tiles and four directions of the first space. They
// go through __ldcg, to L2: other multiprocessors wrote what they read. Returns as `merge_logits`.
__device__ __forceinline__ bool merge(const ReadoutArgs& args, const double* of_logits,
                                      const double* of_state, int logit_tiles, int lane,
                                      float* out) {
  StateSums sums;
  load_state_sums(args.spaces[0], of_state, lane, 0, sums);
  const bool valid = merge_logits(of_logits, logit_tiles, lane, out);

  float* alignments = out + kAlignment;
  for (int i = 0; i < args.space_count; ++i) {
    const Space& space = args.spaces[i];
    if (i > 0) load_state_sums(space, of_state, lane, 0, sums);
    const double alignment = merge_state(space, of_state, lane, sums);
    if (lane < space.directions) alignments[lane] = static_cast<float>(alignment);
    if (i == 0) {
      const float cone = cone_of(alignment, static_cast<int>(space.directions), lane);
      if (lane == 0) out[kCone] = cone;
    }
    of_state += partials_of(space), alignments += space.directions;
  }
  return valid;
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

__device__ __forceinline__ void finish_row(const ReadoutArgs& args, int64_t row, int64_t first) {
  const float largest = args.scores.data ? args.out[row * args.out_width + kLogitMax] : 0;
  write_tail(args, row, load_index(args.tokens, row, -1), first, largest,
             [](const Rows& rows, int64_t at, int64_t id) { return load_value(rows, at, id); });
}

// For `only_tail`. Each thread takes a row.
__global__ void tail_kernel(const __grid_constant__ ReadoutArgs args, Tiling, Scratch) {
  const int64_t row = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (row < args.batch) finish_row(args, row, args.first_choices ? args.first_choices[row] : 0);
}

// __grid_constant__ lets `args.spaces` be indexed where it lies, with no copy for each thread.
template <DType kLogits>
__global__ void __launch_bounds__(kMostWarpsPerBlock* kWarp, kBlocksPerMultiprocessor)
    readout_kernel(const __grid_constant__ ReadoutArgs args, const Tiling tiling,
                   const Scratch scratch) {
  using F = Format<kLogits>;
  const unsigned tickets = tiling.tickets;
  // The launcher keeps this below 2^31. Addresses are computed in 64 bits.
  const unsigned warp = blockIdx.x * (blockDim.x / kWarp) + threadIdx.x / kWarp;
  const int64_t row = warp / tickets;
  const int lane = threadIdx.x % kWarp, part = warp % tickets;
  if (row >= args.batch) return;

  const int64_t width = args.logits.width;
  const char* logits =
      static_cast<const char*>(args.logits.data) + row * args.logits.stride * F::kBytes;
  double* of_logits = scratch.partials + row * tiling.partials_per_row;
  double* of_state = of_logits + int64_t{kPartials} * tiling.logit_tiles;
  float* lane_maxima = reinterpret_cast<float*>(of_logits + tiling.lane_maxima_at);
  if (part < tiling.logit_warps) {
#pragma unroll 1
    for (int tile = part; tile < tiling.logit_tiles; tile += tiling.logit_warps) {
      const float lane_max =
          reduce_logits<F>(logits, width, tile, tiling.logit_tiles, lane, of_logits);
      if (has_top_mean(args)) lane_maxima[tile * kWarp + lane] = lane_max;
    }
  } else {
    project_states(args, row, part - tiling.logit_warps, lane, of_state);
  }

  // The last-block pattern of CUDA's threadFenceReduction sample, with warps for blocks.
  //  - Every lane may have written partials, and the first __syncwarp puts them before the draw.
  //    That releases them to the whole device, so whoever draws the last ticket follows every write
  //    of the row.
  //  - The draw also acquires, which orders the merge's reads after it. The second __syncwarp
  //    extends that order to the other lanes.
  //  - The counter wraps to zero on the last ticket, ready for the next launch or graph replay.
  // No warp waits for another, so the order in which blocks are scheduled does not matter.
  __syncwarp();
  unsigned ticket = lane == 0 ? draw_ticket(scratch.tickets + row, tickets - 1) : 0;
  __syncwarp();
  ticket = __shfl_sync(kAllLanes, ticket, 0);

  float* out = args.out + row * args.out_width;
  int first = 0;
  if (ticket == tickets - 1) {
    const bool valid = merge(args, of_logits, of_state, tiling.logit_tiles, lane, out);
    const double* tile_maxima = of_logits + kMax * tiling.logit_tiles;
    if (has_top_mean(args)) {
      __shared__ Lists lists[kMostWarpsPerBlock];
      const float mean = valid ? top_mean<F>(logits, width, tile_maxima, lane_maxima,
                                             tiling.logit_tiles, lane, lists[threadIdx.x / kWarp])
                               : NAN;
      if (lane == 0) out[args.out_width + kTopMean] = mean;
    }
    if (finds_first(args) && valid) {
      first = first_choice<F>(logits, width, tile_maxima, tiling.logit_tiles, lane);
    }
    if (args.first_choices && lane == 0) args.first_choices[row] = first;
  }
  // Scores are judged after the merge, whose lane 0 wrote the largest logit. Otherwise the first
  // warp writes the tail, so that the merge need not wait for it.
  const unsigned writer = args.scores.data ? tickets - 1 : 0;
  if (args.tail && ticket == writer && lane == 0) finish_row(args, row, first);
}

using KernelFunction = void (*)(ReadoutArgs, Tiling, Scratch);

inline KernelFunction kernel_for(const ReadoutArgs& args) {
  const DType logits = args.logits.dtype;
  if (args.only_tail) return tail_kernel;
  if (logits == DType::kBFloat16) return readout_kernel<DType::kBFloat16>;
  if (logits == DType::kFloat16) return readout_kernel<DType::kFloat16>;
  return readout_kernel<DType::kFloat32>;
}

}  // namespace ulens::cuda
