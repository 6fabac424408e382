// Rows as the integer formats take them: int8 in groups of 32. Scales and sums have 32 bits, so that no outlier
// overflows them.
#pragma once

#include "../kernels.h"
#include "formats.h"
#include "integer_ops.h"

#if defined(__AVX2__)
namespace pim {
namespace {

// 32 inputs of one row.
struct Group {
  int8_t codes[32];
  float scale;
  float sums[3];  // times the scale: of all, and of each half
};

PIM_INLINE int64_t groups_in(int64_t depth) { return (depth + 31) / 32; }

int64_t rounded_words(int rows, int64_t depth) { return rows * groups_in(depth) * sizeof(Group) / 4; }

// Without VNNI, products are added in 16 bits: a lane takes two neighbours of each word. The step of a group is chosen
// so that no lane can overflow, whatever the codes of the weights. `Room` is the most that a lane's inputs of one sign
// may add up to over four words, before rounding. kInPairs is 127 over one word, and kAny is no limit.
constexpr int kAny = 0, kInPairs = -1, kLeastRoom = 127;

template <int Room>
PIM_INLINE void round_group(Group& group, float (&values)[48]) {
  if constexpr (Room != kAny) {
    const auto eight = [&](int i) { return load<__m256>(values + 8 * i); };
    const auto size = [](__m256 of) { return _mm256_andnot_ps(_mm256_set1_ps(-0.f), of); };
    __m256 pairs[2], sizes[2];
    for (int i = 0; i < 2; ++i) {
      pairs[i] = _mm256_hadd_ps(eight(2 * i), eight(2 * i + 1));
      sizes[i] = _mm256_hadd_ps(size(eight(2 * i)), size(eight(2 * i + 1)));
    }
    // The two lanes of each half of the group.
    const auto lanes = [](const __m256(&of)[2]) {
      const __m256 folded = _mm256_shuffle_ps(of[0], of[1], 0x44) + _mm256_shuffle_ps(of[0], of[1], 0xEE);
      return folded + _mm256_permute2f128_ps(folded, folded, 1);
    };
    // Twice the larger of the positive and the negative inputs' sum.
    const __m256 worst = (lanes(sizes) + size(lanes(pairs))) * (127.f / 2 / Room);
    store(values + 32, Room == kInPairs ? pairs[0] : worst);
    store(values + 40, Room == kInPairs ? pairs[1] : worst);
  }
  const __m256 largest = largest_size<Room == kAny ? 32 : 48>(values);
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

template <class F, int Room>
void round_rows(Packed block, const void* const* rows, int64_t first, int64_t count) {
  for (int row = 0; row < block.rows; ++row) {
    Group* to = reinterpret_cast<Group*>(block.words) + row * groups_in(block.depth) + first / 32;
    const auto* from = static_cast<const typename F::Element*>(rows[row]);
    for (int64_t k = 0; k < count; k += 32) {
      alignas(64) float values[48];
      PIM_UNROLL
      for (int i = 0; i < 32; i += kLanes)
        store(values + i, k + i < count ? words_within<F>(from + k + i, count - k - i) : Vec{});
      round_group<Room>(*to++, values);
    }
  }
}

}  // namespace
}  // namespace pim
#endif
