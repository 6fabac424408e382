// The operations of a model's step. Each works on all tokens of one pass, on several threads.
#pragma once

#include <functional>
#include <variant>
#include <vector>

#include "../layer.h"

namespace pim {

// What fits on a thread's stack. torch/_program.py refuses more.
constexpr int kMostRotated = 1024, kMostGroups = 256;

// Several sequences' new tokens, end to end. torch/_ragged.py describes the arrays.
struct Ragged {
  int64_t tokens, sequences, pages_per_sequence, logits;
  const int64_t *ids, *positions;
  const int32_t *query_starts, *context_lengths, *block_table;
  const int64_t* logit_rows;
};

// Sums each token's experts of a layer, wherever they are, or returns false. fng implements it, so it is plain C.
struct Relay {
  bool (*function)(void* context, int64_t layer, const void* rows, const int64_t* ids, const float* weights,
                   int64_t tokens, void* sums);
  void* context;
};

// The same columns of each row of a buffer: `heads` runs of `width`, which begin `step` apart.
struct View {
  int64_t start;  // of the buffer, in bytes for each token that the arena holds, or -1 for the result
  int64_t row_bytes, offset;
  int width, heads, step;
  const Kernels* kernels;  // of its dtype, and null for ids
};

// Numbers of a model where they lie. It may be null.
struct Numbers {
  const void* at;
  const Kernels* kernels;
};

// Some consecutive tokens of a batch on their way through the operations.
struct Pass {
  const Ragged& batch;
  std::span<const uintptr_t> pools;  // each layer's pages [pages, heads, kPageTokens, width]
  Relay relay;
  int threads;
  char *arena, *result;
  int64_t capacity, first, tokens;
  std::span<const int64_t> kept;           // the batch's logit rows among them
  std::vector<int32_t> sequences, places;  // of each token: its sequence, and how many come before it there

  template <class T = char>
  T* at(const View& view, int64_t token, int head = 0) const {
    const int64_t column = view.offset + int64_t{head} * view.step;
    char* buffer = view.start < 0 ? result : arena + view.start * capacity;
    return reinterpret_cast<T*>(buffer + token * view.row_bytes + (column ? column * view.kernels->element_bytes : 0));
  }

  // Calls `body` with each token. Few are not worth waking the threads for.
  template <class Body>
  void for_each_token(int64_t cost, Body body) const {
    if (tokens == 1 || tokens * cost < 1 << 15) {
      for (int64_t token = 0; token < tokens; ++token) body(token);
      return;
    }
#pragma omp parallel for num_threads(threads)
    for (int64_t token = 0; token < tokens; ++token) body(token);
  }
};

// torch/_program.py describes each. A view is of float32 unless it is an `out`, or its comment says otherwise.
struct Embed {
  Banks table;
  float scale;
  View out;
  void run(Pass& pass) const;
};

struct Copy {
  View x;  // of any dtype
  float scale;
  bool adds;
  View out;
  void run(Pass& pass) const;
};

struct Normalize {
  View x;
  Numbers weight;
  float epsilon;
  View out;
  void run(Pass& pass) const;
};

struct Angles {
  Numbers frequencies;
  float scale;
  View out;
  void run(Pass& pass) const;
};

struct Rotate {
  View x, angles;
  bool interleaved;
  View out;
  void run(Pass& pass) const;
};

struct Swiglu {
  View gate, up, out;
  void run(Pass& pass) const;
};

struct Keep {
  std::vector<View> buffers;
  void run(Pass& pass) const;
};

struct Multiply {
  View x;  // of any dtype
  std::vector<Banks> matrices;
  float scale;
  bool adds;
  std::vector<View> outs;
  void run(Pass& pass) const;
};

struct Choose {
  View logits;
  bool sigmoid, normalizes;
  Numbers bias;
  int groups, kept_groups;
  float scale;
  View ids, weights;
  void run(Pass& pass) const;
};

struct Exchange {
  int64_t layer;
  View x, ids, weights, out;
  void run(Pass& pass) const;
};

// Thrown when the relay has returned false. Whoever made it knows why.
struct RelayFailed {};

struct Attend {
  int layer;
  const Kernels* cache;
  View queries, keys, values;
  bool latent;
  float scale;
  int window;
  Numbers sinks;
  View out;
  void run(Pass& pass) const;
};

using Operation =
    std::variant<Embed, Copy, Normalize, Angles, Rotate, Swiglu, Keep, Multiply, Choose, Exchange, Attend>;

// Where one step works.
struct Site {
  std::span<const uintptr_t> pools;
  int64_t pages;
  char* arena;
  int64_t capacity;  // in tokens. A longer batch goes in several passes.
  char* result;
  int64_t result_row_bytes;
};

// Throws on a batch that would reach outside the pools or a table. `between` runs after each operation, and may throw.
void run_step(std::span<const Operation> operations, const Ragged& batch, const Site& site, Relay relay, int threads,
              const std::function<void()>& between);

// All of them as float32, with room for a whole last vector, or none if they are null.
std::vector<float> widened(Numbers numbers, int64_t count);

}  // namespace pim
