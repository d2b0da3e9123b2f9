// The readout's arguments and result, on raw pointers. entry.h checks them before the call.
#pragma once

#include <cstdint>

namespace ulens {

enum class DType : int64_t { kFloat32, kBFloat16, kFloat16 };

constexpr int kMaxDirections = 32;
constexpr int kMaxSpaces = 8;
constexpr int kTopLogits = 20;

// A row of the result holds these, the alignments of each space in turn, and then a tail. The cone
// is that of the first space. ulens_fast/ops/arguments.py has the same.
enum Column : int { kEntropy, kLogSumExp, kLogitMax, kLogitSum, kLogitCount, kCone, kAlignment };

// Counted from the end of a row. A tail has none of these, the last two, or all three.
enum TailColumn : int {
  kTopMean = -3,     // of the kTopLogits largest logits, less any -inf; NaN where the entropy is
  kTokenLogit = -2,  // NaN with no token, or for an id that is outside the row
  kOverrides = -1,   // the `bits` if the scores overrode the model, or else 0
};

// Rows of `width` adjacent elements, `stride` elements apart.
struct Rows {
  const void* data;
  DType dtype;
  int64_t width;
  int64_t stride;
};

// A signed integer of 4 or 8 `bytes` for each row, `stride` elements apart. `data` may be null.
struct Indices {
  const void* data;
  int64_t bytes;
  int64_t stride;
};

struct Space {
  Rows states;         // [state_rows, D]; D and the dtype may differ between spaces
  const float* basis;  // [D, K], contiguous
  int64_t directions;  // K
};

struct ReadoutArgs {
  int64_t batch;
  Rows logits;     // [batch, V]
  Indices tokens;  // the id that was chosen from each row of logits
  Indices places;  // the row of the states behind each; one outside them gives NaN readings
  int64_t state_rows;
  float* out;  // [batch, out_width], contiguous
  int64_t out_width;
  int64_t tail;  // 0, 2 or 3 columns
  // What follows may be null. A row's first choice is the lowest id of its largest logit, or 0 if
  // it has a NaN or +inf.
  int64_t* first_choices;  // [batch], contiguous
  Rows scores;             // [batch, V]: the logits as they were when the tokens were chosen
  Rows temperatures;       // [batch, 1], if those were still to be divided by them
  int64_t bits;
  // The rows and first choices are those of an earlier call, and there are no spaces. Only the
  // tokens' logits are written, and with scores the overrides.
  int64_t only_tail;
  int64_t space_count;
  Space spaces[kMaxSpaces];
};

}  // namespace ulens
