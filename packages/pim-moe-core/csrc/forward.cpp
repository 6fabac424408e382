// The products of layer.h, which with transposed banks also carry gradients back to the rows.
#include "job.h"

namespace pim {
namespace {

// Longer batches go in parts, which bounds the fp32 sums.
constexpr int64_t kMostTokens = 4096;

// Enough that the threads end together.
int least_tiles(Engine engine) { return engine.threads > 1 ? 2 * engine.threads : 1; }

}  // namespace

void to_places(Engine engine, const Route& route, Rows rows, Banks banks, void* out) {
  const Kernels& kernels = engine.kernels;
  const Job job(engine, route, {&banks, 1});
  job.team().run([&](Worker& worker) {
    job.for_each_tile(job.blocks(), [&](const Tile& tile) {
      const Block& block = *tile.block;
      const int stride =
          job.multiply(worker, worker.tile, job.gather(worker, block, rows), banks, tile, job.weights_after(tile));
      for (int row = 0; row < block.rows; ++row)
        kernels.narrow(element(kernels, out, (block.place + row) * banks.outputs + tile.column),
                       worker.tile + row * stride, tile.columns);
    });
  });
  clear_unused(kernels, route, out, banks.outputs);
}

void linear(Engine engine, const void* x, int64_t tokens, Banks banks, void* out) {
  int32_t offsets[] = {0, int32_t(tokens)};
  to_places(engine, {tokens, 1, 1, tokens, offsets, nullptr, nullptr}, {x, false}, banks, out);
}

void to_tokens(Engine engine, const Route& route, const void* hidden, const float* weights, Banks banks, void* y) {
  const Job job(engine, route, nullptr, 0, 0, &banks);
  job.weighted_sum(weights, y, [&](Worker& worker, std::span<const Block> wave) {
#pragma omp for schedule(dynamic)
    for (const Block& block : wave) {
      for (int row = 0; row < block.rows; ++row)
        worker.rows[row] = element(engine.kernels, hidden, (block.place + row) * banks.inputs);
      job.pack_hidden(worker, block, 0, banks.inputs);
    }
  });
}

void swiglu_layer(Engine engine, const Route& route, const void* x, const float* weights, Banks gate_up, Banks down,
                  void* y, void* gates, Gate kind) {
  const Kernels& kernels = engine.kernels;
  const int64_t width = down.inputs, step = kind.interleaved ? 2 : 1;
  const Job job(engine, route, &gate_up, width, least_tiles(engine), &down);
  job.weighted_sum(weights, y, [&](Worker& worker, std::span<const Block> wave) {
    job.for_each_tile(wave, [&](const Tile& tile) {
      const auto [block, column, columns] = tile;
      const Packed inputs = job.gather(worker, *block, {x, true});
      const int64_t first = step * column, second = kind.interleaved ? first + columns : width + column;
      const int stride = job.multiply(worker, worker.tile, inputs, gate_up, {block, first, columns},
                                      job.weights_at(gate_up, *block, second));
      job.multiply(worker, worker.second_tile, inputs, gate_up, {block, second, columns},
                   job.weights_after(tile, step));
      for (int row = 0; row < block->rows; ++row) {
        float *gate = worker.tile + row * stride, *up = worker.second_tile + row * stride;
        if (gates) {
          const int64_t at = (block->place + row) * 2 * width + column;
          kernels.narrow(element(kernels, gates, at), gate, columns);
          kernels.narrow(element(kernels, gates, at + width), up, columns);
        }
        kernels.swiglu(gate, up, columns, kind, worker.work);
        kernels.narrow(worker.narrowed + row * stride, gate, columns);
        worker.rows[row] = worker.narrowed + row * stride;
      }
      job.pack_hidden(worker, *block, column, columns);
    });
  });
  clear_unused(kernels, route, gates, 2 * width);
}

void moe(Engine engine, const void* x, const int64_t* ids, const float* weights, int64_t tokens, int top_k,
         Banks gate_up, Banks down, void* y, Gate kind, std::span<const int64_t> ends) {
  if (tokens > kMostTokens) ends = {};
  const int experts = gate_up.addresses.size();
  for (int64_t first = 0; first < tokens;) {
    const int64_t count = divide_up(tokens - first, divide_up(tokens - first, kMostTokens));
    const int64_t slots = count * top_k, at = first * gate_up.inputs;
    int32_t *offsets = memory().route.reserve(experts + 1 + 2 * slots), *pairs = offsets + experts + 1;
    const Route route{count, top_k, experts, slots, offsets, pairs, pairs + slots, ends};
    fill_route(route, ids + first * top_k, first);
    swiglu_layer(engine, route, element(engine.kernels, x, at), weights + first * top_k, gate_up, down,
                 element(engine.kernels, y, at), nullptr, kind);
    first += count;
  }
}

}  // namespace pim
