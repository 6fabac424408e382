// The formats of the usual files, as few_rows.h reads them: a span of 256 weights from each of two rows of the matrix,
// with one run of 32 in each lane.
#pragma once

#include "unpack.h"

namespace pim {
namespace {

// It is made from the spans' addresses. `codes(i)` are the weights 4i to 4i + 3 of each run. `scales(group)`, and
// without a kZero `mins(group)`, are those of each run's only group, or of its first or second.
template <class F>
struct Spans;

#if defined(__AVX512VNNI__)
constexpr Bits kRun{0, 1, 2, 3, 4, 5, 6, 7, 0, 1, 2, 3, 4, 5, 6, 7};
constexpr Bits kIsSecond{0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1};

// The words of b count from 16.
PIM_INLINE Bits pick(Bits a, Bits b, Bits words) {
  return (Bits)PIM_X86(permutex2var_epi32, (Native)a, (Native)words, (Native)b);
}
PIM_INLINE Bits pick(const uint8_t* at, int apart, Bits words) {
  return pick(load<Bits>(at), load<Bits>(at + apart), words);
}

// Each lane takes from its own row's vector.
PIM_INLINE Bits pick_own(Bits first, Bits second, Bits words) { return pick(first, second, 16 * kIsSecond + words); }

// To the left.
PIM_INLINE Bits rotated(Bits words, Bits by) {
  return (Bits)PIM_X86(maskz_rolv_epi32, 0xFFFF, (Native)words, (Native)by);
}

PIM_INLINE Vec half_at(Bits sixteens, int byte) { return half(pick_bytes(sixteens, Bits{} + (0x100 + 0x101 * byte))); }

struct Pair {
  const uint8_t *first, *second;

  PIM_INLINE Pair operator+(int64_t bytes) const { return {first + bytes, second + bytes}; }

  // Of a row's 64 bytes.
  PIM_INLINE Bits words(Bits which) const { return pick_own(load<Bits>(first), load<Bits>(second), which); }

  // Word i of one of a row's four chunks of 32 bytes. Four words share the first step.
  PIM_INLINE Bits word_of_chunks(int i, Bits chunks) const {
    const Bits four = kRun % 4 * 8 + kRun / 4 + 2 * kIsSecond + i / 4 * 4;
    return pick_own(pick(first, 64, four), pick(second, 64, four), chunks + i % 4 * 4);
  }

  // 16 bytes for each four lanes. A row's later lanes get those that lie `apart` from its first.
  PIM_INLINE Bits sixteens(int apart = 0) const {
    __m512i words = _mm512_maskz_broadcast_i32x4(0xFFFF, load<__m128i>(first));
    if (apart) words = _mm512_mask_broadcast_i32x4(words, 0x00F0, load<__m128i>(first + apart));
    words = _mm512_mask_broadcast_i32x4(words, 0xFF00, load<__m128i>(second));
    return (Bits)(apart ? _mm512_mask_broadcast_i32x4(words, 0xF000, load<__m128i>(second + apart)) : words);
  }

  // The first four words of each of a row's 8 blocks.
  PIM_INLINE Quad quad(int bytes) const {
    Quad blocks;
    PIM_UNROLL
    for (int i = 0; i < 4; ++i) blocks.at[i] = (*this + i * bytes).sixteens(4 * bytes);
    return transposed(blocks);
  }

  // What starts each of those blocks, of which a vector reaches two or four.
  PIM_INLINE Bits heads(int bytes) const {
    const int reach = bytes <= 20 ? 4 : 2;
    const Bits offsets = kRun % reach * bytes, which = kRun / reach % 2 * 16 + offsets / 4;
    const auto of = [&](const uint8_t* row) __attribute__((always_inline)) {
      const Bits early = pick(row, reach * bytes, which);
      return reach == 4 ? early : kRun < 4 ? early : pick(row + 4 * bytes, 2 * bytes, which);
    };
    return (kIsSecond ? of(second) : of(first)) >> offsets % 4 * 8;
  }
};

template <class Scale, class Levels, int Zero, int Most>
struct Spans<FourBits<Scale, Levels, Zero, Most>> {
  static constexpr int kBytes = Scale::kBytes + 16;
  Pair at;

  // With blocks of 18 bytes, a vector just reaches two words of each of four.
  static PIM_INLINE Bits two_words(const uint8_t* row) {
    const Bits shorts = kRun / 4 * 32 + kRun % 4 * 9 + 1 + 2 * kIsSecond;
    return (Bits)PIM_X86(permutex2var_epi16, load<Native>(row), (Native)(shorts | (shorts + 1) << 16),
                         load<Native>(row + 4 * kBytes));
  }

  PIM_INLINE Bits codes(int i) const {
    const Pair from = at + i % 4 / 2 * 8;
    const Bits bytes = kBytes == 18 ? pick_own(two_words(from.first), two_words(from.second), kRun + i % 2 * 8)
                                    : (at + Scale::kBytes).quad(kBytes).at[i % 4];
    return Levels::of(of_bytes(bytes, i / 4 * 4, 4));
  }
  PIM_INLINE Vec scales(int) const { return Scale::of(at.heads(kBytes)); }
};

template <class Scale>
struct Spans<EightBits<Scale>> {
  static constexpr int kBytes = Scale::kBytes + 32;
  Pair at;

  PIM_INLINE Bits codes(int i) const { return (at + Scale::kBytes + i / 4 * 16).quad(kBytes).at[i % 4] ^ kOnes << 7; }
  PIM_INLINE Vec scales(int) const { return Scale::of(at.heads(kBytes)); }
};

template <>
struct Spans<IQ4_XS> {
  Pair at;

  PIM_INLINE Bits codes(int i) const {
    const Bits two = 4 * kRun + kIsSecond + i % 4 / 2 * 2;
    const Bits bytes = pick_own(pick(at.first + 8, 64, two), pick(at.second + 8, 64, two), kRun + i % 2 * 8);
    return Uneven::of(of_bytes(bytes, i / 4 * 4, 4));
  }

  PIM_INLINE Vec scales(int) const {
    const Bits head = at.words(Bits{}), lows = at.words(Bits{} + 1);
    return half(head) * to_float(((lows >> 4 * kRun & 15) | (head >> (12 + 2 * kRun) & 48)) - 32);
  }
};

// Q4_K's high nibbles stay where they are, for a sixteenth of the scale.
template <int Width>
struct Spans<WithMins<Width>> {
  static constexpr Bits kShifts = kRun % 2 * 4;
  Pair at;

  PIM_INLINE Bits codes(int i) const {
    const Bits bytes = (at + (WithMins<Width>::kBytes - 128)).word_of_chunks(i, kRun / 2);
    if constexpr (Width == 4) return bytes & (kOnes * 15 << kShifts);
    return (bytes >> kShifts & kOnes * 15) | (rotated(at.words(Bits{} + (4 + i)), 4 - kRun) & kOnes * 16);
  }

  PIM_INLINE Vec factors(int is_min) const {
    const Bits head = at.sixteens(), is_late = kRun / 4, own = 4 + 4 * is_min + kRun % 4;
    const Bits low = pick_bytes(head, is_late ? 8 + kRun : own) >> 4 * is_min * is_late;
    return half_at(head, 2 * is_min) * to_float((low & 15) | (pick_bytes(head, own) >> 2 * is_late & 48));
  }

  PIM_INLINE Vec scales(int) const { return Width == 4 ? factors(0) * as_float((127 - kShifts) << 23) : factors(0); }
  PIM_INLINE Vec mins(int) const { return factors(1); }
};

template <int Pieces>
struct Spans<Q6_K<Pieces>> {
  Pair at;

  PIM_INLINE Bits codes(int i) const {
    const Bits low = at.word_of_chunks(i, kRun / 4 * 2 + kRun % 2) >> kRun % 4 / 2 * 4;
    return (low & kOnes * 15) | (rotated((at + 128).words(kRun / 4 * 8 + i), 4 - kRun % 4 * 2) & kOnes * 48);
  }

  PIM_INLINE Vec scales(int group) const {
    const Bits at_top = pick_bytes((at + 192).sixteens(), (2 * kRun + group) << 24 | 0x808080);
    return half_at((at + 194).sixteens(), 14) * 0x1p-24f * to_float(at_top);
  }
};

// Each pair of bits stays where it is, and the scale makes up for that.
template <>
struct Spans<Q2_K> {
  static constexpr Bits kShifts = kRun % 4 * 2;
  Pair at;

  PIM_INLINE Bits codes(int i) const { return (at + 16).words(kRun / 4 * 8 + i) & (kOnes * 3 << kShifts); }

  PIM_INLINE Vec factors(int group, int is_min, Bits shifts) const {
    const Vec unit = half_at((at + 68).sixteens(), 12 + 2 * is_min) * as_float((127 - shifts) << 23);
    return unit * to_float(pick_bytes(at.sixteens(), 2 * kRun + group) & 15 << 4 * is_min);
  }

  PIM_INLINE Vec scales(int group) const { return factors(group, 0, kShifts); }
  PIM_INLINE Vec mins(int group) const { return factors(group, 1, Bits{} + 4); }
};
#endif

}  // namespace
}  // namespace pim
