// Picks the instruction set, shares the rows among threads, and turns sums into readings.
#include "readout.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace ulens::cpu {
namespace {

// Rows are cut into spans so that a single row can use several threads.
constexpr int64_t kSpan = 32768;
// Less work than this does not repay waking a thread.
constexpr int64_t kLogitsPerThread = 65536;

const void* element(const Rows& rows, int64_t row, int64_t column) {
  const int64_t bytes = rows.dtype == DType::kFloat32 ? 4 : 2;
  return static_cast<const char*>(rows.data) + (row * rows.stride + column) * bytes;
}

void write_logit_readings(const SpanStats* spans, int64_t size, float* out) {
  double max = -std::numeric_limits<double>::infinity();
  for (int64_t i = 0; i < size; ++i) {
    if (std::isnan(spans[i].max)) {
      std::fill(out + kEntropy, out + kCone, std::numeric_limits<float>::quiet_NaN());
      return;
    }
    max = std::max(max, spans[i].max);
  }
  double mass = 0, weighted = 0, sum = 0;
  int64_t count = 0;
  for (int64_t i = 0; i < size; ++i) {
    const SpanStats& span = spans[i];
    if (span.count == 0) continue;
    const double shift = span.pivot - max, scale = std::exp(shift);
    mass += span.mass * scale;
    weighted += (span.weighted + shift * span.mass) * scale;
    sum += span.sum, count += span.count;
  }
  // With every logit masked there is no distribution, and 0 / 0 makes the entropy NaN.
  out[kEntropy] = static_cast<float>(std::max(std::log(mass) - weighted / mass, 0.0));
  out[kLogSumExp] = static_cast<float>(max + std::log(mass));
  out[kLogitMax] = static_cast<float>(max);
  out[kLogitSum] = static_cast<float>(sum);
  out[kLogitCount] = static_cast<float>(count);
}

void write_state_readings(const double* alignment, int directions, float* out) {
  double squares = 0;
  for (int k = 0; k < directions; ++k) squares += alignment[k] * alignment[k];
  const double scale = squares == 0 ? 0 : std::sqrt(directions / squares);
  double cone_squared = 0;
  for (int k = 0; k < directions; ++k) {
    const double softplus = std::log1p(std::exp(scale * alignment[k]));
    cone_squared += softplus * softplus;
    out[kAlignment + k] = static_cast<float>(alignment[k]);
  }
  out[kCone] = static_cast<float>(std::sqrt(cone_squared));
}

}  // namespace

const std::vector<InstructionSet>& instruction_sets() {
  static const std::vector<InstructionSet> sets = [] {
    std::vector<InstructionSet> found;
#ifdef ULENS_X86_64
    // Every processor with AVX2 and FMA also has F16C.
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
      found.push_back({"avx512", &kernel_avx512});
    }
    if (avx2) found.push_back({"avx2", &kernel_avx2});
#endif
    found.push_back({"baseline", &kernel_baseline});
    return found;
  }();
  return sets;
}

void readout(const ReadoutArgs& args, const Kernel& kernel, int threads) {
  const int64_t vocabulary = args.logits.width;
  const int64_t spans = (vocabulary + kSpan - 1) / kSpan;
  const int64_t out_stride = kAlignment + args.directions;
  std::vector<SpanStats> stats(args.batch * spans);

  // A row has one task for each span, and one more for the projection.
  const auto run_task = [&](int64_t task) {
    const int64_t row = task / (spans + 1), span = task % (spans + 1);
    if (span < spans) {
      stats[row * spans + span] =
          kernel.reduce_logits(element(args.logits, row, span * kSpan), args.logits.dtype,
                               std::min(kSpan, vocabulary - span * kSpan));
    } else {
      double alignment[kMaxDirections];
      kernel.project(element(args.hidden, row, 0), args.hidden.dtype, args.hidden.width, args.basis,
                     args.directions, alignment);
      write_state_readings(alignment, args.directions, args.out + row * out_stride);
    }
  };
  const int64_t tasks = args.batch * (spans + 1);
  // All of torch's threads or one: libgomp ends the threads that a smaller team leaves out.
  if (threads > 1 && args.batch * vocabulary >= 2 * kLogitsPerThread) {
#ifdef _OPENMP
#pragma omp parallel for schedule(static) num_threads(threads)
#endif
    for (int64_t task = 0; task < tasks; ++task) run_task(task);
  } else {
    for (int64_t task = 0; task < tasks; ++task) run_task(task);
  }

  for (int64_t row = 0; row < args.batch; ++row) {
    write_logit_readings(&stats[row * spans], spans, args.out + row * out_stride);
  }
}

}  // namespace ulens::cpu
