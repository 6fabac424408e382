// Products for blocks of few rows, where the job is to read the weights once at the memory's speed.
// Rows stay rows, and each result is a dot product.
#pragma once

#include "../kernels.h"
#include "formats.h"

namespace pim {
namespace {

template <class F>
struct Stream {
  using Element = typename F::Element;
  static constexpr int kColumns = 4;
  static constexpr int kRows = kLanes == 16 ? 5 : 3;
  static constexpr int kLine = 64 / sizeof(Element);

  static int64_t packed_words(int rows, int64_t depth) { return rows * words_for<F>(depth); }

  static void pack(Packed block, const void* const* rows, int64_t first, int64_t count) {
    for (int row = 0; row < block.rows; ++row) {
      float* to = block.words + row * words_for<F>(block.depth) + first / F::kPerWord;
      const Element* from = static_cast<const Element*>(rows[row]);
      for (int64_t k = 0; k < count; k += kStep<F>, to += kLanes) store(to, words_within<F>(from + k, count - k));
    }
  }

  // What is fetched meanwhile: four runs, `apart` bytes from each other, which each cache line moves on by `pace`.
  struct Ahead {
    const char* at;
    int64_t apart;
    int pace;
  };

  // `Rows` rows times four columns, whose results lie `spacing` apart. Returns where the prefetch has got to.
  template <int Rows>
  static const char* dots(float* out, int spacing, const float* x, const Element* const (&weights)[kColumns],
                          int64_t depth, Ahead ahead) {
    const int64_t stride = words_for<F>(depth);
    Vec sums[Rows][kColumns] = {};
    const auto step = [&](auto weight) __attribute__((always_inline)) {
      Vec inputs[Rows];
      PIM_UNROLL
      for (int row = 0; row < Rows; ++row) inputs[row] = load(x + row * stride);
      PIM_UNROLL
      for (int column = 0; column < kColumns; ++column) {
        const Vec w = weight(column);
        PIM_UNROLL
        for (int row = 0; row < Rows; ++row) sums[row][column] = F::multiply_add(sums[row][column], w, inputs[row]);
      }
      x += kLanes;
    };

    // The ragged end is read first: a call to memcpy after the loop would make the sums spill inside it.
    const int64_t whole = depth / kStep<F> * kStep<F>;
    Vec ragged[kColumns];
    if (whole < depth)
      for (int column = 0; column < kColumns; ++column)
        ragged[column] = words_within<F>(weights[column] + whole, depth - whole);
    for (int64_t k = 0; k < whole; k += kStep<F>) {
      if (k % kLine == 0) {
        PIM_UNROLL
        for (int column = 0; column < kColumns; ++column) __builtin_prefetch(ahead.at + column * ahead.apart);
        ahead.at += ahead.pace;
      }
      step([&](int column) { return F::words(weights[column] + k); });
    }
    if (whole < depth) step([&](int column) { return ragged[column]; });

    PIM_UNROLL
    for (int row = 0; row < Rows; ++row) {
      float four[kColumns];
      store_sums(four, sums[row][0], sums[row][1], sums[row][2], sums[row][3]);
      PIM_UNROLL
      for (int column = 0; column < kColumns; ++column) out[row * kTileColumns + column * spacing] = four[column];
    }
    return ahead.at;
  }

  template <int Rows = kRows, class... Args>
  static PIM_INLINE const char* dots_for(int rows, Args&&... args) {
    if constexpr (Rows > 1)
      if (rows < Rows) return dots_for<Rows - 1>(rows, args...);
    return dots<Rows>(args...);
  }

  // The four columns are a quarter of the tile apart, so that the weights are read as four long runs. The CPU's own
  // prefetcher follows those, and gives up on short neighbours that share a page: that halves the speed.
  static void multiply(float* tile, Packed block, const Element* weights, int columns, const void* next) {
    constexpr int kLead = 512;
    const int64_t depth = block.depth, row_bytes = depth * sizeof(Element);
    const int passes = (block.rows + kRows - 1) / kRows, spacing = (columns + kColumns - 1) / kColumns;
    for (int column = 0; column < spacing; ++column) {
      const Element* four[kColumns];
      for (int i = 0; i < kColumns; ++i) four[i] = weights + smaller(column + i * spacing, columns - 1) * depth;
      // Several passes fetch the next four columns evenly, and a single one stays just ahead of itself.
      const char* later = reinterpret_cast<const char*>(four[0]) + (passes > 1 ? row_bytes : kLead);
      Ahead ahead{column + 1 < spacing ? later : static_cast<const char*>(next), spacing * row_bytes,
                  (64 + passes - 1) / passes};
      for (int pass = 0, row = 0; pass < passes; ++pass) {
        const int rows = (block.rows - row) / (passes - pass);
        ahead.at = dots_for(rows, tile + row * kTileColumns + column, spacing, block.words + row * words_for<F>(depth),
                            four, depth, ahead);
        row += rows;
      }
    }
  }
};

}  // namespace
}  // namespace pim
