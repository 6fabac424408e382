// The formats of the usual files, as few_rows.h reads them: 256 weights of each of two rows of the matrix, with one
// group of 32 in each lane.
#pragma once

#include "unpack.h"

namespace pim {
namespace {

// It is made from the two addresses. `codes(i)` are weights 4i to 4i + 3 of each group, and `scales` and perhaps
// `mins` take the addresses again, so that they need no registers until then.
template <class F>
struct Spans;

#if defined(__AVX512VNNI__)
constexpr std::make_integer_sequence<int, kLanes> kEveryLane;
constexpr Bits kGroupOfLane{0, 1, 2, 3, 4, 5, 6, 7, 0, 1, 2, 3, 4, 5, 6, 7};

struct Pair {
  const uint8_t *first, *second;

  PIM_INLINE Pair operator+(int64_t bytes) const { return {first + bytes, second + bytes}; }

  // 16 bytes for each four lanes. A row's second run lies `apart` from its first.
  PIM_INLINE Bits sixteens(int apart) const {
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
};

// Each lane gets the word that `Word` names for it. Those of b count from kLanes.
template <auto Word, int... I>
PIM_INLINE Bits words_of(Vec a, Vec b, std::integer_sequence<int, I...>) {
  return (Bits)shuffle<Word(I)...>(a, b);
}

// The same of 64 bytes at an address, and 64 more that lie `apart` from it.
template <auto Word>
PIM_INLINE Vec words_at(const uint8_t* at, int apart = 64) {
  return (Vec)words_of<Word>(load(at), load(at + apart), kEveryLane);
}

// Lane i of a row gets its word number `First + i / Share`.
template <int First, int Share = 1>
PIM_INLINE Bits paired(Vec first, Vec second) {
  return words_of<[](int lane) { return lane / 8 * kLanes + First + lane % 8 / Share; }>(first, second, kEveryLane);
}

// What starts each of 8 blocks, of which a vector reaches `Reach`.
template <int Bytes, int Reach = Bytes <= 20 ? 4 : 2>
PIM_INLINE Bits heads(Pair at) {
  constexpr auto word = [](int lane) { return lane / Reach % 2 * kLanes + lane % Reach * Bytes / 4; };
  const auto of = [&](const uint8_t* row) __attribute__((always_inline)) {
    const Vec words = words_at<word>(row, Reach * Bytes);
    return Reach == 4 ? words : kGroupOfLane < 4 ? words : words_at<word>(row + 4 * Bytes, 2 * Bytes);
  };
  return (Bits)(lane_numbers() < 8 ? of(at.first) : of(at.second)) >> (kGroupOfLane % Reach * Bytes % 4 * 8);
}

// From words 0 and 1 of a row's 8 groups, and words 2 and 3, as `of(row, part)` gives them.
template <class Of>
PIM_INLINE Quad in_twos(Pair at, Of of) {
  const Vec a = of(at.first, 0), b = of(at.second, 0), c = of(at.first, 1), d = of(at.second, 1);
  return {{paired<0>(a, b), paired<8>(a, b), paired<0>(c, d), paired<8>(c, d)}};
}

template <class Scale, class Levels, int Zero, int Most>
struct Spans<FourBits<Scale, Levels, Zero, Most>> {
  Quad bytes;

  // With blocks of 18 bytes, a vector just reaches half of the codes of four.
  static PIM_INLINE Vec two_words(const uint8_t* row, int part) {
    Shorts picks;
    for (int i = 0; i < 32; ++i) picks[i] = i % 16 / 8 * 32 + i % 8 / 2 * 9 + 1 + i / 16 * 2 + i % 2;
    return (Vec)_mm512_permutex2var_epi16(load<Native>(row + 8 * part), (Native)picks,
                                          load<Native>(row + 8 * part + 72));
  }

  PIM_INLINE explicit Spans(Pair at)
      : bytes(Scale::kBytes == 2 ? in_twos(at, two_words) : (at + Scale::kBytes).quad(Scale::kBytes + 16)) {}
  PIM_INLINE Bits codes(int i) const { return Levels::of(of_bytes(bytes.at[i % 4], i / 4 * 4, 4)); }
  static PIM_INLINE Vec scales(Pair at) { return Scale::of(heads<Scale::kBytes + 16>(at)); }
};

template <class Scale>
struct Spans<EightBits<Scale>> {
  static constexpr int kBytes = Scale::kBytes + 32;
  Pair start;

  PIM_INLINE explicit Spans(Pair at) : start(at + Scale::kBytes) {}
  PIM_INLINE Bits codes(int i) const { return (start + i / 4 * 16).quad(kBytes).at[i % 4] ^ kOnes << 7; }
  static PIM_INLINE Vec scales(Pair at) { return Scale::of(heads<kBytes>(at)); }
};

template <>
struct Spans<formats::iq4_xs> {
  Quad bytes;

  static PIM_INLINE Vec two_words(const uint8_t* row, int part) {
    return part ? words_at<[](int lane) { return lane % 8 * 4 + 2 + lane / 8; }>(row + 8)
                : words_at<[](int lane) { return lane % 8 * 4 + lane / 8; }>(row + 8);
  }

  PIM_INLINE explicit Spans(Pair at) : bytes(in_twos(at, two_words)) {}
  PIM_INLINE Bits codes(int i) const { return Uneven::of(of_bytes(bytes.at[i % 4], i / 4 * 4, 4)); }

  static PIM_INLINE Vec scales(Pair at) {
    const Vec start = (Vec)at.sixteens(0);
    const Bits head = words_of<[](int lane) { return lane / 4 * 4; }>(start, start, kEveryLane),
               lows = words_of<[](int lane) { return lane / 4 * 4 + 1; }>(start, start, kEveryLane);
    return half(head) * to_float(((lows >> 4 * kGroupOfLane & 15) | (head >> (12 + 2 * kGroupOfLane) & 48)) - 32);
  }
};

// Two groups share 32 bytes, and all of them the fifth bits. Q4_K's high nibbles stay where they are, for a sixteenth
// of the scale.
template <int Width>
struct Spans<WithMins<Width>> {
  static constexpr Bits kShifts = kGroupOfLane % 2 * 4;
  Pair start;

  // Four words of each two groups.
  template <int First>
  static PIM_INLINE Vec words(const uint8_t* at) {
    return words_at<[](int lane) { return lane % 4 * 8 + First + lane / 4; }>(at + WithMins<Width>::kBytes - 128);
  }

  template <int First>
  PIM_INLINE Quad four() const {
    const Vec a = words<First>(start.first), b = words<First>(start.second);
    return {paired<0, 2>(a, b), paired<4, 2>(a, b), paired<8, 2>(a, b), paired<12, 2>(a, b)};
  }

  PIM_INLINE explicit Spans(Pair at) : start(at) {}

  PIM_INLINE Bits codes(int i) const {
    const Bits bytes = (i < 4 ? four<0>() : four<4>()).at[i % 4];
    if constexpr (Width == 4) return bytes & (kOnes * 15 << kShifts);
    const auto fifth = [&](const uint8_t* row) { return Bits{} + load<uint32_t>(row + 16 + 4 * i); };
    const Bits fifths = lane_numbers() < 8 ? fifth(start.first) : fifth(start.second);
    return (bytes >> kShifts & kOnes * 15) | (fifths >> kGroupOfLane << 4 & kOnes * 16);
  }

  template <int IsMin>
  static PIM_INLINE Vec factors(Pair at) {
    constexpr Bits kIsLate = kGroupOfLane / 4, kOwn = 4 + 4 * IsMin + kGroupOfLane % 4;
    const Bits head = at.sixteens(0);
    const auto bytes = [&](Bits picks) { return (Bits)PIM_X86(shuffle_epi8, (Native)head, (Native)picks); };
    const Bits low = bytes(0x80808000 | (kIsLate ? 8 + kGroupOfLane : kOwn)) >> 4 * IsMin * kIsLate,
               high = bytes(0x80808000 | kOwn) >> 2 * kIsLate;
    return half(bytes(Bits{} + 0x80800100 + IsMin * 0x202)) * to_float((low & 15) | (high & 48));
  }

  static PIM_INLINE Vec scales(Pair at) {
    return Width == 4 ? factors<0>(at) * (kShifts ? splat(1.f / 16) : splat(1)) : factors<0>(at);
  }
  static PIM_INLINE Vec mins(Pair at) { return factors<1>(at); }
};
#endif

}  // namespace
}  // namespace pim
