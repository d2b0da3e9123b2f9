// Entropy sums and the projection. ULENS_KERNEL names the copy being compiled.
#include "kernel.h"

#include "simd.h"

namespace ulens::cpu {
namespace {

// A chunk stays in L1, so memory is read once even when a chunk is gone over again.
constexpr int64_t kChunk = 4096;
constexpr int64_t kStep = 4 * kLanes;
constexpr int64_t kCacheLine = 64;
constexpr int64_t kPrefetchBytes = 8192;
constexpr float kLog2E = 1.44269504088896341f;
constexpr double kLn2 = 0.693147180559945309;

// The maximum and the sum of a chunk. The sum also shows whether every logit was finite.
struct Scan {
  Vec max_a = splat(-kInfinity), max_b = splat(-kInfinity), sum_a = {}, sum_b = {};

  void add(Pair x) {
    max_a = max(max_a, x.a), max_b = max(max_b, x.b);
    sum_a += x.a, sum_b += x.b;
  }
  float largest() const { return max_of_lanes(max(max_a, max_b)); }
  float sum() const { return sum_of_lanes(sum_a + sum_b); }
};

// Sums of 2^t and of t * 2^t.
struct Exponentials {
  Vec mass_a = {}, mass_b = {}, weighted_a = {}, weighted_b = {};

  void add(Vec t_a, Vec t_b) {
    const Vec a = exp2(t_a), b = exp2(t_b);
    mass_a += a, mass_b += b;
    weighted_a += a * t_a, weighted_b += b * t_b;
  }
  float mass() const { return sum_of_lanes(mass_a + mass_b); }
  float weighted() const { return sum_of_lanes(weighted_a + weighted_b); }
};

// Accumulates exponentials of t = (x - pivot) * log2(e), where the pivot is a logit close to the
// largest so far.
template <class Format>
class Reducer {
  using Element = typename Format::Element;

 public:
  SpanStats run(const Element* logits, int64_t size) {
    [[maybe_unused]] const FlushUnderflow flush;
    const int64_t whole = size / kStep * kStep;
    // A short first chunk finds a pivot, so that the others can take one pass.
    for (int64_t start = 0, most = kChunk / 8; start < whole; start += most, most = kChunk) {
      const int64_t length = whole - start < most ? whole - start : most;
      if (!add_in_one_pass(logits + start, length)) add_carefully(logits + start, length);
    }
    if (whole < size) {
      // Padding with -inf is padding that does not count.
      Element tail[kStep];
      for (int64_t i = 0; i < kStep; ++i) {
        tail[i] = whole + i < size ? logits[whole + i] : Format::kMinusInfinity;
      }
      add_carefully(tail, kStep);
    }
    return {invalid_ ? __builtin_nan("") : max_, pivot_, mass_, weighted_ * kLn2, sum_, count_};
  }

 private:
  // Past this, rounding pivot * log2(e) to a float would show in the result.
  static constexpr float kLargestQuickPivot = 200;
  // A logit further above the pivot becomes the pivot. Its own term is then exactly 1, which keeps
  // the entropy of a near-certain row precise.
  static constexpr float kHeadroom = 4;

  template <class Visit>
  static void for_each_pair(const Element* chunk, int64_t size, Visit visit) {
    for (int64_t i = 0; i < size; i += kStep) {
      // Memory delivers what comes next while this is worked on. A prefetch cannot fault.
      const uintptr_t ahead = reinterpret_cast<uintptr_t>(chunk + i) + kPrefetchBytes;
      for (uintptr_t byte = 0; byte < kStep * sizeof(Element); byte += kCacheLine) {
        __builtin_prefetch(reinterpret_cast<const void*>(ahead + byte));
      }
      visit(Format::load_pair(chunk + i));
      visit(Format::load_pair(chunk + i + kStep / 2));
    }
  }

  // Bets that the pivot will do and that every logit is finite. If not, it changes nothing.
  bool add_in_one_pass(const Element* chunk, int64_t size) {
    if (masked_ || !(__builtin_fabsf(pivot_) < kLargestQuickPivot)) return false;
    const double exact_offset = static_cast<double>(pivot_) * kLog2E;
    const float offset = static_cast<float>(exact_offset);
    Scan scan;
    Exponentials sums;
    for_each_pair(chunk, size, [&](Pair x) {
      scan.add(x);
      sums.add(x.a * kLog2E - offset, x.b * kLog2E - offset);
    });
    const float largest = scan.largest(), sum = scan.sum(), weighted = sums.weighted();
    if (!__builtin_isfinite(sum + weighted) || largest > pivot_ + kHeadroom) return false;

    // Every t was too high by `excess`, which is small enough for a first-order correction.
    const double excess = exact_offset - offset, scale = 1 - excess * kLn2, mass = sums.mass();
    mass_ += mass * scale, weighted_ += (weighted - excess * mass) * scale;
    sum_ += sum, count_ += size;
    max_ = largest > max_ ? largest : max_;
    return true;
  }

  void add_carefully(const Element* chunk, int64_t size) {
    Scan scan;
    for_each_pair(chunk, size, [&](Pair x) { scan.add(x); });
    const float largest = scan.largest(), sum = scan.sum();
    masked_ = !__builtin_isfinite(sum);
    if (masked_) {
      recount(chunk, size);
    } else {
      sum_ += sum, count_ += size;
    }
    max_ = largest > max_ ? largest : max_;
    if (invalid_ || max_ == -kInfinity) return;

    move_pivot_to_max();
    const Vec pivot = splat(pivot_), lowest = splat(-1000);  // -inf * 0 would be NaN
    Exponentials sums;
    for_each_pair(chunk, size, [&](Pair x) {
      sums.add(max((x.a - pivot) * kLog2E, lowest), max((x.b - pivot) * kLog2E, lowest));
    });
    mass_ += sums.mass(), weighted_ += sums.weighted();
  }

  // For a chunk that holds -inf, +inf or NaN, or whose sum overflowed.
  void recount(const Element* chunk, int64_t size) {
    Vec sum = {}, count = {}, invalid = {};
    for (int64_t i = 0; i < size; i += kLanes) {
      const Vec x = Format::load(chunk + i);
      sum += x > -kInfinity ? x * (1.0f / kChunk) : 0.0f;
      count += x > -kInfinity ? splat(1) : 0.0f;
      invalid += x < kInfinity ? 0.0f : splat(1);
    }
    sum_ += static_cast<double>(sum_of_lanes(sum)) * kChunk;
    count_ += static_cast<int64_t>(sum_of_lanes(count));
    invalid_ |= sum_of_lanes(invalid) > 0;
  }

  void move_pivot_to_max() {
    if (mass_ > 0) {
      const double shift = (static_cast<double>(pivot_) - max_) / kLn2;
      const double scale = __builtin_exp2(shift);
      weighted_ = (weighted_ + shift * mass_) * scale;
      mass_ *= scale;
    }
    pivot_ = max_;
  }

  // Lanes add in float within a chunk only; the running totals are double.
  float max_ = -kInfinity, pivot_ = -kInfinity;
  double mass_ = 0, weighted_ = 0, sum_ = 0;
  int64_t count_ = 0;
  bool masked_ = false;  // the last chunk was, so the next is likely to be
  bool invalid_ = false;
};

constexpr int64_t kProjectChunk = 256;
using Quad = float __attribute__((vector_size(16)));

// The elements from `start`, with zeros past the end of the row.
template <class Format>
Vec load_within(const typename Format::Element* row, int64_t start, int64_t width) {
  if (start + kLanes <= width) return Format::load(row + start);
  typename Format::Element padded[kLanes] = {};
  for (int64_t i = start; i < width; ++i) padded[i - start] = row[i];
  return Format::load(padded);
}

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
    const Vec x = load_within<Format>(hidden, d, width);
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
      const Vec x = load_within<Format>(hidden, start + d, width) * scale;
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

template <class Function>
auto with_format(DType dtype, Function function) {
  if (dtype == DType::kBFloat16) return function(BFloat16{});
  if (dtype == DType::kFloat16) return function(Float16{});
  return function(Float32{});
}

SpanStats reduce_logits(const void* logits, DType dtype, int64_t size) {
  return with_format(dtype, [&](auto format) {
    using Format = decltype(format);
    return Reducer<Format>().run(static_cast<const typename Format::Element*>(logits), size);
  });
}

void project(const void* hidden, DType dtype, int64_t width, const float* basis, int directions,
             double* alignment) {
  with_format(dtype, [&](auto format) {
    using Format = decltype(format);
    project_row<Format>(static_cast<const typename Format::Element*>(hidden), width, basis,
                        directions, alignment);
  });
}

}  // namespace

const Kernel ULENS_KERNEL = {reduce_logits, project};

}  // namespace ulens::cpu
