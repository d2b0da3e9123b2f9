// Picks the instruction set, shares the rows among threads, and turns sums into readings.
#include "readout.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <functional>
#include <limits>

#include "../tail.h"

namespace ulens::cpu {
namespace {

// Less work than this does not repay waking a thread.
constexpr int64_t kLogitsPerThread = 65536;
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

const void* element(const Rows& rows, int64_t row, int64_t column) {
  const int64_t bytes = rows.dtype == DType::kFloat32 ? 4 : 2;
  return static_cast<const char*>(rows.data) + (row * rows.stride + column) * bytes;
}

// A row's index, or -1 unless it has one that is one of `count`.
int64_t index_at(const Indices& indices, int64_t row, int64_t count) {
  if (!indices.data) return -1;
  const int64_t at = row * indices.stride;
  const int64_t index = indices.bytes == 4 ? static_cast<const int32_t*>(indices.data)[at]
                                           : static_cast<const int64_t*>(indices.data)[at];
  return index >= 0 && index < count ? index : -1;
}

void write_logit_readings(const SpanStats* spans, int64_t size, float* out) {
  double max = -std::numeric_limits<double>::infinity();
  for (int64_t i = 0; i < size; ++i) {
    if (std::isnan(spans[i].max)) {
      std::fill(out + kEntropy, out + kCone, kNan);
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

// Takes the largest logits of each of a row's spans, and reorders them.
float top_mean(float* tops, int64_t size) {
  std::nth_element(tops, tops + kTopLogits - 1, tops + size, std::greater<>());
  double sum = 0, count = 0;
  for (int i = 0; i < kTopLogits; ++i) {
    if (std::isfinite(tops[i])) sum += tops[i], ++count;
  }
  return static_cast<float>(sum / count);
}

float cone_of(const double* alignment, int directions) {
  double squares = 0;
  for (int k = 0; k < directions; ++k) squares += alignment[k] * alignment[k];
  const double scale = squares == 0 ? 0 : std::sqrt(directions / squares);
  double cone_squared = 0;
  for (int k = 0; k < directions; ++k) {
    // The argument is at most sqrt(K) in size, so 1 + exp loses nothing that a float would show.
    const double softplus = std::log(1 + std::exp(scale * alignment[k]));
    cone_squared += softplus * softplus;
  }
  return static_cast<float>(std::sqrt(cone_squared));
}

void write_state_readings(const ReadoutArgs& args, const Kernel& kernel, int64_t row, float* out) {
  const int64_t place = args.places.data ? index_at(args.places, row, args.state_rows) : row;
  float* next = out + kAlignment;
  for (const Space* space = args.spaces; space < args.spaces + args.space_count; ++space) {
    const int directions = static_cast<int>(space->directions);
    double alignment[kMaxDirections];
    if (place < 0) {
      std::fill_n(alignment, directions, kNan);
    } else {
      kernel.project(element(space->states, place, 0), space->states.dtype, space->states.width,
                     space->basis, directions, alignment);
    }
    if (space == args.spaces) out[kCone] = cone_of(alignment, directions);
    next = std::copy_n(alignment, directions, next);
  }
}

// `firsts` has the first choice within each span.
int64_t first_choice(const SpanStats* spans, const int64_t* firsts, int64_t size) {
  const auto is_lower = [](const SpanStats& a, const SpanStats& b) { return a.max < b.max; };
  const int64_t span = std::max_element(spans, spans + size, is_lower) - spans;
  return span * kSpan + firsts[span];
}

void finish_row(const ReadoutArgs& args, const Kernel& kernel, int64_t row, int64_t first) {
  const auto value = [&](const Rows& rows, int64_t at, int64_t column) {
    return kernel.value(element(rows, at, column), rows.dtype);
  };
  const float largest = args.out[row * args.out_width + kLogitMax];
  write_tail(args, row, index_at(args.tokens, row, args.logits.width), first, largest, value);
}

StartTeam start_team = nullptr;

// Runs each task once. A thread takes a run of adjacent ones, and another if its team is small.
template <class Task>
void run_in_team(int64_t tasks, int threads, const Task& run_task) {
  std::atomic<int> next_part{0};
  auto work = [&] {
    for (int part = next_part++; part < threads; part = next_part++) {
      const int64_t end = tasks * (part + 1) / threads;
      for (int64_t task = tasks * part / threads; task < end; ++task) run_task(task);
    }
  };
  start_team([](void* data) { (*static_cast<decltype(work)*>(data))(); }, &work, threads, 0);
}

}  // namespace

void use_threads(StartTeam start) { start_team = start; }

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

const Kernel& kernel_for([[maybe_unused]] int64_t vocabulary, int instruction_set) {
  const auto& sets = instruction_sets();
  if (instruction_set >= 0) return *sets.at(instruction_set).kernel;
#ifdef ULENS_X86_64
  // A burst of AVX-512 lowers an Intel core's clock for about a millisecond. On a short row, that
  // costs the code that runs next some 100 us and saves 15. The choice rests on V alone, so that a
  // row gives the same bits in any batch.
  constexpr int64_t kShortRow = 65536;
  if (sets[0].kernel == &kernel_avx512 && vocabulary < kShortRow && __builtin_cpu_is("intel")) {
    return kernel_avx2;
  }
#endif
  return *sets[0].kernel;
}

void readout(const ReadoutArgs& args, const Kernel& kernel, int threads) {
  if (args.only_tail) {
    for (int64_t row = 0; row < args.batch; ++row) {
      finish_row(args, kernel, row, args.first_choices ? args.first_choices[row] : 0);
    }
    return;
  }
  const int64_t vocabulary = args.logits.width;
  const int64_t spans = (vocabulary + kSpan - 1) / kSpan;
  const int64_t tops_per_span = args.tail == -kTopMean ? kTopLogits : 0;
  std::vector<SpanStats> stats(args.batch * spans);
  std::vector<float> tops(stats.size() * tops_per_span);
  std::vector<int64_t> firsts(args.first_choices || args.scores.data ? stats.size() : 0);

  // A row has one task for each span, and one more for its states.
  const auto run_task = [&](int64_t task) {
    const int64_t row = task / (spans + 1), span = task % (spans + 1), at = row * spans + span;
    if (span < spans) {
      stats[at] = kernel.reduce_logits(element(args.logits, row, span * kSpan), args.logits.dtype,
                                       std::min(kSpan, vocabulary - span * kSpan),
                                       tops_per_span ? &tops[at * kTopLogits] : nullptr,
                                       firsts.empty() ? nullptr : &firsts[at]);
    } else {
      write_state_readings(args, kernel, row, args.out + row * args.out_width);
    }
  };
  const int64_t tasks = args.batch * (spans + 1);
  // All of torch's threads or one: libgomp ends the threads that a smaller team leaves out.
  if (start_team && threads > 1 && args.batch * vocabulary >= 2 * kLogitsPerThread) {
    run_in_team(tasks, threads, run_task);
  } else {
    for (int64_t task = 0; task < tasks; ++task) run_task(task);
  }

  for (int64_t row = 0; row < args.batch; ++row) {
    float *out = args.out + row * args.out_width, *end = out + args.out_width;
    write_logit_readings(&stats[row * spans], spans, out);
    if (tops_per_span) {
      end[kTopMean] = std::isnan(out[kEntropy])
                          ? kNan
                          : top_mean(&tops[row * spans * kTopLogits], spans * kTopLogits);
    }
    int64_t first = 0;
    if (!firsts.empty() && !std::isnan(out[kLogitMax])) {
      first = first_choice(&stats[row * spans], &firsts[row * spans], spans);
    }
    if (args.first_choices) args.first_choices[row] = first;
    if (args.tail) finish_row(args, kernel, row, first);
  }
}

}  // namespace ulens::cpu
