// The few AVX-512 and AMX instructions that the kernels name, in plain C++. Included before them, it makes
// their 16-lane code run on a CPU that has neither.
#include <immintrin.h>

#include <bit>
#include <cassert>
#include <cstdint>
#include <cstring>

namespace emulated {

inline float bf16(uint32_t word, int half) { return std::bit_cast<float>(half ? word & 0xFFFF0000 : word << 16); }

inline float add_pair(float sum, uint32_t a, uint32_t b) {
  return sum + bf16(a, 1) * bf16(b, 1) + bf16(a, 0) * bf16(b, 0);
}

inline __m512 dpbf16(__m512 sums, __m512bh a, __m512bh b) {
  for (int i = 0; i < 16; ++i) sums[i] = add_pair(sums[i], ((__v16su)a)[i], ((__v16su)b)[i]);
  return sums;
}

using Shorts = uint16_t __attribute__((vector_size(32)));

inline __m512 from_fp16(__m256i halves) {
  __m512 values;
  for (int i = 0; i < 16; ++i) values[i] = _cvtsh_ss(((Shorts)halves)[i]);
  return values;
}

inline __m256i to_fp16(__m512 values) {
  Shorts halves;
  for (int i = 0; i < 16; ++i) halves[i] = _cvtss_sh(values[i], _MM_FROUND_TO_NEAREST_INT);
  return (__m256i)halves;
}

// Byte and 16-bit operations stay within 128 bits, so two of AVX2's make one of AVX-512's.
template <class Function, class... Vectors>
inline __m512i in_halves(Function function, Vectors... vectors) {
  __m256i halves[2];
  for (int i = 0; i < 2; ++i) halves[i] = function(reinterpret_cast<const __m256i*>(&vectors)[i]...);
  __m512i whole;
  std::memcpy(&whole, halves, sizeof whole);
  return whole;
}

inline __m512i dpbusd(__m512i sums, __m512i sizes, __m512i inputs) {
  __v16si result = (__v16si)sums;
  for (int i = 0; i < 64; ++i) result[i / 4] += ((__v64qu)sizes)[i] * int8_t(((__v64qu)inputs)[i]);
  return (__m512i)result;
}

inline __m512i broadcast_four(__m512i others, int mask, __m128i four) {
  __v16si result = (__v16si)others;
  for (int i = 0; i < 16; ++i)
    if (mask >> i & 1) result[i] = ((__v4si)four)[i % 4];
  return (__m512i)result;
}

inline __m512i choose_shorts(__m512i low, __m512i indices, __m512i high) {
  __v32hi result;
  for (int i = 0; i < 32; ++i)
    result[i] = ((__v32hi)(((__v32hi)indices)[i] & 32 ? high : low))[((__v32hi)indices)[i] & 31];
  return (__m512i)result;
}

inline __m512i choose_words(__m512i low, __m512i indices, __m512i high) {
  __v16su result;
  for (int i = 0; i < 16; ++i)
    result[i] = ((__v16su)(((__v16su)indices)[i] & 16 ? high : low))[((__v16su)indices)[i] & 15];
  return (__m512i)result;
}

inline __m512i rotated(__m512i words, __m512i by) {
  return (__m512i)((__v16su)words << ((__v16su)by & 31) | (__v16su)words >> (-(__v16su)by & 31));
}

inline __m512 joined(__m256 low, __m256 high) {
  __m512 whole;
  for (int i = 0; i < 8; ++i) whole[i] = low[i], whole[8 + i] = high[i];
  return whole;
}

struct Tiles {
  bool configured = false;
  uint32_t words[8][16][16];

  auto& operator[](int tile) {
    assert(configured);
    return words[tile];
  }

  // Only eight tiles of 16 rows by 64 bytes are emulated.
  void configure(const void* shapes) {
    uint8_t expected[64] = {1};
    for (int tile = 0; tile < 8; ++tile) expected[16 + 2 * tile] = 64, expected[48 + tile] = 16;
    configured = std::memcmp(shapes, expected, 64) == 0;
  }

  void load(int tile, const void* from, long stride) {
    for (int row = 0; row < 16; ++row)
      std::memcpy((*this)[tile][row], static_cast<const char*>(from) + row * stride, 64);
  }

  void store(int tile, void* to, long stride) {
    for (int row = 0; row < 16; ++row) std::memcpy(static_cast<char*>(to) + row * stride, (*this)[tile][row], 64);
  }

  void multiply(int sums, int a, int b) {
    for (int m = 0; m < 16; ++m)
      for (int k = 0; k < 16; ++k)
        for (int n = 0; n < 16; ++n) {
          uint32_t& sum = (*this)[sums][m][n];
          sum = std::bit_cast<uint32_t>(add_pair(std::bit_cast<float>(sum), words[a][m][k], words[b][k][n]));
        }
  }
};

inline thread_local Tiles tiles;

// To the nearest even. Denormals become zeros.
inline __m256i to_bf16(__m512 values) {
  Shorts halves;
  for (int i = 0; i < 16; ++i) {
    const uint32_t bits = std::bit_cast<uint32_t>(float(values[i]));
    const uint32_t rounded = bits & 0x7F800000 ? bits + 0x7FFF + (bits >> 16 & 1) : bits & 0x80000000;
    halves[i] = values[i] == values[i] ? rounded >> 16 : bits >> 16 | 0x40;
  }
  return (__m256i)halves;
}

}  // namespace emulated

#undef _mm512_maskz_cvtps_ph
#undef _mm512_insertf32x8
#undef _mm512_mask_blend_epi16
#undef _tile_zero
#undef _tile_loadd
#undef _tile_stream_loadd
#undef _tile_stored
#undef _tile_dpbf16ps

#define __AVX512F__ 1
#if defined(EMULATE_BF16)
#define __AVX512BF16__ 1
#endif
#if defined(EMULATE_AMX)
#define __AMX_BF16__ 1
#endif
#if defined(EMULATE_VNNI)
#define __AVX512VNNI__ 1
#endif
#define PIM_EMULATED
#define IN_HALVES(name, ...) emulated::in_halves([](auto... halves) { return _mm256_##name(halves...); }, __VA_ARGS__)
#define _mm512_add_epi16(...) IN_HALVES(add_epi16, __VA_ARGS__)
#define _mm512_madd_epi16(...) IN_HALVES(madd_epi16, __VA_ARGS__)
#define _mm512_maddubs_epi16(...) IN_HALVES(maddubs_epi16, __VA_ARGS__)
#define _mm512_shuffle_epi8(...) IN_HALVES(shuffle_epi8, __VA_ARGS__)
#define _mm512_mulhrs_epi16(...) IN_HALVES(mulhrs_epi16, __VA_ARGS__)
#define _mm512_dpwssd_epi32(sums, a, b) ((__v16si)(sums) + (__v16si)_mm512_madd_epi16(a, b))
#define _mm512_castps256_ps512(low) (low)
#define _mm512_insertf32x8(low, high, position) emulated::joined(low, high)
#define _mm512_permutex2var_epi16 emulated::choose_shorts
#define _mm512_permutex2var_epi32 emulated::choose_words
#define _mm512_maskz_rolv_epi32(mask, words, by) emulated::rotated(words, by)
#define _mm512_maskz_permutexvar_epi16(mask, indices, table) emulated::choose_shorts(table, indices, table)
#define _mm512_test_epi16_mask(a, b) (((__v32hi)(a) & (__v32hi)(b)) != 0)
#define _mm512_mask_blend_epi16(mask, a, b) ((mask) ? (__v32hi)(b) : (__v32hi)(a))
#define _mm512_dpbusd_epi32 emulated::dpbusd
#define _mm512_mask_broadcast_i32x4 emulated::broadcast_four
#define _mm512_maskz_broadcast_i32x4(mask, four) emulated::broadcast_four(__m512i{}, mask, four)
#define _mm512_maskz_broadcast_i64x4(mask, eight) emulated::joined((__m256)(eight), (__m256)(eight))
#define _mm512_maskz_cvtepu8_epi32(mask, bytes) __builtin_convertvector((__v16qu)(bytes), __v16si)
#define _mm512_maskz_cvtepi8_epi16(mask, bytes) __builtin_convertvector((__v32qs)(bytes), __v32hi)
#define _mm512_maskz_cvtepu16_epi32(mask, halves) __builtin_convertvector((emulated::Shorts)(halves), __v16su)
#define _mm512_maskz_cvtph_ps(mask, halves) emulated::from_fp16(halves)
#define _mm512_maskz_cvtps_ph(mask, values, rounding) emulated::to_fp16(values)
#define _mm512_cvtneps_pbh emulated::to_bf16
#define _mm512_dpbf16_ps emulated::dpbf16
#define _tile_loadconfig emulated::tiles.configure
#define _tile_release() (emulated::tiles.configured = false)
#define _tile_zero(tile) std::memset(emulated::tiles[tile], 0, 1024)
#define _tile_loadd emulated::tiles.load
#define _tile_stream_loadd emulated::tiles.load
#define _tile_stored emulated::tiles.store
#define _tile_dpbf16ps emulated::tiles.multiply
