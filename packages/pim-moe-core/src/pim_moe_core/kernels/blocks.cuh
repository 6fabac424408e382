// How a block of each integer format holds its weights. This is the one definition, for every CPU and for CUDA.
//
// All formats come down to weight = (code - kZero) * scale - min, with a code from 0 to kMost for each weight, and a
// scale for each kGroup of them. Only those with a kZero of 0 have a min.
//
// The code here works on 32-bit words of a block. On a CPU each word is a vector, with one row of the matrix in each
// lane. The includer defines PIM_INLINE, PIM_UNROLL, the word `Bits`, its float `Vec`, a `Quad` of four words, and:
//   half(bits), as_float(bits), to_float(bits)   from a low fp16, from the very bits, and from a signed integer
//   byte_of(bits, number), times(bits, factor)   one of its bytes, and a product
//   every_byte(bits, number)                     that byte in all four places
//   byte_at_top(bits, number)                    that byte as the highest, over zeros, so that it keeps its sign
//   Patterns<N, entries, weights>(grid)          N words of a table, named in turn by `ask(i, index)`, then read as [i]
//   levels(nibbles, a, b, c, d)                  each byte replaced by that byte of four words
// `in.quad(offset)` and `in.word(offset)` read at a byte offset, and `in.grid` is the format's table of patterns.
// `out.codes(i, bits)` takes weights 4i to 4i + 3, and `out.scale(group, scale[, min])`, before them, a group's
// factors. A group's codes must come in their order.
#pragma once

constexpr unsigned kOnes = 0x01010101;

// The `count` bits from `shift` on, of each byte.
PIM_INLINE Bits of_bytes(Bits word, int shift, int count) { return word >> shift & kOnes * ((1u << count) - 1); }
PIM_INLINE Bits field(Bits word, int shift, int count) {
  return count == 8 && shift % 8 == 0 ? byte_of(word, shift / 8) : word >> shift & ((1u << count) - 1);
}

// The same bits of each byte, moved so that they start at the bit `to`.
PIM_INLINE Bits moved(Bits word, int from, int count, int to) {
  return (from < to ? word << (to - from) : word >> (from - to)) & kOnes * ((1u << count) - 1) << to;
}

// The four bits from `shift` on, one to each byte, where they become the bit `to`.
PIM_INLINE Bits spread(Bits word, int shift, int to) {
  return times(byte_of(of_bytes(word, shift % 8, 4), shift / 8), 0x204081u << to) & kOnes << to;
}

// A long block is unpacked in equal pieces, which keeps its code in the cache and its sums in registers. `unpack` gets
// the piece's number, and counts weights and groups from the piece's start. Codes that go to memory need no sums, so a
// format may name other pieces for them, as `Stored`.
template <int Weights, int Bytes, int Group, int Zero, int Most, int Pieces = 1>
struct Layout {
  static constexpr int kWeights = Weights, kBytes = Bytes, kGroup = Group, kZero = Zero, kMost = Most;
  static constexpr int kPieces = Pieces, kPiece = Weights / Pieces;
};

// What the codes of a nibble stand for, each raised by the format's kZero.
struct Plain {
  static PIM_INLINE Bits of(Bits nibbles) { return nibbles; }
};
struct TwiceE2M1 {
  static PIM_INLINE Bits of(Bits nibbles) { return levels(nibbles, 0x0F0E0D0C, 0x18141210, 0x090A0B0C, 0x00040608); }
};
struct Uneven {
  static PIM_INLINE Bits of(Bits nibbles) { return levels(nibbles, 0x3F2D1801, 0x766A5D4F, 0xA6998D81, 0xF1D9C5B5); }
};

// 32 weights in 16 bytes, of which byte j holds weights j and j + 16.
template <class Levels, class Out>
PIM_INLINE void nibbles(Quad bytes, Out& out, int first = 0) {
  PIM_UNROLL
  for (int i = 0; i < 8; ++i) out.codes(first + i, Levels::of(of_bytes(bytes.at[i % 4], i / 4 * 4, 4)));
}

// The scale that starts a block of 32.
struct Fp16 {
  static constexpr int kBytes = 2;
  static PIM_INLINE Vec of(Bits word) { return half(word); }
};
struct Bf16 {
  static constexpr int kBytes = 2;
  static PIM_INLINE Vec of(Bits word) { return as_float(word << 16); }
};
struct Fp32 {
  static constexpr int kBytes = 4;
  static PIM_INLINE Vec of(Bits word) { return as_float(word); }
};
// 2^(byte - 128), to go with doubled values. The two smallest are denormal.
struct HalfE8M0 {
  static constexpr int kBytes = 1;
  static PIM_INLINE Vec of(Bits word) {
    const Bits byte = word & 255;
    return as_float(byte < 2 ? (byte + 1) << 21 : (byte - 1) << 23);
  }
};

template <class Scale, class Levels, int Zero, int Most>
struct FourBits : Layout<32, Scale::kBytes + 16, 32, Zero, Most> {
  template <class In, class Out>
  static PIM_INLINE void unpack(const In& in, Out& out, int) {
    out.scale(0, Scale::of(in.word(0)));
    nibbles<Levels>(in.quad(Scale::kBytes), out);
  }
};

template <class Scale>
struct EightBits : Layout<32, Scale::kBytes + 32, 32, 128, 255> {
  template <class In, class Out>
  static PIM_INLINE void unpack(const In& in, Out& out, int) {
    out.scale(0, Scale::of(in.word(0)));
    PIM_UNROLL
    for (int part = 0; part < 2; ++part) {
      const Quad bytes = in.quad(Scale::kBytes + 16 * part);
      PIM_UNROLL
      for (int i = 0; i < 4; ++i) out.codes(4 * part + i, bytes.at[i] ^ kOnes << 7);
    }
  }
};

// A scale, perhaps an addend, perhaps a word of fifth bits, and nibbles.
template <int Width, bool Adds>
struct Legacy : Layout<32, 2 + 2 * Adds + 4 * Width, 32, Adds ? 0 : 1 << (Width - 1), (1 << Width) - 1> {
  template <class In, class Out>
  static PIM_INLINE void unpack(const In& in, Out& out, int) {
    const Bits head = in.word(0), fifth = Width == 5 ? in.word(2 + 2 * Adds) : Bits{};
    if constexpr (Adds)
      out.scale(0, half(head), -half(head >> 16));
    else
      out.scale(0, half(head));
    const Quad bytes = in.quad(Legacy::kBytes - 16);
    PIM_UNROLL
    for (int i = 0; i < 8; ++i) out.codes(i, of_bytes(bytes.at[i % 4], i / 4 * 4, 4) | spread(fifth, 4 * i, 4));
  }
};

// Q4_K and Q5_K.
template <int Width>
struct WithMins : Layout<256, 16 + 32 * Width, 32, 0, (1 << Width) - 1> {
  template <class In, class Out>
  static PIM_INLINE void unpack(const In& in, Out& out, int) {
    const Quad head = in.quad(0);
    const Vec d = half(head.at[0]), d_min = half(head.at[0] >> 16);
    PIM_UNROLL
    for (int part = 0; part < 2; ++part) {
      Bits factors[2];
      PIM_UNROLL
      for (int i = 0; i < 2; ++i)
        factors[i] = part ? of_bytes(head.at[3], 4 * i, 4) | (head.at[1 + i] >> 2 & kOnes * 0x30) : head.at[1 + i];
      PIM_UNROLL
      for (int i = 0; i < 4; ++i)
        out.scale(4 * part + i, d * to_float(field(factors[0], 8 * i, 6)),
                  d_min * to_float(field(factors[1], 8 * i, 6)));
    }
    PIM_UNROLL
    for (int part = 0; part < 2; ++part) {
      const Quad fifth = Width == 5 ? in.quad(16 + 16 * part) : Quad{};
      PIM_UNROLL
      for (int pair = 0; pair < 4; ++pair) {
        const Quad bytes = in.quad(WithMins::kBytes - 128 + 32 * pair + 16 * part);
        PIM_UNROLL
        for (int i = 0; i < 8; ++i) {
          const int group = 2 * pair + i / 4;
          out.codes(8 * group + 4 * part + i % 4,
                    of_bytes(bytes.at[i % 4], i / 4 * 4, 4) | moved(fifth.at[i % 4], group, 1, 4));
        }
      }
    }
  }
};

template <int Pieces>
struct Q6_K : Layout<256, 210, 16, 32, 63, Pieces> {
  using Stored = Q6_K<1>;

  template <class In, class Out>
  static PIM_INLINE void unpack(const In& in, Out& out, int piece) {
    const Quad scales = in.quad(Pieces == 1 ? 192 : 184 + 8 * piece);  // a half's are its last two words
    const Vec d = half(in.word(206) >> 16);
    PIM_UNROLL
    for (int part = 0; part < 4 / Pieces; ++part) {
      const int later = Pieces == 1 ? part / 2 : piece, side = part % 2;
      const Quad high = in.quad(128 + 32 * later + 16 * side);
      PIM_UNROLL
      for (int odd = 0; odd < 2; ++odd) {
        const Quad low = in.quad(64 * later + 32 * odd + 16 * side);
        PIM_UNROLL
        for (int i = 0; i < 8; ++i) {
          const int run = i / 4 * 2 + odd, group = part / 2 * 8 + 2 * run + side;
          if (i % 4 == 0)
            out.scale(group, d * 0x1p-24f * to_float(byte_at_top(scales.at[2 * Pieces - 2 + group / 4], group % 4)));
          out.codes(4 * group + i % 4, of_bytes(low.at[i % 4], i / 4 * 4, 4) | moved(high.at[i % 4], 2 * run, 2, 4));
        }
      }
    }
  }
};

// Every other pair of bits stays where it is, and is then four times too large for its scale.
struct Q2_K : Layout<256, 84, 16, 0, 12, 2> {
  template <class In, class Out>
  static PIM_INLINE void unpack(const In& in, Out& out, int piece) {
    const Quad factors = in.quad(8 * piece);
    const Bits tail = in.word(80);
    const Vec d = half(tail), d_min = half(tail >> 16) * 0.0625f;
    PIM_UNROLL
    for (int side = 0; side < 2; ++side) {
      const Quad pairs = in.quad(16 + 32 * piece + 16 * side);
      PIM_UNROLL
      for (int run = 0; run < 4; ++run) {
        const int group = 2 * run + side;
        const Bits both = factors.at[group / 4] >> group % 4 * 8;
        out.scale(group, (run % 2 ? d * 0.25f : d) * to_float(both & 15), d_min * to_float(both & 240));
        PIM_UNROLL
        for (int i = 0; i < 4; ++i) out.codes(4 * group + i, moved(pairs.at[i], 2 * run, 2, run % 2 * 2));
      }
    }
  }
};

struct Q3_K : Layout<256, 110, 16, 4, 7> {
  template <class In, class Out>
  static PIM_INLINE void unpack(const In& in, Out& out, int) {
    const Quad tail = in.quad(92);  // the scales are its last three words
    const Vec d = half(in.word(106) >> 16);
    // Six bits at the top of each byte. Flipping the highest takes 32 from them.
    Bits scales[4];
    PIM_UNROLL
    for (int i = 0; i < 4; ++i)
      scales[i] = (moved(tail.at[1 + i % 2], i / 2 * 4, 4, 2) | moved(tail.at[3], 2 * i, 2, 6)) ^ kOnes << 7;
    PIM_UNROLL
    for (int side = 0; side < 2; ++side) {
      const Quad third = in.quad(16 * side);
      PIM_UNROLL
      for (int later = 0; later < 2; ++later) {
        const Quad pairs = in.quad(32 + 32 * later + 16 * side);
        PIM_UNROLL
        for (int run = 4 * later; run < 4 * later + 4; ++run) {
          out.scale(2 * run + side, d * 0x1p-26f * to_float(byte_at_top(scales[run / 2], (2 * run + side) % 4)));
        }
        PIM_UNROLL
        for (int i = 0; i < 4; ++i) {
          // Every other run gets its third bit at once, in the two nibbles of each byte.
          const Bits thirds = of_bytes(third.at[i], 4 * later, 4);
          const Bits both[] = {
              (pairs.at[i] & 0x33333333) | levels(thirds, 0x04000400, 0x44404440, 0x04000400, 0x44404440),
              (pairs.at[i] >> 2 & 0x33333333) | levels(thirds, 0x04040000, 0x04040000, 0x44444040, 0x44444040)};
          PIM_UNROLL
          for (int run = 0; run < 4; ++run)
            out.codes(4 * (8 * later + 2 * run + side) + i, of_bytes(both[run % 2], run / 2 * 4, 4));
        }
      }
    }
  }
};

struct IQ4_XS : Layout<256, 136, 32, 128, 241> {
  template <class In, class Out>
  static PIM_INLINE void unpack(const In& in, Out& out, int) {
    const Quad head = in.quad(0);
    const Vec d = half(head.at[0]);
    PIM_UNROLL
    for (int group = 0; group < 8; ++group) {
      const Bits six = field(head.at[1], 4 * group, 4) | field(head.at[0], 16 + 2 * group, 2) << 4;
      out.scale(group, d * to_float(six - 32));
      nibbles<Uneven>(in.quad(8 + 16 * group), out, 8 * group);
    }
  }
};

// By the names that Python gives them.
namespace formats {
using int4 = FourBits<Bf16, Plain, 8, 15>;
using int4_f32 = FourBits<Fp32, Plain, 8, 15>;
using q4_0 = FourBits<Fp16, Plain, 8, 15>;
using mxfp4 = FourBits<HalfE8M0, TwiceE2M1, 12, 24>;
using iq4_nl = FourBits<Fp16, Uneven, 128, 241>;
using int8 = EightBits<Bf16>;
using int8_f32 = EightBits<Fp32>;
using q8_0 = EightBits<Fp16>;
using q4_1 = Legacy<4, true>;
using q5_0 = Legacy<5, false>;
using q5_1 = Legacy<5, true>;
using q2_k = Q2_K;
using q3_k = Q3_K;
using q4_k = WithMins<4>;
using q5_k = WithMins<5>;
using q6_k = Q6_K<2>;
using iq4_xs = IQ4_XS;
}  // namespace formats
