// Routing with no sort and no divergent branch.
//
// Block e fills expert e's buffer, and a last block fills the unused places. A buffer starts at the number of
// pairs with a lower expert, which each block counts for itself, so blocks never wait for each other.
// Each warp takes one stretch of the pairs, and all warps make the same number of steps.
#include <fng/ptx.cuh>

using namespace fng;

namespace {

constexpr int kWarp = 32;

struct Slot {
  int block;  // the one that places this pair; beyond the grid past the last pair
  bool bad;
};

__device__ Slot read_slot(const int64* ids, unsigned pair, unsigned count, int experts, int64 blank) {
  const bool inside = pair < count;
  const int64 id = ids[select(inside, pair, 0)];
  const bool used = uint64(id) < uint64(experts);
  return {select(inside, select(used, int(id), experts), experts + 1),
          bool(inside & !used & (id != -1) & (id != blank))};
}

__device__ int lanes_with(bool condition) { return __popc(__ballot_sync(0xFFFFFFFF, condition)); }

}  // namespace

// ids [count], with count > 0. Writes offsets [E + 1], pairs [count] and its inverse, places [count].
// An id out of range is placed like -1. Unless it is `blank`, it is counted in *bad_ids, or if that is null, it fails
// an assertion.
extern "C" __global__ void __launch_bounds__(1024) route(const int64* __restrict__ ids, int64 count, int* offsets,
                                                         int* pairs, int* places, int* bad_ids, int64 blank) {
  __shared__ int lower_in[kWarp], own_in[kWarp], bad_in[kWarp];
  let_next_kernel_start();
  const int experts = gridDim.x - 1, block = blockIdx.x;
  const int warps = blockDim.x / kWarp, warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const unsigned steps = (unsigned(count) + blockDim.x - 1) / blockDim.x, first = warp * steps * kWarp + lane;

  int lower = 0, own = 0, bad = 0;
#pragma unroll 4
  for (unsigned step = 0; step < steps; ++step) {
    const Slot slot = read_slot(ids, first + step * kWarp, count, experts, blank);
    lower += lanes_with(slot.block < block);
    own += lanes_with(slot.block == block);
    bad += lanes_with(slot.bad);
  }
  store_if(lane == 0, lower_in + warp, lower);
  store_if(lane == 0, own_in + warp, own);
  store_if(lane == 0, bad_in + warp, bad);
  __syncthreads();  // publishes each warp's counts to the others

  int start = 0, before = 0, all_bad = 0;
  for (int other = 0; other < warps; ++other) {
    start += lower_in[other];
    before += select(other < warp, own_in[other], 0);
    all_bad += bad_in[other];
  }
  store_if(threadIdx.x == 0, offsets + block, start);

  const bool is_expert = block < experts;
  int next = start + before;
#pragma unroll 4
  for (unsigned step = 0; step < steps; ++step) {
    const unsigned pair = first + step * kWarp;
    const bool mine = read_slot(ids, pair, count, experts, blank).block == block;
    const unsigned votes = __ballot_sync(0xFFFFFFFF, mine);
    const int place = next + __popc(votes & ((1u << lane) - 1));
    store_if(mine, pairs + place, select(is_expert, pair, -1));
    store_if(mine, places + pair, select(is_expert, place, -1));
    next += __popc(votes);
  }

  const bool reports = !is_expert & (threadIdx.x == 0);
  store_if(reports & (bad_ids != nullptr), bad_ids, all_bad);
  const int expert_ids_out_of_range = select(reports & (bad_ids == nullptr), all_bad, 0);
  assert(expert_ids_out_of_range == 0);
}
