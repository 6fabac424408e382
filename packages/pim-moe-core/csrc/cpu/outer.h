// The innermost product of a large block: a strip [kStrip, words] by a panel [words, kRows]. `multiply` adds it
// to out [kStrip, OutStride], or on the `first` slab sets that. The names are those of panel.h, where the strip
// is columns of weights and the panel is rows.
#pragma once

#include "../kernels.h"
#include "formats.h"

namespace pim {
namespace {

// Walks over the next strip while this one is multiplied.
struct Prefetch {
  const char* at;
  int64_t stride;
  int pace;

  template <int Columns>
  PIM_INLINE void step() {
    PIM_UNROLL
    for (int column = 0; column < Columns; ++column) __builtin_prefetch(at + column * stride, 0, 2);
    at += pace;
  }
};

// The same for transposed weights, over a few runs of the next slab.
struct PrefetchRuns {
  const char* at;
  int64_t stride;
  int pace, runs;

  template <int>
  PIM_INLINE void step() {
    _Pragma("GCC unroll 1") for (int run = 0; run < runs; ++run) __builtin_prefetch(at + run * stride, 0, 2);
    at += pace;
  }
};

// A stride that is known when compiling, and so takes no register.
template <int64_t Value>
struct Fixed {
  PIM_INLINE operator int64_t() const { return Value; }
};

// The sums of kStrip columns by kVectors vectors of rows fill the registers.
template <class F>
struct InRegisters {
  static constexpr int kStrip = kLanes == 16 ? 8 : 6, kVectors = kLanes == 16 ? 3 : 2, kRows = kVectors * kLanes;
  // One pass covers a slab of each row, so that the strip stays in L1 and the panels in L2.
  static constexpr int kSlabWords = 512;
  // Not a power of two, so that a strip's columns fall into different cache sets.
  static constexpr int kStripStride = kSlabWords + 16;

  // Whether dot products are the faster method: when a panel would leave many lanes empty, and with 8 lanes
  // also while long rows fit in L2.
  static bool prefers_dots(int rows, int64_t depth) {
    return rows <= (kLanes == 16 ? 20 : 27) || (kLanes == 8 && depth >= 512 && rows * depth <= 64 * 1024);
  }

  // The same for transposed weights: up to here, staging them costs more than it saves.
  static constexpr int kMostStreamedRows = 18;
  static constexpr int kMostPackedRows = kBlockRows;

  template <int OutStride, int Vectors = kVectors, class Stride, class Ahead>
  static __attribute__((noinline)) void multiply(int rows, float* out, const float* strip, Stride stride,
                                                 const float* panel, int64_t words, bool first, Ahead& prefetch) {
    if constexpr (Vectors > 1)
      if (rows <= (Vectors - 1) * kLanes)
        return multiply<OutStride, Vectors - 1>(rows, out, strip, stride, panel, words, first, prefetch);

    Vec sums[kStrip][Vectors];
    PIM_UNROLL
    for (int column = 0; column < kStrip; ++column) {
      PIM_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[column][v] = first ? Vec{} : load(out + column * OutStride + v * kLanes);
    }
    Ahead ahead = prefetch;
    for (const float* end = strip + words; strip < end;) {
      ahead.template step<kStrip>();
      _Pragma("GCC unroll 4") for (int k = 0; k < kLanes; ++k, ++strip, panel += kRows) {
        Vec inputs[Vectors];
        PIM_UNROLL
        for (int v = 0; v < Vectors; ++v) inputs[v] = load(panel + v * kLanes);
        PIM_UNROLL
        for (int column = 0; column < kStrip; ++column) {
          const Vec weight = broadcast(strip + column * stride);
          PIM_UNROLL
          for (int v = 0; v < Vectors; ++v) sums[column][v] = F::multiply_add(sums[column][v], weight, inputs[v]);
        }
      }
    }
    prefetch = ahead;
    PIM_UNROLL
    for (int column = 0; column < kStrip; ++column) {
      PIM_UNROLL
      for (int v = 0; v < Vectors; ++v) store(out + column * OutStride + v * kLanes, sums[column][v]);
    }
  }
};

#if defined(__AMX_BF16__)
// A panel of bf16 pairs is already the layout that AMX wants. Its tiles 0 to 3 hold 32 x 32 sums,
// 4 and 5 the strip, and 6 and 7 the panel.
struct InAmxTiles {
  static constexpr int kStrip = 32, kRows = 32, kSlabWords = 256, kStripStride = kSlabWords + 16;

  static bool prefers_dots(int rows, int64_t) { return rows <= 10; }
  static constexpr int kMostStreamedRows = 6;
  // Integer tiles would have to be stored and scaled after every 32 weights, which costs more than they save.
  static constexpr int kMostPackedRows = 24;

  // torch uses the tiles on the same threads, in shapes of its own.
  InAmxTiles() {
    alignas(64) static constexpr struct {
      uint8_t palette[16] = {1};
      uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    } kShapes;
    _tile_loadconfig(&kShapes);
  }
  ~InAmxTiles() { _tile_release(); }

  template <int OutStride, class Ahead>
  static void multiply(int rows, float* out, const float* strip, int64_t stride, const float* panel, int64_t words,
                       bool first, Ahead& prefetch) {
    constexpr long kOut = 4 * OutStride, kPanel = 4 * kRows;
    float* lower = out + 16 * OutStride;
    // GCC does not know that tile loads and stores touch memory.
    asm volatile("" : : : "memory");
    if (first) {
      _tile_zero(0);
      _tile_zero(1);
      _tile_zero(2);
      _tile_zero(3);
    } else {
      _tile_loadd(0, out, kOut);
      _tile_loadd(1, out + 16, kOut);
      _tile_loadd(2, lower, kOut);
      _tile_loadd(3, lower + 16, kOut);
    }
    for (int64_t k = 0; k < words; k += 16) {
      prefetch.template step<kStrip>();
      _tile_loadd(4, strip + k, 4 * stride);
      _tile_stream_loadd(6, panel + k * kRows, kPanel);
      _tile_dpbf16ps(0, 4, 6);
      _tile_loadd(5, strip + 16 * stride + k, 4 * stride);
      _tile_dpbf16ps(2, 5, 6);
      if (rows <= 16) continue;
      _tile_stream_loadd(7, panel + k * kRows + 16, kPanel);
      _tile_dpbf16ps(1, 4, 7);
      _tile_dpbf16ps(3, 5, 7);
    }
    _tile_stored(0, out, kOut);
    _tile_stored(1, out + 16, kOut);
    _tile_stored(2, lower, kOut);
    _tile_stored(3, lower + 16, kOut);
    asm volatile("" : : : "memory");
  }
};
#endif

}  // namespace
}  // namespace pim
