// A float vector as wide as the instruction set being compiled for, and what the kernel does to it.
//
// Everything here has internal linkage, and no inline function of the standard library is used:
// the linker would keep one copy of it, perhaps the AVX-512 one, for all instruction sets.
#pragma once

#include <cstdint>

#if defined(__SSE2__)
#include <immintrin.h>
#endif

namespace ulens::cpu {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Integers = int32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

constexpr int64_t kStep = 8 * kLanes;  // logits in one turn of the inner loop
constexpr float kInfinity = __builtin_inff();
constexpr float kLog2E = 1.44269504088896341f;

template <class V>
inline V read(const void* from) {
  V value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

inline Vec splat(float value) { return value - Vec{}; }

// Gives b where either is NaN, as x86 does.
inline Vec max(Vec a, Vec b) {
#if defined(__AVX512F__)
  return _mm512_max_ps(a, b);
#elif defined(__AVX2__)
  return _mm256_max_ps(a, b);
#elif defined(__SSE2__)
  return _mm_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}

// A bit for each lane in which a > b.
inline uint64_t greater(Vec a, Vec b) {
#if defined(__AVX512F__)
  return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((Vec)(a > b));
#else
  uint64_t bits = 0;
  for (int lane = 0; lane < kLanes; ++lane) bits |= uint64_t{a[lane] > b[lane]} << lane;
  return bits;
#endif
}

// Joins the lanes in pairs, so that few steps wait for each other.
template <class Join>
inline float join_lanes(Vec v, Join join) {
  float lanes[kLanes];
  __builtin_memcpy(lanes, &v, sizeof v);
  for (int half = kLanes / 2; half > 0; half /= 2) {
    for (int lane = 0; lane < half; ++lane) lanes[lane] = join(lanes[lane], lanes[lane + half]);
  }
  return lanes[0];
}

inline float max_of_lanes(Vec v) {
#if defined(__AVX512F__)
  return _mm512_reduce_max_ps(v);
#else
  return join_lanes(v, [](float a, float b) { return a > b ? a : b; });
#endif
}

inline float sum_of_lanes(Vec v) {
#if defined(__AVX512F__)
  return _mm512_reduce_add_ps(v);
#else
  return join_lanes(v, [](float a, float b) { return a + b; });
#endif
}

// 2^t for finite t up to 127, with a relative error below 4e-6. Both polynomials are minimax fits
// that give exactly 1 at 0.
inline Vec exp2(Vec t) {
#if defined(__AVX512F__)
  const Vec f = _mm512_reduce_ps(t, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);  // t - floor(t)
  const Vec p =
      (((0.0134267947f * f + 0.052242297f) * f + 0.241280288f) * f + 0.693044834f) * f + 1.0f;
  return _mm512_scalef_ps(p, t);
#else
  // Adding this rounds t to an integer n and leaves n + 127 in the low bits.
  constexpr float kShifter = 0x1.8p23f + 127;
  t = max(t, splat(-127));  // where 2^n below is 0
  const Vec shifted = t + kShifter;
  const Vec f = t - (shifted - kShifter);
  const Vec p =
      (((0.00958286207f * f + 0.0559064633f) * f + 0.240240987f) * f + 0.693124189f) * f + 1.0f;
  return p * (Vec)((Bits)shifted << 23);
#endif
}

struct Power {
  Vec t, e;
};

// For finite logits x that are not far above a pivot, with u = (x - pivot) * log2(e) + excess():
// t = (u - kDepth) * kUnit, and e = 2^u / kScale. Down to u = -66, e has a relative error of 7e-6,
// or 3e-5 with no fused multiply-add. Below that it is too small, and in the end 0.
//
// Without AVX-512's instructions for it, this is a third less work than exp2. As an integer, t is
// in fixed point, and two masks make floats of it: a power of two, and the rest g in [2, 4). There,
// the best quartic for 2^(g / 2) has next to no cubic term, and takes three multiply-adds as a
// square plus a line. No clamp is needed, since a t below -2^31 converts to -2^31.
class QuickPowers {
  static constexpr bool kFixedPoint = kLanes < 16;
  const float pivot_, offset_;

 public:
  static constexpr float kUnit = kFixedPoint ? 0x1p23f : 1;
  static constexpr float kDepth = kFixedPoint ? 62 : 0;  // so that t < 0, and t * e is in range
  static constexpr double kScale = kFixedPoint ? 0.0263716693 * 0x1p-72 : 1;

  explicit QuickPowers(float pivot) : pivot_(pivot), offset_(-(pivot * kLog2E + kDepth) * kUnit) {}

  // What rounding has left in the offset.
  double excess() const { return static_cast<double>(pivot_) * kLog2E + offset_ / kUnit + kDepth; }

  Power operator()(Vec x) const {
    const Vec t = x * (kLog2E * kUnit) + offset_;
    if (!kFixedPoint) return {t, exp2(t)};
    const Bits fixed = (Bits) __builtin_convertvector(t, Integers);
    const Vec g = (Vec)(fixed & 0x407fffff), root = g * g + 24.5462599f;
    return {t, (root * root + (g * 192.154201f + 14.2218099f)) * (Vec)(fixed & 0x7f800000)};
  }
};

// Two vectors of logits.
struct Pair {
  Vec a, b;
};

// Each format reads one vector in order, or two in whichever order is cheapest.
struct Float32 {
  using Element = float;
  static constexpr Element kMinusInfinity = -kInfinity;
  static Vec load(const Element* from) { return read<Vec>(from); }
  static Pair load_pair(const Element* from) { return {load(from), load(from + kLanes)}; }
};

inline Bits widen(const uint16_t* from) {
  return __builtin_convertvector(read<Halves>(from), Bits);
}

struct BFloat16 {
  using Element = uint16_t;
  static constexpr Element kMinusInfinity = 0xff80;
  static Vec load(const Element* from) { return (Vec)(widen(from) << 16); }
  static Pair load_pair(const Element* from) {
    const Bits both = read<Bits>(from);
    return {(Vec)(both << 16), (Vec)(both & 0xffff0000u)};
  }
};

struct Float16 {
  using Element = uint16_t;
  static constexpr Element kMinusInfinity = 0xfc00;
  static Vec load(const Element* from) {
#if defined(__AVX512F__)
    return _mm512_cvtph_ps(read<__m256i>(from));
#elif defined(__F16C__) && defined(__AVX2__)
    return _mm256_cvtph_ps(read<__m128i>(from));
#else
    const Bits half = widen(from);
    const Bits magnitude = half & 0x7fff;
    const Bits rebiased = (magnitude << 13) + (112 << 23);
    // Zero and denormals: supply the leading 1 that they lack, then take it off as a float.
    const Bits small = (Bits)((Vec)(rebiased + (1 << 23)) - 0x1p-14f);
    const Bits special = rebiased + (112 << 23);
    const Bits value = magnitude < 0x0400 ? small : magnitude >= 0x7c00 ? special : rebiased;
    return (Vec)(value | (half & 0x8000) << 16);
#endif
  }
  static Pair load_pair(const Element* from) { return {load(from), load(from + kLanes)}; }
};

// The elements from `start`, with `padding` past the end of the row.
template <class Format, class Element = typename Format::Element>
inline Vec load_within(const Element* row, int64_t start, int64_t width,
                       typename Format::Element padding) {
  if (start + kLanes <= width) return Format::load(row + start);
  Element padded[kLanes];
  for (int i = 0; i < kLanes; ++i) padded[i] = start + i < width ? row[start + i] : padding;
  return Format::load(padded);
}

// On x86 each denormal operand or result costs about a hundred cycles unless it is taken for zero.
class FlushUnderflow {
#if defined(__SSE2__)
 public:
  FlushUnderflow() { _mm_setcsr(saved_ | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON); }
  ~FlushUnderflow() { _mm_setcsr(saved_); }

 private:
  const unsigned saved_ = _mm_getcsr();
#endif
};

}  // namespace
}  // namespace ulens::cpu
