// Block-scaled FP8. A row is its e4m3 bytes, and then a float32 scale for each `detail` of them.
#pragma once

#include "expand.h"
#include "stream.h"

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
    alignas(64) float values[Slab::kDepth + kStep];
    const int64_t width = weights.detail;
    for (int row = 0; row < weights.columns; ++row) {
      const auto* at = static_cast<const uint8_t*>(weights.at) + row * weights.stride;
      for (int64_t start = first; start < first + count; start += Slab::kDepth) {
        const int64_t end = smaller(start + Slab::kDepth, first + count);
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

  // For few rows, which lie as stream.h packs them. The depth and the blocks' width are multiples of kStep.
  static constexpr int kColumns = 2, kRows = kLanes == 16 ? 8 : 4, kMostRows = 3 * kRows;

  template <int Rows = kRows>
  static const uint8_t* dots(int rows, float* out, const float* x, const uint8_t* const (&weights)[kColumns],
                             int64_t depth, const Weights& matrix, const uint8_t* ahead, int pace) {
    if constexpr (Rows > 1)
      if (rows < Rows) return dots<Rows - 1>(rows, out, x, weights, depth, matrix, ahead, pace);
    // With one row, two sums for each result hide the latency of adding.
    constexpr int kChains = Rows <= 2 ? 2 : 1;
    Vec totals[Rows][kColumns] = {};
    for (int64_t k = 0, block = 0; k < depth; ++block) {
      Vec sums[Rows][kColumns][kChains] = {};
      for (const int64_t end = smaller(depth, k + matrix.detail); k < end; k += kStep, ahead += pace) {
        PIM_UNROLL
        for (int column = 0; column < kColumns; ++column) {
          if (k % 32 == 0) __builtin_prefetch(ahead + column * matrix.stride);
          Vec two[2];
          read(two, weights[column] + k);
          PIM_UNROLL
          for (int i = 0; i < 2 * Rows; ++i)
            sums[i / 2][column][i % kChains] += two[i % 2] * load(x + i / 2 * depth + k + i % 2 * kLanes);
        }
      }
      PIM_UNROLL
      for (int i = 0; i < Rows * kColumns; ++i) {
        const auto& sum = sums[i / kColumns][i % kColumns];
        totals[i / kColumns][i % kColumns] +=
            (kChains == 2 ? sum[0] + sum[kChains - 1] : sum[0]) * scale(weights[i % kColumns], depth, block);
      }
    }
    PIM_UNROLL
    for (int i = 0; i < Rows * kColumns; ++i)
      out[i / kColumns * kColumns + i % kColumns] = 256.f * sum_lanes(totals[i / kColumns][i % kColumns]);
    return ahead;
  }

  static void multiply(float* tile, Packed block, Weights weights, float*) {
    constexpr int kAhead = 4;  // columns
    const int passes = (block.rows + kRows - 1) / kRows, pace = (kStep + passes - 1) / passes;
    const auto row_at = [&](const void* from, int column) {
      return static_cast<const uint8_t*>(from) + column * weights.stride;
    };
    for (int column = 0; column < weights.columns; column += kColumns) {
      const uint8_t* const two[] = {row_at(weights.at, column),
                                    row_at(weights.at, smaller(column + 1, weights.columns - 1))};
      const int beyond = column + kAhead - weights.columns;
      const uint8_t* ahead = beyond < 0 ? row_at(weights.at, column + kAhead) : row_at(weights.next, beyond);
      for (int pass = 0, row = 0; pass < passes; ++pass) {
        const int rows = (block.rows - row) / (passes - pass);
        float results[kRows * kColumns];
        ahead = dots(rows, results, block.words + row * block.depth, two, block.depth, weights, ahead, pace);
        for (int i = 0; i < rows * kColumns; ++i)
          if (column + i % kColumns < weights.columns)
            tile[(row + i / kColumns) * kTileColumns + column + i % kColumns] = results[i];
        row += rows;
      }
    }
  }
};

}  // namespace
}  // namespace pim
