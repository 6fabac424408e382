// Block-scaled FP8. A row is its e4m3 bytes, and then a float32 scale for each `detail` of them.
#pragma once

#include "expand.h"
#include "integer_ops.h"

namespace pim {
namespace {

struct Fp8 {
  static constexpr int kStep = 2 * kLanes;

  // A 256th of kStep values: moved up by 7 bits, they are fp16 with another bias.
  static PIM_INLINE void read(Vec (&values)[2], const uint8_t* from) {
    using Shorts = uint16_t __attribute__((vector_size(2 * kStep)));
#if defined(__AVX512F__)
    const Shorts wide = (Shorts)_mm512_maskz_cvtepi8_epi16(~0u, load<__m256i>(from));
#elif defined(__AVX2__)
    const Shorts wide = (Shorts)_mm256_cvtepi8_epi16(load<__m128i>(from));
#else
    using Signed = int8_t __attribute__((vector_size(kStep)));
    const Shorts wide = __builtin_convertvector(load<Signed>(from), Shorts);
#endif
    uint16_t halves[kStep];
    store(halves, wide << 7 & 0xBFFF);
    values[0] = Float16::words(halves), values[1] = Float16::words(halves + kLanes);
  }

  static PIM_INLINE float scale(const uint8_t* row, int64_t depth, int64_t block) {
    return load<float>(row + depth + 4 * block);
  }

  static void expand(Target target, Weights weights, int64_t depth, int64_t first, int64_t count) {
    alignas(64) float values[kExpanded + kStep];
    const int64_t width = weights.detail;
    for (int row = 0; row < weights.columns; ++row) {
      const auto* at = static_cast<const uint8_t*>(weights.at) + row * weights.stride;
      for (int64_t start = first; start < first + count; start += kExpanded) {
        const int64_t end = smaller(start + kExpanded, first + count);
        fetch(at + 4 * weights.stride + start, end - start);
        for (int64_t k = start, block = start / width; k < end; k = ++block * width) {
          const float factor = scale(at, depth, block);
          for (const int64_t stop = smaller(end, (block + 1) * width); k < stop; k += kStep) {
            uint8_t padded[kStep] = {};
            if (k + kStep > depth) std::memcpy(padded, at + k, depth - k);
            Vec two[2];
            read(two, k + kStep > depth ? padded : at + k);
            PIM_UNROLL
            for (int i = 0; i < 2; ++i) {
              // The largest code of each sign, which would be 480, stands for NaN.
              const Ints is_nan = (Ints)((Bits)two[i] << 1) == int32_t(0x3FF00000u << 1);
              store(values + k - start + i * kLanes, (Ints)(two[i] * 256.f * factor) | is_nan);
            }
          }
        }
        target.put(row, start - first, values, end - start);
      }
    }
  }
};

#if defined(__AVX2__)
// Products in 16-bit integers, which multiply twice as fast as floats. A weight counts in 64ths, so only codes below
// 1/8 are rounded, where the largest is 448. Each 128 inputs are rounded to 13 bits. Rows lie as stream.h packs them.
struct Fp8Dots {
  static constexpr int kGroup = 128, kStep = 4 * kLanes, kRows = 12;
  // So that the rounded inputs of one pass stay in L1.
  static constexpr int kMostGroups = 96;

  struct Inputs {
    int16_t codes[kGroup];
  };

  // The codes get the order in which `read` gives the weights.
  static PIM_INLINE float round(Inputs& inputs, const float* values) {
    const __m256 largest = largest_size<kGroup>(values);
    const __m256 inverse = 4095.f / _mm256_max_ps(largest, _mm256_set1_ps(0x1p-110f));
    PIM_UNROLL
    for (int i = 0; i < kGroup; i += 8) {
      const __m256i wide = _mm256_cvtps_epi32(load<__m256>(values + i) * inverse);
      const int at = i / kStep * kStep + i % 16 / 8 * kStep / 2 + i % kStep / 16 * 8;
      store(inputs.codes + at, _mm_packs_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1)));
    }
    return largest[0] * (1.f / 4095 / 64);
  }

  // Each mantissa times its power of two. Both are negated, since only then the largest power fits.
  static PIM_INLINE void read(Ints (&weights)[2], const uint8_t* from) {
    const Bits bytes = load<Bits>(from), exponents = of_bytes(bytes, 3, 4);
    const Bits low = levels(exponents, 0xF8FCFE00, 0x80C0E0F0, 0, 0);
    const Bits high = levels(exponents, 0xFFFFFF00, 0xFFFFFFFF, 0xF8FCFEFF, 0x80C0E0F0);
#if defined(__AVX512F__)
    const Bits mantissas =
        levels((bytes & kOnes * 7) | (bytes >> 4 & kOnes * 8), 0xA8B0B8C0, 0x889098A0, 0x58504840, 0x78706860);
#else
    const Ints mantissas =
        PIM_X86(sign_epi8, (Native)levels(bytes & kOnes * 7, 0xA8B0B8C0, 0x889098A0, 0, 0), (Native)bytes);
#endif
    weights[0] = PIM_X86(mulhrs_epi16, (Native)PIM_X86(unpacklo_epi8, Native{}, (Native)mantissas),
                         (Native)PIM_X86(unpacklo_epi8, (Native)low, (Native)high));
    weights[1] = PIM_X86(mulhrs_epi16, (Native)PIM_X86(unpackhi_epi8, Native{}, (Native)mantissas),
                         (Native)PIM_X86(unpackhi_epi8, (Native)low, (Native)high));
  }

  // Some rows by a run of whole groups of every column.
  struct Pass {
    float* out;
    const Inputs* inputs;  // [groups, rows], as are the scales
    const float* scales;
    int first, groups;
    const void* next;  // what follows its last column
  };

  template <int Rows = kRows>
  static void add(int rows, const Pass& pass, const Weights& weights, int64_t depth) {
    if constexpr (Rows > 1)
      if (rows < Rows) return add<Rows - 1>(rows, pass, weights, depth);
    const int64_t stride = weights.stride;
    const int groups = pass.groups, ahead_by = 1 + 48 / groups;
    for (int column = 0; column < weights.columns; ++column) {
      const uint8_t* row_start = static_cast<const uint8_t*>(weights.at) + column * stride;
      const uint8_t *from = row_start + pass.first * kGroup, *factors = row_start + depth + 4 * pass.first;
      const int beyond = column + ahead_by - weights.columns;
      const uint8_t* ahead =
          beyond < 0 ? from + ahead_by * stride : static_cast<const uint8_t*>(pass.next) + beyond * stride;
      __builtin_prefetch(ahead + (factors - from));
      Vec totals[Rows] = {};
      for (int group = 0; group < groups; ++group, from += kGroup, ahead += kGroup) {
        fetch(ahead, kGroup);
        Ints sums[Rows] = {};
        PIM_UNROLL
        for (int k = 0; k < kGroup; k += kStep) {
          Ints two[2];
          read(two, from + k);
          PIM_UNROLL
          for (int row = 0; row < Rows; ++row) {
            const int16_t* codes = pass.inputs[group * Rows + row].codes + k;
            sums[row] =
                add_products(add_products(sums[row], two[0], load<Ints>(codes)), two[1], load<Ints>(codes + kStep / 2));
            keep_in_register(sums[row]);
          }
        }
        const Vec factor = splat(load<float>(factors + 4 * group));
        PIM_UNROLL
        for (int row = 0; row < Rows; ++row)
          totals[row] += to_float((Bits)sums[row]) * factor * pass.scales[group * Rows + row];
      }
      PIM_UNROLL
      for (int row = 0; row < Rows; ++row) {
        float& result = pass.out[row * kTileColumns + column];
        result = (pass.first ? result : 0) + sum_lanes(totals[row]);
      }
    }
  }

  static void multiply(float* tile, Packed block, Weights weights, float*) {
    alignas(64) Inputs inputs[kMostGroups];
    float scales[kMostGroups];
    const int passes = (block.rows + kRows - 1) / kRows, groups = block.depth / kGroup;
    const int most = kMostGroups / smaller(block.rows, kRows), slabs = (groups + most - 1) / most;
    for (int slab = 0, first = 0; slab < slabs; ++slab) {
      const int count = (groups - first) / (slabs - slab);
      const void* next =
          slab + 1 < slabs ? static_cast<const char*>(weights.at) + (first + count) * kGroup : weights.next;
      for (int pass = 0, row = 0; pass < passes; ++pass) {
        const int rows = (block.rows - row) / (passes - pass);
        for (int i = 0; i < count * rows; ++i)
          scales[i] = round(inputs[i], block.words + (row + i % rows) * block.depth + (first + i / rows) * kGroup);
        add(rows, {tile + row * kTileColumns, inputs, scales, first, count, next}, weights, block.depth);
        row += rows;
      }
      first += count;
    }
  }
};
#endif

}  // namespace
}  // namespace pim
