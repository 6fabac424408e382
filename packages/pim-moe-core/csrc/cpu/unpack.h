// From the blocks of an integer format to a slab, which is the same for all formats and has one row of the matrix in
// each lane. The blocks' words are transposed as they are read, so that a format needs no code for any one CPU.
#pragma once

#include <type_traits>

#include "../kernels.h"
#include "formats.h"
#include "integer_ops.h"

namespace pim {
namespace {

using Bytes = uint8_t __attribute__((vector_size(4 * kLanes)));

struct Quad {
  Bits at[4];
};

PIM_INLINE Vec as_float(Bits bits) { return (Vec)bits; }
PIM_INLINE Vec to_float(Bits bits) { return __builtin_convertvector((Ints)bits, Vec); }

PIM_INLINE Vec half(Bits bits) {
  const Halves halves = __builtin_convertvector(bits, Halves);
  return Float16::words(reinterpret_cast<const uint16_t*>(&halves));
}

// GCC would turn the product into five shifts and sums.
PIM_INLINE Bits times(Bits bits, uint32_t factor) {
  asm("" : "+r"(factor));
  return bits * factor;
}

#if defined(__AVX512F__)
using Shorts = uint16_t __attribute__((vector_size(64)));

// A permutation chooses among 64 entries, and each higher bit of an index between two results.
template <int Entries>
PIM_INLINE Shorts look_up(const uint16_t* table, Shorts indices) {
  if constexpr (Entries == 64)
    return (Shorts)_mm512_permutex2var_epi16(load<Native>(table), (Native)indices, load<Native>(table + 32));
  else
    return (Shorts)_mm512_mask_blend_epi16(
        _mm512_test_epi16_mask((Native)indices, (Native)(Shorts{} + uint16_t{Entries / 2})),
        (Native)look_up<Entries / 2>(table, indices), (Native)look_up<Entries / 2>(table + Entries / 2, indices));
}

// Two vectors of patterns at once, from the folded grid.
template <int Count, int Entries, int Weights>
struct Permuted {
  // Many lookups in a large grid are faster in a loop of their own, which has the registers to itself.
  static constexpr bool kHasLoop = Count >= 16 && Entries >= 512;
  const uint16_t* folded;
  Bits pairs[Count / 2];

  PIM_INLINE explicit Permuted(const uint32_t* grid) : folded(reinterpret_cast<const uint16_t*>(grid + Entries)) {}

  PIM_INLINE void ask(int i, Bits index) {
    const auto found = [&](Bits both)
                           __attribute__((always_inline)) { return (Bits)look_up<Entries>(folded, (Shorts)both); };
    pairs[i / 2] = i % 2 ? pairs[i / 2] | index << 16 : index;
    if (i % 2 && !kHasLoop) pairs[i / 2] = found(pairs[i / 2]);
    if (i < Count - 1 || !kHasLoop) return;
    _Pragma("GCC unroll 1") for (Bits& both : pairs) both = found(both);
  }

  PIM_INLINE Bits operator[](int i) const {
    constexpr uint32_t kFold = Weights == 8 ? 14 : 12, kSizes = Weights == 8 ? 0x33333333 : 0x0F0F0F0F;
    const Bits both = pairs[i / 2], lower = i % 2 ? both >> 16 : both,
               upper = i % 2 ? both >> (16 - kFold) : both << kFold;
    return ((lower & 0xFFFF) | (upper & 0xFFFF0000)) & kSizes;
  }
};
#endif

// The indices all go to memory first, so that no load waits for the vector that names it. The CPU's own gather is
// slower on AMD, and on Intel since the fix for Downfall.
template <int Count>
struct Loaded {
  // A loop of its own for the loads saves a fifth of the time with 16 lanes, and costs as much with 8.
  static constexpr bool kHasLoop = kLanes == 16;
  const uint32_t* grid;
  Bits words[Count];  // the indices, until their patterns replace them

  PIM_INLINE explicit Loaded(const uint32_t* table) : grid(table) {}

  PIM_INLINE void ask(int i, Bits index) {
    words[i] = index;
    if (i < Count - 1) return;
    asm("" : "+m"(words));
    _Pragma("GCC unroll 1") for (int each = 0; each < Count * kHasLoop; ++each) words[each] = looked_up(each);
  }

  PIM_INLINE Bits operator[](int i) const { return kHasLoop ? words[i] : looked_up(i); }

  PIM_INLINE Bits looked_up(int i) const {
#if defined(__AVX2__)
    const auto one = [&](uint64_t at) __attribute__((always_inline)) {
      return _mm256_broadcast_ss(reinterpret_cast<const float*>(grid + at));
    };
    const auto two = [&](int lane) __attribute__((always_inline)) {
      uint64_t both = load<uint64_t>(reinterpret_cast<const char*>(words + i) + 4 * lane);
      asm("" : "+r"(both));
      uint64_t low = uint32_t(both);
      asm("" : "+r"(low), "+r"(both));  // which saves a copy
      return _mm256_blend_ps(one(low), one(both >> 32), 0xAA);
    };
    const auto four = [&](int lane)
                          __attribute__((always_inline)) { return _mm256_blend_ps(two(lane), two(lane + 2), 0xCC); };
    const auto eight = [&](int lane)
                           __attribute__((always_inline)) { return _mm256_blend_ps(four(lane), four(lane + 4), 0xF0); };
#if defined(__AVX512F__)
    return (Bits)_mm512_insertf32x8(_mm512_castps256_ps512(eight(0)), eight(8), 1);
#else
    return (Bits)eight(0);
#endif
#else
    return Bits{grid[words[i][0]], grid[words[i][1]], grid[words[i][2]], grid[words[i][3]]};
#endif
  }
};

template <int Count, int Entries, int Weights>
#if defined(__AVX512F__)
using Patterns = std::conditional_t<Entries <= 1024, Permuted<Count, Entries, Weights>, Loaded<Count>>;
#else
using Patterns = Loaded<Count>;
#endif

// 16 bytes from each of some evenly spaced addresses, of which these are the first two.
PIM_INLINE Bits side_by_side(const uint8_t* at, [[maybe_unused]] const uint8_t* next) {
#if defined(__AVX512F__)
  const int64_t stride = next - at;
  __m512i words = _mm512_maskz_broadcast_i32x4(0xF, load<__m128i>(at));
  PIM_UNROLL
  for (int i = 1; i < 4; ++i) words = _mm512_mask_broadcast_i32x4(words, 0xF << 4 * i, load<__m128i>(at + i * stride));
  return (Bits)words;
#elif defined(__AVX2__)
  // A broadcast is only a load and a blend runs anywhere, where an insertion would take the one unit that has it.
  __m256i second = _mm256_broadcastsi128_si256(load<__m128i>(next));
  asm("" : "+x"(second));
  return (Bits)_mm256_blend_epi32(_mm256_castsi128_si256(load<__m128i>(at)), second, 0xF0);
#else
  return load<Bits>(at);
#endif
}

PIM_INLINE Bits levels(Bits nibbles, uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
  const uint32_t sixteen[] = {a, b, c, d};
  Bits table;
  for (int i = 0; i < kLanes; ++i) table[i] = sixteen[i % 4];
#if defined(__AVX2__)
  return pick_bytes(table, nibbles);
#else
  Bytes found;
  for (int i = 0; i < 16; ++i) found[i] = ((Bytes)table)[((Bytes)nibbles)[i]];
  return (Bits)found;
#endif
}

PIM_INLINE Bits byte_of(Bits word, int number) {
#if defined(__AVX2__)
  Bits picks;
  for (int i = 0; i < kLanes; ++i) picks[i] = 0x80808000 | (i % 4 * 4 + number);
  if (number == 1 || number == 2) return pick_bytes(word, picks);
#endif
  return number == 3 ? word >> 24 : word >> 8 * number & 255;
}

PIM_INLINE Bits every_byte(Bits word, int number) {
#if defined(__AVX2__)
  Bits picks;
  for (int i = 0; i < kLanes; ++i) picks[i] = 0x01010101 * (i % 4 * 4 + number);
  return pick_bytes(word, picks);
#else
  return times(byte_of(word, number), 0x01010101);
#endif
}

PIM_INLINE Bits byte_at_top(Bits word, int number) {
#if defined(__AVX2__)
  Bits picks;
  for (int i = 0; i < kLanes; ++i) picks[i] = 0x808080 | (i % 4 * 4 + number) << 24;
  if (number < 3) return pick_bytes(word, picks);
#endif
  return word << (24 - 8 * number) & 0xFF000000;
}

// Within each four lanes, the runs of `Run` lanes from the low or the high halves of a and b, in turn.
template <int Run, bool High, int... I>
PIM_INLINE Bits zip(Bits a, Bits b, std::integer_sequence<int, I...>) {
  return (Bits)shuffle<(I / 4 * 4 + 2 * High + (Run == 1 ? I % 4 / 2 : I % 2) + (I & Run ? kLanes : 0))...>((Vec)a,
                                                                                                            (Vec)b);
}

// Within each four lanes.
PIM_INLINE Quad transposed(const Quad& rows) {
  constexpr std::make_integer_sequence<int, kLanes> lanes;
  const Bits a = zip<1, false>(rows.at[0], rows.at[1], lanes), b = zip<1, false>(rows.at[2], rows.at[3], lanes);
  const Bits c = zip<1, true>(rows.at[0], rows.at[1], lanes), d = zip<1, true>(rows.at[2], rows.at[3], lanes);
  return {
      {zip<2, false>(a, b, lanes), zip<2, true>(a, b, lanes), zip<2, false>(c, d, lanes), zip<2, true>(c, d, lanes)}};
}

#include "../../src/pim_moe_core/kernels/blocks.cuh"
#include "../../src/pim_moe_core/kernels/grids.cuh"

// One block of each of kLanes rows.
struct Blocks {
  const uint8_t *at, *fifth;  // of the first row and the fifth
  int64_t stride, three_strides;
  const uint32_t* grid;

  PIM_INLINE Quad quad(int offset) const {
    Quad rows;
    PIM_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int64_t down = i == 3 ? three_strides : i * stride;
      rows.at[i] = side_by_side(at + offset + down, fifth + offset + down);
    }
    return transposed(rows);
  }

  // It never reads past the block, which may be the last bytes of a mapping.
  PIM_INLINE Bits word(int offset) const { return offset < 12 ? quad(offset).at[0] : quad(offset - 12).at[3]; }
};

// Up to kDepth weights of kLanes rows.
struct Slab {
  static constexpr int kDepth = kLanes == 16 ? 256 : 512;
  Bits codes[kDepth / 4];
  Vec scales[kDepth / 16], mins[kDepth / 16];
};

struct IntoSlab {
  Bits* words;
  Vec *scales, *mins;

  PIM_INLINE void codes(int index, Bits four) { words[index] = four; }
  PIM_INLINE void scale(int group, Vec scale) { scales[group] = scale; }
  PIM_INLINE void scale(int group, Vec scale, Vec min) { scales[group] = scale, mins[group] = min; }
};

// Walks over the rows that come later. It must go on both while a slab is unpacked and while it is used, since a
// burst of requests would fill the queue and then leave the memory idle.
template <int Runs, int Locality = 2>  // side by side, since one run alone is slower
struct Fetching {
  static constexpr int kRuns = Runs;
  const char* at = nullptr;
  int64_t apart = 0;

  // The rows that are fetched together, of which `strip` are used at once. Runs within one page are as slow as one.
  static PIM_INLINE int window(const Weights& weights, int strip) {
    int rows = strip;
    while (rows < kTileColumns && (rows * weights.stride < 48 << 10 || kTileColumns % rows)) rows += strip;
    return rows;
  }

  // Before the strip that starts at `row`.
  PIM_INLINE void turn(const Weights& weights, int row, int window) {
    if (row % window) return;
    const bool is_last = row + window >= weights.columns;
    at = is_last ? static_cast<const char*>(weights.next)
                 : static_cast<const char*>(weights.at) + (row + window) * weights.stride;
    apart = smaller(window, weights.columns - row) * weights.stride / kRuns;
  }

  // For one input row, whose runs of `spacing` rows are each read from end to end. Before their row number `row`.
  static PIM_INLINE Fetching along(const Weights& weights, int row, int spacing) {
    constexpr int kLead = Runs < 8 ? 512 * kLanes / Runs : 512;
    const int64_t apart = spacing * weights.stride, lead = row * weights.stride + kLead;
    if (row + 1 < spacing && lead + weights.stride / 2 < apart)
      return {static_cast<const char*>(weights.at) + lead, apart};
    return {static_cast<const char*>(weights.next) + (kLead > weights.stride && lead > apart ? lead - apart : 0),
            apart};
  }

  PIM_INLINE void step(int bytes) {
    for (int line = 0; line < bytes; line += 64) {
      PIM_UNROLL
      for (int run = 0; run < kRuns; ++run) __builtin_prefetch(at + line + run * apart, 0, Locality);
    }
    at += bytes;
  }

  // For each block of kLanes rows, unpacking fetches half as many bytes.
  static constexpr int share_of(int block_bytes) { return block_bytes * kLanes / 2 / kRuns; }
};

// Several rows wait for arithmetic more than for memory, and on AVX2 more runs would cost them registers.
using Lookahead = std::conditional_t<kLanes == 16, Fetching<4, 3>, Fetching<2>>;

// Calls `body` with the reader of each piece of some blocks, the piece's number, and its first weight. Meanwhile it
// fetches `shares` times the half that is due.
template <class F, class Ahead, class Body>
PIM_INLINE void for_each_piece(const uint8_t* at, int64_t stride, int64_t blocks, int64_t grid, Ahead& lookahead,
                               int shares, Body body) {
  Ahead ahead = lookahead;
  for (int64_t i = 0; i < blocks; ++i) {
    const uint8_t* block = at + i * F::kBytes;
    Blocks in{block, block + 4 * stride, stride, 3 * stride, reinterpret_cast<const uint32_t*>(grid)};
    // Or GCC would keep an address for each row, in more registers than there are.
    if (shares == 1) asm("" : "+r"(in.at), "+r"(in.fifth), "+r"(in.stride), "+r"(in.three_strides));
    _Pragma("GCC unroll 1") for (int piece = 0; piece < F::kPieces; ++piece) {
      ahead.step((shares * Ahead::share_of(F::kBytes) + F::kPieces - 1) / F::kPieces);
      body(in, piece, i * F::kWeights + piece * F::kPiece);
    }
  }
  lookahead = ahead;
}

template <class F>
void unpack(Slab& slab, const uint8_t* at, int64_t stride, int blocks, int64_t grid, Lookahead& ahead) {
  if constexpr (requires { requires F::Stored::kPieces != F::kPieces; })
    return unpack<typename F::Stored>(slab, at, stride, blocks, grid, ahead);
  for_each_piece<F>(
      at, stride, blocks, grid, ahead, 1, [&](auto in, int piece, uint64_t first) __attribute__((always_inline)) {
        IntoSlab out{slab.codes + first / 4, slab.scales + first / F::kGroup, slab.mins + first / F::kGroup};
        F::unpack(in, out, piece);
      });
}

// What the shared loops know of a format.
struct Unpacker {
  void (*unpack)(Slab&, const uint8_t* at, int64_t stride, int blocks, int64_t grid, Lookahead&);
  int weights, bytes, group, zero;

  // The rows from `row` on, and `count` of their weights from `first` on, which is the first of a block.
  PIM_INLINE void fill(Slab& slab, const Weights& matrix, int row, int64_t first, int count, Lookahead& ahead) const {
    const int blocks = (count + weights - 1) / weights;
    const auto* at = static_cast<const uint8_t*>(matrix.at) + first / weights * bytes;
    if (row + kLanes <= matrix.columns)
      return unpack(slab, at + row * matrix.stride, matrix.stride, blocks, matrix.detail, ahead);
    // Spare lanes repeat the last row. Their results are never read.
    uint8_t copy[kLanes][kMostSlabBytes];
    for (int i = 0; i < kLanes; ++i)
      std::memcpy(copy[i], at + smaller(row + i, matrix.columns - 1) * matrix.stride, blocks * bytes);
    unpack(slab, copy[0], kMostSlabBytes, blocks, matrix.detail, ahead);
  }

  static constexpr int kMostSlabBytes = Slab::kDepth / 32 * 36;
};

}  // namespace
}  // namespace pim
