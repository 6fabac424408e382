// What the kernels of few_rows.cu and tiles.cu share: a stack's arguments, and the gate.
#pragma once

#include "dots.cuh"

// The experts lie `stride` bytes apart, and `bias` may be null.
#define PIM_STACK \
  const Byte *stack, const Element *bias, int64 stride, int64 row_bytes, int64 outputs, int64 depth, int64 detail

// A ClampedSwiGLU, whose three numbers come as the bits of floats.
#define PIM_GATE int64 limit_bits, int64 alpha_bits, int64 offset_bits, int64 interleaved

namespace {

constexpr int kWarp = 32;

__device__ int smaller(int a, int b) { return a < b ? a : b; }

// The row of a column's gate, or of its up value. A column past the last reads the last one's.
__device__ int gate_row(int column, bool up, int width, bool interleaved) {
  column = smaller(column, width - 1);
  return interleaved ? 2 * column + up : column + up * width;
}

__device__ float gated(float gate, float up, Bits limit_bits, Bits alpha_bits, Bits offset_bits) {
  const float limit = as_float(limit_bits);
  // Written so that NaN passes through.
  gate = gate > limit ? limit : gate;
  up = up > limit ? limit : up < -limit ? -limit : up;
  return gate / (1.0f + expf(-as_float(alpha_bits) * gate)) * (up + as_float(offset_bits));
}

}  // namespace
