// A few rows by the formats of the usual files, with VNNI. A vector runs along a row of the matrix, which takes a
// quarter of the loads that a slab does, and the codes never leave the registers.
#pragma once

#include "rounded.h"
#include "unpack.h"

namespace pim {
namespace {

// `read` gives the 256 weights at an address.
template <class F>
struct Spans {};

template <class F>
struct FewRows;

#if defined(__AVX512VNNI__)
constexpr std::make_integer_sequence<int, kLanes> kEveryLane;
constexpr Bits kGroupOfLane{0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7, 7};

// Each group of 32 has two lanes, and each vector holds 8 of its codes, in their order.
struct Span {
  Bits codes[4];
  Vec scales, mins;
};

// From 16 bytes of each of 8 groups, the first 8 or the last.
struct Sixteens {
  Bits even, odd;

  PIM_INLINE Sixteens(const void* first, int stride) {
    const auto* at = static_cast<const uint8_t*>(first);
    even = side_by_side(at, at + 2 * stride), odd = side_by_side(at + stride, at + 3 * stride);
  }
  PIM_INLINE Bits operator[](int last) const {
    return last ? zip<2, true>(even, odd, kEveryLane) : zip<2, false>(even, odd, kEveryLane);
  }
};

// Of the 128 bytes at an address, each lane gets the word that `Word` names for it.
template <auto Word, int... I>
PIM_INLINE Bits words_at(const uint8_t* at, int second, std::integer_sequence<int, I...>) {
  return (Bits)shuffle<Word(I)...>(load(at), load(at + second));
}

// What starts each of 8 blocks, of which a vector reaches `Reach`.
template <int Bytes, int Reach = Bytes <= 20 ? 4 : 2>
PIM_INLINE Bits heads(const uint8_t* at) {
  constexpr auto word = [](int lane) { return lane / 2 / Reach % 2 * kLanes + lane / 2 % Reach * Bytes / 4; };
  Bits words = words_at<word>(at, Reach * Bytes, kEveryLane);
  if constexpr (Reach == 2) words = kGroupOfLane < 4 ? words : words_at<word>(at + 4 * Bytes, 2 * Bytes, kEveryLane);
  return words >> (kGroupOfLane % Reach * Bytes % 4 * 8);
}

template <class Levels>
PIM_INLINE Span of_nibbles(Bits first, Bits last, Vec scales) {
  const auto of = [](Bits bytes, int shift) { return Levels::of(of_bytes(bytes, shift, 4)); };
  return {{of(first, 0), of(last, 0), of(first, 4), of(last, 4)}, scales, Vec{}};
}

template <class Scale, class Levels, int Zero, int Most>
struct Spans<FourBits<Scale, Levels, Zero, Most>> {
  static PIM_INLINE Span read(const uint8_t* at) {
    const Sixteens bytes(at + Scale::kBytes, Scale::kBytes + 16);
    return of_nibbles<Levels>(bytes[0], bytes[1], Scale::of(heads<Scale::kBytes + 16>(at)));
  }
};

template <class Scale>
struct Spans<EightBits<Scale>> {
  static PIM_INLINE Span read(const uint8_t* at) {
    constexpr int kBytes = Scale::kBytes + 32;
    constexpr uint32_t kSigns = kOnes << 7;
    const Sixteens early(at + Scale::kBytes, kBytes), late(at + Scale::kBytes + 16, kBytes);
    return {{early[0] ^ kSigns, early[1] ^ kSigns, late[0] ^ kSigns, late[1] ^ kSigns},
            Scale::of(heads<kBytes>(at)),
            Vec{}};
  }
};

template <>
struct Spans<formats::iq4_xs> {
  template <int Part>
  static PIM_INLINE Bits eights(const uint8_t* at) {
    return words_at<[](int lane) { return lane / 2 * 4 + 2 * Part + lane % 2; }>(at + 8, 64, kEveryLane);
  }

  static PIM_INLINE Span read(const uint8_t* at) {
    const Bits head = Bits{} + load<uint32_t>(at), lows = Bits{} + load<uint32_t>(at + 4);
    const Bits six = (lows >> 4 * kGroupOfLane & 15) | (head >> (12 + 2 * kGroupOfLane) & 48);
    return of_nibbles<Uneven>(eights<0>(at), eights<1>(at), half(head) * to_float(six - 32));
  }
};

template <int Width>
struct Spans<WithMins<Width>> {
  // Two groups share 32 bytes, and all of them the fifth bits.
  template <int Part>
  static PIM_INLINE Bits codes(const uint8_t* at) {
    const uint8_t* nibbles = at + WithMins<Width>::kBytes - 128;
    const Bits bytes = words_at<[](int lane) { return lane / 4 * 8 + 2 * Part + lane % 2; }>(nibbles, 64, kEveryLane);
    const Bits low = bytes >> kGroupOfLane % 2 * 4 & kOnes * 15;
    if constexpr (Width == 4) return low;
    using Longs = uint64_t __attribute__((vector_size(64)));
    return low | (((Bits)(Longs{} + load<uint64_t>(at + 16 + 8 * Part)) >> kGroupOfLane) << 4 & kOnes * 16);
  }

  static PIM_INLINE Span read(const uint8_t* at) {
    const auto word = [&](int i) { return Bits{} + load<uint32_t>(at + 4 * i); };
    const auto six_bits = [&](int is_min) {
      const Bits own = word(1 + is_min) >> kGroupOfLane % 4 * 8, rest = word(3) >> (kGroupOfLane % 4 * 8 + 4 * is_min);
      return to_float(kGroupOfLane < 4 ? own & 63 : (rest & 15) | (own >> 2 & 48));
    };
    return {{codes<0>(at), codes<1>(at), codes<2>(at), codes<3>(at)},
            half(word(0)) * six_bits(0),
            half(word(0) >> 16) * six_bits(1)};
  }
};

template <class F>
struct FewRows {
  static constexpr int kColumns = 4, kRows = 6, kBytes = 256 / F::kWeights * F::kBytes;

  // A span of one row. With a kZero, `offsets` start the sums. Otherwise they are floats that meet the mins.
  struct Inputs {
    Bits codes[4], offsets;
    Vec scales;
  };

  // With more, a slab is faster.
  static int most_rows(int64_t depth) {
    return depth % 256 || !depth ? 0 : smaller(kRows, kWorkFloats * sizeof(float) / (depth / 256 * sizeof(Inputs)));
  }

  static PIM_INLINE Bits add(Bits sums, const Bits (&codes)[4], const Bits (&inputs)[4]) {
    PIM_UNROLL
    for (int i = 0; i < 4; ++i) sums = (Bits)PIM_X86(dpbusd_epi32, (Native)sums, (Native)codes[i], (Native)inputs[i]);
    return sums;
  }

  static PIM_INLINE Inputs arranged(const Group* x) {
    const Sixteens early(x->codes, sizeof(Group)), late(x->codes + 16, sizeof(Group));
    const Bits scales = Sixteens(&x->scale, sizeof(Group))[0], ones = Bits{} + kOnes;
    Inputs inputs{{early[0], early[1], late[0], late[1]}, Bits{}, twice((Vec)scales, kEveryLane)};
    const Bits sums = add(Bits{}, {ones, ones, ones, ones}, inputs.codes);
    inputs.offsets = F::kZero ? -sums * F::kZero : (Bits)(to_float(sums) * inputs.scales);
    return inputs;
  }

  template <int... I>
  static PIM_INLINE Vec twice(Vec evens, std::integer_sequence<int, I...>) {
    return shuffle<I / 2 * 2 ...>(evens, evens);
  }

  // The columns are a quarter of the tile apart, so that the weights are read as four long runs.
  template <int Rows = kRows>
  static __attribute__((noinline)) void dots(int rows, float* tile, const Inputs* inputs, int spans, Weights weights) {
    if constexpr (Rows > 1)
      if (rows < Rows) return dots<Rows - 1>(rows, tile, inputs, spans, weights);
    const int quarter = weights.columns / kColumns;
    for (int turn = 0; turn < quarter + weights.columns % kColumns; ++turn) {
      // Those that are left are taken one by one, four times over.
      const int first = turn < quarter ? turn : turn + (kColumns - 1) * quarter, spacing = turn < quarter ? quarter : 0;
      const auto* at = static_cast<const uint8_t*>(weights.at) + first * weights.stride;
      auto ahead = Fetching<kColumns, 3>::along(weights, turn, quarter);
      Vec totals[Rows][kColumns] = {};
      for (const Inputs* x = inputs; x < inputs + spans * Rows; x += Rows, at += kBytes) {
        ahead.step(kBytes);
        PIM_UNROLL
        for (int column = 0; column < kColumns; ++column) {
          const Span span = Spans<F>::read(at + column * spacing * weights.stride);
          PIM_UNROLL
          for (int row = 0; row < Rows; ++row) {
            Vec& total = totals[row][column];
            if constexpr (!F::kZero) total -= span.mins * (Vec)x[row].offsets;
            const Bits sums = add(F::kZero ? x[row].offsets : Bits{}, span.codes, x[row].codes);
            total += to_float(sums) * (span.scales * x[row].scales);
          }
        }
      }
      PIM_UNROLL
      for (int row = 0; row < Rows; ++row) {
        float four[kColumns];
        store_sums(four, totals[row][0], totals[row][1], totals[row][2], totals[row][3]);
        PIM_UNROLL
        for (int column = 0; column < kColumns; ++column)
          tile[row * kTileColumns + first + column * spacing] = four[column];
      }
    }
  }

  static void multiply(float* tile, Packed block, Weights weights, float* work) {
    const int spans = block.depth / 256;
    auto* inputs = reinterpret_cast<Inputs*>(work);  // [spans, rows]
    for (int row = 0; row < block.rows; ++row)
      for (int i = 0; i < spans; ++i)
        inputs[i * block.rows + row] = arranged(reinterpret_cast<const Group*>(block.words) + (row * spans + i) * 8);
    dots(block.rows, tile, inputs, spans, weights);
  }
};
#endif

}  // namespace
}  // namespace pim
