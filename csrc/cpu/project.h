// A state's alignment with a basis.
#pragma once

#include <utility>

#include "simd.h"

namespace ulens::cpu {
namespace {

constexpr int64_t kProjectChunk = 256, kDenseChunk = 128 * kLanes;  // sums in float end there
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

// Lane i has the element of `h` that multiplies element Part * kLanes + i of a basis [kLanes, K].
template <int K, int Part, int... Lane>
Vec factors_of_part(Vec h, std::integer_sequence<int, Lane...>) {
  return Vec{h[(Part * kLanes + Lane) / K]...};
}

// For the usual numbers of directions K, which is the number of Parts. kLanes rows of the basis are
// K whole vectors, so no lane is wasted. `width` is a multiple of kLanes. Returns |h|^2.
template <class Format, int... Part>
double add_dense_dots(const typename Format::Element* hidden, int64_t width, float scale,
                      const float* basis, double* dots, std::integer_sequence<int, Part...>) {
  constexpr int K = sizeof...(Part);
  constexpr auto lanes = std::make_integer_sequence<int, kLanes>();
  double squares = 0;
  for (int64_t start = 0; start < width; start += kDenseChunk) {
    const int64_t end = width - start < kDenseChunk ? width : start + kDenseChunk;
    Vec sums[K] = {}, chunk_squares = {};
    for (int64_t d = start; d < end; d += kLanes) {
      const Vec h = Format::load(hidden + d) * scale;
      chunk_squares += h * h;
      ((sums[Part] +=
        factors_of_part<K, Part>(h, lanes) * read<Vec>(basis + d * K + Part * kLanes)),
       ...);
    }
    squares += sum_of_lanes(chunk_squares);
    float by_row[kLanes][K], totals[K] = {};
    __builtin_memcpy(by_row, sums, sizeof sums);
    for (const auto& row : by_row) ((totals[Part] += row[Part]), ...);
    ((dots[Part] += totals[Part]), ...);
  }
  return squares;
}

// For any width and number of directions. Returns |h|^2.
template <class Format>
double add_any_dots(const typename Format::Element* hidden, int64_t width, float scale,
                    const float* basis, int directions, double* dots) {
  const auto add = directions <= 4 ? add_dots<Quad> : add_dots<Vec>;
  double squares = 0;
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
    add(h, size, basis + start * directions, (width - start) * directions, directions, dots);
  }
  return squares;
}

// Sets `dots` to those of h * scale with the basis's columns, and returns |h * scale|^2.
template <class Format>
double dots_of(const typename Format::Element* hidden, int64_t width, float scale,
               const float* basis, int directions, double* dots) {
  for (int k = 0; k < directions; ++k) dots[k] = 0;
  const auto dense = [&](auto parts) {
    return add_dense_dots<Format>(hidden, width, scale, basis, dots, parts);
  };
  // A space has four directions, and a grounding four for each readout rule.
  if (width % kLanes == 0) {
    if (directions == 4) return dense(std::make_integer_sequence<int, 4>());
    if (directions == 8) return dense(std::make_integer_sequence<int, 8>());
  }
  return add_any_dots<Format>(hidden, width, scale, basis, directions, dots);
}

// The power of two that brings the largest element near 1.
template <class Format>
float scale_for(const typename Format::Element* hidden, int64_t width) {
  Vec largest = {};
  for (int64_t d = 0; d < width; d += kLanes) {
    const Vec x = load_within<Format>(hidden, d, width, 0);
    largest = max(max(x, -x), largest);
  }
  int exponent = 0;
  __builtin_frexpf(max_of_lanes(largest), &exponent);
  return __builtin_ldexpf(1, exponent < -126 ? 126 : exponent > 126 ? -126 : -exponent);
}

template <class Format>
void project_row(const typename Format::Element* hidden, int64_t width, const float* basis,
                 int directions, double* alignment) {
  double squares = dots_of<Format>(hidden, width, 1, basis, directions, alignment);
  // unit(h) does not depend on h's scale, so one at which floats overflow or underflow is changed.
  if (!(squares > 1e-20 && squares < 1e30)) {
    const float scale = scale_for<Format>(hidden, width);
    squares = dots_of<Format>(hidden, width, scale, basis, directions, alignment);
  }
  const double inverse_norm = !__builtin_isfinite(squares) ? __builtin_nan("")
                              : squares > 0                ? 1 / __builtin_sqrt(squares)
                                                           : 0;
  for (int k = 0; k < directions; ++k) alignment[k] *= inverse_norm;
}

}  // namespace
}  // namespace ulens::cpu
