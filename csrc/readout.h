// The readout's arguments and result, on raw pointers. Python checks them before the call.
#pragma once

#include <cstdint>

namespace ulens {

enum class DType : int { kFloat32, kBFloat16, kFloat16 };

constexpr int kMaxDirections = 32;

// A row of the result holds these, then the K alignments. ulens_fast/ops/result.py has the same.
enum Column : int { kEntropy, kLogSumExp, kLogitMax, kLogitSum, kLogitCount, kCone, kAlignment };

// Rows of `width` adjacent elements, `stride` elements apart.
struct Rows {
  const void* data;
  DType dtype;
  int64_t width;
  int64_t stride;
};

struct ReadoutArgs {
  int64_t batch;
  Rows logits;         // [batch, V]
  Rows hidden;         // [batch, D]
  const float* basis;  // [D, K], contiguous
  int directions;      // K
  float* out;          // [batch, kAlignment + K], contiguous
};

}  // namespace ulens
