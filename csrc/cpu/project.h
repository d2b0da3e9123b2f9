// A state's alignment with a basis.
#pragma once

#include "simd.h"

namespace ulens::cpu {
namespace {

constexpr int64_t kProjectChunk = 256;
using Quad = float __attribute__((vector_size(16)));

// dots[k] += sum over d of h[d] * basis[d][k], a vector V of columns at a time. `readable` floats
// follow `basis`. A load may run on into the next row; those lanes are dropped.
template <class V>
void add_dots(const float* h, int64_t size, const float* basis, int64_t readable, int directions,
              double* dots) {
  constexpr int kColumns = sizeof(V) / sizeof(float), kChains = 8;
  for (int first = 0; first < directions; first += kColumns) {
    V chains[kChains] = {};
    int64_t d = 0;
    for (; d + kChains <= size && (d + kChains - 1) * directions + first + kColumns <= readable;
         d += kChains) {
      for (int c = 0; c < kChains; ++c) {
        chains[c] += h[d + c] * read<V>(basis + (d + c) * directions + first);
      }
    }
    V total = {};
    for (const V& chain : chains) total += chain;
    for (int k = first; k < directions && k < first + kColumns; ++k) {
      dots[k] += total[k - first];
      for (int64_t rest = d; rest < size; ++rest) dots[k] += h[rest] * basis[rest * directions + k];
    }
  }
}

// The usual K = 4, on a whole chunk. A vector of the basis then holds several of its rows.
void add_four_dots(const float* h, const float* basis, double* dots) {
  constexpr int kChains = 8, kRows = kLanes / 4;
  Vec chains[kChains] = {};
  for (int64_t d = 0; d < kProjectChunk; d += kChains * kRows) {
    for (int c = 0; c < kChains; ++c) {
      chains[c] += each_four_times(h + d + c * kRows) * read<Vec>(basis + (d + c * kRows) * 4);
    }
  }
  Vec total = {};
  for (const Vec& chain : chains) total += chain;
  for (int lane = 0; lane < kLanes; ++lane) dots[lane % 4] += total[lane];
}

template <class Format>
void project_row(const typename Format::Element* hidden, int64_t width, const float* basis,
                 int directions, double* alignment) {
  Vec largest = {};
  for (int64_t d = 0; d < width; d += kLanes) {
    const Vec x = load_within<Format>(hidden, d, width, 0);
    largest = max(max(x, -x), largest);
  }
  // unit(h) does not depend on h's scale, so bring it near 1, where squares cannot overflow.
  int exponent = 0;
  __builtin_frexpf(max_of_lanes(largest), &exponent);
  const float scale = __builtin_ldexpf(1, exponent < -126  ? 126
                                          : exponent > 126 ? -126
                                                           : -exponent);

  double squares = 0;
  for (int k = 0; k < directions; ++k) alignment[k] = 0;
  for (int64_t start = 0; start < width; start += kProjectChunk) {
    const int64_t size = width - start < kProjectChunk ? width - start : kProjectChunk;
    alignas(Vec) float h[kProjectChunk];
    Vec chunk_squares = {};
    for (int64_t d = 0; d < size; d += kLanes) {
      const Vec x = load_within<Format>(hidden, start + d, width, 0) * scale;
      __builtin_memcpy(h + d, &x, sizeof x);
      chunk_squares += x * x;
    }
    squares += sum_of_lanes(chunk_squares);
    if (directions == 4 && size == kProjectChunk) {
      add_four_dots(h, basis + start * 4, alignment);
    } else {
      const auto add = directions <= 4 ? add_dots<Quad> : add_dots<Vec>;
      add(h, size, basis + start * directions, (width - start) * directions, directions, alignment);
    }
  }
  const double inverse_norm = !__builtin_isfinite(squares) ? __builtin_nan("")
                              : squares > 0                ? 1 / __builtin_sqrt(squares)
                                                           : 0;
  for (int k = 0; k < directions; ++k) alignment[k] *= inverse_norm;
}

}  // namespace
}  // namespace ulens::cpu
