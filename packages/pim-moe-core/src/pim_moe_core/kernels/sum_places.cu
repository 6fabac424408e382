// The weighted sum of each token's rows, in fp32, and its backward. The rows and weights of unused
// slots are never read.
#include <fng/rows.cuh>

using namespace fng;

// One block for each place adds its row of rows [P, H] to sums [T, H], which start as zeros.
// It goes by elements, not packs, so that the atomics of a warp fall into one cache line.
extern "C" __global__ void sum_places_atomic(const Element* __restrict__ rows, float* __restrict__ sums,
                                             const int* pairs, const float* weights, int64 top_k, int64 packs) {
  const int64 place = blockIdx.x, width = packs * kPack;
  const int pair = pairs[place];
  if (pair < 0) return;
  const int64 token = pair / int(top_k);
  const float weight = weights[pair];
#pragma unroll 4
  for (int64 i = threadIdx.x; i < width; i += blockDim.x)
    atomicAdd(sums + token * width + i, weight * rows[place * width + i].get());
}

// The deterministic form: one block for each token of y [T, H] adds its rows in slot order. `weights` are float32 if
// `wide`, and else of the rows' dtype. No pointer is __restrict__, which would let a load pass the wait.
extern "C" __global__ void sum_places_ordered(Pack* y, const Pack* rows, const int* places, const void* weights,
                                              int64 wide, int64 top_k, int64 packs) {
  constexpr int kAtOnce = 8;  // rows on their way before the first is awaited
  const int64 token = blockIdx.x, end = (token + 1) * top_k;
  await_previous_kernel();
  for (int64 i = threadIdx.x; i < packs; i += blockDim.x) {
    Sum sum;
    for (int64 first = token * top_k; first < end; first += kAtOnce) {
      Pack terms[kAtOnce] = {};
      float factors[kAtOnce] = {};
#pragma unroll
      for (int slot = 0; slot < kAtOnce; ++slot) {
        const int64 pair = first + slot, place = pair < end ? places[pair] : -1;
        if (place < 0) continue;
        terms[slot] = rows[place * packs + i];
        factors[slot] = number_at(weights, pair, wide);
      }
#pragma unroll
      for (int slot = 0; slot < kAtOnce; ++slot) sum.add(terms[slot], factors[slot]);
    }
    y[token * packs + i] = sum.rounded();
  }
}

// One block for each place writes its row of d_rows [P, H]. Each of its warps adds a share to
// d_weights [T, K], which start as zeros. With one warp to a block, that is deterministic.
extern "C" __global__ void sum_places_backward(Pack* __restrict__ d_rows, const Pack* __restrict__ d_y,
                                               const Pack* __restrict__ rows, float* d_weights, const int* pairs,
                                               const float* weights, int64 top_k, int64 packs) {
  const int64 place = blockIdx.x;
  const int pair = pairs[place];
  if (pair < 0) return;
  const int64 token = pair / int(top_k);
  const float weight = weights[pair];
  float dot = 0.0f;
  for (int64 i = threadIdx.x; i < packs; i += blockDim.x) {
    const Pack incoming = d_y[token * packs + i], row = rows[place * packs + i];
    Pack scaled;
    for (int j = 0; j < kPack; ++j) {
      scaled.at[j].set(weight * incoming.at[j].get());
      dot += incoming.at[j].get() * row.at[j].get();
    }
    d_rows[place * packs + i] = scaled;
  }
  for (int distance = 16; distance > 0; distance /= 2) dot += __shfl_xor_sync(0xFFFFFFFF, dot, distance);
  if (threadIdx.x % 32 == 0) atomicAdd(d_weights + pair, dot);
}
