// One row by the formats of the usual files, on AVX2. A vector runs along a row of the matrix, so only the sums are
// transposed, of which there are fewer than codes. That takes up to a fifth less time than the loop for all formats.
#pragma once

#include "rounded.h"
#include "unpack.h"

namespace pim {
namespace {

// `add` takes the kSpan weights at an address. `half_of` names the 16 inputs that one side of a vector of codes meets.
template <class F>
struct Along {};

// Does the first columns, or none if the row is not whole spans or is too long, and returns their number.
template <class F>
int multiply_along(float* tile, Packed block, Weights weights, float* work);

#if defined(__AVX2__) && !defined(__AVX512F__)
constexpr int kSpan = 256;

// The inputs of a span, in the order of a format's vectors.
struct Span {
  Bits codes[8];
  Vec scales[2], sums[2];
};

PIM_INLINE Bits pairs_of(Bits codes, Bits inputs) { return (Bits)_mm256_maddubs_epi16((Native)codes, (Native)inputs); }
PIM_INLINE Bits add_shorts(Bits a, Bits b) { return (Bits)_mm256_add_epi16((Native)a, (Native)b); }
PIM_INLINE Bits on_both_sides(const uint8_t* at) { return (Bits)_mm256_broadcastsi128_si256(load<__m128i>(at)); }

// Lane i of each side is the sum of that side of parts[i].
PIM_INLINE Vec sums_of(const Bits (&parts)[4]) {
  constexpr std::make_integer_sequence<int, kLanes> lanes;
  const Bits a = add_shorts(zip<1, false>(parts[0], parts[1], lanes), zip<1, true>(parts[0], parts[1], lanes));
  const Bits b = add_shorts(zip<1, false>(parts[2], parts[3], lanes), zip<1, true>(parts[2], parts[3], lanes));
  const Bits shorts = add_shorts(zip<2, false>(a, b, lanes), zip<2, true>(a, b, lanes));
  return to_float((Bits)add_products(Ints{}, (Ints)shorts, Ints{} + 0x10001));
}

// A whole group's products must fit into 16 bits.
template <class Scale, class Levels, int Zero, int Most>
  requires(Scale::kBytes < 4 && Most * 32 <= 1008)
struct Along<FourBits<Scale, Levels, Zero, Most>> {
  static constexpr int kBytes = Scale::kBytes + 16;
  static constexpr int half_of(int vector, int side) { return vector / 2 * 4 + 2 * side + vector % 2; }

  static PIM_INLINE Vec add(Vec total, const uint8_t* at, const Span& x) {
    Bits parts[4];
    PIM_UNROLL
    for (int i = 0; i < 4; ++i) {
      const uint8_t* first = at + 2 * i * kBytes + Scale::kBytes;
      const Bits bytes = side_by_side(first, first + kBytes);
      parts[i] = add_shorts(pairs_of(Levels::of(of_bytes(bytes, 0, 4)), x.codes[2 * i]),
                            pairs_of(Levels::of(of_bytes(bytes, 4, 4)), x.codes[2 * i + 1]));
    }
    // These loads are placed so that lane i of each side holds the scale that goes with that lane of the sums.
    const auto with = [&](int i) { return load<__m256i>(at + i * (2 * kBytes - 4)); };
    const Bits words = (Bits)_mm256_blend_epi32(_mm256_blend_epi32(with(0), with(1), 0x22),
                                                _mm256_blend_epi32(with(2), with(3), 0x88), 0xCC);
    const Vec scales = Scale::of(words >> Bits{0, 0, 0, 0, 1, 1, 1, 1} * (8 * Scale::kBytes));
    return total + (sums_of(parts) * x.scales[0] - x.sums[0]) * scales;
  }
};

template <>
struct Along<formats::q4_k> {
  static constexpr int half_of(int vector, int side) { return vector + 8 * side; }

  static PIM_INLINE Vec add(Vec total, const uint8_t* at, const Span& x) {
    Bits parts[4];
    PIM_UNROLL
    for (int i = 0; i < 4; i += 2) {
      const uint8_t* first = at + 16 + 16 * i;
      const Bits early = side_by_side(first, first + 64), late = side_by_side(first + 16, first + 80);
      PIM_UNROLL
      for (int high = 0; high < 2; ++high)
        parts[i + high] = add_shorts(pairs_of(of_bytes(early, 4 * high, 4), x.codes[2 * (i + high)]),
                                     pairs_of(of_bytes(late, 4 * high, 4), x.codes[2 * (i + high) + 1]));
    }
    // Each lane gets 16 times its group's scale in the lower half, and 16 times its min in the upper.
    constexpr Bits kLane{0, 1, 2, 3, 0, 1, 2, 3}, kLater{0, 0, 0, 0, ~0u, ~0u, ~0u, ~0u};
    const Bits head = on_both_sides(at);
    const Bits bytes = pick_bytes(head, kLater ? 0x080C040C + kLane * kOnes : 0x80088004 + kLane * 0x10001);
    const Bits low = (Bits)_mm256_mullo_epi16((Native)(bytes & (kLater ? Bits{} + 0xF0000F : Bits{} + 0x3F003F)),
                                              (Native)(kLater ? Bits{} + 0x10010 : Bits{} + 0x100010));
    const Bits both = low | (bytes >> 6 & 0x3000300);
    const Vec factors = _mm256_cvtph_ps(_mm_set1_epi32(load<int32_t>(at))) * 0.0625f;
    const Vec scales = to_float(both & 0xFFFF) * x.scales[0], mins = to_float(both >> 16) * x.sums[0];
    return total + sums_of(parts) * scales * _mm256_moveldup_ps(factors) - mins * _mm256_movehdup_ps(factors);
  }
};

template <>
struct Along<formats::q6_k> {
  static constexpr int half_of(int vector, int side) { return 2 * vector + side; }

  static PIM_INLINE Vec add(Vec total, const uint8_t* at, const Span& x) {
    const Bits scales = on_both_sides(at + 192);
    Vec sum{};
    PIM_UNROLL
    for (int later = 0; later < 2; ++later) {
      const Bits high = load<Bits>(at + 128 + 32 * later);
      const Bits low[] = {load<Bits>(at + 64 * later), load<Bits>(at + 64 * later + 32)};
      Bits parts[4];
      PIM_UNROLL
      for (int run = 0; run < 4; ++run)
        parts[run] =
            pairs_of(of_bytes(low[run % 2], run / 2 * 4, 4) | moved(high, 2 * run, 2, 4), x.codes[4 * later + run]);
      const Bits to_top = (Bits{0, 2, 4, 6, 1, 3, 5, 7} + 8 * later) << 24 | 0x808080;
      sum +=
          (sums_of(parts) * x.scales[later] - x.sums[later]) * to_float((Bits)((Ints)pick_bytes(scales, to_top) >> 24));
    }
    return total + sum * _mm256_cvtph_ps(_mm_set1_epi16(load<int16_t>(at + 208)));
  }
};

template <class F>
void arrange(Span& span, const Group* x) {
  for (int vector = 0; vector < 8; ++vector) {
    for (int side = 0; side < 2; ++side) {
      const int half = Along<F>::half_of(vector, side), place = vector * 16 / F::kGroup, lane = 4 * side + place % 4;
      const Group& group = x[half / 2];
      std::memcpy(reinterpret_cast<char*>(span.codes + vector) + 16 * side, group.codes + half % 2 * 16, 16);
      span.scales[place / 4][lane] = group.scale;
      span.sums[place / 4][lane] = group.sums[F::kGroup == 32 ? 0 : 1 + half % 2] * (F::kZero ? F::kZero : 1);
    }
  }
}

template <class F>
int multiply_along(float* tile, Packed block, Weights weights, float* work) {
  constexpr int kRuns = 2, kBytes = kSpan / F::kWeights * F::kBytes;
  const int64_t count = block.depth / kSpan;
  if (block.depth % kSpan || count * sizeof(Span) > kWorkFloats * sizeof(float)) return 0;
  auto* spans = reinterpret_cast<Span*>(work);
  for (int i = 0; i < count; ++i) arrange<F>(spans[i], reinterpret_cast<const Group*>(block.words) + i * (kSpan / 32));
  const int spacing = weights.columns / kRuns;
  const int64_t apart = spacing * weights.stride;
  for (int column = 0; column < spacing; ++column) {
    auto ahead = Fetching<kRuns, 3>::along(weights, column, spacing);
    const uint8_t* at = static_cast<const uint8_t*>(weights.at) + column * weights.stride;
    Vec totals[kRuns] = {};
    for (int i = 0; i < count; ++i, at += kBytes) {
      ahead.step(kBytes);
      PIM_UNROLL
      for (int run = 0; run < kRuns; ++run) {
        keep_in_register(totals[run] = Along<F>::add(totals[run], at + run * apart, spans[i]));
        asm volatile("" : : : "memory");  // or GCC would hold the inputs for the next run, and spill the rest
      }
    }
    for (int run = 0; run < kRuns; ++run) tile[run * spacing + column] = sum_lanes(totals[run]);
  }
  return spacing * kRuns;
}
#endif

}  // namespace
}  // namespace pim
