// A `Unit` of dots.cuh in the rows' 16-bit dtype, two weights to a word, as the tensor cores take them.
// Each weight is rounded once, so it has the value that `dequantize` gives it.
#pragma once

#include <fng/tensor_cores.cuh>

#include "dots.cuh"

namespace {

// `to_halves` gives so many weights, from `kFirst` on.
constexpr int kTaken = kUnit < 32 ? kUnit : 32;

#if defined(PIM_FORMAT)

template <class, class>
constexpr bool kSame = false;
template <class Type>
constexpr bool kSame<Type, Type> = true;
// These formats' codes and scales are exact in bfloat16, so two weights at a time are worked out in that.
constexpr bool kInPairs = kSame<Element, bfloat16> && (kSame<Format, formats::int4> || kSame<Format, formats::mxfp4>);

__device__ Bits twice(float exact) { return __byte_perm(__float_as_uint(exact), 0, 0x3232); }

// A long unit is unpacked whole, and the compiler drops the work for the weights that are not taken.
template <int kFirst>
struct Rounder {
  Bits* out;
  float scales[Format::kPiece / Format::kGroup], mins[Format::kPiece / Format::kGroup];

  __device__ void scale(int group, float factor, float min = 0) { scales[group] = factor, mins[group] = min; }

  __device__ float weight(int group, Bits four, int i) const {
    const float scaled = code_of(four, i) * scales[group];
    return Format::kZero ? scaled : scaled - mins[group];
  }

  __device__ Bits pair(int group, Bits four, int i) const {
    if (!kInPairs) return two_halves(Element{}, weight(group, four, i), weight(group, four, i + 1));
    const Bits raised = __byte_perm(four, 0x43, i ? 0x4342 : 0x4140);  // 128 + each code
    const Bits codes = fma_of_pairs(raised, twice(1), twice(-128 - Format::kZero));
    return fma_of_pairs(codes, twice(scales[group]), twice(-0.0f));
  }

  __device__ void codes(int index, Bits four) {
    if (4 * index < kFirst || 4 * index >= kFirst + kTaken) return;
    PIM_UNROLL
    for (int i = 0; i < 4; i += 2) out[(4 * index + i - kFirst) / 2] = pair(4 * index / Format::kGroup, four, i);
  }
};

template <int kFirst>
__device__ void to_halves(Bits* out, const Unit& unit) {
  Rounder<kFirst> rounder{out, {}, {}};
  Format::unpack(unit, rounder, unit.piece);
}

#elif defined(PIM_FP8)

template <int>
__device__ void to_halves(Bits* out, const Unit& unit) {
  PIM_UNROLL
  for (int i = 0; i < kUnit; i += 2) {
    const Bits four = unit.codes.at[i / 4];
    out[i / 2] = two_halves(Element{}, e4m3(four, i % 4) * unit.scale, e4m3(four, i % 4 + 1) * unit.scale);
  }
}

#else

template <int>
__device__ void to_halves(Bits* out, const Unit& unit) {
  PIM_UNROLL
  for (int i = 0; i < 4; ++i) out[i] = unit.weights.at[i];
}

#endif

}  // namespace
