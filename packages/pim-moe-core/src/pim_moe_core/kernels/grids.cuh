// The IQ3, IQ2 and IQ1 formats, in the terms of blocks.cuh, which must be included first.
//
// They name patterns of 4 or 8 weights in a grid. A pattern's word has the number of each weight's size in a nibble:
// the low ones for the first four weights. The words are followed by the same ones folded into 16 bits each, with the
// upper half in the lower one's unused bits.
#pragma once

// The second half of these levels are the sizes' negatives.
struct Sizes2 {
  static PIM_INLINE Bits of(Bits nibbles) { return levels(nibbles, 0x00564433, 0, 0x00001223, 0); }
};
struct Sizes3 {
  static PIM_INLINE Bits of(Bits nibbles) { return levels(nibbles, 0x5A524A42, 0x7C726A62, 0x222A323A, 0x000A121A); }
};
struct OddSizes {
  static PIM_INLINE Bits of(Bits nibbles) { return levels(nibbles, 0x16141210, 0x1E1C1A18, 0x080A0C0E, 0x00020406); }
};

// Four runs of seven signs as bytes, each with the eighth that makes their number even.
PIM_INLINE Bits signs_of_group(Bits word) {
  const Bits sevens = (word & 0x7F) | (word << 1 & 0x7F00) | (word << 2 & 0x7F0000) | (word << 3 & 0x7F000000);
  Bits parity = sevens ^ sevens >> 4;
  parity ^= parity >> 2;
  return sevens | moved(parity ^ parity >> 1, 0, 1, 7);
}

// Seven signs, each at the top of its weight's nibble. A second product adds them up for the eighth.
PIM_INLINE Bits signs_of_pattern(Bits seven) {
  const Bits signs = times(seven, 0x204081u << 3) & 0x08888888;
  return signs | (times(signs, 0x11111111) & 0x80000000);
}

// The same from one byte of eight signs, with anything in the other bits. Each sum carries a sign up to its place.
PIM_INLINE Bits signs_from_byte(Bits word, int number) { return (every_byte(word, number) & 0x88442211) + 0x00446677; }

template <class Out>
PIM_INLINE void eight_signed(Out& out, int first, Bits pattern) {
  out.codes(first, Sizes2::of(of_bytes(pattern, 0, 4)));
  out.codes(first + 1, Sizes2::of(of_bytes(pattern, 4, 4)));
}

PIM_INLINE Vec odd_multiple(Vec unit, Bits count) { return unit * to_float(2 * count + 1); }

struct IQ2_XXS : Layout<256, 66, 32, 43, 86, 4> {
  template <class In, class Out>
  static PIM_INLINE void unpack(const In& in, Out& out, int piece) {
    const Vec unit = half(in.word(0)) * 0.125f;
    const Quad two = in.quad(2 + 16 * piece);
    Patterns<8, 256, 8> patterns(in.grid);
    PIM_UNROLL
    for (int i = 0; i < 8; ++i) patterns.ask(i, field(two.at[i / 4 * 2], i % 4 * 8, 8));
    PIM_UNROLL
    for (int group = 0; group < 2; ++group) {
      const Bits rest = two.at[2 * group + 1];
      out.scale(group, odd_multiple(unit, rest >> 28));
      PIM_UNROLL
      for (int i = 0; i < 4; ++i)
        eight_signed(out, 8 * group + 2 * i, patterns[4 * group + i] | signs_of_pattern(field(rest, 7 * i, 7)));
    }
  }
};

struct IQ2_XS : Layout<256, 74, 16, 43, 86, 4> {
  template <class In, class Out>
  static PIM_INLINE void unpack(const In& in, Out& out, int piece) {
    const Vec unit = half(in.word(0)) * 0.125f;
    const Bits scales = in.quad(52 + 2 * piece).at[3] >> 16;
    const Quad eight = in.quad(2 + 16 * piece);
    Patterns<8, 512, 8> patterns(in.grid);
    PIM_UNROLL
    for (int i = 0; i < 8; ++i) patterns.ask(i, field(eight.at[i / 2], i % 2 * 16, 9));
    PIM_UNROLL
    for (int group = 0; group < 4; ++group) {
      out.scale(group, odd_multiple(unit, field(scales, 4 * group, 4)));
      PIM_UNROLL
      for (int i = 0; i < 2; ++i)
        eight_signed(out, 4 * group + 2 * i,
                     patterns[2 * group + i] | signs_of_pattern(field(eight.at[group], 9 + 16 * i, 7)));
    }
  }
};

struct IQ2_S : Layout<256, 82, 16, 43, 86, 2> {
  template <class In, class Out>
  static PIM_INLINE void unpack(const In& in, Out& out, int piece) {
    const Vec unit = half(in.word(0)) * 0.125f;
    const Quad low = in.quad(2 + 16 * piece), signs = in.quad(34 + 16 * piece), tail = in.quad(62 + 4 * piece);
    Patterns<16, 1024, 8> patterns(in.grid);
    PIM_UNROLL
    for (int i = 0; i < 16; ++i) patterns.ask(i, field(low.at[i / 4], i % 4 * 8, 8) | field(tail.at[1], 2 * i, 2) << 8);
    PIM_UNROLL
    for (int i = 0; i < 16; ++i) {
      if (i % 2 == 0) out.scale(i / 2, odd_multiple(unit, field(tail.at[3], 2 * i, 4)));
      eight_signed(out, 2 * i, patterns[i] | (signs_from_byte(signs.at[i / 4], i % 4) & 0x88888888));
    }
  }
};

struct IQ3_XXS : Layout<256, 98, 32, 62, 124, 4> {
  template <class In, class Out>
  static PIM_INLINE void unpack(const In& in, Out& out, int piece) {
    const Vec unit = half(in.word(0)) * 0.25f;
    const Quad indices = in.quad(2 + 16 * piece), rests = in.quad(58 + 8 * piece);
    Patterns<16, 256, 4> patterns(in.grid);
    PIM_UNROLL
    for (int i = 0; i < 16; ++i) patterns.ask(i, field(indices.at[i / 4], i % 4 * 8, 8));
    PIM_UNROLL
    for (int group = 0; group < 2; ++group) {
      const Bits rest = rests.at[2 + group], signs = signs_of_group(rest);
      out.scale(group, odd_multiple(unit, rest >> 28));
      PIM_UNROLL
      for (int i = 0; i < 8; ++i)
        out.codes(8 * group + i,
                  Sizes3::of(patterns[8 * group + i] | moved(signs_from_byte(signs, i / 2), i % 2 * 4 + 3, 1, 3)));
    }
  }
};

struct IQ3_S : Layout<256, 110, 32, 15, 30, 4> {
  template <class In, class Out>
  static PIM_INLINE void unpack(const In& in, Out& out, int piece) {
    const Vec d = half(in.word(0));
    const Quad low = in.quad(2 + 16 * piece), signs = in.quad(66 + 8 * piece);
    const Bits high = in.quad(66 + 2 * piece).at[0], scales = in.quad(91 + piece).at[3] >> 24;
    Patterns<16, 512, 4> patterns(in.grid);
    PIM_UNROLL
    for (int i = 0; i < 16; ++i)
      patterns.ask(i, field(low.at[i / 4], i % 4 * 8, 8) | ((i < 8 ? high << (8 - i) : high >> (i - 8)) & 256));
    PIM_UNROLL
    for (int i = 0; i < 16; ++i) {
      if (i % 8 == 0) out.scale(i / 8, odd_multiple(d, field(scales, i / 2, 4)));
      out.codes(
          i, OddSizes::of(patterns[i] | moved(signs_from_byte(signs.at[2 + i / 8], i % 8 / 2), i % 2 * 4 + 3, 1, 3)));
    }
  }
};

// In IQ1 the sizes are -1, 0 and 1, and an eighth is added to all or taken from all. In IQ1_S that makes a min.
struct IQ1_S : Layout<256, 50, 32, 0, 2, 2> {
  template <class In, class Out>
  static PIM_INLINE void unpack(const In& in, Out& out, int piece) {
    const Vec d = half(in.word(0));
    const Quad low = in.quad(2 + 16 * piece), rests = in.quad(26 + 8 * piece);
    Patterns<16, 2048, 8> patterns(in.grid);
    PIM_UNROLL
    for (int i = 0; i < 16; ++i)
      patterns.ask(i, field(low.at[i / 4], i % 4 * 8, 8) | field(rests.at[2 + i / 8], i / 4 % 2 * 16 + i % 4 * 3, 3)
                                                               << 8);
    PIM_UNROLL
    for (int group = 0; group < 4; ++group) {
      const Bits rest = rests.at[2 + group / 2] >> group % 2 * 16;
      const Vec scale = odd_multiple(d, field(rest, 12, 3));
      out.scale(group, scale, scale * (to_float(rest & 0x8000) * 0x1p-17f + 0.875f));
      PIM_UNROLL
      for (int i = 0; i < 4; ++i) {
        const Bits pattern = patterns[4 * group + i];
        out.codes(8 * group + 2 * i, of_bytes(pattern, 0, 4));
        out.codes(8 * group + 2 * i + 1, of_bytes(pattern, 4, 4));
      }
    }
  }
};

// Here the eighth changes within a group, so the codes count eighths.
struct IQ1_M : Layout<256, 56, 16, 9, 18, 2> {
  template <class In, class Out>
  static PIM_INLINE void unpack(const In& in, Out& out, int piece) {
    // The last four 16-bit numbers each hold four scales, under a quarter of the fp16.
    const Quad tail = in.quad(40), low = in.quad(16 * piece), high = in.quad(32 + 8 * piece);
    const Bits first = tail.at[2], last = tail.at[3], scales = piece ? last : first;
    const Vec unit = half(field(first, 12, 4) | first >> 28 << 4 | field(last, 12, 4) << 8 | last >> 28 << 12) * 0.125f;
    Patterns<16, 2048, 8> patterns(in.grid);
    PIM_UNROLL
    for (int i = 0; i < 16; ++i)
      patterns.ask(i, field(low.at[i / 4], i % 4 * 8, 8) | field(high.at[i / 8], i % 8 * 4, 3) << 8);
    PIM_UNROLL
    for (int i = 0; i < 16; ++i) {
      if (i % 2 == 0) out.scale(i / 2, odd_multiple(unit, field(scales, i / 8 * 16 + i / 2 % 4 * 3, 3)));
      const Bits pattern = patterns[i], shift = (field(high.at[i / 8], i % 8 * 4 + 3, 1) - 1) & kOnes * 2;
      out.codes(2 * i, moved(pattern, 0, 2, 3) | shift);
      out.codes(2 * i + 1, moved(pattern, 4, 2, 3) | shift);
    }
  }
};

namespace formats {
using iq3_s = IQ3_S;
using iq3_xxs = IQ3_XXS;
using iq2_s = IQ2_S;
using iq2_xs = IQ2_XS;
using iq2_xxs = IQ2_XXS;
using iq1_m = IQ1_M;
using iq1_s = IQ1_S;
}  // namespace formats
