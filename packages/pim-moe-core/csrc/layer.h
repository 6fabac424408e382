// The grouped expert FFN and its gradients, on several threads. Results do not depend on how many.
//
// Arrays are row-major and in the engine's dtype, except for routing weights [T, K], which are fp32. Rows of unused
// places are never read, and are written as zeros. A null bias is zeros, and null weights are ones.
#pragma once

#include <cstdint>
#include <span>

#include "kernels.h"
#include "routing.h"

namespace pim {

// How a matrix's rows, as they lie, are packed. It may be joined from two of one height and of different formats. A
// line then holds one row of each, and the rows are counted through the first and then the second, or in turns.
struct Packing {
  struct Part {
    Format format;
    int64_t offset, detail;
  };
  int count = 0;  // of parts, and 0 if the matrix is not packed
  Part parts[2] = {};
  int64_t line_bytes = 0;
  bool interleaved = false;
};

// One matrix [outputs, inputs] for each expert, wherever it lies.
struct Banks {
  std::span<const uintptr_t> addresses;
  int64_t outputs;
  int64_t inputs;
  bool transposed;        // whether each lies as [inputs, outputs]
  const Kernels& stored;  // those of its own dtype, from which it is rounded to the engine's as it is read
  const void* bias;       // [E, outputs]
  Packing packing = {};
};

struct Engine {
  const Kernels& kernels;
  int threads;
};

// An input with a row for each token, or one for each place.
struct Rows {
  const void* at;
  bool by_token;
};

// out[place] = banks[expert] . rows[place or token]
void to_places(Engine engine, const Route& route, Rows rows, Banks banks, void* out);

// y[token] = the sum over its pairs of weights[pair] * banks[expert] . hidden[place]
void to_tokens(Engine engine, const Route& route, const void* hidden, const float* weights, Banks banks, void* y);

// Both, with SwiGLU between them and the hidden rows kept in cache. `gates` [P, 2F], unless it is null, gets
// SwiGLU's input.
void swiglu_layer(Engine engine, const Route& route, const void* x, const float* weights, Banks gate_up, Banks down,
                  void* y, void* gates, Gate kind = {});

// Routing and `swiglu_layer`, for a batch of any length in bounded memory. Several batches in one, as `Route` has
// their `ends`, keep their bits if they have 4096 tokens or fewer in all.
void moe(Engine engine, const void* x, const int64_t* ids, const float* weights, int64_t tokens, int top_k,
         Banks gate_up, Banks down, void* y, Gate kind = {}, std::span<const int64_t> ends = {});

// out [T, outputs] = x [T, inputs] by the one matrix of `banks`
void linear(Engine engine, const void* x, int64_t tokens, Banks banks, void* out);

// out [E, outputs, inputs] = the weights of packed banks that are not transposed
void expand(Engine engine, Banks banks, void* out);

// y[token] = the sum over its slots of weights[pair] * rows[place]
void sum_places(Engine engine, const Route& route, const void* rows, int64_t width, const float* weights, void* y);

// Where a backward pass writes. What is null is not wanted.
struct Wanted {
  void* d_rows;
  float* d_weights;
  void* weighted;  // [P, F]: the hidden rows times their weights
};

void sum_places_backward(Engine engine, const Route& route, const void* d_y, const void* rows, int64_t width,
                         const float* weights, void* d_rows, float* d_weights);

// Back through `to_tokens`, whose hidden rows were `rows` [P, F], or if `gated`, SwiGLU of `rows` [P, 2F].
void down_backward(Engine engine, const Route& route, const void* d_y, const void* rows, bool gated,
                   const float* weights, Banks banks, Wanted wanted);

// out[expert] = the sum over its places of d_out's row times the transpose of the input's. The route's offsets may
// start anywhere. `out` is one stack with no gap.
void matrix_gradient(Engine engine, const Route& route, Rows d_out, Rows rows, Banks out);

// out[expert] = the sum over its places of d_out[place], or with weights, of weights[pair] * d_out[token]
void bias_gradient(Engine engine, const Route& route, const void* d_out, int64_t width, const float* weights,
                   void* out);

}  // namespace pim
