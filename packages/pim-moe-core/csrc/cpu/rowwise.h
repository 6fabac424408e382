// What happens to one row between the products. kernels.h describes each function.
#pragma once

#include "../kernels.h"
#include "formats.h"

namespace pim {
namespace {

template <class F>
void widen(float* out, const void* row, int64_t columns) {
  const auto* from = static_cast<const typename F::Element*>(row);
  for (int64_t i = 0; i < columns; i += kLanes) store(out + i, words_within<F>(from + i, columns - i));
}

template <class F>
void narrow(void* out, const float* row, int64_t columns) {
  auto* to = static_cast<typename F::Element*>(out);
  int64_t i = 0;
  for (; i + kLanes <= columns; i += kLanes) F::narrow(to + i, load(row + i));
  if (i == columns) return;
  typename F::Element rest[kLanes];
  F::narrow(rest, words_within<Float32>(row + i, columns - i));
  std::memcpy(to + i, rest, (columns - i) * sizeof *to);
}

inline void accumulate(float* sum, const float* row, float scale, int columns) {
  int i = 0;
  for (; i + kLanes <= columns; i += kLanes) store(sum + i, load(sum + i) + scale * load(row + i));
  for (; i < columns; ++i) sum[i] += scale * row[i];
}

template <int First, int... I>
PIM_INLINE Vec every_other(const float* from, std::integer_sequence<int, I...>) {
  return shuffle<(First + 2 * I)...>(load(from), load(from + kLanes));
}

inline void swiglu(float* gate, float* up, int columns, Gate kind, float* work) {
  constexpr std::make_integer_sequence<int, kLanes> lanes;
  if (kind.interleaved) {
    std::memcpy(work, gate, columns * sizeof(float));
    std::memcpy(work + columns, up, columns * sizeof(float));
  }
  const Vec limit = splat(kind.limit);
  for (int i = 0; i < columns; i += kLanes) {
    Vec g = kind.interleaved ? every_other<0>(work + 2 * i, lanes) : load(gate + i);
    Vec u = kind.interleaved ? every_other<1>(work + 2 * i, lanes) : load(up + i);
    g = g > limit ? limit : g;
    u = u > limit ? limit : u < -limit ? -limit : u;
    store(gate + i, times_sigmoid(g, g * kind.alpha) * (u + kind.offset));
  }
}

// In both, the spare lanes of `incoming` may hold NaN, and those of a widened row are zeros.
inline float scale_backward(float* incoming, float* row, float scale, int columns) {
  Vec dot{};
  for (int i = 0; i < columns; i += kLanes) {
    const Vec d = first_lanes(load(incoming + i), columns - i), value = load(row + i);
    dot += d * value;
    store(row + i, scale * d);
    store(incoming + i, scale * value);
  }
  return sum_lanes(dot);
}

inline float swiglu_backward(float* incoming, float* gate, float* up, float scale, int columns) {
  Vec dot{};
  for (int i = 0; i < columns; i += kLanes) {
    const Vec d = first_lanes(load(incoming + i), columns - i), g = load(gate + i), u = load(up + i);
    const Vec sigmoid = times_sigmoid(splat(1.f), g), silu = g * sigmoid, hidden = silu * u;
    dot += d * hidden;
    store(gate + i, scale * d * u * (sigmoid + silu * (1.f - sigmoid)));
    store(up + i, scale * d * silu);
    store(incoming + i, scale * hidden);
  }
  return sum_lanes(dot);
}

}  // namespace
}  // namespace pim
