// What the threaded layer asks of one instruction set, for one dtype. Each call runs on one thread.
#pragma once

#include <cstdint>

namespace pim {

enum class DType { kFloat32, kBFloat16, kFloat16 };

// A block is up to kBlockRows rows of one expert. A tile is a block's fp32 results for a run of outputs,
// row-major. Its stride is a multiple of kTileColumns: just that for row-major weights, and for transposed
// ones kWideColumns, or with few rows up to kMostColumns. A single row may always have kMostColumns.
constexpr int kBlockRows = 144;
constexpr int kTileColumns = 96, kWideColumns = 2 * kTileColumns, kMostColumns = 32 * kTileColumns;
constexpr int kTileFloats = kBlockRows * kWideColumns;
// The floats that a product needs for itself.
constexpr int kWorkFloats = 256 * kWideColumns;

// A block's inputs, in the layout that the product prefers for this many rows.
struct Packed {
  float* words;
  int rows;
  int64_t depth;
};

// The part of a matrix that gives one tile.
struct Weights {
  const void* at;
  int64_t stride;  // elements between its rows, as they lie, or bytes if they are packed
  int columns;
  const void* next;    // that of the following call, to prefetch
  int64_t detail = 0;  // the address of a format's grid, or the width of FP8's blocks
};

// The product of a block and matrices of one layout.
struct Method {
  // Blocks whose size is a multiple of this waste no register.
  int panel_rows;
  int (*tile_stride)(int rows);
  int64_t (*packed_words)(int rows, int64_t depth);
  // Fills inputs [first, first + count) of every row from rows[i][0, count).
  // `first` is a multiple of kTileColumns.
  void (*pack)(Packed block, const void* const* rows, int64_t first, int64_t count);
  void (*multiply)(float* tile, Packed block, Weights weights, float* work);
  // If there is one, it must run once between the last `pack` and the first `multiply`.
  void (*finish)(Packed block) = nullptr;
  // In all blocks for which this holds, a row's results have the same bits, whatever the other rows are.
  bool (*keeps_bits)(int rows, int64_t depth) = nullptr;
};

// A matrix's gradient, left^T x right, is a product whose block is columns of `left` and whose depth is places.
struct Gradient {
  int64_t (*packed_words)(int64_t depth);
  // The block's rows are the columns from `first` on of left[0, depth).
  void (*pack)(Packed block, const void* const* left, int64_t first);
  // tile = block x columns [first, first + columns) of right[0, depth), with the stride kWideColumns.
  // Meanwhile it fetches `target`, whose rows lie `target_stride` bytes apart, so that writing there does not wait.
  void (*multiply)(float* tile, Packed block, const void* const* right, int64_t first, int columns, const void* target,
                   int64_t target_stride, float* work);
};

// Rows of some dtype, to write to.
struct Target {
  char* at;
  int64_t stride_bytes;
  int element_bytes;
  void (*narrow)(void* out, const float* row, int64_t columns);

  __attribute__((always_inline)) void put(int64_t row, int64_t column, const float* values, int64_t count) const {
    narrow(at + row * stride_bytes + column * element_bytes, values, count);
  }
};

// One way of packing each row of a matrix into bytes.
struct Format {
  // Writes the weights [first, first + count) of each row, which has `depth`.
  void (*expand)(Target target, Weights weights, int64_t depth, int64_t first, int64_t count) = nullptr;
  // Blocks of up to this many rows are multiplied by the packed weights as they lie. It writes no spare column.
  int most_rows = 0;
  Method method = {};
  // What stands in for the method's `pack` where another format takes the same rows, and has this one too.
  decltype(Method::pack) shared_pack = nullptr;
};

// What lies between the two products: min(gate, limit) * sigmoid(alpha * that) * (clamp(up, limit) + offset).
struct Gate {
  float limit = __builtin_inff(), alpha = 1, offset = 0;
  bool interleaved = false;  // whether gate and up take turns, in place of all gates coming first
};

// The cache lies in pages, in which each head has a row for each of this many tokens: its key and then its value.
constexpr int kPageTokens = 32, kAttendingRows = 96;

// Up to kAttendingRows queries that share a head of the cache, against its tokens [from, to) of one sequence.
struct Attending {
  int rows, from, to;
  const float* queries[kAttendingRows];
  int32_t firsts[kAttendingRows], ends[kAttendingRows];  // the tokens that each row sees
  float scale;
  const char* pool;  // the head's part of page 0
  const int32_t* pages;
  int64_t page_bytes;
  int width, key_width, value_at, value_width;  // of a row of the cache, whose key and value may overlap
  // Each row's largest score, the sum of its e^(score - that), and the values weighted by those.
  float *tops, *totals, *sums;
  int sums_stride;  // value_width, rounded up to 16
};

// The floats that `attend` needs for itself.
constexpr int64_t attending_floats(int64_t width) {
  return (2 * kAttendingRows + kPageTokens) * (width + 32) + kAttendingRows * kTileColumns;
}

// Rows of fp32 have room for whole vectors, except for `sum` and the row of `narrow`.
struct Kernels {
  int element_bytes;
  Method row_major, transposed;
  // Beyond this, expanding packed weights for `row_major` is faster than any format's own method.
  int most_packed_rows;
  Gradient gradient;
  // From the dtype to fp32, and rounded back.
  void (*widen)(float* out, const void* row, int64_t columns);
  void (*narrow)(void* out, const float* row, int64_t columns);
  // sum += scale * row
  void (*accumulate)(float* sum, const float* row, float scale, int columns);
  // The result replaces `gate`. If they are interleaved, the values run on from `gate` into `up`, and `work` has
  // room for both.
  void (*swiglu)(float* gate, float* up, int columns, Gate kind, float* work);
  // Back through scale * row, whose gradient is `incoming`. Returns the gradient of scale, and leaves that of
  // row in `row` and the product itself in `incoming`.
  float (*scale_backward)(float* incoming, float* row, float scale, int columns);
  // The same through scale * silu(gate) * up.
  float (*swiglu_backward)(float* incoming, float* gate, float* up, float scale, int columns);
  // For a cache of this dtype.
  void (*attend)(const Attending& task, float* work);
};

}  // namespace pim
