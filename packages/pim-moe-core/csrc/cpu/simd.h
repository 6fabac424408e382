// Vectors of the width that this file is compiled for.
//
// Everything under cpu/ has internal linkage and uses no inline function of the standard library:
// the linker could otherwise hand an AVX-512 copy to a CPU that lacks it.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define PIM_INLINE inline __attribute__((always_inline))
#define PIM_UNROLL _Pragma("GCC unroll 16")

namespace pim {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

PIM_INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
PIM_INLINE int64_t round_up(int64_t n, int64_t step) { return (n + step - 1) / step * step; }

template <class V = Vec>
PIM_INLINE V load(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
PIM_INLINE void store(void* to, V value) {
  std::memcpy(to, &value, sizeof value);
}

// Through integers, because a word may hold two bf16 values, whose bits no arithmetic may touch.
PIM_INLINE Vec broadcast(const float* word) { return (Vec)(Bits{} | load<uint32_t>(word)); }
PIM_INLINE Vec splat(float value) { return broadcast(&value); }

// The lanes of b count from kLanes.
template <int... Lane>
PIM_INLINE Vec shuffle(Vec a, Vec b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Lane...);
#else
  return __builtin_shuffle(a, b, Ints{Lane...});
#endif
}

// One of the two results of swapping a's odd runs of `Run` lanes with b's even ones.
template <int Run, bool Second, int... I>
PIM_INLINE Vec swap_runs(Vec a, Vec b, std::integer_sequence<int, I...>) {
  return shuffle<((I & Run ? kLanes + I - Run : I) + Second * Run)...>(a, b);
}

template <int Run>
PIM_INLINE void swap_runs(Vec& a, Vec& b) {
  constexpr std::make_integer_sequence<int, kLanes> lanes;
  const Vec first = swap_runs<Run, false>(a, b, lanes);
  b = swap_runs<Run, true>(a, b, lanes);
  a = first;
}

template <int Run = 1>
PIM_INLINE void transpose(Vec (&square)[kLanes]) {
  PIM_UNROLL
  for (int i = 0; i < kLanes; ++i)
    if (!(i & Run)) swap_runs<Run>(square[i], square[i + Run]);
  if constexpr (2 * Run < kLanes) transpose<2 * Run>(square);
}

template <int Run>
PIM_INLINE Vec fold(Vec a, Vec b) {
  swap_runs<Run>(a, b);
  return a + b;
}

// Stores the sums of the lanes of a, b, c and d.
PIM_INLINE void store_sums(float* out, Vec a, Vec b, Vec c, Vec d) {
  Vec sums = fold<2>(fold<1>(a, b), fold<1>(c, d));
  if constexpr (kLanes > 4) sums = fold<4 % kLanes>(sums, sums);
  if constexpr (kLanes > 8) sums = fold<8 % kLanes>(sums, sums);
  std::memcpy(out, &sums, 4 * sizeof(float));
}

PIM_INLINE float sum_lanes(Vec value) {
  float sums[4];
  store_sums(sums, value, value, value, value);
  return sums[0];
}

PIM_INLINE Ints lane_numbers() {
  Ints lanes;
  for (int i = 0; i < kLanes; ++i) lanes[i] = i;
  return lanes;
}

// Zeros in all but the first `count` lanes.
PIM_INLINE Vec first_lanes(Vec value, int count) { return (Vec)((Ints)value & (lane_numbers() < count)); }

// e^t for t within 87 of zero, to a few units in the last place.
PIM_INLINE Vec exponential(Vec t) {
  const Vec rounder = splat(0x1.8p23f);
  // e^t = 2^n e^r, with ln 2 in two parts so that r keeps its low bits.
  const Vec shifted = t * 1.44269504f + rounder, n = shifted - rounder;
  const Vec r = t - n * 0.693359375f + n * 2.12194440e-4f;
  Vec series = splat(1.f / 720) + r * (1.f / 5040);
  series = (((series * r + 1.f / 120) * r + 1.f / 24) * r + 1.f / 6) * r + 0.5f;
  series = (series * r + 1.f) * r + 1.f;
  return series * (Vec)(((Bits)shifted + 127) << 23);
}

// factor / (1 + e^-x)
PIM_INLINE Vec times_sigmoid(Vec factor, Vec x) {
  const Vec limit = splat(87.f);
  Vec t = -x;
  t = t > limit ? limit : t;
  t = t < -limit ? -limit : t;
  return x < -limit ? factor * 0.f : factor / (exponential(t) + 1.f);
}

}  // namespace
}  // namespace pim
