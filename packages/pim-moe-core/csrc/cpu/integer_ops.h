// The x86 instructions that multiply small integers, at the width that this file is compiled for.
#pragma once

#include "simd.h"

#if defined(__AVX2__)
namespace pim {
namespace {

#if defined(__AVX512F__)
#define PIM_X86(name, ...) (Ints) _mm512_##name(__VA_ARGS__)
using Native = __m512i;
#else
#define PIM_X86(name, ...) (Ints) _mm256_##name(__VA_ARGS__)
using Native = __m256i;
#endif

// Of each four lanes' 16 bytes. 0x80 gives a zero.
PIM_INLINE Bits pick_bytes(Bits sixteens, Bits bytes) {
  return (Bits)PIM_X86(shuffle_epi8, (Native)sixteens, (Native)bytes);
}

// Adds the products of each lane's two 16-bit numbers.
PIM_INLINE Ints add_products(Ints sums, Ints a, Ints b) {
#if defined(__AVX512VNNI__)
  return PIM_X86(dpwssd_epi32, (Native)sums, (Native)a, (Native)b);
#else
  // Unsigned, since the codes of a row with a NaN may overflow. Its scale spoils the result anyway.
  return (Ints)((Bits)sums + (Bits)PIM_X86(madd_epi16, (Native)a, (Native)b));
#endif
}

// Or GCC would take all products first and add them later, with too few registers for that.
template <class V>
PIM_INLINE void keep_in_register([[maybe_unused]] V& value) {
#if !defined(PIM_EMULATED)
  asm volatile("" : "+v"(value));
#endif
}

// In every lane. Sizes are compared as integers, among which NaN is the largest. It then spoils a scale, as it must.
template <int Count>
PIM_INLINE __m256 largest_size(const float* values) {
  __m256i top = _mm256_setzero_si256();
  PIM_UNROLL
  for (int i = 0; i < Count; i += 8)
    top = _mm256_max_epi32(top, load<__m256i>(values + i) & _mm256_set1_epi32(INT32_MAX));
  top = _mm256_max_epi32(top, _mm256_permute2x128_si256(top, top, 1));
  top = _mm256_max_epi32(top, _mm256_shuffle_epi32(top, 0x4E));
  return (__m256)_mm256_max_epi32(top, _mm256_shuffle_epi32(top, 0xB1));
}

}  // namespace
}  // namespace pim
#endif
