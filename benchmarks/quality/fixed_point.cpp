// y = x W^T in 16-bit fixed point, which AVX2 multiplies at twice the rate of float32.
//
// Each run of 256 numbers has its own scale, chosen so that its norm is under 2^15.5. By
// Cauchy-Schwarz a dot product of two runs then fits in 32 bits, and the rounding error is about
// 1e-4 of the run's root mean square: a tenth of bfloat16's.
#include <immintrin.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

namespace {

constexpr long kRun = 256, kPairs = kRun / 2;
constexpr long kRows = 6, kColumns = 16;  // of y, held in registers
constexpr long kPanels = 8, kTiles = 32;  // of those, held in the L2 cache

// One run of each of `Width` rows, with neighbouring numbers paired for vpmaddwd.
template <long Width>
struct Block {
  int32_t pairs[kPairs][Width];
  float scale[Width];

  void fill(const float* rows, long count, long stride, long length) {
    for (long row = 0; row < Width; ++row) {
      float run[kRun] = {}, squares = 0, largest = 0;
      if (row < count) std::memcpy(run, rows + row * stride, std::min(length, kRun) * 4);
#pragma omp simd reduction(+ : squares) reduction(max : largest)
      for (long k = 0; k < kRun; ++k) {
        squares += run[k] * run[k];
        largest = largest > std::fabs(run[k]) ? largest : std::fabs(run[k]);
      }
      scale[row] = std::max({std::sqrt(squares) / 46300, largest / 32760, 1e-30f});
      int16_t rounded[kRun];
      for (long k = 0; k < kRun; ++k) rounded[k] = int32_t(std::nearbyint(run[k] / scale[row]));
      for (long k = 0; k < kPairs; ++k) std::memcpy(&pairs[k][row], rounded + 2 * k, 4);
    }
  }
};
using Panel = Block<kColumns>;
using Tile = Block<kRows>;

long ceil_div(long a, long b) { return (a + b - 1) / b; }

void accumulate(const Tile& x, const Panel& w, float (*y)[kColumns]) {
  __m256i sums[kRows][2] = {};
#pragma GCC unroll 4
  for (long k = 0; k < kPairs; ++k) {
    const auto* weights = reinterpret_cast<const __m256i*>(w.pairs[k]);
    const __m256i left = _mm256_loadu_si256(weights), right = _mm256_loadu_si256(weights + 1);
#pragma GCC unroll 6
    for (long row = 0; row < kRows; ++row) {
      __m256i pair, product;  // by hand, since compilers spill one of the sixteen registers
      asm("vbroadcastss %6, %2; vpmaddwd %4, %2, %3; vpmaddwd %5, %2, %2;"
          "vpaddd %3, %0, %0; vpaddd %2, %1, %1"
          : "+x"(sums[row][0]), "+x"(sums[row][1]), "=&x"(pair), "=&x"(product)
          : "x"(left), "x"(right), "m"(x.pairs[k][row]));
    }
  }
#pragma GCC unroll 6
  for (long row = 0; row < kRows; ++row)
    for (long half = 0; half < 2; ++half) {
      float* to = y[row] + 8 * half;
      const __m256 scale = _mm256_loadu_ps(w.scale + 8 * half) * x.scale[row];
      _mm256_storeu_ps(to, _mm256_loadu_ps(to) + _mm256_cvtepi32_ps(sums[row][half]) * scale);
    }
}

}  // namespace

extern "C" long packed_bytes(long n, long k) {
  return ceil_div(n, kColumns * kPanels) * ceil_div(k, kRun) * kPanels * sizeof(Panel);
}

// Lays out w [n, k] in the order in which `multiply` reads it.
extern "C" void pack(const float* w, long n, long k, Panel* packed) {
  for (long group = 0; group < n; group += kColumns * kPanels)
    for (long run = 0; run < k; run += kRun)
      for (long row = group; row < group + kColumns * kPanels; row += kColumns)
        packed++->fill(w + std::min(row, n - 1) * k + run, n - row, k, k - run);
}

extern "C" void multiply(const float* x, const Panel* w, float* y, long m, long n, long k) {
  const long runs = ceil_div(k, kRun);
  std::vector<Tile> packed(runs * std::min(kTiles, ceil_div(m, kRows)));
  for (long first = 0; first < m; first += kTiles * kRows) {
    const long rows = std::min(m - first, kTiles * kRows), tiles = ceil_div(rows, kRows);
    const long lines = ceil_div(sizeof(Panel) / 64, tiles);
#pragma omp parallel for
    for (long t = 0; t < tiles; ++t)
      for (long run = 0; run < runs; ++run)
        packed[run * tiles + t].fill(x + (first + t * kRows) * k + run * kRun, rows - t * kRows, k,
                                     k - run * kRun);
#pragma omp parallel for schedule(dynamic)
    for (long group = 0; group < ceil_div(n, kColumns * kPanels); ++group) {
      alignas(64) float sums[kPanels][kTiles * kRows][kColumns];
      for (auto& panel : sums) std::memset(panel, 0, tiles * kRows * kColumns * 4);
      const Panel* panel = w + group * runs * kPanels;
      for (long run = 0; run < runs; ++run)
        for (long p = 0; p < kPanels; ++p, ++panel)
          for (long t = 0; t < tiles; ++t) {
            const char* next = reinterpret_cast<const char*>(panel + 1) + t * lines * 64;
            for (long i = 0; tiles > 2 && i < lines; ++i) __builtin_prefetch(next + i * 64, 0, 2);
            accumulate(packed[run * tiles + t], *panel, sums[p] + t * kRows);
          }
      for (long row = 0; row < rows; ++row)
        for (long p = 0, at = group * kPanels * kColumns; p < kPanels && at < n;
             ++p, at += kColumns)
          std::memcpy(y + (first + row) * n + at, sums[p][row], std::min(kColumns, n - at) * 4);
    }
  }
}
