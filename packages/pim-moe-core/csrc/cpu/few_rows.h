// A few rows by the formats of the usual files, with VNNI. A vector runs along two rows of the matrix, which takes far
// fewer loads than a slab does, and the codes never leave the registers.
#pragma once

#include <cstddef>

#include "rounded.h"
#include "spans.h"

namespace pim {
namespace {

template <class F>
struct FewRows;

#if defined(__AVX512VNNI__)
template <class F>
struct FewRows {
  static constexpr int kPairs = 2, kColumns = 2 * kPairs, kBytes = 256 / F::kWeights * F::kBytes;
  static constexpr int kGroups = 32 / F::kGroup, kWords = F::kGroup / 4;
  // With more, a slab is faster.
  static constexpr int kRows = F::kZero && kGroups == 1 ? 8 : 7;

  // 256 inputs of one row, as half a span. With a kZero, `offsets` start the sums. Otherwise they are floats that meet
  // the mins.
  struct Inputs {
    __m256i codes[8], offsets[kGroups], scales;
  };

  static int most_rows(int64_t depth) {
    return depth % 256 || !depth ? 0 : smaller(kRows, kWorkFloats * sizeof(float) / (depth / 256 * sizeof(Inputs)));
  }

  static PIM_INLINE Bits twice(const __m256i& eight) { return (Bits)_mm512_maskz_broadcast_i64x4(0xFF, eight); }

  static PIM_INLINE Bits add(Bits sums, Bits codes, Bits inputs) {
    return (Bits)PIM_X86(dpbusd_epi32, (Native)sums, (Native)codes, (Native)inputs);
  }

  // Two at once.
  static PIM_INLINE void arrange(Inputs& first, Inputs& second, Pair groups) {
    const auto put = [](__m256i& low, __m256i& high, Bits both) {
      low = load<__m256i>(&both), high = load<__m256i>(reinterpret_cast<const char*>(&both) + sizeof low);
    };
    const Quad codes[] = {groups.quad(sizeof(Group)), (groups + 16).quad(sizeof(Group))};
    const Quad factors = (groups + offsetof(Group, scale)).quad(sizeof(Group));
    put(first.scales, second.scales, factors.at[0]);
    PIM_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      Bits sums{};
      PIM_UNROLL
      for (int i = group * kWords; i < (group + 1) * kWords; ++i) {
        put(first.codes[i], second.codes[i], codes[i / 4].at[i % 4]);
        sums = add(sums, Bits{} + kOnes, codes[i / 4].at[i % 4]);
      }
      put(first.offsets[group], second.offsets[group], F::kZero ? -sums * F::kZero : factors.at[kGroups + group]);
    }
  }

  template <int Rows>
  static PIM_INLINE void add_spans(Vec (&totals)[Rows * kPairs], const Inputs* x, const Spans<F> (&spans)[kPairs]) {
    constexpr int kCount = Rows * kPairs;
    Vec firsts[kCount];
    PIM_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      Bits sums[kCount];
      PIM_UNROLL
      for (int i = 0; i < kCount; ++i) sums[i] = F::kZero ? twice(x[i / kPairs].offsets[group]) : Bits{};
      PIM_UNROLL
      for (int word = group * kWords; word < (group + 1) * kWords; ++word) {
        const Bits codes[] = {spans[0].codes(word), spans[1].codes(word)};
        PIM_UNROLL
        for (int i = 0; i < kCount; ++i)
          keep_in_register(sums[i] = add(sums[i], codes[i % kPairs], twice(x[i / kPairs].codes[word])));
      }
      const Vec scales[] = {spans[0].scales(group), spans[1].scales(group)};
      PIM_UNROLL
      for (int i = 0; i < kCount; ++i) {
        if constexpr (!F::kZero) totals[i] -= spans[i % kPairs].mins(group) * (Vec)twice(x[i / kPairs].offsets[group]);
        const Vec sum = to_float(sums[i]), scale = scales[i % kPairs], step = (Vec)twice(x[i / kPairs].scales);
        // Two groups share the product with the step. Their scales come from fp16, so `sum * scale` cannot overflow.
        if (kGroups == 1)
          totals[i] += sum * (scale * step);
        else if (group == 0)
          keep_in_register(firsts[i] = sum * scale);
        else
          totals[i] += (firsts[i] + sum * scale) * step;
      }
    }
  }

  // Lane i of each half is the sum of that half of totals[i].
  template <int Run = 4>
  static PIM_INLINE Vec sums_of(const Vec* totals) {
    if constexpr (Run == 0)
      return *totals;
    else
      return fold<Run>(sums_of<Run / 2>(totals), sums_of<Run / 2>(totals + Run));
  }

  // The columns are a quarter of the tile apart, so that the weights are read as four long runs. Those may overlap.
  template <int Rows = kRows>
  static __attribute__((noinline)) void dots(int rows, float* tile, const Inputs* inputs, int spans, Weights weights) {
    if constexpr (Rows > 1)
      if (rows < Rows) return dots<Rows - 1>(rows, tile, inputs, spans, weights);
    const int quarter = (weights.columns + kColumns - 1) / kColumns;
    const auto start = [&](int run) { return smaller(run * quarter, weights.columns - quarter); };
    const auto first_of = [&](int run) {
      return static_cast<const uint8_t*>(weights.at) + start(run) * weights.stride;
    };
    Pair at[] = {{first_of(0), first_of(1)}, {first_of(2), first_of(3)}};
    Vec kept[Rows * kPairs][8];  // the lanes are added up for 8 turns at once
    for (int first = 0; first < quarter; first += 8) {
      const int turns = smaller(8, quarter - first);
      if (turns < 8) std::memset(kept, 0, sizeof kept);
      for (int turn = 0; turn < turns; ++turn) {
        auto ahead = Fetching<kColumns, 3>::along(weights, first + turn, quarter);
        Vec totals[Rows * kPairs] = {};
        for (int span = 0; span < spans; ++span) {
          ahead.step(kBytes);
          add_spans<Rows>(totals, inputs + span * Rows, {{at[0] + span * kBytes}, {at[1] + span * kBytes}});
        }
        PIM_UNROLL
        for (int i = 0; i < Rows * kPairs; ++i) kept[i][turn] = totals[i];
        for (Pair& pair : at) pair = pair + weights.stride;
      }
      for (int i = 0; i < Rows * kPairs; ++i) {
        float sums[2][8];
        store(sums, sums_of(kept[i]));
        for (int half = 0; half < 2; ++half) {
          float* out = tile + i / kPairs * kTileColumns + start(i % kPairs * 2 + half) + first;
          turns == 8 ? store(out, load<__m256>(sums[half])) : void(std::memcpy(out, sums[half], turns * sizeof(float)));
        }
      }
    }
  }

  static void multiply(float* tile, Packed block, Weights weights, float* work) {
    const int spans = block.depth / 256;
    auto* inputs = reinterpret_cast<Inputs*>(work);  // [spans, rows]
    for (int row = 0; row < block.rows; ++row) {
      const auto groups = [&](int span) {
        return reinterpret_cast<const uint8_t*>(block.words) + (row * spans + span) * 8 * sizeof(Group);
      };
      for (int i = 0; i < spans; i += 2) {
        const int next = smaller(i + 1, spans - 1);
        arrange(inputs[i * block.rows + row], inputs[next * block.rows + row], {groups(i), groups(next)});
      }
    }
    dots(block.rows, tile, inputs, spans, weights);
  }
};
#endif

}  // namespace
}  // namespace pim
