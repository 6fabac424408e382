// Attention of some queries over one head of the cache, a page at a time, with a softmax that is rescaled as it goes.
#pragma once

#include "../kernels.h"
#include "rowwise.h"
#include "stream.h"

namespace pim {
namespace {

constexpr float kUnseen = -__builtin_inff(), kLowestTop = -__FLT_MAX__;

PIM_INLINE Vec larger(Vec a, Vec b) { return a > b ? a : b; }

// In every lane.
template <int Run = 1>
PIM_INLINE Vec largest_lane(Vec a) {
  Vec b = a;
  swap_runs<Run>(a, b);
  if constexpr (2 * Run < kLanes) return largest_lane<2 * Run>(larger(a, b));
  return larger(a, b);
}

// What cannot show beside the top's own weight of 1 is 0, so that no product is a slow denormal. NaN stays NaN.
PIM_INLINE Vec weight_of(Vec score, Vec top) {
  const Vec below = score - top;
  return below < -50.f ? Vec{} : exponential(below);
}

template <class F>
struct Attender {
  using Element = typename F::Element;

  // Some tokens that lie in one page, and the rows of those that come next.
  struct Run {
    int first, count;
    const Element* rows;
    const char* ahead;
  };

  template <class Body>
  static PIM_INLINE void for_each_run(const Attending& task, Body body) {
    const auto row = [&](int token) {
      return task.pool + task.pages[token / kPageTokens] * task.page_bytes +
             token % kPageTokens * task.width * sizeof(Element);
    };
    for (int first = task.from, end; first < task.to; first = end) {
      end = smaller(task.to, (first / kPageTokens + 1) * kPageTokens);
      body(Run{first, end - first, reinterpret_cast<const Element*>(row(first)), row(end < task.to ? end : first)});
    }
  }

  // With few rows the job is to read the cache once at the memory's speed. A score is a dot product.
  struct Few {
    using Dots = Stream<F>;
    static constexpr int kVectors = 4;

    // sums = sums * kept + weights x values, for `Vectors` whole vectors of columns, or with 0 for a ragged one.
    template <int Vectors, int Rows = Dots::kRows>
    static void add_values(int rows, const Attending& task, Run& run, int pace, int column, float* sums,
                           const float* weights, const Vec* kept) {
      if constexpr (Rows > 1)
        if (rows < Rows) return add_values<Vectors, Rows - 1>(rows, task, run, pace, column, sums, weights, kept);
      constexpr int kCount = Vectors ? Vectors : 1;
      const int64_t width = task.width, stride = task.sums_stride, left = task.value_width - column;
      Vec totals[Rows * kCount];
      PIM_UNROLL
      for (int i = 0; i < Rows * kCount; ++i)
        totals[i] = load(sums + i / kCount * stride + column + i % kCount * kLanes) * kept[i / kCount];
      const Element* values = run.rows + task.value_at + column;
      const char* ahead = run.ahead;
      for (int token = 0; token < run.count; ++token, values += width, ahead += pace) {
        PIM_UNROLL
        for (unsigned line = 0; line < kCount * sizeof(Element) * kLanes; line += 64) __builtin_prefetch(ahead + line);
        Vec factors[Rows];
        PIM_UNROLL
        for (int row = 0; row < Rows; ++row) factors[row] = broadcast(weights + row * kTileColumns + token);
        PIM_UNROLL
        for (int v = 0; v < kCount; ++v) {
          const Vec value = Vectors ? F::words(values + v * kLanes) : words_within<F>(values, left);
          PIM_UNROLL
          for (int row = 0; row < Rows; ++row) totals[row * kCount + v] += factors[row] * value;
        }
      }
      run.ahead = ahead;
      PIM_UNROLL
      for (int i = 0; i < Rows * kCount; ++i)
        store(sums + i / kCount * stride + column + i % kCount * kLanes, totals[i]);
    }

    // Turns a row's scores into weights, and returns the factor for all earlier ones.
    static PIM_INLINE Vec weigh(float* scores, int first, int end, Vec& top, Vec& total) {
      Vec seen[kPageTokens / kLanes], largest = top;
      PIM_UNROLL
      for (int v = 0; v < kPageTokens / kLanes; ++v) {
        const Ints tokens = lane_numbers() + v * kLanes;
        seen[v] = (tokens >= first) & (tokens < end) ? load(scores + v * kLanes) : splat(kUnseen);
        largest = larger(seen[v], largest);
      }
      largest = largest_lane(largest);
      const Vec kept = weight_of(top, largest);
      top = largest, total *= kept;
      PIM_UNROLL
      for (int v = 0; v < kPageTokens / kLanes; ++v) {
        const Vec weights = weight_of(seen[v], largest);
        store(scores + v * kLanes, weights);
        total += weights;
      }
      return kept;
    }

    static void attend(const Attending& task, float* work) {
      const int rows = task.rows, depth = task.key_width, stride = words_for<F>(depth);
      float *queries = work, *scores = queries + rows * stride;
      Vec tops[kLeastMany], totals[kLeastMany], kept[kLeastMany];
      for (int row = 0; row < rows; ++row) {
        for (int k = 0; k < depth; k += kLanes)
          store(queries + row * stride + k, words_within<Float32>(task.queries[row] + k, depth - k) * task.scale);
        tops[row] = splat(kLowestTop), totals[row] = Vec{};
      }
      std::memset(task.sums, 0, rows * task.sums_stride * sizeof(float));
      const int passes = (rows + Dots::kRows - 1) / Dots::kRows;
      const auto for_each_pass = [&](auto body) __attribute__((always_inline)) {
        for (int pass = 0, row = 0, count; pass < passes; ++pass, row += count)
          body(row, count = (rows - row) / (passes - pass));
      };
      // The next page is fetched evenly: as many bytes as the keys have beside the scores, and the rest beside the
      // sums.
      const int pace = (64 + passes - 1) / passes, value_pace = kVectors * kLanes * sizeof(Element) / passes;
      for_each_run(task, [&](Run run) {
        for (int token = 0; token < run.count; token += Dots::kColumns) {
          const Element* four[Dots::kColumns];
          for (int i = 0; i < Dots::kColumns; ++i) four[i] = run.rows + smaller(token + i, run.count - 1) * task.width;
          typename Dots::Ahead ahead{run.ahead, depth * int64_t{sizeof(Element)}, pace};
          for_each_pass([&](int row, int count) {
            ahead.at = Dots::dots_for(count, scores + row * kTileColumns + token, 1, queries + row * stride, four,
                                      depth, ahead);
          });
          run.ahead += Dots::kColumns * depth * sizeof(Element);
        }
        for (int row = 0; row < rows; ++row)
          kept[row] = weigh(scores + row * kTileColumns, task.firsts[row] - run.first,
                            smaller(task.ends[row] - run.first, run.count), tops[row], totals[row]);
        for (int column = 0; column < task.value_width;) {
          const int vectors = (task.value_width - column) / kLanes;
          const auto add = vectors >= kVectors ? add_values<kVectors> : vectors ? add_values<1> : add_values<0>;
          for_each_pass([&](int row, int count) {
            add(count, task, run, task.value_at ? value_pace : 0, column, task.sums + row * task.sums_stride,
                scores + row * kTileColumns, kept + row);
          });
          column += (vectors >= kVectors ? kVectors : 1) * kLanes;
        }
      });
      for (int row = 0; row < rows; ++row) task.tops[row] = tops[row][0], task.totals[row] = sum_lanes(totals[row]);
    }
  };

  // With many, arithmetic is the limit. Each lane has a row, so the softmax works on whole vectors.
  struct Many {
    static constexpr int kStrip = 4, kVectors = 3, kRows = kVectors * kLanes;
    static_assert(kAttendingRows % kRows == 0 && kPageTokens % kStrip == 0);

    // Up to kRows rows. The arrays have a line of kRows for each column of a query or of the sums.
    struct Panel {
      float *queries, *sums;
      Vec tops[kVectors], totals[kVectors];
      Ints firsts[kVectors], ends[kVectors];
      int first, end;  // the tokens that any row sees
    };

    // out [kStrip, kRows] = out * kept + strip x lines [depth, kRows], where strip[i][k] lies at i * across + k * along
    template <int Vectors>
    static PIM_INLINE void multiply(float* out, const Vec* kept, const float* strip, int64_t across, int64_t along,
                                    const float* lines, int depth) {
      Vec sums[kStrip * Vectors];
      const auto place = [&](int i) { return out + i / Vectors * kRows + i % Vectors * kLanes; };
      PIM_UNROLL
      for (int i = 0; i < kStrip * Vectors; ++i) sums[i] = kept ? load(place(i)) * kept[i % Vectors] : Vec{};
      _Pragma("GCC unroll 2") for (int k = 0; k < depth; ++k, strip += along, lines += kRows) {
        Vec line[Vectors];
        PIM_UNROLL
        for (int v = 0; v < Vectors; ++v) line[v] = load(lines + v * kLanes);
        PIM_UNROLL
        for (int i = 0; i < kStrip; ++i) {
          const Vec factor = broadcast(strip + i * across);
          PIM_UNROLL
          for (int v = 0; v < Vectors; ++v) sums[i * Vectors + v] += factor * line[v];
        }
      }
      PIM_UNROLL
      for (int i = 0; i < kStrip * Vectors; ++i) store(place(i), sums[i]);
    }

    template <int Vectors = kVectors>
    static void add_run(int rows, Panel& panel, const Attending& task, Run run, const float* staged, int64_t stride,
                        float* scores) {
      if constexpr (Vectors > 1)
        if (rows <= (Vectors - 1) * kLanes) return add_run<Vectors - 1>(rows, panel, task, run, staged, stride, scores);
      for (int token = 0; token < run.count; token += kStrip)
        multiply<Vectors>(scores + token * kRows, nullptr, staged + token * stride, stride, 1, panel.queries,
                          task.key_width);
      Vec kept[Vectors];
      for (int v = 0; v < Vectors; ++v) {
        float* own = scores + v * kLanes;
        const Ints first = panel.firsts[v] - run.first, end = panel.ends[v] - run.first;
        Vec top = panel.tops[v], total{};
        for (int token = 0; token < run.count; ++token) {
          const Vec score = (token >= first) & (token < end) ? load(own + token * kRows) : splat(kUnseen);
          store(own + token * kRows, score);
          top = larger(score, top);
        }
        for (int token = 0; token < run.count; ++token) {
          const Vec weight = weight_of(load(own + token * kRows), top);
          store(own + token * kRows, weight);
          total += weight;
        }
        kept[v] = weight_of(panel.tops[v], top);
        panel.tops[v] = top, panel.totals[v] = panel.totals[v] * kept[v] + total;
      }
      for (int column = 0; column < task.value_width; column += kStrip)
        multiply<Vectors>(panel.sums + column * kRows, kept, staged + task.value_at + column, 1, stride, scores,
                          run.count);
    }

    // Spare lanes repeat the last row. Their results are never read.
    static void begin(Panel& panel, const Attending& task, int first_row) {
      for (int v = 0; v < kVectors; ++v) {
        int rows[kLanes];
        for (int i = 0; i < kLanes; ++i) {
          rows[i] = smaller(first_row + v * kLanes + i, task.rows - 1);
          panel.firsts[v][i] = task.firsts[rows[i]], panel.ends[v][i] = task.ends[rows[i]];
        }
        panel.tops[v] = splat(kLowestTop), panel.totals[v] = Vec{};
        for (int k = 0; k < task.key_width; k += kLanes) {
          Vec square[kLanes];
          for (int i = 0; i < kLanes; ++i)
            square[i] = words_within<Float32>(task.queries[rows[i]] + k, task.key_width - k) * task.scale;
          transpose(square);
          for (int i = 0; i < kLanes; ++i) store(panel.queries + (k + i) * kRows + v * kLanes, square[i]);
        }
      }
      panel.first = panel.firsts[0][0], panel.end = panel.ends[kVectors - 1][kLanes - 1];
      std::memset(panel.sums, 0, words_for<F>(task.value_width) * kRows * sizeof(float));
    }

    static void finish(const Panel& panel, const Attending& task, int first_row) {
      for (int v = 0, row = first_row; v < kVectors && row < task.rows; ++v, row += kLanes) {
        const int count = smaller(kLanes, task.rows - row);
        for (int i = 0; i < count; ++i)
          task.tops[row + i] = panel.tops[v][i], task.totals[row + i] = panel.totals[v][i];
        for (int column = 0; column < task.value_width; column += kLanes) {
          Vec square[kLanes];
          for (int i = 0; i < kLanes; ++i) square[i] = load(panel.sums + (column + i) * kRows + v * kLanes);
          transpose(square);
          for (int i = 0; i < count; ++i) store(task.sums + (row + i) * task.sums_stride + column, square[i]);
        }
      }
    }

    static void attend(const Attending& task, float* work) {
      // Not a power of two, so that the tokens of a strip fall into different cache sets.
      const int64_t stride = round_up(task.width, 16) + 16, row_bytes = task.width * sizeof(Element);
      const int count = (task.rows + kRows - 1) / kRows;
      float *staged = work, *scores = staged + kPageTokens * stride, *free = scores + kPageTokens * kRows;
      std::memset(staged, 0, kPageTokens * stride * sizeof(float));  // since strips reach past the last token
      Panel panels[kAttendingRows / kRows];
      for (int i = 0; i < count; ++i) {
        panels[i].queries = free, panels[i].sums = free + words_for<F>(task.key_width) * kRows;
        free = panels[i].sums + words_for<F>(task.value_width) * kRows;
        begin(panels[i], task, i * kRows);
      }
      for_each_run(task, [&](Run run) {
        for (int token = 0; token < run.count; ++token) {
          for (int line = 0; line < row_bytes; line += 64)
            __builtin_prefetch(run.ahead + token * row_bytes + line, 0, 2);
          widen<F>(staged + token * stride, run.rows + token * task.width, task.width);
        }
        for (int i = 0; i < count; ++i)
          if (run.first < panels[i].end && run.first + run.count > panels[i].first)
            add_run(task.rows - i * kRows, panels[i], task, run, staged, stride, scores);
      });
      for (int i = 0; i < count; ++i) finish(panels[i], task, i * kRows);
    }
  };

  static constexpr int kLeastMany = 2 * kLanes;

  static void attend(const Attending& task, float* work) {
    (task.rows < kLeastMany ? Few::attend : Many::attend)(task, work);
  }
};

}  // namespace
}  // namespace pim
