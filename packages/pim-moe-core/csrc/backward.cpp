// The gradients of layer.h that are not just a product with transposed banks.
#include <sys/mman.h>

#include "job.h"

namespace pim {
namespace {

// Fixed, because a weight's gradient is summed tile by tile, and must not depend on the threads.
constexpr int kLeastTiles = 32;

float dot(const Kernels& kernels, Worker& worker, const void* a, const void* b, int64_t width) {
  float sum = 0;
  for (int64_t column = 0; column < width; column += kMostColumns) {
    const int columns = std::min<int64_t>(kMostColumns, width - column);
    kernels.widen(worker.row, element(kernels, a, column), columns);
    kernels.widen(worker.second_row, element(kernels, b, column), columns);
    sum += kernels.scale_backward(worker.row, worker.second_row, 1.f, columns);
  }
  return sum;
}

// A stack's gradient may be fresh memory, and in small pages its faults take as long as the product.
void ask_for_huge_pages([[maybe_unused]] uintptr_t start, [[maybe_unused]] int64_t bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr uintptr_t kPage = 2 << 20;
  const uintptr_t first = (start + kPage - 1) / kPage * kPage, end = (start + bytes) / kPage * kPage;
  // Only a hint, so a refusal changes nothing.
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

}  // namespace

void down_backward(Engine engine, const Route& route, const void* d_y, const void* rows, bool gated,
                   const float* weights, Banks banks, Wanted wanted) {
  const Kernels& kernels = engine.kernels;
  const int64_t width = banks.inputs, row_width = gated ? 2 * width : width;
  const Banks back{banks.addresses, width, banks.outputs, !banks.transposed, banks.stored, nullptr, banks.packing};
  const Job job(engine, route, &back, width, kLeastTiles, nullptr);
  const bool multiplies = wanted.d_rows || wanted.d_weights;
  float* dots = memory().sums.reserve(job.tiles().size() * kBlockRows);
  if (wanted.d_weights) std::fill_n(wanted.d_weights, route.tokens * route.top_k, 0.f);

  job.team().run([&](Worker& worker) {
    job.for_each_tile(job.blocks(), [&](const Tile& tile) {
      const auto [block, column, columns] = tile;
      const int stride = multiplies ? job.multiply(worker, worker.tile, job.gather(worker, *block, {d_y, true}), back,
                                                   tile, job.weights_after(tile))
                                    : 0;
      for (int row = 0; row < block->rows; ++row) {
        const int64_t place = block->place + row, at = place * row_width + column;
        const float scale = weights[route.pairs[place]];
        float *incoming = worker.tile + row * stride, *gate = worker.row, *up = worker.second_row;
        if (!multiplies) std::fill_n(incoming, columns, 0.f);
        kernels.widen(gate, element(kernels, rows, at), columns);
        if (gated) kernels.widen(up, element(kernels, rows, at + width), columns);
        dots[(&tile - job.tiles().data()) * kBlockRows + row] =
            gated ? kernels.swiglu_backward(incoming, gate, up, scale, columns)
                  : kernels.scale_backward(incoming, gate, scale, columns);
        if (wanted.d_rows) kernels.narrow(element(kernels, wanted.d_rows, at), gate, columns);
        if (wanted.d_rows && gated) kernels.narrow(element(kernels, wanted.d_rows, at + width), up, columns);
        if (wanted.weighted)
          kernels.narrow(element(kernels, wanted.weighted, place * width + column), incoming, columns);
      }
    });
    if (!wanted.d_weights) return;
#pragma omp for schedule(dynamic) nowait
    for (const Block& block : job.blocks())
      for (int row = 0; row < block.rows; ++row) {
        const int64_t place = block.place + row;
        float sum = 0;
        if (banks.bias)
          sum = dot(kernels, worker, row_at(kernels, route, {d_y, true}, banks.outputs, place),
                    element(kernels, banks.bias, block.expert * banks.outputs), banks.outputs);
        for (size_t tile = block.first_tile; tile < block.end_tile; ++tile) sum += dots[tile * kBlockRows + row];
        wanted.d_weights[route.pairs[place]] = sum;
      }
  });
  clear_unused(kernels, route, wanted.d_rows, row_width);
  clear_unused(kernels, route, wanted.weighted, width);
}

void matrix_gradient(Engine engine, const Route& route, Rows d_out, Rows rows, Banks out) {
  if (route.experts == 0) return;
  const Kernels& kernels = engine.kernels;
  // As the matrices lie, they are left^T x right, [height, width].
  const Rows left = out.transposed ? rows : d_out, right = out.transposed ? d_out : rows;
  const int64_t height = out.transposed ? out.inputs : out.outputs, width = out.transposed ? out.outputs : out.inputs;
  ask_for_huge_pages(out.addresses[0], route.experts * height * width * out.stored.element_bytes);

  const int64_t start = route.offsets[0], count = route.offsets[route.experts] - start;
  memory().rows.resize(2 * count);
  const void **lefts = memory().rows.data(), **rights = lefts + count;
  for (int64_t i = 0; i < count; ++i) {
    lefts[i] = row_at(kernels, route, left, height, start + i);
    rights[i] = row_at(kernels, route, right, width, start + i);
  }
  int deepest = 0;
  for (int expert = 0; expert < route.experts; ++expert)
    deepest = std::max(deepest, route.offsets[expert + 1] - route.offsets[expert]);

  const int block_rows = kBlockRows / kernels.transposed.panel_rows * kernels.transposed.panel_rows;
  const int64_t blocks = divide_up(height, block_rows);
  Team(engine.threads, 0, kernels.gradient.packed_words(deepest)).run([&](Worker& worker) {
#pragma omp for schedule(dynamic) nowait
    for (int64_t task = 0; task < route.experts * blocks; ++task) {
      const int64_t expert = task / blocks, top = task % blocks * block_rows, first = route.offsets[expert] - start;
      const Packed block{worker.inputs, int(std::min<int64_t>(block_rows, height - top)),
                         route.offsets[expert + 1] - route.offsets[expert]};
      char* target = element(out.stored, reinterpret_cast<void*>(out.addresses[expert]), top * width);
      if (block.depth == 0) {
        std::memset(target, 0, block.rows * width * out.stored.element_bytes);
        continue;
      }
      kernels.gradient.pack(block, lefts + first, top);
      for (int64_t column = 0; column < width; column += kWideColumns) {
        const int columns = std::min<int64_t>(kWideColumns, width - column);
        kernels.gradient.multiply(worker.tile, block, rights + first, column, columns,
                                  element(out.stored, target, column), width * out.stored.element_bytes, worker.work);
        for (int row = 0; row < block.rows; ++row)
          out.stored.narrow(element(out.stored, target, row * width + column), worker.tile + row * kWideColumns,
                            columns);
      }
    }
  });
  memory().workers.trim();
}

}  // namespace pim
