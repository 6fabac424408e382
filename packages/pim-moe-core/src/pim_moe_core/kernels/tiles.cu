// Routed rows by their experts' matrices on the tensor cores, in bfloat16 or float16, with sums in float32.
//
// A block takes up to kTokens rows of one expert, which it keeps in shared memory. Weights go straight from global
// memory into registers, and packed ones are decoded there. That needs no shuffle, since a sum may take its terms in
// any order: four lanes share a line of the matrix and take its units in turn, and the rows are stored to match.
//
// No pointer is __restrict__, which would let the compiler move a load past the wait for the kernel ahead.
#include "halves.cuh"
#include "stack.cuh"

namespace {

// A lane has kLines lines of the matrix. In one step it takes 32 weights of each, as four chunks of 16 bytes.
constexpr int kTokens = PIM_TOKENS, kLines = PIM_LINES, kThreads = PIM_THREADS, kStages = 3;
// It holds the units of kSteps steps, and asks for each one's successor as soon as it has decoded it.
constexpr int kSpan = kUnit > 32                     ? kUnit
                      : kUnit == 32 && kTokens == 16 ? 64
                                                     : 32,
              kSteps = kSpan / 32, kUnits = kSpan / kUnit;
// It multiplies so many times 8 rows at once, and skips such a group if the tile has no row in it.
constexpr int kGroup = kTokens == 16 ? 1 : kLines == 2 ? 4 : 2;

using Sums = float[kLines / 2][kTokens / 8][4];

template <int kValue>
struct Number {
  static constexpr int value = kValue;
};

// The compiler would not unroll a loop that holds a long unit's decoder, before it has dropped most of that.
template <int kCount, class Body>
__device__ void unrolled(Body body) {
  if constexpr (kCount > 1) unrolled<kCount - 1>(body);
  body(Number<kCount - 1>{});
}

struct Tile {
  int64 expert;
  int first, count;  // of its places. The count may be 0 or less
};

// Expert e's tiles are numbered from (its first place) / kTokens + e on, which leaves room for all of them and needs
// no running sum. Without `offsets`, all places are those of one expert.
__device__ Tile find_tile(const int* offsets, int experts, int places, int number) {
  if (!offsets) return {0, number * kTokens, smaller(places - number * kTokens, kTokens)};
  const auto first_tile = [&](int expert) { return (offsets[expert] - offsets[0]) / kTokens + expert; };
  int expert = -1;
#pragma unroll 4
  for (int start = 0; start < experts; start += kWarp) {
    const int own = start + threadIdx.x % kWarp;
    expert += __popc(__ballot_sync(0xFFFFFFFF, own < experts && first_tile(own) <= number));
  }
  const int first = offsets[expert] + (number - first_tile(expert)) * kTokens;
  return {expert, first, smaller(offsets[expert + 1] - first, kTokens)};
}

// A step's part of the tile's rows. Odd rows have their chunks swapped, so that 8 lanes read 32 different banks.
struct Stage {
  Words words[kTokens][16];

  __device__ Words& at(unsigned row, unsigned chunk, unsigned lane) { return words[row][4 * (chunk ^ row % 2) + lane]; }
};

// The rows that a thread copies a chunk of. `pairs` gives each place's token, unless it is null.
struct Rows {
  static constexpr int kApart = kThreads / 16, kTurns = kTokens / kApart;
  const Words* all;
  int width, count;  // in chunks, and in rows
  unsigned starts[kTurns];

  __device__ Rows(const Element* rows, unsigned depth, Tile tile, const int* pairs, unsigned top_k)
      : all(reinterpret_cast<const Words*>(rows)), width(depth / 8), count(tile.count) {
    PIM_UNROLL
    for (int turn = 0; turn < kTurns; ++turn) {
      const int place = tile.first + smaller(turn * kApart + threadIdx.x / 16, count - 1);
      starts[turn] = (pairs ? pairs[place] / top_k : place) * width;
    }
  }

  // What lies past a row's end becomes zeros. A stage's unused rows hold anything, and their sums are dropped.
  __device__ void fetch(Stage& stage, unsigned step) const {
    constexpr unsigned kChunks = kUnit / 8;
    const unsigned chunk = threadIdx.x % 4, lane = threadIdx.x / 4 % 4, own = 4 * step + chunk;
    const int column = (own / kChunks * 4 + lane) * kChunks + own % kChunks, left = count - threadIdx.x / 16;
    const Words* from = all + smaller(column, width - 1);
    Words* to = &stage.at(threadIdx.x / 16, chunk, lane);
    PIM_UNROLL
    for (int turn = 0; turn < kTurns; ++turn)
      start_copy(to + turn * kApart * 16, from + starts[turn], column < width, turn * kApart < left);
  }
};

__device__ void add_step(Sums& sums, const Bits (&weights)[kLines][16], Stage& stage, int count) {
  PIM_UNROLL
  for (int eight = 0; eight < kTokens / 8; eight += kGroup) {
    if (8 * eight >= count) break;
    PIM_UNROLL
    for (int chunk = 0; chunk < 4; ++chunk) {
      Words inputs[kGroup];
      PIM_UNROLL
      for (int j = 0; j < kGroup; ++j)
        inputs[j] = stage.at(8 * (eight + j) + threadIdx.x % kWarp / 4, chunk, threadIdx.x % 4);
      PIM_UNROLL
      for (int word = 0; word < 4; word += 2) {
        PIM_UNROLL
        for (int line = 0; line < kLines; line += 2) {
          const Bits *upper = weights[line] + 4 * chunk + word, *lower = weights[line + 1] + 4 * chunk + word;
          const Bits left[] = {upper[0], lower[0], upper[1], lower[1]};
          PIM_UNROLL
          for (int j = 0; j < kGroup; ++j)
            multiply_add(Element{}, sums[line / 2][eight + j], left, inputs[j].at[word], inputs[j].at[word + 1]);
        }
      }
    }
  }
}

// The kernel ahead may still be writing the rows while the first weights are read.
__device__ void multiply(Sums& sums, const Byte* matrix, const int (&lines)[kLines], unsigned row_bytes, Shape shape,
                         const Rows& rows) {
  __shared__ Stage stages[kStages];
  const int count = unsigned(shape.depth) / kUnit, rounds = (count + 4 * kUnits - 1) / (4 * kUnits);
  Unit units[kUnits][kLines];
  const Byte* starts[kLines];
  PIM_UNROLL
  for (int i = 0; i < kLines; ++i) starts[i] = matrix + uint64{row_bytes} * unsigned(lines[i]);
  // Past the end, a lane takes the last unit again, and meets zeros.
  const auto load = [&](int round, int unit) {
    const int number = smaller((round * kUnits + unit) * 4 + threadIdx.x % 4, count - 1);
    PIM_UNROLL
    for (int i = 0; i < kLines; ++i) units[unit][i].load(starts[i], number, shape);
  };
  const auto fetch = [&](unsigned step) {
    if (int(step) < rounds * kSteps) rows.fetch(stages[step % kStages], step);
    end_copies();
  };
  PIM_UNROLL
  for (int unit = 0; unit < kUnits; ++unit) load(0, unit);
  await_previous_kernel();
  for (int step = 0; step < kStages - 1; ++step) fetch(step);
#pragma unroll 1
  for (int round = 0; round < rounds; ++round) {
    Bits weights[kLines][16];
    unrolled<kSpan / kTaken>([&](auto part) {
      constexpr int first = part.value * kTaken, end = first + kTaken;
      PIM_UNROLL
      for (int i = 0; i < kLines; ++i) to_halves<first % kUnit>(weights[i] + first % 32 / 2, units[first / kUnit][i]);
      if (end % kUnit == 0 && round + 1 < rounds) load(round + 1, first / kUnit);
      if constexpr (end % 32 == 0) {
        const unsigned step = round * kSteps + first / 32;
        await_copies<kStages - 2>();
        __syncthreads();  // this step's stage is full, and no warp still reads the last one's, which is filled next
        fetch(step + kStages - 1);
        add_step(sums, weights, stages[step % kStages], rows.count);
      }
    });
  }
}

// Each of the lane's rows gets kCount neighbouring results, from `column` on. `value(sums, i)` makes one of them.
template <int kCount, class Value>
__device__ void store(Element* out, int width, int column, Tile tile, const Sums& sums, const Element* bias,
                      const int (&lines)[kLines], Value value) {
  struct alignas(2 * kCount) Run {
    unsigned short at[kCount];
  };
  float added[kLines];
  PIM_UNROLL
  for (int i = 0; i < kLines; ++i) added[i] = bias ? bias[lines[i]].get() : 0;
  PIM_UNROLL
  for (int n = 0; n < kTokens / 4; ++n) {
    const int row = n / 2 * 8 + threadIdx.x % 4 * 2 + n % 2;
    if (row >= tile.count || column >= width) return;
    float own[kLines];
    PIM_UNROLL
    for (int i = 0; i < kLines; ++i) own[i] = sums[i / 2][n / 2][i % 2 * 2 + n % 2] + added[i];
    Run run;
    PIM_UNROLL
    for (int i = 0; i < kCount; i += 2) {
      const Bits both = two_halves(Element{}, value(own, i), kCount > 1 ? value(own, i + 1) : 0);
      run.at[i] = both;
      if (kCount > 1) run.at[i + 1] = both >> 16;
    }
    Element* to = out + int64{tile.first + row} * width + column;
    if (width % kCount == 0) {
      *reinterpret_cast<Run*>(to) = run;
      continue;
    }
    PIM_UNROLL
    for (int i = 0; i < kCount; ++i)
      if (column + i < width) to[i].bits = run.at[i];
  }
}

// Which of the matrix's groups of kLines lines is the lane's, with `across` blocks to a tile.
__device__ int group_of(unsigned across) { return (blockIdx.x % across * kThreads + threadIdx.x) / 4; }

}  // namespace

// hidden [P, outputs / 2] from x [T, depth]: the gather, the first matmul and the gate.
extern "C" __global__ void __launch_bounds__(kThreads)
    gated_tiles(Element* hidden, const Element* x, const int* offsets, const int* pairs, PIM_STACK, int64 experts,
                int64 across, int64 top_k, PIM_GATE) {
  await_previous_kernel();
  let_next_kernel_start();  // only now, since it reads the offsets without waiting
  const Tile tile = find_tile(offsets, experts, 0, blockIdx.x / unsigned(across));
  if (tile.count <= 0) return;
  const int width = outputs / 2, column = group_of(across) * (kLines / 2);
  int lines[kLines];
  PIM_UNROLL
  for (int i = 0; i < kLines; ++i) lines[i] = gate_row(column + i / 2, i % 2, width, interleaved);
  Sums sums = {};
  multiply(sums, stack + tile.expert * stride, lines, row_bytes, {int(depth), detail},
           Rows(x, depth, tile, pairs, top_k));
  store<kLines / 2>(
      hidden, width, column, tile, sums, bias ? bias + tile.expert * outputs : nullptr, lines,
      [&](const float* own, int i) { return gated(own[2 * i], own[2 * i + 1], limit_bits, alpha_bits, offset_bits); });
}

// out [P, outputs] from rows [P, depth]. In both kernels, the rows of other places than these experts' stay unwritten.
extern "C" __global__ void __launch_bounds__(kThreads)
    plain_tiles(Element* out, const Element* rows, const int* offsets, PIM_STACK, int64 experts, int64 across,
                int64 places) {
  let_next_kernel_start();
  const Tile tile = find_tile(offsets, experts, places, blockIdx.x / unsigned(across));
  if (tile.count <= 0) return await_previous_kernel();  // since whatever follows waits for this kernel alone
  const int column = group_of(across) * kLines;
  int lines[kLines];
  PIM_UNROLL
  for (int i = 0; i < kLines; ++i) lines[i] = smaller(column + i, outputs - 1);
  Sums sums = {};
  multiply(sums, stack + tile.expert * stride, lines, row_bytes, {int(depth), detail},
           Rows(rows, depth, tile, nullptr, 1));
  store<kLines>(out, outputs, column, tile, sums, bias ? bias + tile.expert * outputs : nullptr, lines,
                [](const float* own, int i) { return own[i]; });
}
