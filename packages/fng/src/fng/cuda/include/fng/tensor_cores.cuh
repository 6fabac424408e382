// The inline PTX of a matmul on the tensor cores of sm_80 and later, one statement to a wrapper.
#pragma once

#include <fng/rows.cuh>

#if __CUDA_ARCH__ < 800
#error "These kernels need a GPU of sm_80 or later. Use such a GPU, or the CPU."
#endif

namespace fng {

// Starts to copy 16 bytes to shared memory. Unless `inside`, it reads nothing and writes zeros. Unless `wanted`, it
// does nothing, and needs no branch for that.
__device__ inline void start_copy(void* to, const void* from, bool inside, bool wanted = true) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %3, 0; @p cp.async.cg.shared.global [%0], [%1], 16, %2;}"
               :
               : "r"(unsigned(__cvta_generic_to_shared(to))), "l"(from), "r"(inside ? 16 : 0), "r"(int{wanted})
               : "memory");
}

// The thread's copies since the last call form a group, which may be empty.
__device__ inline void end_copies() { asm volatile("cp.async.commit_group;" : : : "memory"); }

// Waits for all of the thread's groups but the latest `kPending`.
template <int kPending>
__device__ void await_copies() {
  asm volatile("cp.async.wait_group %0;" : : "n"(kPending) : "memory");
}

// Four 8 x 8 matrices of 16-bit values in shared memory. Lane l passes row l % 8 of matrix l / 8, and gets two
// values of each: the columns 2 * (l % 4) and the next of row l / 4, of the matrix or of its transpose.
template <bool kTransposed>
__device__ void load_matrices(unsigned (&to)[4], const void* row) {
  const unsigned address = __cvta_generic_to_shared(row);
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(address)
                 : "memory");
  }
}

// Two values rounded to nearest, with the first in the low half of the word.
__device__ inline unsigned two_halves(bfloat16, float first, float second) {
  unsigned word;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(first), "f"(second));
  return word;
}

__device__ inline unsigned two_halves(float16, float first, float second) {
  unsigned word;
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(first), "f"(second));
  return word;
}

// a * b + c, for both bfloat16 values of each word, rounded once.
__device__ inline unsigned fma_of_pairs(unsigned a, unsigned b, unsigned c) {
  unsigned word;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(word) : "r"(a), "r"(b), "r"(c));
  return word;
}

// A warp adds a [16, 16] times b [8, 16] transposed to sums [16, 8]. All are in pieces of 8 x 8, held as above:
// the pieces of a go down and then across, those of b across, and those of the sums down.
__device__ inline void multiply_add(bfloat16, float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

__device__ inline void multiply_add(float16, float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

}  // namespace fng
