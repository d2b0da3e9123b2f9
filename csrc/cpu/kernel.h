// The inner loops. kernel.cpp is compiled once for each instruction set.
#pragma once

#include "../readout.h"

namespace ulens::cpu {

// Rows are cut into spans so that a single row can use several threads.
constexpr int64_t kSpan = 32768;

// Sums over a span of logits x, leaving out those that are -inf. Spans merge by rescaling.
struct SpanStats {
  double max;       // -inf if every logit is; NaN if any is NaN or +inf
  double pivot;     // a logit at or a little below max
  double mass;      // sum of exp(x - pivot)
  double weighted;  // sum of exp(x - pivot) * (x - pivot)
  double sum;       // sum of x
  int64_t count;
};

struct Kernel {
  // Of up to kSpan logits. Unless `top` is null or a logit is invalid, it gets the kTopLogits
  // largest in no order, with -inf for any that are lacking. Likewise, `first` gets the lowest
  // index of the largest.
  SpanStats (*reduce_logits)(const void* logits, DType dtype, int64_t size, float* top,
                             int64_t* first);
  // Writes basis^T unit(hidden) to alignment[0 .. directions).
  void (*project)(const void* hidden, DType dtype, int64_t width, const float* basis,
                  int directions, double* alignment);
  float (*value)(const void* element, DType dtype);
};

extern const Kernel kernel_baseline, kernel_avx2, kernel_avx512;

}  // namespace ulens::cpu
