// Products of FP8 in blocks of 128, in 16-bit integers, which multiply faster than floats. A weight counts in 64ths, so
// only codes below 1/8 are rounded, where the largest is 448. Each 128 inputs are rounded to 13 bits.
#pragma once

#include "fp8.h"
#include "integer_ops.h"

#if defined(__AVX2__)
namespace pim {
namespace {

#if defined(__AVX512F__)
// 32 weights: each mantissa times its signed power of two, both from tables. A mantissa is one too large and the two
// largest powers are one too small, since 2^15 does not fit. The product's rounding takes all that out again.
PIM_INLINE Ints fp8_weights(const uint8_t* from) {
  static constexpr auto kTables = [] {
    struct {
      int16_t mantissas[32], powers[32];
    } tables{};
    for (int i = 0; i < 32; ++i) {
      const int exponent = i % 16, power = exponent ? (1 << exponent) - (exponent >= 14) : 0;
      tables.mantissas[i] = ((8 + i % 8) << 11) + 1, tables.powers[i] = i < 16 ? power : -power;
    }
    return tables;
  }();
  const auto codes = (Shorts)_mm512_maskz_cvtepi8_epi16(~0u, load<__m256i>(from));
  return PIM_X86(mulhrs_epi16, _mm512_maskz_permutexvar_epi16(~0u, (Native)codes, load<Native>(kTables.mantissas)),
                 _mm512_maskz_permutexvar_epi16(~0u, (Native)(codes >> 3), load<Native>(kTables.powers)));
}
#else
// Makes two vectors of weights from one of codes: each mantissa times its power of two. Both are negated, since only
// then the largest power fits. The stages go between the products of the weights before. In one run, they would keep
// the CPU's queue full of products that wait for them.
struct Fp8Reader {
  static constexpr int kStages = 8;
  Bits bytes, exponents, mantissas, low, high, powers[2], factors[2];
  Ints weights[2];

  static PIM_INLINE Bits zip(int half, Bits even, Bits odd) {
    return (Bits)(half ? PIM_X86(unpackhi_epi8, (Native)even, (Native)odd)
                       : PIM_X86(unpacklo_epi8, (Native)even, (Native)odd));
  }

  PIM_INLINE void stage(int number, const uint8_t* from) {
    switch (number) {
      case 0:
        keep_in_register(bytes = load<Bits>(from));
        return keep_in_register(exponents = of_bytes(bytes, 3, 4));
      case 1:
        mantissas = levels(bytes & kOnes * 7, 0xA8B0B8C0, 0x889098A0, 0, 0);
        mantissas = (Bits)PIM_X86(sign_epi8, (Native)mantissas, (Native)bytes);
        return keep_in_register(mantissas);
      case 2:
        return keep_in_register(low = levels(exponents, 0xF8FCFE00, 0x80C0E0F0, 0, 0));
      case 3:
        return keep_in_register(high = levels(exponents, 0xFFFFFF00, 0xFFFFFFFF, 0xF8FCFEFF, 0x80C0E0F0));
      case 4:
        keep_in_register(powers[0] = zip(0, low, high));
        return keep_in_register(powers[1] = zip(1, low, high));
      case 5:
        return keep_in_register(factors[0] = zip(0, Bits{}, mantissas));
      case 6:
        keep_in_register(factors[1] = zip(1, Bits{}, mantissas));
        [[fallthrough]];
      default:
        keep_in_register(weights[number - 6] =
                             PIM_X86(mulhrs_epi16, (Native)factors[number - 6], (Native)powers[number - 6]));
    }
  }

  // Part `part` of `parts`.
  PIM_INLINE void read(int part, int parts, const uint8_t* from) {
    PIM_UNROLL
    for (int number = 0; number < kStages; ++number)
      if (number * parts / kStages == part) stage(number, from);
  }
};
#endif

struct Fp8Dots {
  static constexpr int kGroup = 128, kStep = 4 * kLanes, kVectors = 2 * kGroup / kStep, kColumns = 4;
  static constexpr int kRows = kLanes == 16 ? 12 : 8;
  // So that the rounded inputs of one pass stay in L1.
  static constexpr int kMostGroups = kLanes == 16 ? 96 : 80;

  // One group of one row, in the order in which the reader gives the weights.
  struct Inputs {
    Ints codes[kVectors];
  };

  // A block holds its rows as stream.h packs them, then as inputs [groups, rows], and then those inputs' scales.
  static int64_t packed_words(int rows, int64_t depth) {
    return round_up(rows * (depth + depth / 2 + depth / kGroup) + kLanes, 16);
  }
  static Inputs* inputs_of(Packed block) { return reinterpret_cast<Inputs*>(block.words + block.rows * block.depth); }
  static float* scales_of(Packed block) { return block.words + block.rows * block.depth * 3 / 2; }

  static void round(Packed block) {
    auto* codes = reinterpret_cast<char*>(inputs_of(block));
    float* scales = scales_of(block);
    for (int64_t k = 0; k < block.depth; k += kGroup)
      for (int row = 0; row < block.rows; ++row, codes += sizeof(Inputs)) {
        const float* values = block.words + row * block.depth + k;
        const __m256 largest = largest_size<kGroup>(values);
        const __m256 inverse = 4095.f / _mm256_max_ps(largest, _mm256_set1_ps(0x1p-110f));
        // The halves of a pack lie 16 inputs apart for the reader of AVX2, and otherwise side by side.
        constexpr int kApart = kLanes == 16 ? 8 : 16;
        const auto eight = [&](int i) {
          return _mm256_cvtps_epi32(_mm256_loadu2_m128(values + i + kApart, values + i) * inverse);
        };
        PIM_UNROLL
        for (int i = 0; i < kGroup; i += 16) {
          const int first = kLanes == 16 ? i : i - i % 32 / 2;
          store(codes + 2 * i, _mm256_packs_epi32(eight(first), eight(first + 4)));
        }
        *scales++ = largest[0] * (1.f / 4095 / 64);
      }
    store(scales, Vec{});  // they are read in whole vectors
  }

  // Some rows by a run of groups of every column.
  struct Pass {
    float* out;
    const Inputs* inputs;
    const float* scales;
    int rows, stride;  // which is that of the inputs' groups
    int first, groups;
    const void* next;  // what follows its last column
  };

  // What to fetch during a column, in a run of `columns`.
  static PIM_INLINE const uint8_t* ahead_of(const Pass& pass, const uint8_t* start, int column, int columns,
                                            int64_t stride) {
    const int ahead_by = 1 + (kLanes == 16 ? 24 : 48) / pass.groups, beyond = column + ahead_by - columns;
    return beyond < 0 ? start + ahead_by * stride : static_cast<const uint8_t*>(pass.next) + beyond * stride;
  }

#if defined(__AVX512F__)
  // Two columns share each load of the inputs, for which there are enough registers here.
  template <int Rows = kRows>
  static void add(const Pass& given, const Weights& weights, int64_t depth) {
    if constexpr (Rows > 1)
      if (given.rows < Rows) return add<Rows - 1>(given, weights, depth);
    const Pass pass = given;  // a copy, which no store can change
    const int half = (weights.columns + 1) / 2;
    const int64_t stride = weights.stride, to_scales = depth - pass.first * (kGroup - 4);
    const uint8_t* start = static_cast<const uint8_t*>(weights.at) + pass.first * kGroup;
    for (int column = 0; column < half; ++column, start += stride) {
      const int spacing = column + half < weights.columns ? half : 0;
      const uint8_t* ahead = ahead_of(pass, start, column, half, stride);
      for (int side = 0; side < 2; ++side) {
        const uint8_t* scales = ahead + side * half * stride + to_scales;
        __builtin_prefetch(scales), __builtin_prefetch(scales + 4 * pass.groups);
      }
      Vec totals[Rows][2] = {};
      for (int group = 0; group < pass.groups; ++group) {
        Ints codes[2][kVectors];
        float factors[2][kLanes];
        PIM_UNROLL
        for (int side = 0; side < 2; ++side) {
          const uint8_t* row = start + side * spacing * stride;
          for (int line = 0; line < kGroup; line += 64)
            __builtin_prefetch(ahead + side * half * stride + group * kGroup + line);
          store(factors[side], load(pass.scales + group * pass.stride) * load<float>(row + to_scales + 4 * group));
          PIM_UNROLL
          for (int i = 0; i < kVectors; ++i) codes[side][i] = fp8_weights(row + group * kGroup + 32 * i);
        }
        asm volatile("" : "+m"(factors));  // since a load broadcasts them for nothing
        PIM_UNROLL
        for (int row = 0; row < Rows; ++row) {
          Ints sums[2];
          PIM_UNROLL
          for (int i = 0; i < kVectors; ++i) {
            Ints inputs = pass.inputs[group * pass.stride + row].codes[i];
            keep_in_register(inputs);
            for (int side = 0; side < 2; ++side)
              sums[side] = i ? add_products(sums[side], codes[side][i], inputs)
                             : PIM_X86(madd_epi16, (Native)codes[side][i], (Native)inputs);
          }
          for (int side = 0; side < 2; ++side)
            keep_in_register(totals[row][side] += to_float((Bits)sums[side]) * broadcast(factors[side] + row));
        }
      }
      PIM_UNROLL
      for (int row = 0; row < Rows; row += 2) {
        const int next = row + 1 < Rows ? row + 1 : row;
        float sums[4];
        store_sums(sums, totals[row][0], totals[row][1], totals[next][0], totals[next][1]);
        PIM_UNROLL
        for (int i = 0; i < 4; ++i) {
          float& out = pass.out[(row + i / 2) * kTileColumns + column + i % 2 * spacing];
          if (row + i / 2 < Rows && (spacing || i % 2 == 0)) out = (pass.first ? out : 0) + sums[i];
        }
      }
    }
  }
#else
  // Adds one group of one column. The reader holds its first weights, and ends with those at `next`.
  template <int Rows>
  static PIM_INLINE void add_group(Vec (&totals)[Rows], const Inputs* inputs, const float* factors, Fp8Reader& reader,
                                   const uint8_t* from, const uint8_t* next) {
    Ints sums[Rows];
    PIM_UNROLL
    for (int i = 0; i < kVectors; i += 2) {
      const Ints weights[] = {reader.weights[0], reader.weights[1]};
      PIM_UNROLL
      for (int slot = 0; slot < 2 * Rows; ++slot) {
        const int row = slot % Rows, half = slot / Rows;
        reader.read(slot, 2 * Rows, i + 2 < kVectors ? from + (i + 2) * kStep / 2 : next);
        sums[row] = add_products(i + half ? sums[row] : Ints{}, weights[half], inputs[row].codes[i + half]);
        keep_in_register(sums[row]);
      }
    }
    PIM_UNROLL
    for (int row = 0; row < Rows; ++row) totals[row] += to_float((Bits)sums[row]) * broadcast(factors + row);
  }

  template <int Rows = kRows>
  static void add(const Pass& given, const Weights& weights, int64_t depth) {
    if constexpr (Rows > 1)
      if (given.rows < Rows) return add<Rows - 1>(given, weights, depth);
    const Pass pass = given;  // a copy, which no store can change
    const int64_t stride = weights.stride, to_scales = depth - pass.first * (kGroup - 4);
    const uint8_t* start = static_cast<const uint8_t*>(weights.at) + pass.first * kGroup;
    Vec totals[kColumns][Rows] = {};
    Fp8Reader reader;
    reader.read(0, 1, start);
    for (int column = 0; column < weights.columns; ++column, start += stride) {
      const uint8_t* ahead = ahead_of(pass, start, column, weights.columns, stride);
      __builtin_prefetch(ahead + to_scales), __builtin_prefetch(ahead + to_scales + 4 * pass.groups);
      const uint8_t* next_column = column + 1 < weights.columns ? start + stride : start;
      for (int group = 0; group < pass.groups; ++group) {
        fetch(ahead + group * kGroup, kGroup);
        const uint8_t* from = start + group * kGroup;
        float factors[kLanes];
        store(factors, load(pass.scales + group * pass.stride) * load<float>(start + to_scales + 4 * group));
        asm volatile("" : "+m"(factors));  // since a load broadcasts them for nothing
        add_group(totals[column % kColumns], pass.inputs + group * pass.stride, factors, reader, from,
                  group + 1 < pass.groups ? from + kGroup : next_column);
      }
      const int count = column % kColumns + 1;
      if (count < kColumns && column + 1 < weights.columns) continue;
      for (int row = 0; row < Rows; ++row) {
        float sums[kColumns], *out = pass.out + row * kTileColumns + column + 1 - count;
        store_sums(sums, totals[0][row], totals[1][row], totals[2][row], totals[3][row]);
        for (auto& each : totals) each[row] = Vec{};
        if (count == kColumns)
          store(out, (pass.first ? load<__m128>(out) : __m128{}) + load<__m128>(sums));
        else
          for (int i = 0; i < count; ++i) out[i] = (pass.first ? out[i] : 0) + sums[i];
      }
    }
  }
#endif

  static void multiply(float* tile, Packed block, Weights weights, float*) {
    const int passes = (block.rows + kRows - 1) / kRows, groups = block.depth / kGroup;
    const int most = kMostGroups / smaller(block.rows, kRows), slabs = (groups + most - 1) / most;
    for (int slab = 0, first = 0; slab < slabs; ++slab) {
      const int count = (groups - first) / (slabs - slab);
      const void* next =
          slab + 1 < slabs ? static_cast<const char*>(weights.at) + (first + count) * kGroup : weights.next;
      for (int pass = 0, row = 0; pass < passes; ++pass) {
        const int rows = (block.rows - row) / (passes - pass), at = first * block.rows + row;
        add({tile + row * kTileColumns, inputs_of(block) + at, scales_of(block) + at, rows, block.rows, first, count,
             next},
            weights, block.depth);
        row += rows;
      }
      first += count;
    }
  }
};

}  // namespace
}  // namespace pim
#endif
