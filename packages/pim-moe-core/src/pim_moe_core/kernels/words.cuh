// The formats of blocks.cuh and grids.cuh on a GPU, where a word is a plain integer. PIM_FORMAT names one of them.
#pragma once

#include <fng/rows.cuh>

using namespace fng;

#define PIM_INLINE __device__ inline
#define PIM_UNROLL _Pragma("unroll")

using Bits = unsigned;
using Vec = float;

struct Quad {
  Bits at[4];
};

PIM_INLINE Vec half(Bits bits) { return half_to_float(bits & 0xFFFF); }
PIM_INLINE Vec as_float(Bits bits) { return __uint_as_float(bits); }
PIM_INLINE Vec to_float(Bits bits) { return int(bits); }
PIM_INLINE Bits byte_of(Bits bits, int number) { return bits >> 8 * number & 255; }
PIM_INLINE Bits byte_at_top(Bits word, int number) { return word << (24 - 8 * number) & 0xFF000000; }
PIM_INLINE Bits every_byte(Bits word, int number) { return __byte_perm(word, 0, 0x1111 * number); }
PIM_INLINE Bits times(Bits bits, Bits factor) { return bits * factor; }

template <int Count, int Entries, int Weights>
struct Patterns {
  const Bits* grid;
  Bits found[Count];

  __device__ explicit Patterns(const Bits* table) : grid(table) {}
  __device__ void ask(int i, Bits index) { found[i] = grid[index]; }
  __device__ Bits operator[](int i) const { return found[i]; }
};

// A byte permutation chooses among 8, so each half of the table is looked up, and the top bit picks the half.
PIM_INLINE Bits levels(Bits nibbles, Bits a, Bits b, Bits c, Bits d) {
  const Bits four = __byte_perm(nibbles | nibbles >> 4, 0, 0x4420), low = four & 0x7777;
  return __byte_perm(__byte_perm(a, b, low), __byte_perm(c, d, low), (four >> 1 & 0x4444) | 0x3210);
}

#include "blocks.cuh"
#include "grids.cuh"
