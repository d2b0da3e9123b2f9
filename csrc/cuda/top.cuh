// The exact mean of a row's kTopLogits largest logits, found by the warp that merges the row.
//
// A group is the logits that one lane held of one tile. The pass over the row leaves the maximum of
// each tile and of each group. The largest logits lie in the tiles with the largest maxima, and
// there in the groups with the largest maxima, so only 20 groups of 128 bytes are read again.
//
// Each of these three levels raises a cut, such that at least kTopLogits logits reach it (if need
// be, by counting -inf) and at most kTopLogits of the level's values exceed it. What only ties with
// the cut is never opened: the cut itself stands in for it.
//
// A level's values are spread over the warp. `each(f)` calls f(value, id) for those of this lane.
#pragma once

#include "load.cuh"

namespace ulens::cuda {

constexpr int kTileMaximaPerLane = 8;  // in registers; those of further tiles are loaded each time

// Integers in the order of the floats, with the same trailing zeros.
__device__ __forceinline__ int key_of(float x) {
  const int magnitude = static_cast<int>(__float_as_uint(x) & 0x7fffffffu);
  return x < 0 ? -magnitude : magnitude;
}

__device__ __forceinline__ float value_of(int key) {
  return key < 0 ? -__uint_as_float(-key) : __uint_as_float(key);
}

// In two alternating sums of floats, which take the fewest instructions and half the latency.
template <class Each>
__device__ __forceinline__ int count_above(float cut, Each each) {
  float older = 0, newer = 0;
  each([&](float x, auto) {
    const float next = older + (x > cut ? 1.0f : 0.0f);
    older = newer, newer = next;
  });
  return static_cast<int>(older + newer);
}

// By bisection, in 33 rounds at most. Every value is a multiple of `step`, which saves the rounds
// for bits that a logit of 16 bits does not have, even if it was widened to 32.
template <class Each>
__device__ __forceinline__ float raise_cut(float cut, Each each) {
  float best = cut;
  unsigned bits = __float_as_uint(cut) | 1u << 23;
  each([&](float x, auto) { best = fmaxf(best, x), bits |= __float_as_uint(x); });
  bits = __reduce_or_sync(kAllLanes, bits);
  const int step = static_cast<int>(bits & -bits);
  static_assert(kTopLogits <= kWarp);  // so that enough logits reach the worst lane's best
  int low = __reduce_min_sync(kAllLanes, key_of(best));
  int high = __reduce_max_sync(kAllLanes, key_of(best));
  for (int probe = low; low < high; probe = ((int64_t{low} + high) >> 1) & -step) {
    const int above = __reduce_add_sync(kAllLanes, count_above(value_of(probe), each));
    if (above >= kTopLogits) low = above == kTopLogits ? probe : probe + step;
    if (above <= kTopLogits) high = probe;
  }
  return value_of(low);
}

// Fills `list`, in shared memory, with the ids of the values above the cut and then with `rest`.
template <class Id, class Each>
__device__ __forceinline__ void list_above(float cut, Each each, Id rest, int lane,
                                           Id (&list)[kTopLogits]) {
  if (lane < kTopLogits) list[lane] = rest;
  __syncwarp();
  const int own = count_above(cut, each);
  int end = own;
#pragma unroll
  for (int step = 1; step < kWarp; step *= 2) {
    const int before = __shfl_up_sync(kAllLanes, end, step);
    if (lane >= step) end += before;
  }
  Id* next = list + end - own;
  each([&](float x, Id id) {
    if (x > cut) *next++ = id;
  });
  __syncwarp();
}

// values[i] is data[index(i)], or -inf where that is not below `end`. The loads are unconditional,
// and of a kind that cannot sink past the barrier: otherwise ptxas waits for each in turn.
template <class F, class T, class Index, int kCount>
__device__ __forceinline__ void gather(const T* data, unsigned end, Index index,
                                       float (&values)[kCount]) {
  T loaded[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const unsigned at = index(i);
    loaded[i] = __ldcg(data + (at < end ? at : end - 1));
  }
  __syncwarp();
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const float x = std::is_integral_v<T> ? F::widen(loaded[i]) : static_cast<float>(loaded[i]);
    values[i] = static_cast<unsigned>(index(i)) < end ? x : -INFINITY;
  }
}

// What is above the cut at each level, for one warp. A group's id is where in the row it begins.
struct Lists {
  unsigned tiles[kTopLogits], groups[kTopLogits];
  float logits[kTopLogits];
};

// For a row with no NaN or +inf, whose `width` is below 2^31.
template <class F>
__device__ __forceinline__ float top_mean(const char* row, unsigned width,
                                          const double* tile_maxima, const float* lane_maxima,
                                          int tiles, int lane, Lists& lists) {
  float of_tiles[kTileMaximaPerLane];
  const auto tile_at = [&](int i) { return i * kWarp + lane; };
  gather<F>(tile_maxima, tiles, tile_at, of_tiles);
  const auto each_tile = [&](auto f) {
#pragma unroll
    for (int i = 0; i < kTileMaximaPerLane; ++i) f(of_tiles[i], tile_at(i));
#pragma unroll 1
    for (int tile = tile_at(kTileMaximaPerLane); tile < tiles; tile += kWarp) {
      f(__ldcg(tile_maxima + tile), tile);
    }
  };
  float cut = raise_cut(-INFINITY, each_tile);
  list_above<unsigned>(cut, each_tile, tiles, lane, lists.tiles);

  float of_groups[kTopLogits];
  const auto group_at = [&](int i) { return lists.tiles[i] * kWarp + lane; };
  gather<F>(lane_maxima, tiles * kWarp, group_at, of_groups);
  const auto each_group = [&](auto f) {
#pragma unroll
    for (int i = 0; i < kTopLogits; ++i) {
      f(of_groups[i], lists.tiles[i] * F::kPerTile + F::index(lane, 0));
    }
  };
  cut = raise_cut(cut, each_group);
  list_above(cut, each_group, width, lane, lists.groups);

  // A group has as many words as a warp has lanes, so each lane takes one word of each.
  static_assert(sizeof(LaneWords) / 4 == kWarp);
  float logits[kTopLogits * F::kPerWord];
  const auto logit_at = [&](int i) {
    return lists.groups[i / F::kPerWord] + F::index(0, lane) + i % F::kPerWord;
  };
  gather<F>(reinterpret_cast<const typename F::Bits*>(row), width, logit_at, logits);
  const auto each_logit = [&](auto f) {
#pragma unroll
    for (const float x : logits) f(x, x);
  };
  cut = raise_cut(cut, each_logit);
  list_above(cut, each_logit, cut, lane, lists.logits);

  const bool counts = lane < kTopLogits && lists.logits[lane] != -INFINITY;
  const double sum = warp_sum<double>(counts ? lists.logits[lane] : 0);  // a float could overflow
  return static_cast<float>(sum / __reduce_add_sync(kAllLanes, int{counts}));
}

}  // namespace ulens::cuda
