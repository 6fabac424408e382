// Packed weights as ordinary numbers, for the loops that multiply those.
#pragma once

#include "rowwise.h"
#include "unpack.h"

namespace pim {
namespace {

// The weights of a row that are expanded at once.
constexpr int kExpanded = 256;

PIM_INLINE Ints widen_bytes(const uint8_t* from) {
#if defined(__AVX512F__)
  return (Ints)_mm512_maskz_cvtepu8_epi32(0xFFFF, load<__m128i>(from));
#elif defined(__AVX2__)
  return (Ints)_mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from)));
#else
  return Ints{from[0], from[1], from[2], from[3]};
#endif
}

PIM_INLINE void fetch(const uint8_t* at, int bytes) {
  for (int line = 0; line < bytes; line += 64) __builtin_prefetch(at + line, 0, 2);
}

template <int Group, bool HasMin>
PIM_INLINE void scale_row(float* out, const uint8_t* codes, const Slab& slab, int lane, int zero, int from, int to) {
  for (int group = from / Group; group * Group < to; ++group) {
    const Vec scale = splat(slab.scales[group][lane]), min = HasMin ? splat(slab.mins[group][lane]) : Vec{};
    PIM_UNROLL
    for (int i = 0; i < Group; i += kLanes) {
      const int k = group * Group + i;
      // With a min the product is exact, so it does not matter whether the CPU fuses the two steps.
      const Ints code = widen_bytes(codes + k);
      store(out + k, HasMin ? to_float((Bits)code) * scale - min : to_float((Bits)(code - zero)) * scale);
    }
  }
}

void expand_integers(const Unpacker& format, Target target, Weights weights, int64_t depth, int64_t first,
                     int64_t count) {
  Slab slab;
  alignas(64) uint8_t codes[kLanes][kExpanded];
  alignas(64) float values[kExpanded];
  for (int row = 0; row < weights.columns; row += kLanes)
    for (int64_t k = first / kExpanded * kExpanded; k < first + count; k += kExpanded) {
      const int from = first > k ? first - k : 0, to = smaller(kExpanded, first + count - k);
      Lookahead idle{reinterpret_cast<const char*>(&slab)};  // a range of columns is fetched row by row, below
      format.fill(slab, weights, row, k, smaller(kExpanded, depth - k), idle);
      for (int word = from / 4 / kLanes * kLanes; word * 4 < to; word += kLanes) {
        Vec square[kLanes];
        PIM_UNROLL
        for (int i = 0; i < kLanes; ++i) square[i] = (Vec)slab.codes[word + i];
        transpose(square);
        PIM_UNROLL
        for (int i = 0; i < kLanes; ++i) store(codes[i] + 4 * word, square[i]);
      }
      const void* next = row + kLanes < weights.columns
                             ? static_cast<const char*>(weights.at) + (row + kLanes) * weights.stride
                             : weights.next;
      const auto* ahead = static_cast<const uint8_t*>(next) + k / format.weights * format.bytes;
      for (int lane = 0; lane < smaller(kLanes, weights.columns - row); ++lane) {
        fetch(ahead + lane * weights.stride, kExpanded / format.weights * format.bytes);
        const auto scale = format.group == 32 ? format.zero ? scale_row<32, false> : scale_row<32, true>
                           : format.zero      ? scale_row<16, false>
                                              : scale_row<16, true>;
        scale(values, codes[lane], slab, lane, format.zero, from, to);
        target.put(row + lane, k + from - first, values + from, to - from);
      }
    }
}

// One half of a joined matrix may be in an ordinary dtype.
template <class F>
void expand_floats(Target target, Weights weights, int64_t, int64_t first, int64_t count) {
  alignas(64) float values[kExpanded];
  for (int row = 0; row < weights.columns; ++row)
    for (int64_t k = 0; k < count; k += kExpanded) {
      const int some = smaller(kExpanded, count - k);
      const char* from = static_cast<const char*>(weights.at) + row * weights.stride;
      widen<F>(values, from + (first + k) * sizeof(typename F::Element), some);
      target.put(row, k, values, some);
    }
}

}  // namespace
}  // namespace pim
