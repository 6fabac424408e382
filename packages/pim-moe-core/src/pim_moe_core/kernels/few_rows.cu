// A small batch's whole layer in two kernels, with no routing: each pair reads its own expert.
//
// A team of `lanes` neighbouring threads multiplies kRows rows of a matrix by one input. Neighbouring blocks take
// the same rows for different tokens, so tokens that share an expert find it in the L2 cache.
//
// No pointer is __restrict__, which would let the compiler move a load past the wait for the kernel ahead.
#include "stack.cuh"

namespace {

constexpr int kMostWarps = 8;

// Gives all of a team its rows' sums. The kernel ahead may still be writing x while the first weights are read.
__device__ void multiply(float (&sums)[kRows], const Byte* matrix, const int (&rows)[kRows], int row_bytes,
                         const Element* x, Shape shape, int lanes) {
  const int count = unsigned(shape.depth) / kUnit;
#pragma unroll 1
  for (int first = threadIdx.x & (lanes - 1); first < count; first += kAhead * lanes) {
    Unit units[kAhead][kRows];
    PIM_UNROLL
    for (int step = 0; step < kAhead; ++step) {
      PIM_UNROLL
      for (int i = 0; i < kRows; ++i)
        if (first + step * lanes < count)
          units[step][i].load(matrix + int64{rows[i]} * row_bytes, first + step * lanes, shape);
    }
    await_previous_kernel();
    PIM_UNROLL
    for (int step = 0; step < kAhead; ++step) {
      if (first + step * lanes >= count) break;
      const Words* inputs = reinterpret_cast<const Words*>(x) + (first + step * lanes) * (kUnit / kPack);
      Words held[kUnit / kPack];
      PIM_UNROLL
      for (int i = 0; i < kUnit / kPack; ++i) held[i] = inputs[i];
      PIM_UNROLL
      for (int i = 0; i < kRows; ++i) sums[i] += units[step][i].dot(held);
    }
  }
  for (int distance = lanes / 2; distance; distance /= 2) {
    PIM_UNROLL
    for (int i = 0; i < kRows; ++i) sums[i] += __shfl_xor_sync(0xFFFFFFFF, sums[i], distance);
  }
}

__device__ int team_of(int thread, int lanes) { return thread >> __popc(lanes - 1); }
__device__ bool leads(int lanes) { return (threadIdx.x & (lanes - 1)) == 0; }

// An id out of range sets *bad_ids. If that is null, it fails an assertion.
__device__ void report(int* bad_ids, int expert_ids_out_of_range) {
  if (bad_ids && expert_ids_out_of_range) *bad_ids = 1;
  if (!bad_ids) assert(expert_ids_out_of_range == 0);
}

}  // namespace

// hidden [T * K, outputs / 2] from x [T, depth]: the first matmul and the gate. Unused slots' rows stay unwritten.
// `blank` marks one as -1 does.
extern "C" __global__ void __launch_bounds__(256)
    gated_rows(Element* hidden, const Element* x, const int64* ids, int* bad_ids, int64 blank, PIM_STACK, int64 lanes,
               int64 pairs, int64 top_k, int64 experts, PIM_GATE) {
  await_previous_kernel();
  let_next_kernel_start();  // only now, since it reads the ids without waiting
  const unsigned pair = blockIdx.x % unsigned(pairs), tile = blockIdx.x / unsigned(pairs);
  const int64 expert = ids[pair];
  if (uint64(expert) >= uint64(experts))
    return report(bad_ids, tile + threadIdx.x == 0 && expert != -1 && expert != blank);

  const int width = outputs / 2, first = team_of(tile * blockDim.x + threadIdx.x, lanes) * (kRows / 2);
  int rows[kRows];
  PIM_UNROLL
  for (int i = 0; i < kRows; ++i) rows[i] = gate_row(first + i / 2, i % 2, width, interleaved);
  float sums[kRows] = {};
  multiply(sums, stack + expert * stride, rows, row_bytes, x + pair / unsigned(top_k) * depth, {int(depth), detail},
           lanes);

  PIM_UNROLL
  for (int i = 0; i < kRows; i += 2) {
    float gate = sums[i], up = sums[i + 1];
    if (bias) gate += bias[expert * outputs + rows[i]].get(), up += bias[expert * outputs + rows[i + 1]].get();
    const float value = gated(gate, up, limit_bits, alpha_bits, offset_bits);
    if (leads(lanes) && first + i / 2 < width) hidden[int64{pair} * width + first + i / 2].set(value);
  }
}

// y [T, outputs] from hidden [T * K, depth]: the second matmul and the weighted sum, in a fixed order. The warps of a
// block share a token's slots. `weights` are float32 if `wide`, and else of the rows' dtype.
extern "C" __global__ void __launch_bounds__(256)
    summed_rows(Element* y, const Element* hidden, const int64* ids, const void* weights, PIM_STACK, int64 lanes,
                int64 wide, int64 tokens, int64 top_k, int64 experts) {
  __shared__ float parts[kMostWarps][kWarp * kRows];
  const unsigned token = blockIdx.x % unsigned(tokens), warp = threadIdx.x / kWarp, warps = blockDim.x / kWarp;
  const int count = team_of(kWarp, lanes) * kRows, start = blockIdx.x / unsigned(tokens) * count;
  const int own = team_of(threadIdx.x % kWarp, lanes) * kRows;
  int rows[kRows];
  PIM_UNROLL
  for (int i = 0; i < kRows; ++i) rows[i] = smaller(start + own + i, outputs - 1);

  float totals[kRows] = {};
  for (int64 pair = token * top_k + warp; pair < (token + 1) * top_k; pair += warps) {
    const int64 expert = ids[pair];
    if (uint64(expert) >= uint64(experts)) continue;
    const float weight = number_at(weights, pair, wide);
    const Byte* matrix = stack + expert * stride;
    float sums[kRows] = {};
    multiply(sums, matrix, rows, row_bytes, hidden + pair * depth, {int(depth), detail}, lanes);
    PIM_UNROLL
    for (int i = 0; i < kRows; ++i)
      totals[i] += weight * (bias ? sums[i] + bias[expert * outputs + rows[i]].get() : sums[i]);
  }
  await_previous_kernel();  // even with no work, since whatever follows waits for this kernel alone
  PIM_UNROLL
  for (int i = 0; i < kRows; ++i)
    if (leads(lanes)) parts[warp][own + i] = totals[i];
  __syncthreads();  // publishes each warp's part

  for (int i = threadIdx.x; i < count && start + i < outputs; i += blockDim.x) {
    float sum = 0;
    for (unsigned other = 0; other < warps; ++other) sum += parts[other][i];
    y[token * outputs + start + i].set(sum);
  }
}

// y [T, outputs] from x [T, depth], by one matrix.
extern "C" __global__ void __launch_bounds__(256)
    plain_rows(Element* y, const Element* x, PIM_STACK, int64 lanes, int64 tokens) {
  const unsigned token = blockIdx.x % unsigned(tokens), tile = blockIdx.x / unsigned(tokens);
  const int first = team_of(tile * blockDim.x + threadIdx.x, lanes) * kRows;
  int rows[kRows];
  PIM_UNROLL
  for (int i = 0; i < kRows; ++i) rows[i] = smaller(first + i, outputs - 1);
  float sums[kRows] = {};
  multiply(sums, stack, rows, row_bytes, x + token * depth, {int(depth), detail}, lanes);
  PIM_UNROLL
  for (int i = 0; i < kRows; ++i)
    if (leads(lanes) && first + i < outputs)
      y[token * outputs + first + i].set(bias ? sums[i] + bias[rows[i]].get() : sums[i]);
}
