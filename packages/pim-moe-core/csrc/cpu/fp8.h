// Block-scaled FP8. A row is its e4m3 bytes, and then a float32 scale for each `detail` of them.
#pragma once

#include "expand.h"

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

}  // namespace
}  // namespace pim
