// Products of integer formats. Each slab of weights is unpacked into L1, and one loop multiplies for all formats.
#pragma once

#include "along.h"
#include "few_rows.h"
#include "rounded.h"
#include "unpack.h"

#if defined(__AVX2__)
namespace pim {
namespace {

#if defined(__AVX512VNNI__)
constexpr bool kHasVnni = true;
#else
constexpr bool kHasVnni = false;
#endif

// The words that a 16-bit lane adds up, and the room that this leaves the inputs. Less room makes their step longer:
// hardly ever for codes up to 63, by a quarter for int8, and twice over for IQ4, whose own error is far larger still.
template <class F>
constexpr int kRunOf = kHasVnni || F::kMost * F::kGroup <= 1008 ? F::kGroup / 4
                       : F::kMost < 255                         ? 4
                                                                : 1;

template <class F>
constexpr int kRoomOf = kHasVnni          ? kAny
                        : F::kMost <= 63  ? 516
                        : F::kMost <= 124 ? 260
                        : F::kMost < 255  ? kLeastRoom
                                          : kInPairs;

// Adds the products of a group's word number `i`, for N vectors. They go through `shorts`, in runs of `Run`.
template <int Run, int N>
PIM_INLINE void add_words(Ints* sums, [[maybe_unused]] Ints* shorts, int i, const Ints (&codes)[N],
                          const int8_t* four) {
  const Ints inputs = Ints{} + load<int32_t>(four);
#if defined(__AVX512VNNI__)
  PIM_UNROLL
  for (int v = 0; v < N; ++v)
    sums[v] = PIM_X86(dpbusd_epi32, (Native)(i ? sums[v] : Ints{}), (Native)codes[v], (Native)inputs);
#else
  Ints pairs[N];
  PIM_UNROLL
  for (int v = 0; v < N; ++v) keep_in_register(pairs[v] = PIM_X86(maddubs_epi16, (Native)codes[v], (Native)inputs));
  PIM_UNROLL
  for (int v = 0; v < N; ++v) {
    keep_in_register(shorts[v] = i % Run ? PIM_X86(add_epi16, (Native)shorts[v], (Native)pairs[v]) : pairs[v]);
    if (i % Run == Run - 1) sums[v] = add_products(i < Run ? Ints{} : sums[v], shorts[v], Ints{} + 0x10001);
    if (Run == 1) keep_in_register(sums[v]);
  }
#endif
}

template <int GroupSize, int Run, bool HasMin>
struct Integers {
  static constexpr int kVectors = 2, kWidth = kVectors * kLanes, kWords = GroupSize / 4;
  static constexpr int kRows = kLanes == 16 ? 6 : Run == 1 || Run == kWords ? 5 : 4;

  // Some rows by one slab of each vector.
  struct Pass {
    const Slab* slabs;
    int64_t stride;  // of the rows, in groups
    int groups, pace;
    float zero;
    bool first;
  };

  // Adds to out [rows, kTileColumns], or on the first slab sets it.
  template <int Rows = kRows>
  static __attribute__((noinline)) void add(int rows, float* out, const Group* x, const Pass& given,
                                            Lookahead& lookahead) {
    if constexpr (Rows > 1)
      if (rows < Rows) return add<Rows - 1>(rows, out, x, given, lookahead);
    const Pass pass = given;  // a copy, which no store can change
    const auto result = [&](int i) { return out + i / kVectors * kTileColumns + i % kVectors * kLanes; };
    Vec totals[Rows * kVectors];
    PIM_UNROLL
    for (int i = 0; i < Rows * kVectors; ++i) totals[i] = pass.first ? Vec{} : load(result(i));
    Lookahead ahead = lookahead;
    for (int whole = 0; whole < pass.groups; ++whole, ++x) {
      ahead.step(pass.pace);
      PIM_UNROLL
      for (int part = 0; part < 32 / GroupSize; ++part) {
        const int group = whole * (32 / GroupSize) + part;
        Ints sums[Rows][kVectors], shorts[Rows][kVectors];
        PIM_UNROLL
        for (int i = 0; i < kWords; ++i) {
          const Ints codes[] = {(Ints)pass.slabs[0].codes[group * kWords + i],
                                (Ints)pass.slabs[1].codes[group * kWords + i]};
          PIM_UNROLL
          for (int row = 0; row < Rows; ++row)
            add_words<Run>(sums[row], shorts[row], i, codes, x[row * pass.stride].codes + part * GroupSize + 4 * i);
        }
        PIM_UNROLL
        for (int i = 0; i < Rows * kVectors; ++i) {
          const Group& inputs = x[i / kVectors * pass.stride];
          const Slab& slab = pass.slabs[i % kVectors];
          const Vec dot = to_float((Bits)sums[i / kVectors][i % kVectors]),
                    sum = splat(inputs.sums[GroupSize == 32 ? 0 : 1 + part]);
          if constexpr (HasMin)
            totals[i] = totals[i] + dot * (slab.scales[group] * inputs.scale) - slab.mins[group] * sum;
          else
            totals[i] += (dot * inputs.scale - pass.zero * sum) * slab.scales[group];
        }
      }
    }
    lookahead = ahead;
    PIM_UNROLL
    for (int i = 0; i < Rows * kVectors; ++i) store(result(i), totals[i]);
  }

  static void multiply(const Unpacker& format, float* tile, Packed block, Weights weights, float* work) {
    Slab slabs[kVectors];
    const int64_t stride = groups_in(block.depth), blocks = (block.depth + format.weights - 1) / format.weights;
    const int passes = (block.rows + kRows - 1) / kRows;
    const int64_t steps = passes * stride, due = kWidth / Lookahead::kRuns * weights.stride;
    const int pace = (due - kVectors * blocks * Lookahead::share_of(format.bytes) + steps - 1) / steps;
    const auto* x = reinterpret_cast<const Group*>(block.words);
    const int window = Lookahead::window(weights, kWidth);
    Lookahead ahead;
    for (int column = 0; column < weights.columns; column += kWidth) {
      ahead.turn(weights, column, window);
      const int left = weights.columns - column;
      float* out = left < kWidth ? work : tile + column;
      for (int64_t k = 0; k < block.depth; k += Slab::kDepth) {
        const int count = smaller(Slab::kDepth, block.depth - k);
        for (int v = 0; v < kVectors; ++v) format.fill(slabs[v], weights, column + v * kLanes, k, count, ahead);
        const Pass pass{slabs, stride, int(groups_in(count)), pace, float(format.zero), k == 0};
        for (int number = 0, row = 0; number < passes; ++number) {
          const int rows = (block.rows - row) / (passes - number);
          add(rows, out + row * kTileColumns, x + row * stride + k / 32, pass, ahead);
          row += rows;
        }
      }
      for (int row = 0; row < block.rows && left < kWidth; ++row)
        std::memcpy(tile + row * kTileColumns + column, work + row * kTileColumns, left * sizeof(float));
    }
  }
};

// One row by one piece of kLanes columns. With no other row to share them, the codes never leave the registers.
template <class F>
struct IntoDot {
  static constexpr int kGroups = F::kPiece / F::kGroup, kWords = F::kGroup / 4;
  const Group* x;
  Vec total, offsets;
  // Once the format's code is inlined, all indices are constants.
  Vec scales[kGroups];
  Ints sums[kGroups], shorts[kGroups];

  PIM_INLINE void scale(int group, Vec factor) { scale(group, factor, factor); }
  PIM_INLINE void scale(int group, Vec factor, Vec offset) {
    const Group& inputs = x[group * F::kGroup / 32];
    scales[group] = factor * inputs.scale;
    offsets += offset * inputs.sums[F::kGroup == 32 ? 0 : 1 + group % 2];
  }

  PIM_INLINE void codes(int index, Bits four) {
    const int group = index / kWords;
    const Ints one[] = {(Ints)four};
    add_words<kRunOf<F>>(sums + group, shorts + group, index % kWords, one, x[index / 8].codes + index % 8 * 4);
    if (index % kWords == kWords - 1) total += to_float((Bits)sums[group]) * scales[group];
  }
};

// The lanes' columns lie far apart, so that the weights are read as long runs, as in stream.h. Returns the columns
// done.
template <class F>
int multiply_one_row(float* tile, Packed block, Weights weights, [[maybe_unused]] float* work) {
  if constexpr (requires { Along<F>::half_of(0, 0); })
    if (const int done = multiply_along<F>(tile, block, weights, work)) return done;
  const auto* start = static_cast<const uint8_t*>(weights.at);
  const int spacing = block.depth % F::kWeights == 0 ? weights.columns / kLanes : 0;
  const int64_t apart = spacing * weights.stride;
  for (int column = 0; column < spacing; ++column) {
    auto ahead = Fetching<kLanes, 3>::along(weights, column, spacing);
    Vec total{}, offsets{};
    const auto add = [&](Blocks in, int piece, uint64_t first) __attribute__((always_inline)) {
      IntoDot<F> out;
      out.x = reinterpret_cast<const Group*>(block.words) + first / 32, out.total = total, out.offsets = offsets;
      F::unpack(in, out, piece);
      total = out.total, offsets = out.offsets;
    };
    for_each_piece<F>(start + column * weights.stride, apart, block.depth / F::kWeights, weights.detail, ahead, 2, add);
    const Vec results = total - offsets * float(F::kZero ? F::kZero : 1);
    for (int lane = 0; lane < kLanes; ++lane) tile[lane * spacing + column] = results[lane];
  }
  return spacing * kLanes;
}

template <class F>
constexpr bool kHasSpans = requires { sizeof(Spans<F>); };

template <class F>
bool keeps_bits(int rows, int64_t depth) {
  if constexpr (kHasSpans<F>)
    if (const int most = FewRows<F>::most_rows(depth)) return rows <= most;
  return rows > 1;
}

template <class F>
void multiply_integers(const Unpacker& format, float* tile, Packed block, Weights weights, float* work) {
  if constexpr (kHasSpans<F>)
    if (block.rows <= FewRows<F>::most_rows(block.depth)) return FewRows<F>::multiply(tile, block, weights, work);
  const int whole = block.rows == 1 ? multiply_one_row<F>(tile, block, weights, work) : 0;
  weights.at = static_cast<const uint8_t*>(weights.at) + whole * weights.stride, weights.columns -= whole;
  Integers<F::kGroup, kRunOf<F>, F::kZero == 0>::multiply(format, tile + whole, block, weights, work);
}

}  // namespace
}  // namespace pim
#endif
