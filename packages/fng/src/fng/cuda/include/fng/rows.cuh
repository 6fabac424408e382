// Rows of one dtype, for kernels that give each row a block. The launcher defines two macros:
// FNG_DTYPE, and FNG_PACK, the elements in one access: 16 bytes of them where rows are aligned, else one.
#pragma once

#include <fng/ptx.cuh>

namespace fng {

struct float32 {
  float value;
  __device__ float get() const { return value; }
  __device__ void set(float to) { value = to; }
};

struct bfloat16 {
  unsigned short bits;
  __device__ float get() const { return __uint_as_float(unsigned{bits} << 16); }
  __device__ void set(float to) {
    const unsigned word = __float_as_uint(to), nearest_even = (word + 0x7FFF + (word >> 16 & 1)) >> 16;
    bits = to == to ? nearest_even : 0x7FC0;
  }
};

struct float16 {
  unsigned short bits;
  __device__ float get() const { return half_to_float(bits); }
  __device__ void set(float to) { bits = float_to_half(to); }
};

using Element = FNG_DTYPE;
constexpr int kPack = FNG_PACK;

struct alignas(kPack * sizeof(Element)) Pack {
  Element at[kPack];
};

// From an array of float32 if `wide`, and else of the rows' dtype.
__device__ inline float number_at(const void* numbers, int64 index, bool wide) {
  return wide ? static_cast<const float*>(numbers)[index] : static_cast<const Element*>(numbers)[index].get();
}

// A pack's running sum, in fp32.
struct Sum {
  float at[kPack] = {};

  __device__ void add(Pack pack, float weight) {
    for (int i = 0; i < kPack; ++i) at[i] += weight * pack.at[i].get();
  }

  __device__ Pack rounded() const {
    Pack pack;
    for (int i = 0; i < kPack; ++i) pack.at[i].set(at[i]);
    return pack;
  }
};

}  // namespace fng
