// The readout's arguments and result, on raw pointers. Python checks them before the call.
//
// Every field is 64 bits wide, so that ulens_fast/ops/kernels.py can write them as a list of words.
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
  kForced = -1,      // 0, for the engine to change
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
  int64_t space_count;
  Space spaces[kMaxSpaces];
};

static_assert(sizeof(ReadoutArgs) == 8 * (16 + 6 * kMaxSpaces));

}  // namespace ulens
