// The twins of the tensor cores' PTX. A copy lands only when it is awaited, so a missing wait gives a wrong value.
#pragma once

#include <fng/rows.cuh>

namespace emulator {

struct Copies {
  static constexpr unsigned kMost = 32;
  struct {
    void* to;
    const void* from;
    unsigned group;
  } ring[kMost];
  unsigned started, landed, groups;
};
inline thread_local Copies copies[1024];

inline void check_aligned(const void* address) {
  if (reinterpret_cast<unsigned long>(address) % 16) fail("An access of 16 bytes is not aligned.");
}

}  // namespace emulator

namespace fng {

inline void start_copy(void* to, const void* from, bool inside, bool wanted = true) {
  if (!wanted) return;
  emulator::Copies& own = emulator::copies[threadIdx.x];
  emulator::check_aligned(to);
  emulator::check_aligned(from);
  if (own.started - own.landed == own.kMost) emulator::fail("A thread has too many copies under way.");
  own.ring[own.started++ % own.kMost] = {to, inside ? from : nullptr, own.groups};
}

inline void end_copies() { ++emulator::copies[threadIdx.x].groups; }

template <int kPending>
void await_copies() {
  for (emulator::Copies& own = emulator::copies[threadIdx.x]; own.landed != own.started; ++own.landed) {
    const auto& copy = own.ring[own.landed % own.kMost];
    if (own.groups - copy.group <= kPending) break;
    copy.from ? __builtin_memcpy(copy.to, copy.from, 16) : __builtin_memset(copy.to, 0, 16);
  }
}

template <bool kTransposed>
void load_matrices(unsigned (&to)[4], const void* row) {
  emulator::check_aligned(row);
  const unsigned lane = threadIdx.x % 32, own = reinterpret_cast<unsigned long>(row);
  const unsigned* rows = emulator::share_in_warp(0xFFFFFFFF, own);  // their addresses' lower halves
  for (unsigned matrix = 0; matrix < 4; ++matrix) {
    to[matrix] = 0;
    for (unsigned half = 0; half < 2; ++half) {
      const unsigned line = lane / 4, column = lane % 4 * 2 + half;
      const int distance = rows[8 * matrix + (kTransposed ? column : line)] - own;
      to[matrix] |= unsigned{static_cast<const unsigned short*>(row)[distance / 2 + int(kTransposed ? line : column)]}
                    << 16 * half;
    }
  }
}

template <class Half>
unsigned two_halves(Half low, float first, float second) {
  Half high;
  low.set(first), high.set(second);
  return low.bits | unsigned{high.bits} << 16;
}

// The same where the result is exact in float32.
inline unsigned fma_of_pairs(unsigned a, unsigned b, unsigned c) {
  const auto one = [&](int shift) {
    const auto value = [&](unsigned word) { return __uint_as_float(word >> shift << 16); };
    return value(a) * value(b) + value(c);
  };
  return two_halves(bfloat16{}, one(0), one(16));
}

template <class Half>
void multiply_add(Half, float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  const unsigned lane = threadIdx.x % 32;
  // The 8 values in one row of a piece.
  const auto read = [](float* to, const unsigned* lanes, unsigned row) {
    for (unsigned i = 0; i < 8; ++i) to[i] = Half{(unsigned short)(lanes[4 * row + i / 2] >> i % 2 * 16)}.get();
  };
  float left[2][16], right[2][16];
  for (unsigned piece = 0; piece < 4; ++piece)
    read(left[piece % 2] + piece / 2 * 8, emulator::share_in_warp(0xFFFFFFFF, a[piece]), lane / 4);
  for (unsigned piece = 0; piece < 2; ++piece) {
    const unsigned* lanes = emulator::share_in_warp(0xFFFFFFFF, piece ? b1 : b0);
    for (unsigned column = 0; column < 2; ++column) read(right[column] + piece * 8, lanes, lane % 4 * 2 + column);
  }
  for (unsigned i = 0; i < 4; ++i)
    for (unsigned k = 0; k < 16; ++k) sums[i] += left[i / 2][k] * right[i % 2][k];
}

}  // namespace fng
