// Reading logits and states of each dtype, 16 bytes at a time where that is possible.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "../readout.h"
#include "warp.cuh"

namespace ulens::cuda {

constexpr int kPacks = 8;  // 16-byte loads that each lane has in flight

template <DType kType>
struct Format {
  static constexpr bool kWide = kType == DType::kFloat32;
  using Bits = std::conditional_t<kWide, unsigned, unsigned short>;
  static constexpr int kBytes = sizeof(Bits);
  static constexpr int kPerWord = 4 / kBytes;
  static constexpr int kPerPack = 16 / kBytes;
  static constexpr int kPerLane = kPacks * kPerPack;
  static constexpr int kPerTile = kWarp * kPerLane;
  // A 32-bit word full of -inf, which is padding that does not count.
  static constexpr unsigned kMasked = kWide                       ? 0xff800000u
                                      : kType == DType::kBFloat16 ? 0xff80ff80u
                                                                  : 0xfc00fc00u;

  // Where in a tile a lane's word begins.
  static __device__ __forceinline__ int index(int lane, int word) {
    return (word / 4 * kWarp + lane) * kPerPack + word % 4 * kPerWord;
  }

  // The bits of element `index`.
  static __device__ __forceinline__ unsigned bits(const char* row, int64_t index) {
    return __ldg(reinterpret_cast<const Bits*>(row) + index);
  }

  // Element `index` of those packed in `words`.
  static __device__ __forceinline__ float at(const unsigned* words, int index) {
    if constexpr (kWide) {
      return __uint_as_float(words[index]);
    } else if constexpr (kType == DType::kBFloat16) {
      return __uint_as_float(index % 2 ? words[index / 2] & 0xffff0000u : words[index / 2] << 16);
    } else {
      const auto half = static_cast<unsigned short>(words[index / 2] >> (index % 2 * 16));
      return __half2float(__ushort_as_half(half));
    }
  }

  static __device__ __forceinline__ float widen(unsigned bits) { return at(&bits, 0); }
};

__device__ __forceinline__ int64_t load_index(const Indices& indices, int64_t row, int64_t absent) {
  if (!indices.data) return absent;
  const int64_t at = row * indices.stride;
  return indices.bytes == 4 ? __ldg(static_cast<const int32_t*>(indices.data) + at)
                            : __ldg(static_cast<const int64_t*>(indices.data) + at);
}

__device__ __forceinline__ float load_value(const Rows& rows, int64_t row, int64_t column) {
  const char* data = static_cast<const char*>(rows.data);
  const int64_t at = row * rows.stride + column;
  using Wide = Format<DType::kFloat32>;
  using Half = Format<DType::kFloat16>;
  if (rows.dtype == DType::kFloat32) return Wide::widen(Wide::bits(data, at));
  const unsigned bits = Half::bits(data, at);
  return rows.dtype == DType::kFloat16 ? Half::widen(bits) : Format<DType::kBFloat16>::widen(bits);
}

using LaneWords = unsigned[4 * kPacks];

// For a row that starts `kWords` words and `shift` bits past a 16-byte boundary: each pack is cut
// out of the two aligned ones that it straddles.
template <int kWords>
__device__ __forceinline__ void load_straddling(const uint4* first, unsigned shift,
                                                LaneWords& words) {
#pragma unroll
  for (int pack = 0; pack < kPacks; ++pack) {
    const uint4 a = __ldg(first + pack * kWarp), b = __ldg(first + pack * kWarp + 1);
    const unsigned both[8] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      words[4 * pack + i] = __funnelshift_r(both[kWords + i], both[kWords + i + 1], shift);
    }
  }
}

// Loads this lane's part of the tile that begins at element `start`. Whatever the row's address,
// a lane gets the same elements in the same order, so the result does not depend on where in a
// batch the row lies. No byte outside the row is read.
template <class F>
__device__ __forceinline__ void load_tile(const char* row, int64_t width, int64_t start, int lane,
                                          LaneWords& words) {
  const char* tile = row + start * F::kBytes;
  const int left =
      static_cast<int>(width - start < 2 * F::kPerTile ? width - start : 2 * F::kPerTile);
  const unsigned offset = reinterpret_cast<uintptr_t>(tile) % 16;
  const uint4* first = reinterpret_cast<const uint4*>(tile - offset) + lane;

  if (offset == 0 && (left >= F::kPerTile || left % F::kPerPack == 0)) {
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      uint4 v = {F::kMasked, F::kMasked, F::kMasked, F::kMasked};
      if ((pack * kWarp + lane) * F::kPerPack < left) v = __ldg(first + pack * kWarp);
      words[4 * pack] = v.x, words[4 * pack + 1] = v.y;
      words[4 * pack + 2] = v.z, words[4 * pack + 3] = v.w;
    }
  } else if (start > 0 && left >= F::kPerTile + F::kPerPack) {
    const unsigned shift = offset % 4 * 8;
    if (offset < 4) {
      load_straddling<0>(first, shift, words);
    } else if (offset < 8) {
      load_straddling<1>(first, shift, words);
    } else if (offset < 12) {
      load_straddling<2>(first, shift, words);
    } else {
      load_straddling<3>(first, shift, words);
    }
  } else {  // a ragged end of the row
#pragma unroll
    for (int word = 0; word < 4 * kPacks; ++word) {
      const int index = F::index(lane, word);
      words[word] = index < left ? F::bits(tile, index) : F::kMasked;
      if constexpr (!F::kWide) {
        const unsigned high = index + 1 < left ? F::bits(tile, index + 1) : F::kMasked;
        words[word] = (words[word] & 0xffffu) | high << 16;
      }
    }
  }
}

// Loads kCount elements kWarp apart from `first`, with zeros from `first` + `left` on.
template <class F, int kCount>
__device__ __forceinline__ void load_strided(const void* data, int64_t first, int left,
                                             float (&values)[kCount]) {
  const char* from = static_cast<const char*>(data) + first * F::kBytes;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    values[i] = F::widen(i * kWarp < left ? F::bits(from, i * kWarp) : 0);
  }
}

}  // namespace ulens::cuda
