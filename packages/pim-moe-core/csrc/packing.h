// Finding and expanding the rows of packed matrices. Rows count as they lie, whether or not the banks are transposed.
#pragma once

#include <algorithm>

#include "layer.h"

namespace pim {

struct Range {
  int64_t first, count;
};

inline int64_t lines_of(const Banks& banks) {
  return (banks.transposed ? banks.inputs : banks.outputs) / banks.packing.count;
}

inline const void* packed_row(const Banks& banks, int expert, int64_t row) {
  const Packing& packing = banks.packing;
  const int64_t lines = lines_of(banks), part = packing.interleaved ? row % 2 : row >= lines;
  const int64_t line = packing.interleaved ? row / 2 : row - part * lines;
  return reinterpret_cast<const char*>(banks.addresses[expert]) + line * packing.line_bytes +
         packing.parts[part].offset;
}

// Calls `body` with each part's format, its share of the rows, and which of the rows is its first.
template <class Body>
void for_each_part(const Banks& banks, int expert, int64_t first, int64_t count, const void* next, Body body) {
  const Packing& packing = banks.packing;
  const int64_t lines = lines_of(banks), end = first + count;
  for (int i = 0; i < packing.count; ++i) {
    const int64_t start = packing.interleaved ? first + (first + i) % 2 : std::max(first, i * lines);
    const int64_t rows = packing.interleaved ? (end - start + 1) / 2 : std::min(end, (i + 1) * lines) - start;
    if (rows <= 0) continue;
    const Packing::Part& part = packing.parts[i];
    body(part.format, Weights{packed_row(banks, expert, start), packing.line_bytes, int(rows), next, part.detail},
         start - first);
  }
}

// out [rows, columns], in the dtype of `kernels`
void expand_rows(const Kernels& kernels, const Banks& banks, int expert, Range rows, Range columns, const void* next,
                 void* out);

}  // namespace pim
