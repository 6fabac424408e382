// Writing the new tokens into the cache's pages, and sharing attention over those among threads.
#include <atomic>
#include <cmath>

#include "../job.h"
#include "operations.h"

namespace pim {
namespace {

// A token that is alone has too few rows to keep many threads busy, so its context is cut into parts. How it is cut
// does not depend on the threads, and so neither do the results.
constexpr int kLeastPartTokens = 256, kMostParts = 32;

// Some queries that share a head of the cache. They count through a token's heads, and then through the tokens.
struct Queries {
  int head, first, rows;
  int from, to, parts, part_tokens;
  int64_t partial_at;  // where its parts' results lie, if it has several
  int done = 0;
};

struct Task {
  int queries, part;
};

class Attention {
 public:
  Attention(const Attend& operation, const Pass& pass)
      : operation_(operation),
        pass_(pass),
        heads_(operation.keys.heads),
        group_(operation.queries.heads / heads_),
        width_(operation.keys.width + operation.values.width),
        stride_(divide_up(operation.out.width, 16) * 16),
        head_bytes_(int64_t{kPageTokens} * width_ * operation.cache->element_bytes),
        sinks_(widened(operation.sinks, operation.queries.heads)) {}

  void store() const {
    pass_.for_each_token(heads_ * width_, [&](int64_t token) {
      const Kernels& cache = *operation_.cache;
      const int place = pass_.places[token];
      for (int head = 0; head < heads_; ++head) {
        char* page = pool(head) + pages_of(token)[place / kPageTokens] * heads_ * head_bytes_;
        char* row = element(cache, page, place % kPageTokens * width_);
        const View &keys = operation_.keys, &values = operation_.values;
        cache.narrow(row, pass_.at<float>(keys, token, head), keys.width);
        cache.narrow(element(cache, row, keys.width), pass_.at<float>(values, token, head), values.width);
      }
    });
  }

  void attend() {
    const int64_t partial_floats = cut();
    const int64_t work_floats = divide_up(attending_floats(width_), 16) * 16;
    const int64_t thread_floats = work_floats + result_floats(kAttendingRows);
    float* partials = memory().results.reserve(partial_floats);
    float* threads = memory().workers.reserve(pass_.threads * thread_floats);
#pragma omp parallel for schedule(dynamic) num_threads(pass_.threads)
    for (const Task task : tasks_) {
      Queries& queries = all_[task.queries];
      float* work = threads + omp_get_thread_num() * thread_floats;
      float* results = queries.parts > 1 ? partials + queries.partial_at : work + work_floats;
      operation_.cache->attend(attending(queries, task.part, results + task.part * result_floats(queries.rows)), work);
      // Whoever ends the last part has seen the others' results, and so no thread waits for another.
      if (std::atomic_ref(queries.done).fetch_add(1, std::memory_order_acq_rel) + 1 == queries.parts)
        merge(queries, results, work);
    }
  }

 private:
  char* pool(int head) const { return reinterpret_cast<char*>(pass_.pools[operation_.layer]) + head * head_bytes_; }
  const int32_t* pages_of(int64_t token) const {
    return pass_.batch.block_table + pass_.sequences[token] * pass_.batch.pages_per_sequence;
  }
  int first_seen(int64_t token) const {
    return operation_.window ? std::max(0, pass_.places[token] + 1 - operation_.window) : 0;
  }
  // The rows' sums, and then their tops and their totals.
  int64_t result_floats(int rows) const { return int64_t{rows} * stride_ + divide_up(2 * rows, 16) * 16; }

  // Returns the floats that all parts need.
  int64_t cut() {
    int64_t floats = 0;
    for (int64_t first = 0, end; first < pass_.tokens; first = end) {
      end = std::ranges::upper_bound(pass_.sequences, pass_.sequences[first]) - pass_.sequences.begin();
      for (int head = 0; head < heads_; ++head)
        // The latest tokens see the most, and go first so that the threads end together.
        for (int stop = end * group_, rows; stop > first * group_; stop -= rows) {
          rows = std::min<int>(kAttendingRows, stop - first * group_);
          const int from = first_seen((stop - rows) / group_), to = pass_.places[(stop - 1) / group_] + 1;
          const int wanted = end - first > 1 ? 1 : std::clamp((to - from) / kLeastPartTokens, 1, kMostParts);
          const int part_tokens = divide_up(divide_up(to - from, wanted), kPageTokens) * kPageTokens;
          const int parts = divide_up(to - from, part_tokens);
          for (int part = 0; part < parts; ++part) tasks_.push_back({int(all_.size()), part});
          all_.push_back({head, stop - rows, rows, from, to, parts, part_tokens, floats});
          floats += parts > 1 ? parts * result_floats(rows) : 0;
        }
    }
    return floats;
  }

  Attending attending(const Queries& queries, int part, float* results) const {
    Attending task;
    task.rows = queries.rows, task.scale = operation_.scale;
    task.from = queries.from + part * queries.part_tokens;
    task.to = task.from + std::min(queries.to - task.from, queries.part_tokens);
    for (int row = 0; row < queries.rows; ++row) {
      const auto [token, member] = std::div(queries.first + row, group_);
      task.queries[row] = pass_.at<float>(operation_.queries, token, queries.head * group_ + member);
      task.firsts[row] = first_seen(token), task.ends[row] = pass_.places[token] + 1;
    }
    task.pool = pool(queries.head), task.pages = pages_of(queries.first / group_);
    task.page_bytes = heads_ * head_bytes_, task.width = width_, task.key_width = operation_.queries.width;
    task.value_at = operation_.latent ? 0 : operation_.keys.width, task.value_width = operation_.out.width;
    task.sums = results, task.sums_stride = stride_;
    task.tops = results + queries.rows * stride_, task.totals = task.tops + queries.rows;
    return task;
  }

  // A sink is one more score, whose value is zeros.
  void merge(const Queries& queries, const float* results, float* sums) const {
    const View& out = operation_.out;
    const int64_t apart = result_floats(queries.rows);
    for (int row = 0; row < queries.rows; ++row) {
      const auto [token, member] = std::div(queries.first + row, group_);
      const int head = queries.head * group_ + member;
      const float *tops = results + queries.rows * stride_ + row, *totals = tops + queries.rows;
      float top = sinks_.empty() ? tops[0] : sinks_[head], factors[kMostParts];
      for (int part = 0; part < queries.parts; ++part) top = std::max(top, tops[part * apart]);
      float total = sinks_.empty() ? 0 : std::exp(sinks_[head] - top);
      for (int part = 0; part < queries.parts; ++part)
        total += (factors[part] = std::exp(tops[part * apart] - top)) * totals[part * apart];
      std::fill_n(sums, out.width, 0.f);
      for (int part = 0; part < queries.parts; ++part)
        out.kernels->accumulate(sums, results + part * apart + row * stride_, factors[part] / total, out.width);
      out.kernels->narrow(pass_.at(out, token, head), sums, out.width);
    }
  }

  const Attend& operation_;
  const Pass& pass_;
  const int heads_, group_, width_, stride_;
  const int64_t head_bytes_;
  const std::vector<float> sinks_;
  std::vector<Queries> all_;
  std::vector<Task> tasks_;
};

}  // namespace

void Attend::run(Pass& pass) const {
  Attention attention(*this, pass);
  attention.store();
  attention.attend();
}

}  // namespace pim
