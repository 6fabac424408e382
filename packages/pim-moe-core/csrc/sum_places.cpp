// The sums of layer.h that need no matrix: over a token's slots, and over an expert's places.
#include <algorithm>

#include "arrays.h"

namespace pim {
namespace {

// The columns that are handled at once, on the stack.
constexpr int kPiece = 1024;

// Calls body(row, first column, columns) for every piece of an array [count, width].
template <class Body>
void for_each_piece(Engine engine, int64_t count, int64_t width, Body body) {
  const int64_t pieces = divide_up(width, kPiece);
#pragma omp parallel for num_threads(engine.threads) schedule(guided)
  for (int64_t task = 0; task < count * pieces; ++task) {
    const int64_t column = task % pieces * kPiece;
    body(task / pieces, column, int(std::min<int64_t>(kPiece, width - column)));
  }
}

struct Sum {
  const Kernels& kernels;
  int columns;
  alignas(64) float total[kPiece], term[kPiece];

  Sum(const Kernels& kernels, int columns) : kernels(kernels), columns(columns) { std::fill_n(total, columns, 0.f); }

  void add(const void* array, int64_t index, float scale) {
    kernels.widen(term, element(kernels, array, index), columns);
    kernels.accumulate(total, term, scale, columns);
  }

  void write(void* array, int64_t index) const { kernels.narrow(element(kernels, array, index), total, columns); }
};

}  // namespace

void sum_places(Engine engine, const Route& route, const void* rows, int64_t width, const float* weights, void* y) {
  for_each_piece(engine, route.tokens, width, [&](int64_t token, int64_t column, int columns) {
    Sum sum(engine.kernels, columns);
    for (int64_t pair = token * route.top_k; pair < (token + 1) * route.top_k; ++pair)
      if (route.places[pair] >= 0) sum.add(rows, route.places[pair] * width + column, weights[pair]);
    sum.write(y, token * width + column);
  });
}

void sum_places_backward(Engine engine, const Route& route, const void* d_y, const void* rows, int64_t width,
                         const float* weights, void* d_rows, float* d_weights) {
  const Kernels& kernels = engine.kernels;
#pragma omp parallel for num_threads(engine.threads) schedule(guided)
  for (int64_t pair = 0; pair < route.tokens * route.top_k; ++pair) {
    const int64_t place = route.places[pair];
    float dot = 0;
    for (int64_t column = 0; place >= 0 && column < width; column += kPiece) {
      const int columns = std::min<int64_t>(kPiece, width - column);
      alignas(64) float incoming[kPiece], row[kPiece];
      kernels.widen(incoming, element(kernels, d_y, pair / route.top_k * width + column), columns);
      kernels.widen(row, element(kernels, rows, place * width + column), columns);
      dot += kernels.scale_backward(incoming, row, weights[pair], columns);
      if (d_rows) kernels.narrow(element(kernels, d_rows, place * width + column), row, columns);
    }
    if (d_weights) d_weights[pair] = dot;
  }
  clear_unused(kernels, route, d_rows, width);
}

void bias_gradient(Engine engine, const Route& route, const void* d_out, int64_t width, const float* weights,
                   void* out) {
  for_each_piece(engine, route.experts, width, [&](int64_t expert, int64_t column, int columns) {
    Sum sum(engine.kernels, columns);
    for (int64_t place = route.offsets[expert]; place < route.offsets[expert + 1]; ++place)
      sum.add(d_out, (weights ? route.token_at(place) : place) * width + column,
              weights ? weights[route.pairs[place]] : 1.f);
    sum.write(out, expert * width + column);
  });
}

}  // namespace pim
