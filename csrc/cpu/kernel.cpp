// The entropy sums, and the entry points. ULENS_KERNEL names the copy being compiled.
#include "kernel.h"

#include "project.h"
#include "simd.h"
#include "top.h"

namespace ulens::cpu {
namespace {

// A chunk stays in L1, so memory is read once even when a chunk is gone over again.
constexpr int64_t kChunk = 4096;
constexpr int64_t kCacheLine = 64;
constexpr int64_t kPrefetchBytes = 8192;
constexpr double kLn2 = 0.693147180559945309;

// Of a chunk: the maximum and the sum of its logits, and the sums of their e and t * e. The sum
// also shows whether every logit was finite.
struct Scan {
  float largest, sum, mass, weighted;
};

// Accumulates exponentials of t = (x - pivot) * log2(e), where the pivot is a logit close to the
// largest so far.
template <class Format>
class Reducer {
  using Element = typename Format::Element;

 public:
  // `maxima` gets each lane's largest logit, for each step.
  SpanStats run(const Element* logits, int64_t size, Vec* maxima) {
    [[maybe_unused]] const FlushUnderflow flush;
    const int64_t whole = size / kStep * kStep;
    // A short first chunk finds a pivot, so that the others can take one pass.
    for (int64_t start = 0, most = kChunk / 8; start < whole; start += most, most = kChunk) {
      const int64_t length = whole - start < most ? whole - start : most;
      maxima_ = maxima + start / kStep;
      if (!add_in_one_pass(logits + start, length)) add_carefully(logits + start, length);
    }
    if (whole < size) {
      // Padding with -inf is padding that does not count.
      Element tail[kStep];
      for (int64_t i = 0; i < kStep; ++i) {
        tail[i] = whole + i < size ? logits[whole + i] : Format::kMinusInfinity;
      }
      maxima_ = maxima + whole / kStep;
      add_carefully(tail, kStep);
    }
    return {invalid_ ? __builtin_nan("") : max_, pivot_, mass_, weighted_ * kLn2, sum_, count_};
  }

 private:
  // Past this, rounding x * log2(e) to a float would show in the result.
  static constexpr float kLargestQuickPivot = 200;
  // A logit further above the pivot becomes the pivot. Its own term is then exactly 1, which keeps
  // the entropy of a near-certain row precise.
  static constexpr float kHeadroom = 4;

  // A step is summed by itself before it joins the rest, which keeps rounding small. The compiler
  // drops whatever a caller does not use.
  template <class Powers>
  [[gnu::always_inline]] Scan scan(const Element* chunk, int64_t size, const Powers& power) {
    Vec largest = splat(-kInfinity), sum = {}, mass = {}, weighted = {}, *maxima = maxima_;
    for (const Element* step = chunk; step < chunk + size; step += kStep) {
      // Memory delivers what comes next while this is worked on. A prefetch cannot fault.
      const uintptr_t ahead = reinterpret_cast<uintptr_t>(step) + kPrefetchBytes;
      for (uintptr_t byte = 0; byte < kStep * sizeof(Element); byte += kCacheLine) {
        __builtin_prefetch(reinterpret_cast<const void*>(ahead + byte));
      }
      Vec its_largest, its_mass, its_weighted;
#pragma GCC unroll 4
      for (int i = 0; i < kStep; i += 2 * kLanes) {
        const Pair x = Format::load_pair(step + i);
        const Power a = power(x.a), b = power(x.b);
        its_largest = i ? max(its_largest, max(x.a, x.b)) : max(x.a, x.b);
        its_mass = i ? its_mass + (a.e + b.e) : a.e + b.e;
        its_weighted = (i ? its_weighted + a.e * a.t : a.e * a.t) + b.e * b.t;
        sum += x.a + x.b;
      }
      largest = max(largest, *maxima++ = its_largest);
      mass += its_mass, weighted += its_weighted;
    }
    return {max_of_lanes(largest), sum_of_lanes(sum), sum_of_lanes(mass), sum_of_lanes(weighted)};
  }

  // Bets that the pivot will do and that every logit is finite. If not, it changes nothing.
  bool add_in_one_pass(const Element* chunk, int64_t size) {
    if (masked_ || !(__builtin_fabsf(pivot_) < kLargestQuickPivot)) return false;
    const QuickPowers power(pivot_);
    const auto [largest, sum, mass, weighted] = scan(chunk, size, power);
    if (!__builtin_isfinite(sum + weighted) || largest > pivot_ + kHeadroom) return false;

    if (quick_scale_ == 0) quick_scale_ = QuickPowers::kScale * __builtin_exp2(-power.excess);
    mass_ += mass * quick_scale_, weighted_ += (weighted - power.excess * mass) * quick_scale_;
    sum_ += sum, count_ += size;
    max_ = largest > max_ ? largest : max_;
    return true;
  }

  void add_carefully(const Element* chunk, int64_t size) {
    const Scan first = scan(chunk, size, [](Vec) { return Power{}; });
    const float largest = first.largest, sum = first.sum;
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
    const Scan second = scan(chunk, size, [&](Vec x) {
      const Vec t = max((x - pivot) * kLog2E, lowest);
      return Power{t, exp2(t)};
    });
    mass_ += second.mass, weighted_ += second.weighted;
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
    pivot_ = max_, quick_scale_ = 0;
  }

  // Lanes add in float within a chunk only; the running totals are double.
  float max_ = -kInfinity, pivot_ = -kInfinity;
  double mass_ = 0, weighted_ = 0, sum_ = 0;
  double quick_scale_ = 0;  // from quick powers to those of this pivot, or 0 until it is needed
  int64_t count_ = 0;
  Vec* maxima_ = nullptr;  // those of the present chunk
  bool masked_ = false;    // the last chunk was, so the next is likely to be
  bool invalid_ = false;
};

template <class Function>
auto with_format(DType dtype, Function function) {
  if (dtype == DType::kBFloat16) return function(BFloat16{});
  if (dtype == DType::kFloat16) return function(Float16{});
  return function(Float32{});
}

SpanStats reduce_logits(const void* logits, DType dtype, int64_t size, float* top) {
  return with_format(dtype, [&](auto format) {
    using Format = decltype(format);
    const auto* elements = static_cast<const typename Format::Element*>(logits);
    Vec maxima[kSpan / kStep];
    const SpanStats stats = Reducer<Format>().run(elements, size, maxima);
    if (top && !__builtin_isnan(stats.max)) find_top<Format>(elements, size, maxima, top);
    return stats;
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

float value(const void* element, DType dtype) {
  return with_format(dtype, [&](auto format) {
    using Format = decltype(format);
    return load_within<Format>(static_cast<const typename Format::Element*>(element), 0, 1, 0)[0];
  });
}

}  // namespace

const Kernel ULENS_KERNEL = {reduce_logits, project, value};

}  // namespace ulens::cpu
