// The entropy sums, and the entry points. ULENS_KERNEL names the copy being compiled.
#include "kernel.h"

#include "project.h"
#include "simd.h"
#include "top.h"

namespace ulens::cpu {
namespace {

// A chunk stays in L1, so memory is read once even when a chunk is gone over again. Over
// more than 64 steps, the rounding of its sums would show.
constexpr int64_t kChunk = kStep < 64 ? 64 * kStep : 4096;
constexpr int64_t kCacheLine = 64;
constexpr int64_t kPrefetchBytes = 12288;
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
      add(logits + start, length);
    }
    if (whole < size) {
      // Padding with -inf is padding that does not count.
      Element tail[kStep];
      for (int64_t i = 0; i < kStep; ++i) {
        tail[i] = whole + i < size ? logits[whole + i] : Format::kMinusInfinity;
      }
      maxima_ = maxima + whole / kStep;
      masked_ = true;
      add(tail, kStep);
    }
    return {invalid_ ? __builtin_nan("") : max_, pivot_, mass_, weighted_ * kLn2, sum_, count_};
  }

 private:
  // Past this, rounding x * log2(e) to a float would show in the result.
  static constexpr float kLargestQuickPivot = 200;
  // Up to this far above the pivot, a logit cannot outweigh all the others.
  static constexpr float kHeadroom = 4;
  static constexpr float kMostHeadroom = 16;

  // A step is summed by itself before it joins the rest, and before `lift` is added to its t, which
  // keeps rounding small. The compiler drops whatever a caller does not use.
  template <class Powers>
  [[gnu::always_inline]] Scan scan(const Element* chunk, int64_t size, const Powers& power,
                                   float lift = 0) {
    Vec largest = splat(-kInfinity), sum = {}, mass = {}, weighted = {}, *maxima = maxima_;
    for (const Element* step = chunk; step < chunk + size; step += kStep) {
      // Memory delivers what comes next while this is worked on. A prefetch cannot fault.
      const uintptr_t ahead = reinterpret_cast<uintptr_t>(step) + kPrefetchBytes;
      for (uintptr_t byte = 0; byte < kStep * sizeof(Element); byte += kCacheLine) {
        __builtin_prefetch(reinterpret_cast<const void*>(ahead + byte));
      }
      // Adding to -0 costs nothing, since it changes no float.
      Vec its_largest = {}, its_sum = splat(-0.0f), its_mass = its_sum, its_weighted = its_sum;
#pragma GCC unroll 4
      for (int i = 0; i < kStep; i += 2 * kLanes) {
        const auto [a, b] = Format::load_pair(step + i);
        its_largest = i ? max(its_largest, max(a, b)) : max(a, b), its_sum += a + b;
        const Power of_a = power(a);
        its_mass += of_a.e, its_weighted += of_a.e * of_a.t;
        const Power of_b = power(b);
        its_mass += of_b.e, its_weighted += of_b.e * of_b.t;
      }
      largest = max(largest, *maxima++ = its_largest);
      sum += its_sum, mass += its_mass;
      weighted += lift ? its_weighted + its_mass * lift : its_weighted;
    }
    return {max_of_lanes(largest), sum_of_lanes(sum), sum_of_lanes(mass), sum_of_lanes(weighted)};
  }

  void add(const Element* chunk, int64_t size) {
    if (masked_ || !(__builtin_fabsf(pivot_) < kLargestQuickPivot)) {
      return add_carefully(chunk, size, scan(chunk, size, [](Vec) { return Power{}; }));
    }
    // A bet that the pivot will do, and that every logit is finite.
    const QuickPowers power(pivot_);
    const Scan seen = scan(chunk, size, power, power.kDepth * power.kUnit);
    if (quick_scale_ == 0) quick_scale_ = QuickPowers::kScale * __builtin_exp2(-power.excess());
    const double mass = seen.mass * quick_scale_, rise = seen.largest - pivot_;
    // A logit that outweighs the rest must be the pivot. Its own term is then exactly 1, which
    // keeps the entropy of a near-certain row precise.
    const bool will_do =
        rise <= kHeadroom || (rise <= kMostHeadroom && mass_ + mass > 1.02 * __builtin_exp(rise));
    if (!will_do || !__builtin_isfinite(seen.sum + seen.weighted)) {
      return add_carefully(chunk, size, seen);
    }
    mass_ += mass, weighted_ += seen.weighted / power.kUnit * quick_scale_ - power.excess() * mass;
    sum_ += seen.sum, count_ += size;
    max_ = seen.largest > max_ ? seen.largest : max_;
    if (rise > kHeadroom) move_pivot_to_max();
  }

  // Of `first`, it takes only the maximum and the sum.
  void add_carefully(const Element* chunk, int64_t size, const Scan& first) {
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
    for (const Element* step = chunk; step < chunk + size; step += kStep) {
      Vec its_sum = {};
      for (int i = 0; i < kStep; i += kLanes) {
        const Vec x = Format::load(step + i);
        its_sum += x > -kInfinity ? x * (1.0f / kChunk) : 0.0f;
        count += x > -kInfinity ? splat(1) : 0.0f;
        invalid += x < kInfinity ? 0.0f : splat(1);
      }
      sum += its_sum;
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

SpanStats reduce_logits(const void* logits, DType dtype, int64_t size, float* top, int64_t* first) {
  return with_format(dtype, [&](auto format) {
    using Format = decltype(format);
    const auto* elements = static_cast<const typename Format::Element*>(logits);
    Vec maxima[kSpan / kStep];
    const SpanStats stats = Reducer<Format>().run(elements, size, maxima);
    if (__builtin_isnan(stats.max)) return stats;
    if (top) find_top<Format>(elements, size, maxima, top);
    if (first) *first = find_first<Format>(elements, size, maxima, static_cast<float>(stats.max));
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
