// Products of integer formats. The rows are rounded to int8 in groups of 32, each slab of weights is unpacked into
// L1, and one loop multiplies for all formats. Scales and sums have 32 bits, so that no outlier overflows them.
#pragma once

#include "integer_ops.h"
#include "unpack.h"

namespace pim {
namespace {

#if defined(__AVX512VNNI__)
constexpr bool kHasVnni = true;
#else
constexpr bool kHasVnni = false;
#endif

// How many products of codes up to `most` the 16-bit lanes of vpmaddubsw can add up. With 0, not even one, and the
// codes are taken as signed.
constexpr int run_for(int most) { return kHasVnni || most <= 16 ? 8 : most <= 32 ? 4 : most <= 64 ? 2 : most <= 128; }

#if defined(__AVX2__)

// 32 inputs of one row.
struct Group {
  int8_t codes[32];
  float scale;
  float sums[3];  // times the scale: of all, and of each half
};

struct Rounded {
  static int64_t groups(int64_t depth) { return (depth + 31) / 32; }
  static int64_t packed_words(int rows, int64_t depth) { return rows * groups(depth) * sizeof(Group) / 4; }

  template <class F>
  static void pack(Packed block, const void* const* rows, int64_t first, int64_t count) {
    for (int row = 0; row < block.rows; ++row) {
      Group* to = reinterpret_cast<Group*>(block.words) + row * groups(block.depth) + first / 32;
      const auto* from = static_cast<const typename F::Element*>(rows[row]);
      for (int64_t k = 0; k < count; k += 32) {
        alignas(64) float values[32];
        PIM_UNROLL
        for (int i = 0; i < 32; i += kLanes)
          store(values + i, k + i < count ? words_within<F>(from + k + i, count - k - i) : Vec{});
        round(*to++, values);
      }
    }
  }

  static PIM_INLINE void round(Group& group, const float* values) {
    const __m256 largest = largest_size<32>(values);
    const __m256 inverse = 127.f / _mm256_max_ps(largest, _mm256_set1_ps(0x1p-120f));
    __m256i codes[4];
    PIM_UNROLL
    for (int i = 0; i < 4; ++i) codes[i] = _mm256_cvtps_epi32(load<__m256>(values + 8 * i) * inverse);
    const __m256i mixed =
        _mm256_packs_epi16(_mm256_packs_epi32(codes[0], codes[1]), _mm256_packs_epi32(codes[2], codes[3]));
    const __m256i bytes = _mm256_permutevar8x32_epi32(mixed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    store(group.codes, bytes);
    const __m256i eights = _mm256_sad_epu8(bytes ^ _mm256_set1_epi8(-128), _mm256_setzero_si256());
    const int low = eights[0] + eights[1] - 16 * 128, high = eights[2] + eights[3] - 16 * 128;
    store(&group.scale, _mm_cvtepi32_ps(_mm_setr_epi32(1, low + high, low, high)) * (largest[0] * (1.f / 127)));
  }
};

template <int GroupSize, int Run>
struct Integers {
  static constexpr int kVectors = 2, kWidth = kVectors * kLanes, kRows = kLanes == 16 ? 6 : Run == 8 ? 5 : 4;
  static constexpr int kWords = GroupSize / 4, kRun = Run < kWords ? Run : kWords;

  // The sums of one group.
  template <int Rows>
  static PIM_INLINE void dots(Ints (&sums)[Rows][kVectors], const Slab* slabs, int word, const int8_t* x,
                              int64_t stride) {
    [[maybe_unused]] Ints shorts[Rows][kVectors];
    PIM_UNROLL
    for (int i = 0; i < kWords; ++i) {
      Ints codes[kVectors];
      PIM_UNROLL
      for (int v = 0; v < kVectors; ++v) codes[v] = (Ints)slabs[v].codes[word + i];
      PIM_UNROLL
      for (int row = 0; row < Rows; ++row) {
        const Ints inputs = Ints{} + load<int32_t>(x + row * stride + 4 * i);
        PIM_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          Ints& sum = sums[row][v];
          if (i == 0) sum = Ints{};
#if defined(__AVX512VNNI__)
          sum = PIM_X86(dpbusd_epi32, (Native)sum, (Native)codes[v], (Native)inputs);
#else
          if constexpr (Run == 0) {
            sum += add_pairs(multiply_bytes(PIM_X86(abs_epi8, (Native)codes[v]), with_signs(inputs, codes[v])));
            keep_in_register(sum);
          } else {
            Ints& run = shorts[row][v];
            const Ints pairs = multiply_bytes(codes[v], inputs);
            run = i % kRun ? PIM_X86(add_epi16, (Native)run, (Native)pairs) : pairs;
            keep_in_register(run);
            if (i % kRun == kRun - 1) sum += add_pairs(run);
            if (i % kRun == kRun - 1 && kRun == 1) keep_in_register(sum);
          }
#endif
        }
      }
    }
  }

  // Adds to out [rows, kTileColumns], or on the `first` slab sets it.
  template <int Rows = kRows>
  static __attribute__((noinline)) void add(int rows, float* out, const Slab* slabs, const Group* x, int64_t stride,
                                            int groups, bool first, Lookahead& lookahead, int pace) {
    if constexpr (Rows > 1)
      if (rows < Rows) return add<Rows - 1>(rows, out, slabs, x, stride, groups, first, lookahead, pace);
    Vec totals[Rows][kVectors];
    PIM_UNROLL
    for (int i = 0; i < Rows * kVectors; ++i)
      totals[i / kVectors][i % kVectors] =
          first ? Vec{} : load(out + i / kVectors * kTileColumns + i % kVectors * kLanes);
    Lookahead ahead = lookahead;
    for (int whole = 0; whole < groups; ++whole, ++x) {
      ahead.step(pace);
      PIM_UNROLL
      for (int part = 0; part < 32 / GroupSize; ++part) {
        const int group = whole * (32 / GroupSize) + part;
        Ints sums[Rows][kVectors];
        dots(sums, slabs, group * kWords, x->codes + part * GroupSize, stride * sizeof(Group));
        PIM_UNROLL
        for (int i = 0; i < Rows * kVectors; ++i) {
          const int row = i / kVectors, v = i % kVectors;
          const Group& inputs = x[row * stride];
          totals[row][v] += to_float((Bits)sums[row][v]) * (slabs[v].scales[group] * inputs.scale);
          if constexpr (Run != 0)
            totals[row][v] -= slabs[v].offsets[group] * inputs.sums[GroupSize == 32 ? 0 : 1 + part];
        }
      }
    }
    lookahead = ahead;
    PIM_UNROLL
    for (int i = 0; i < Rows * kVectors; ++i)
      store(out + i / kVectors * kTileColumns + i % kVectors * kLanes, totals[i / kVectors][i % kVectors]);
  }

  static void multiply(const Unpacker& format, float* tile, Packed block, Weights weights, float* work) {
    Slab slabs[kVectors];
    const int64_t stride = Rounded::groups(block.depth), apart = kWidth / Lookahead::kRuns * weights.stride;
    const int passes = (block.rows + kRows - 1) / kRows, steps = passes * stride;
    const int64_t blocks = (block.depth + format.weights - 1) / format.weights;
    const int pace = (apart - kVectors * blocks * Lookahead::share_of(format.bytes) + steps - 1) / steps;
    const auto* x = reinterpret_cast<const Group*>(block.words);
    for (int column = 0; column < weights.columns; column += kWidth) {
      const int left = weights.columns - column;
      const void* next =
          left > kWidth ? static_cast<const char*>(weights.at) + (column + kWidth) * weights.stride : weights.next;
      Lookahead ahead{static_cast<const char*>(next), apart};
      float* out = left < kWidth ? work : tile + column;
      for (int64_t k = 0; k < block.depth; k += Slab::kDepth) {
        const int count = smaller(Slab::kDepth, block.depth - k);
        for (int v = 0; v < kVectors; ++v) format.fill(slabs[v], weights, column + v * kLanes, k, count, ahead);
        for (int pass = 0, row = 0; pass < passes; ++pass) {
          const int rows = smaller(kRows, block.rows - row);
          add(rows, out + row * kTileColumns, slabs, x + row * stride + k / 32, stride, Rounded::groups(count), k == 0,
              ahead, pace);
          row += rows;
        }
      }
      for (int row = 0; row < block.rows && left < kWidth; ++row)
        std::memcpy(tile + row * kTileColumns + column, work + row * kTileColumns, left * sizeof(float));
    }
  }
};

#endif

}  // namespace
}  // namespace pim
