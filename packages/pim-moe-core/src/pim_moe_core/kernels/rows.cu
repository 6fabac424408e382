// What comes before each matmul: the gather, and SwiGLU. One block for each place; unused ones are skipped.
#include <fng/rows.cuh>

using namespace fng;

namespace {

__device__ float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }

}  // namespace

// out [P, H] from x [T, H]. Its backward is a sum with weights of 1.
extern "C" __global__ void gather(Pack* __restrict__ out, const Pack* __restrict__ x, const int* pairs, int64 top_k,
                                  int64 packs) {
  const int64 place = blockIdx.x;
  const int pair = pairs[place];
  if (pair < 0) return;
  const int64 token = pair / int(top_k);
  for (int64 i = threadIdx.x; i < packs; i += blockDim.x) out[place * packs + i] = x[token * packs + i];
}

// out [P, F] from rows [P, 2F], gate first.
extern "C" __global__ void swiglu(Pack* __restrict__ out, const Pack* __restrict__ rows, const int* pairs,
                                  int64 packs) {
  const int64 place = blockIdx.x, gates = 2 * place * packs, ups = gates + packs;
  if (pairs[place] < 0) return;
  for (int64 i = threadIdx.x; i < packs; i += blockDim.x) {
    const Pack gate = rows[gates + i], up = rows[ups + i];
    Pack result;
    for (int j = 0; j < kPack; ++j) {
      const float g = gate.at[j].get();
      result.at[j].set(g * sigmoid(g) * up.at[j].get());
    }
    out[place * packs + i] = result;
  }
}

// d_rows [P, 2F] from d_out [P, F] and rows [P, 2F].
extern "C" __global__ void swiglu_backward(Pack* __restrict__ d_rows, const Pack* __restrict__ d_out,
                                           const Pack* __restrict__ rows, const int* pairs, int64 packs) {
  const int64 place = blockIdx.x, gates = 2 * place * packs, ups = gates + packs;
  if (pairs[place] < 0) return;
  for (int64 i = threadIdx.x; i < packs; i += blockDim.x) {
    const Pack gate = rows[gates + i], up = rows[ups + i], incoming = d_out[place * packs + i];
    Pack d_gate, d_up;
    for (int j = 0; j < kPack; ++j) {
      const float g = gate.at[j].get(), s = sigmoid(g), d = incoming.at[j].get();
      d_gate.at[j].set(d * up.at[j].get() * s * (1.0f + g * (1.0f - s)));
      d_up.at[j].set(d * g * s);
    }
    d_rows[gates + i] = d_gate;
    d_rows[ups + i] = d_up;
  }
}
