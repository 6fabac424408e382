// From the blocks of an integer format to a slab, which is the same for all formats and has one row of the matrix in
// each lane. The blocks' words are transposed as they are read, so that a format needs no code for any one CPU.
#pragma once

#include "../kernels.h"
#include "formats.h"

namespace pim {
namespace {

using Bytes = uint8_t __attribute__((vector_size(4 * kLanes)));

struct Quad {
  Bits at[4];
};

PIM_INLINE Vec as_float(Bits bits) { return (Vec)bits; }
PIM_INLINE Vec to_float(Bits bits) { return __builtin_convertvector((Ints)bits, Vec); }

PIM_INLINE Vec half(Bits bits) {
  const Halves halves = __builtin_convertvector(bits, Halves);
  return Float16::words(reinterpret_cast<const uint16_t*>(&halves));
}

// GCC would turn the product into five shifts and sums.
PIM_INLINE Bits times(Bits bits, uint32_t factor) {
  asm("" : "+r"(factor));
  return bits * factor;
}

// Not by the CPU's own gather, which is slower on AMD, and on Intel since the fix for Downfall.
PIM_INLINE Bits look_up(const uint32_t* table, Bits index) {
#if defined(__AVX2__)
  const auto one = [&](uint32_t at) { return _mm256_broadcast_ss(reinterpret_cast<const float*>(table + at)); };
  const auto two = [&](uint32_t both) { return _mm256_blend_ps(one(both & 0xFFFF), one(both >> 16), 0xAA); };
  const auto four = [&](uint64_t all) { return _mm256_blend_ps(two(all), two(all >> 32), 0xCC); };
  __m256 eights[kLanes / 8];
  PIM_UNROLL
  for (int i = 0; i < kLanes / 8; ++i) {
    const auto wide = load<__m256i>(reinterpret_cast<const char*>(&index) + 32 * i);
    const __m256i narrow = _mm256_packus_epi32(wide, wide);
    eights[i] = _mm256_blend_ps(four(narrow[0]), four(narrow[2]), 0xF0);
  }
#if defined(__AVX512F__)
  return (Bits)_mm512_insertf32x8(_mm512_castps256_ps512(eights[0]), eights[1], 1);
#else
  return (Bits)eights[0];
#endif
#else
  return Bits{table[index[0]], table[index[1]], table[index[2]], table[index[3]]};
#endif
}

// 16 bytes from each of the addresses that lie `stride` apart.
PIM_INLINE Bits side_by_side(const uint8_t* at, [[maybe_unused]] int64_t stride) {
#if defined(__AVX512F__)
  __m512i words = _mm512_maskz_broadcast_i32x4(0xF, load<__m128i>(at));
  PIM_UNROLL
  for (int i = 1; i < 4; ++i) words = _mm512_mask_broadcast_i32x4(words, 0xF << 4 * i, load<__m128i>(at + i * stride));
  return (Bits)words;
#elif defined(__AVX2__)
  return (Bits)_mm256_set_m128i(load<__m128i>(at + stride), load<__m128i>(at));
#else
  return load<Bits>(at);
#endif
}

PIM_INLINE Bits levels(Bits nibbles, uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
  const uint32_t sixteen[] = {a, b, c, d};
  Bits table;
  for (int i = 0; i < kLanes; ++i) table[i] = sixteen[i % 4];
#if defined(__AVX512F__)
  return (Bits)_mm512_shuffle_epi8((__m512i)table, (__m512i)nibbles);
#elif defined(__AVX2__)
  return (Bits)_mm256_shuffle_epi8((__m256i)table, (__m256i)nibbles);
#else
  Bytes found;
  for (int i = 0; i < 16; ++i) found[i] = ((Bytes)table)[((Bytes)nibbles)[i]];
  return (Bits)found;
#endif
}

// Within each four lanes, the runs of `Run` lanes from the low or the high halves of a and b, in turn.
template <int Run, bool High, int... I>
PIM_INLINE Bits zip(Bits a, Bits b, std::integer_sequence<int, I...>) {
  return (Bits)shuffle<(I / 4 * 4 + 2 * High + (Run == 1 ? I % 4 / 2 : I % 2) + (I & Run ? kLanes : 0))...>((Vec)a,
                                                                                                            (Vec)b);
}

#include "../../src/pim_moe_core/kernels/blocks.cuh"

// One block of each of kLanes rows.
template <class F>
struct Blocks {
  const uint8_t* at;
  int64_t stride;
  const uint32_t* grid;

  PIM_INLINE Quad quad(int offset) const {
    constexpr std::make_integer_sequence<int, kLanes> lanes;
    Bits rows[4];
    PIM_UNROLL
    for (int i = 0; i < 4; ++i) rows[i] = side_by_side(at + offset + i * stride, 4 * stride);
    const Bits a = zip<1, false>(rows[0], rows[1], lanes), b = zip<1, false>(rows[2], rows[3], lanes);
    const Bits c = zip<1, true>(rows[0], rows[1], lanes), d = zip<1, true>(rows[2], rows[3], lanes);
    return {
        {zip<2, false>(a, b, lanes), zip<2, true>(a, b, lanes), zip<2, false>(c, d, lanes), zip<2, true>(c, d, lanes)}};
  }

  // It never reads past the block, which may be the last bytes of a mapping.
  PIM_INLINE Bits word(int offset) const { return offset < 12 ? quad(offset).at[0] : quad(offset - 12).at[3]; }
};

// Up to kDepth weights of kLanes rows. A weight is code * scale - offset.
struct Slab {
  static constexpr int kDepth = 256;
  Bits codes[kDepth / 4];
  Vec scales[kDepth / 16], offsets[kDepth / 16];
};

// With `Flip`, the codes' top bits are inverted, which makes signed bytes of those with a kZero of 128.
template <class F, bool Flip>
struct IntoSlab {
  Bits* words;
  Vec *scales, *offsets;

  PIM_INLINE void codes(int index, Bits four) { words[index] = Flip ? four ^ kOnes << 7 : four; }
  PIM_INLINE void scale(int group, Vec scale, Vec min) { scales[group] = scale, offsets[group] = min; }
  PIM_INLINE void scale(int group, Vec scale) {
    scales[group] = scale;
    if constexpr (!Flip) offsets[group] = scale * float(F::kZero);
  }
};

// Walks over the rows that come later. It must go on both while a slab is unpacked and while it is used, since a
// burst of requests would fill the queue and then leave the memory idle.
struct Lookahead {
  static constexpr int kRuns = 4;  // side by side, since one run alone is slower
  const char* at;
  int64_t apart;

  PIM_INLINE void step(int bytes) {
    for (int line = 0; line < bytes; line += 64) {
      PIM_UNROLL
      for (int run = 0; run < kRuns; ++run) __builtin_prefetch(at + line + run * apart, 0, 2);
    }
    at += bytes;
  }

  // For each block of kLanes rows, unpacking fetches half as many bytes.
  static constexpr int share_of(int block_bytes) { return block_bytes * kLanes / 2 / kRuns; }
};

template <class F, bool Flip>
void unpack(Slab& slab, const uint8_t* at, int64_t stride, int blocks, int64_t grid, Lookahead& lookahead) {
  Lookahead ahead = lookahead;
  constexpr int kGroups = F::kWeights / F::kGroup;
  for (int i = 0; i < (F::kWeights == Slab::kDepth ? 1 : blocks); ++i) {
    ahead.step(Lookahead::share_of(F::kBytes));
    IntoSlab<F, Flip> out{slab.codes + i * F::kWeights / 4, slab.scales + i * kGroups, slab.offsets + i * kGroups};
    F::unpack(Blocks<F>{at + i * F::kBytes, stride, reinterpret_cast<const uint32_t*>(grid)}, out);
  }
  lookahead = ahead;
}

// What the shared loops know of a format.
struct Unpacker {
  void (*unpack)(Slab&, const uint8_t* at, int64_t stride, int blocks, int64_t grid, Lookahead&);
  int weights, bytes, group, zero;
  bool flips;

  int slab_bytes() const { return Slab::kDepth / weights * bytes; }

  // The rows from `row` on, and `count` of their weights from `first` on, which is a multiple of Slab::kDepth.
  PIM_INLINE void fill(Slab& slab, const Weights& matrix, int row, int64_t first, int count, Lookahead& ahead) const {
    const int blocks = (count + weights - 1) / weights;
    const auto* at = static_cast<const uint8_t*>(matrix.at) + first / weights * bytes;
    if (row + kLanes <= matrix.columns)
      return unpack(slab, at + row * matrix.stride, matrix.stride, blocks, matrix.detail, ahead);
    // Spare lanes repeat the last row. Their results are never read.
    uint8_t copy[kLanes][kMostSlabBytes];
    for (int i = 0; i < kLanes; ++i)
      std::memcpy(copy[i], at + smaller(row + i, matrix.columns - 1) * matrix.stride, blocks * bytes);
    unpack(slab, copy[0], kMostSlabBytes, blocks, matrix.detail, ahead);
  }

  static constexpr int kMostSlabBytes = 288;
};

}  // namespace
}  // namespace pim
