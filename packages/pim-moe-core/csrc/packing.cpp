#include "packing.h"

#include "arrays.h"

namespace pim {

void expand_rows(const Kernels& kernels, const Banks& banks, int expert, Range rows, Range columns, const void* next,
                 void* out) {
  const int64_t stride = columns.count * kernels.element_bytes * (banks.packing.interleaved ? 2 : 1);
  for_each_part(banks, expert, rows.first, rows.count, next, [&](const Format& format, Weights part, int64_t at) {
    format.expand({element(kernels, out, at * columns.count), stride, kernels.element_bytes, kernels.narrow}, part,
                  banks.transposed ? banks.outputs : banks.inputs, columns.first, columns.count);
  });
}

void expand(Engine engine, Banks banks, void* out) {
  constexpr int64_t kRows = 64;
  const int64_t pieces = divide_up(banks.outputs, kRows), tasks = pieces * banks.addresses.size();
#pragma omp parallel for num_threads(engine.threads) if (tasks > 1)
  for (int64_t task = 0; task < tasks; ++task) {
    const int64_t expert = task / pieces, first = task % pieces * kRows;
    const int64_t count = std::min(kRows, banks.outputs - first);
    expand_rows(engine.kernels, banks, expert, {first, count}, {0, banks.inputs},
                packed_row(banks, expert, first + count - 1),
                element(engine.kernels, out, (expert * banks.outputs + first) * banks.inputs));
  }
}

}  // namespace pim
