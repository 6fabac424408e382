// The kernel table of one instruction set, which the build names in PIM_PATH.
#include "../kernels.h"

#include "attention.h"
#include "panel.h"
#include "panel_transposed.h"
#include "rowwise.h"
#include "stream.h"
#include "stream_transposed.h"

namespace pim {
namespace {

// For each layout, the block's size picks the method.
template <class F, class Outer>
struct RowMajor {
  using Few = Stream<F>;
  using Many = Panel<F, Outer>;

  static int tile_stride(int) { return kTileColumns; }

  static int64_t packed_words(int rows, int64_t depth) {
    return (Outer::prefers_dots(rows, depth) ? Few::packed_words : Many::packed_words)(rows, depth);
  }

  static void pack(Packed block, const void* const* rows, int64_t first, int64_t count) {
    (Outer::prefers_dots(block.rows, block.depth) ? Few::pack : Many::pack)(block, rows, first, count);
  }

  static void multiply(float* tile, Packed block, Weights weights, float* work) {
    const auto* at = static_cast<const typename F::Element*>(weights.at);
    if (Outer::prefers_dots(block.rows, block.depth))
      return Few::multiply(tile, block, at, weights.columns, weights.next);
    Many::multiply(tile, block, at, weights.columns, weights.next, work);
  }

  static bool keeps_bits(int rows, int64_t depth) { return Outer::prefers_dots(rows, depth); }

  static constexpr Method kMethod{Outer::kRows, tile_stride, packed_words, pack, multiply, nullptr, keeps_bits};
};

template <class F, class Outer>
struct Transposed {
  using Rows = Stream<typename F::Single>;
  using Few = StreamTransposed<typename F::Single>;
  using Many = PanelTransposed<F, Outer>;

  static bool is_few(int rows) { return rows <= Outer::kMostStreamedRows; }

  static int tile_stride(int rows) { return is_few(rows) ? Few::tile_stride(rows) : kWideColumns; }

  static int64_t packed_words(int rows, int64_t depth) {
    return (is_few(rows) ? Rows::packed_words : Many::packed_words)(rows, depth);
  }

  static void pack(Packed block, const void* const* rows, int64_t first, int64_t count) {
    (is_few(block.rows) ? Rows::pack : Many::pack)(block, rows, first, count);
  }

  static void multiply(float* tile, Packed block, Weights weights, float* work) {
    if (is_few(block.rows)) return Few::multiply(tile, block, weights);
    Many::multiply(tile, block, weights, work);
  }

  static constexpr Method kMethod{Outer::kStrip, tile_stride, packed_words, pack, multiply};
  static constexpr Gradient kGradient{Many::packed_column_words, Many::pack_columns, Many::multiply_gathered};
};

template <class F, class Outer = InRegisters<F>>
constexpr Kernels kTable{
    .element_bytes = sizeof(typename F::Element),
    .row_major = RowMajor<F, Outer>::kMethod,
    .transposed = Transposed<F, Outer>::kMethod,
    .most_packed_rows = Outer::kMostPackedRows,
    .gradient = Transposed<F, Outer>::kGradient,
    .widen = widen<typename F::Single>,
    .narrow = narrow<F>,
    .accumulate = accumulate,
    .swiglu = swiglu,
    .scale_backward = scale_backward,
    .swiglu_backward = swiglu_backward,
    .attend = Attender<typename F::Single>::attend,
};

}  // namespace

const Kernels& PIM_PATH(DType dtype) {
  if (dtype == DType::kFloat32) return kTable<Float32>;
  if (dtype == DType::kFloat16) return kTable<Float16>;
#if defined(__AMX_BF16__)
  return kTable<BFloat16Pairs, InAmxTiles>;
#elif defined(__AVX512BF16__)
  return kTable<BFloat16Pairs>;
#else
  return kTable<BFloat16>;
#endif
}

}  // namespace pim
