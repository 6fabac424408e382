// The product of some weights of a row, as they are stored, with their inputs. A `Unit` is kUnit weights: plain ones of
// the inputs' dtype, FP8 if PIM_FP8 is defined, or else those of the integer format that PIM_FORMAT names.
// Weights and inputs are exact in float32, and are multiplied and added in it.
//
// `load` only asks for the bytes, so that a thread has kRows * kAhead units on their way before it waits for the first.
#pragma once

#include "words.cuh"

namespace {

using Byte = unsigned char;

// `detail` is the width of FP8's blocks, or the address of a format's grid.
struct Shape {
  int depth;
  int64 detail;
};

// A pack as whole words, which the compiler does not split into narrow loads.
struct alignas(sizeof(Pack)) Words {
#if FNG_PACK == 1
  Element alone;

  __device__ float operator[](int) const { return alone.get(); }
#else
  Bits at[4];

  __device__ static float widen(float32, Bits word, int) { return as_float(word); }
  __device__ static float widen(bfloat16, Bits word, int upper) {
    return as_float(upper ? word & 0xFFFF0000 : word << 16);
  }
  __device__ static float widen(float16, Bits word, int upper) { return half(word >> 16 * upper); }
  __device__ float operator[](int i) const { return widen(Element{}, at[i * 4 / kPack], i % 2); }
#endif
};

__device__ float input(const Words* x, int index) { return x[index / kPack][index % kPack]; }

#if defined(PIM_FORMAT) || defined(PIM_FP8)

// In one access if PIM_QUADS says that every row starts at a multiple of 16 bytes.
__device__ Quad quad_at(const void* address) {
  struct alignas(PIM_QUADS ? 16 : 4) Aligned {
    Bits at[4];
  };
  const Aligned words = *static_cast<const Aligned*>(address);
  return {{words.at[0], words.at[1], words.at[2], words.at[3]}};
}

#endif
#if defined(PIM_FORMAT)

using Format = formats::PIM_FORMAT;
constexpr bool kLong = Format::kWeights > 32;
constexpr int kUnit = Format::kPiece, kRows = kLong ? 2 : 4, kAhead = 1;

// A byte's code less the format's zero. In the mantissa of a power of two it is a float, which spares a slow
// conversion.
__device__ float code_of(Bits four, int index) {
  return as_float(__byte_perm(four, 0x4B000000, 0x7440 + index)) - (8388608.0f + Format::kZero);
}

struct Multiplier {
  static constexpr int kGroups = Format::kPiece / Format::kGroup;
  // A power as small as 128 can be taken off for a whole group at once, at the cost of about 5 bits of a float32.
  static constexpr bool kRaised = Format::kMost < 128 && sizeof(Element) == 2;
  const Words* x;
  float scales[kGroups], mins[kGroups], products[kGroups], inputs[kGroups];

  __device__ void scale(int group, float factor, float min = 0) { scales[group] = factor, mins[group] = min; }

  __device__ void codes(int index, Bits four) {
    const int group = 4 * index / Format::kGroup;
    PIM_UNROLL
    for (int i = 0; i < 4; ++i) {
      const float weight = kRaised ? as_float(__byte_perm(four, 0x43000000, 0x7044 + (i << 8))) : code_of(four, i);
      products[group] += weight * input(x, 4 * index + i);
      inputs[group] += input(x, 4 * index + i);
    }
  }

  __device__ float sum() const {
    float total = 0;
    PIM_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      total += scales[group] * (kRaised ? products[group] - (128 + Format::kZero) * inputs[group] : products[group]);
      if (!Format::kZero) total -= mins[group] * inputs[group];
    }
    return total;
  }
};

// A block is read in aligned words, of which the first and the last may hold a neighbour's bytes.
// A long one would not fit into registers, and is read as it is unpacked.
struct Unit {
  static constexpr int kMostLead = Format::kBytes % 2 ? 3 : Format::kBytes % 4, kLast = (Format::kBytes - 1) / 4;
  const Bits *words, *grid;
  Bits loaded[kLong ? 1 : kLast + 1];
  int lead, piece;

  __device__ void load(const Byte* row, unsigned number, Shape shape) {
    const Byte* block = row + number / Format::kPieces * Format::kBytes;
    lead = kMostLead ? reinterpret_cast<uint64>(block) % 4 : 0, piece = number % Format::kPieces;
    words = reinterpret_cast<const Bits*>(block - lead), grid = reinterpret_cast<const Bits*>(shape.detail);
    PIM_UNROLL
    for (int i = 0; i <= kLast && !kLong; ++i) loaded[i] = words[i];
  }

  template <int kCount>
  __device__ void read(Bits* to, int offset) const {
    int index = offset / 4, shift = offset % 4 + lead;
    if (offset % 4 + kMostLead > 4) index += shift / 4, shift %= 4;
    const Bits* from = (kLong ? words : loaded) + index;
    PIM_UNROLL
    for (int i = 0; i < kCount; ++i)
      to[i] = __funnelshift_rc(from[i], from[i + 1 < kCount || index + i < kLast ? i + 1 : i], 8 * shift);
  }

  __device__ Bits word(int offset) const {
    Bits word;
    read<1>(&word, offset);
    return word;
  }

  __device__ Quad quad(int offset) const {
    if (kLong && Format::kBytes % 16 == 0 && offset % 16 == 0) return quad_at(words + offset / 4);
    Quad quad;
    read<4>(quad.at, offset);
    return quad;
  }

  __device__ float dot(const Words* x) const {
    Multiplier out{x, {}, {}, {}, {}};
    Format::unpack(*this, out, piece);
    return out.sum();
  }
};

#elif defined(PIM_FP8)

constexpr int kUnit = 16, kRows = 4, kAhead = 2;

__device__ float e4m3(Bits four, int index) {
#if __CUDA_ARCH__ >= 890
  return half(two_e4m3_to_halves(four >> index / 2 * 16) >> index % 2 * 16);
#else
  // Moved up by 7 bits, it is an fp16 with another bias.
  const Bits code = byte_of(four, index), size = code & 127;
  return size == 127 ? as_float(0x7FC00000) : 256 * half(size << 7 | (code & 128) << 8);
#endif
}

// A row is its bytes, and then a float32 scale for each block of them.
struct Unit {
  Quad codes;
  float scale;

  __device__ void load(const Byte* row, unsigned number, Shape shape) {
    codes = quad_at(row + 16 * number);
    scale = reinterpret_cast<const float*>(row + shape.depth)[kUnit * number / unsigned(shape.detail)];
  }

  __device__ float dot(const Words* x) const {
    float sum = 0;
    PIM_UNROLL
    for (int i = 0; i < kUnit; ++i) sum += e4m3(codes.at[i / 4], i % 4) * input(x, i);
    return sum * scale;
  }
};

#else

constexpr int kUnit = kPack, kRows = 4, kAhead = 4;

struct Unit {
  Words weights;

  __device__ void load(const Byte* row, unsigned number, Shape) {
    weights = reinterpret_cast<const Words*>(row)[number];
  }

  __device__ float dot(const Words* x) const {
    float sum = 0;
    PIM_UNROLL
    for (int i = 0; i < kUnit; ++i) sum += weights[i] * input(x, i);
    return sum;
  }
};

#endif

}  // namespace
