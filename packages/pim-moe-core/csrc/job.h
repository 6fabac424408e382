// How a call's products are cut into blocks and tiles and shared among threads.
#pragma once

#include <omp.h>

#include <algorithm>
#include <span>
#include <vector>

#include "arrays.h"
#include "scratch.h"

namespace pim {

struct Block {
  const Banks* first;  // the first product's matrices
  int expert;
  int place;
  int rows;
  int64_t hidden_at;  // in its wave's packed hidden rows
  size_t first_tile, end_tile;
};

struct Tile {
  const Block* block;
  int64_t column;
  int columns;
};

// What one thread owns.
struct Worker {
  static constexpr int64_t kFixedFloats = 3 * kTileFloats + 2 * kMostColumns + kWorkFloats;

  Worker(float* at, int64_t rounded_floats)
      : tile(at),
        second_tile(tile + kTileFloats),
        narrowed(second_tile + kTileFloats),
        row(narrowed + kTileFloats),
        second_row(row + kMostColumns),
        work(second_row + kMostColumns),
        rounded(work + kWorkFloats),
        inputs(rounded + rounded_floats) {}

  float *tile, *second_tile, *narrowed, *row, *second_row, *work;
  float* rounded;  // one tile's weights, where they are packed or stored in another dtype
  float* inputs;
  const Block* gathered = nullptr;  // whose rows `inputs` holds
  const void* rows[kBlockRows];
};

// All of it is allocated before the threads start, since no exception may leave one.
struct Memory {
  std::vector<Block> blocks;
  std::vector<Tile> tiles;
  std::vector<size_t> wave_ends;
  std::vector<const void*> rows;
  Scratch<float> workers, hidden, sums, results;
  Scratch<int32_t> route;
};

// One per calling thread, so that several ranks in a process never share any.
Memory& memory();

// The threads of one call, each with a Worker.
class Team {
 public:
  Team(int threads, int64_t rounded_floats, int64_t input_floats);

  template <class Body>
  void run(Body body) const {
#pragma omp parallel num_threads(threads_)
    {
      Worker worker(workers_ + omp_get_thread_num() * worker_floats_, rounded_floats_);
      body(worker);
    }
  }

 private:
  int threads_;
  int64_t rounded_floats_, worker_floats_;
  float* workers_;
};

// One call's products. The first has a result for each place, and the second is summed for each token.
// Either may be null.
class Job {
 public:
  // The first product's `columns` are cut into at least `least_tiles`, if they are wide enough.
  Job(Engine engine, const Route& route, const Banks* first, int64_t columns, int least_tiles, const Banks* second);
  // Several first products of the same rows, and no second.
  Job(Engine engine, const Route& route, std::span<const Banks> firsts);
  ~Job() { memory_.sums.trim(), memory_.results.trim(); }

  std::span<const Block> blocks() const { return memory_.blocks; }
  std::span<const Tile> tiles() const { return memory_.tiles; }
  const Team& team() const { return team_; }

  // Guided runs keep a block on one thread, which then gathers it once, and still end evenly.
  template <class Body>
  void for_each_tile(std::span<const Block> blocks, Body body) const {
    if (blocks.empty()) return;
    const size_t first = blocks.front().first_tile, end = blocks.back().end_tile;
#pragma omp for schedule(guided)
    for (size_t tile = first; tile < end; ++tile) body(memory_.tiles[tile]);
  }

  // The first product's inputs.
  Packed gather(Worker& worker, const Block& block, Rows rows) const;
  template <class RowAt>
  Packed gather_by(Worker& worker, const Block& block, RowAt row_at) const {
    if (!has_inputs(worker, block)) {
      for (int row = 0; row < block.rows; ++row) worker.rows[row] = row_at(block.place + row);
      pack_inputs(worker, block);
    }
    return {worker.inputs, block.rows, block.first->inputs};
  }
  // Fills columns of the second product's inputs from `worker.rows`.
  void pack_hidden(const Worker& worker, const Block& block, int64_t column, int64_t columns) const;

  // The weights of a tile, and those that this thread is likely to need after them.
  const void* weights_at(const Banks& banks, const Block& block, int64_t column) const;
  const void* weights_after(const Tile& tile, int64_t outputs_per_column = 1) const;

  // Fills `out` with a tile of the product, bias included, and returns its stride.
  int multiply(Worker& worker, float* out, Packed inputs, const Banks& banks, Tile tile, const void* next) const;

  // The second product, after `fill` has packed each wave's hidden rows. A thread owns a range of y's
  // columns and adds the experts in order, so there is no lock and every run gives the same bits. Where that leaves
  // it less than a tile, all threads first share the wave's tiles.
  template <class Fill>
  void weighted_sum(const float* weights, void* y, Fill fill) const {
    const int64_t width = second_->outputs, lines = divide_up(width, 16);
    const bool in_place = kernels_.element_bytes == sizeof(float);
    float* sums = in_place ? static_cast<float*>(y) : memory_.sums.reserve(route_.tokens * width);
    team_.run([&](Worker& worker) {
      const int thread = omp_get_thread_num(), threads = omp_get_num_threads();
      const int64_t first = std::min(width, lines * thread / threads * 16);
      const int64_t last = std::min(width, lines * (thread + 1) / threads * 16);
      for (int64_t token = 0; token < route_.tokens; ++token)
        std::fill(sums + token * width + first, sums + token * width + last, 0.f);

      size_t begin = 0;
      for (const size_t end : memory_.wave_ends) {
        if (begin > 0) {
          // The previous wave's hidden rows are about to be overwritten.
#pragma omp barrier
        }
        const std::span<const Block> wave = blocks().subspan(begin, end - begin);
        fill(worker, wave);
        finish_hidden(wave);
        if (results_) multiply_wave(worker, wave);
        add_wave(worker, wave, weights, sums, first, last);
        begin = end;
      }

      if (!in_place)
        for (int64_t token = 0; token < route_.tokens; ++token)
          kernels_.narrow(element(kernels_, y, token * width + first), sums + token * width + first, last - first);
    });
  }

 private:
  const Method& plain_method(const Banks& banks) const {
    return banks.transposed ? kernels_.transposed : kernels_.row_major;
  }
  const Method& method(const Banks& banks, int rows) const {
    return rows <= most_packed_rows(banks) ? banks.packing.parts[0].format.method : plain_method(banks);
  }
  bool is_rounded(const Banks* banks) const { return banks && (&banks->stored != &kernels_ || banks->packing.count); }
  Packed packed_hidden(const Block& block) const { return {hidden_ + block.hidden_at, block.rows, second_->inputs}; }

  bool keeps_bits(int rows, int among) const;
  int end_of_run(int place, int end) const;
  Team cut_blocks_for(int threads);
  void cut_tiles(int64_t columns, int least_tiles, int threads);
  int even_columns(int threads) const;
  bool has_inputs(const Worker& worker, const Block& block) const;
  void pack_inputs(Worker& worker, const Block& block) const;
  void multiply_wave(Worker& worker, std::span<const Block> wave) const;
  int64_t cut_waves(int threads);
  int most_packed_rows(const Banks& banks) const;
  int64_t rounded_floats(const Banks* banks, int rows) const;
  int most_columns(const Banks& banks, const Block& block) const;
  int tile_columns(const Banks& banks, const Block& block, int64_t columns, int64_t least_tiles) const;
  Weights round(Worker& worker, const Banks& banks, Weights weights) const;
  void multiply_packed(Worker& worker, float* out, Packed inputs, const Banks& banks, Tile tile,
                       const void* next) const;
  void finish_hidden(std::span<const Block> wave) const;
  void add_wave(Worker& worker, std::span<const Block> wave, const float* weights, float* sums, int64_t first,
                int64_t last) const;

  const Kernels& kernels_;
  const Route& route_;
  const std::span<const Banks> firsts_;
  const Banks* second_;
  Memory& memory_ = memory();
  const Team team_;
  float* hidden_ = nullptr;
  float* results_ = nullptr;  // [a wave's places, outputs] of the second product, if the threads share its tiles
};

}  // namespace pim
