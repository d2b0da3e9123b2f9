// The last two columns of a row, which every C++ kernel writes in this way.
#pragma once

#include <cmath>

#include "readout.h"

#ifdef __CUDACC__
#define ULENS_IN_KERNEL __device__ __forceinline__
#else
#define ULENS_IN_KERNEL inline
#endif

namespace ulens {

// Writes the chosen token's logit, and whether the processing overrode the model. `lifted`, in
// ulens_fast/ops/reference.py, explains the rule. `first` is the id of the `largest` logit, and is
// needed only with scores. `value(rows, row, column)` reads one element.
template <class Value>
ULENS_IN_KERNEL void write_tail(const ReadoutArgs& args, int64_t row, int64_t token, int64_t first,
                                float largest, Value value) {
  constexpr float kLn2 = 0.693147180559945309f;
  const auto in_row = [&](int64_t id) { return id >= 0 && id < args.logits.width; };
  float* end = args.out + (row + 1) * args.out_width;
  const float logit = in_row(token) ? value(args.logits, row, token) : NAN;
  end[kTokenLogit] = logit;
  if (!args.only_tail) end[kOverrides] = 0;
  if (!args.scores.data) return;

  const float shortfall = logit - largest;
  bool lifted = false;
  if (shortfall < 0 && in_row(first)) {
    float gap = value(args.scores, row, token) - value(args.scores, row, first);
    if (args.temperatures.data) gap /= value(args.temperatures, row, 0);
    lifted = !(gap < fminf(shortfall + kLn2, 0));
  }
  end[kOverrides] = lifted ? static_cast<float>(args.bits) : 0;
}

}  // namespace ulens
