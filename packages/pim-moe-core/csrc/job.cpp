#include "job.h"

#include <array>
#include <utility>

#include "packing.h"

namespace pim {
namespace {

// A wave is the blocks whose packed hidden rows are alive at once: about this many words per thread.
constexpr int64_t kWaveWords = 1 << 19;
constexpr int kRowsAhead = 4, kFewRows = 10, kFewColumns = 16, kFewThreads = 2;

int64_t whole_lines(int64_t floats) { return divide_up(floats, 16) * 16; }

}  // namespace

Memory& memory() {
  thread_local Memory kept;
  return kept;
}

Team::Team(int threads, int64_t rounded_floats, int64_t input_floats)
    : threads_(threads),
      rounded_floats_(whole_lines(rounded_floats)),
      worker_floats_(Worker::kFixedFloats + rounded_floats_ + whole_lines(input_floats)),
      workers_(memory().workers.reserve(threads_ * worker_floats_)) {}

Job::Job(Engine engine, const Route& route, const Banks* first, int64_t columns, int least_tiles, const Banks* second)
    : kernels_(engine.kernels),
      route_(route),
      firsts_(first, first ? 1 : 0),
      second_(second),
      team_(cut_blocks_for(engine.threads)) {
  if (first) cut_tiles(columns, least_tiles, 1);
  if (!second) return;
  hidden_ = memory_.hidden.reserve(cut_waves(engine.threads));
  if (engine.threads <= kFewThreads || second->outputs >= engine.threads * kTileColumns) return;
  int64_t places = 0;
  for (size_t begin = 0; const size_t end : memory_.wave_ends) {
    const Block &head = memory_.blocks[std::exchange(begin, end)], &tail = memory_.blocks[end - 1];
    places = std::max<int64_t>(places, tail.place + tail.rows - head.place);
  }
  results_ = memory_.results.reserve(places * second->outputs);
}

Job::Job(Engine engine, const Route& route, std::span<const Banks> firsts)
    : kernels_(engine.kernels),
      route_(route),
      firsts_(firsts),
      second_(nullptr),
      team_(cut_blocks_for(engine.threads)) {
  cut_tiles(0, 2 * engine.threads, engine.threads);
}

// Whether a block of `rows` gives the same bits as part of one of `among`.
bool Job::keeps_bits(int rows, int among) const {
  return std::ranges::all_of(std::array{firsts_.data(), second_}, [&](const Banks* banks) {
    if (!banks) return true;
    const Method& alone = method(*banks, rows);
    const auto keeps = [&](const Method& each) {
      return each.keeps_bits && each.keeps_bits(rows, banks->inputs) && each.keeps_bits(among, banks->inputs);
    };
    const bool has_second_format = banks->packing.count == 2 && rows <= most_packed_rows(*banks);
    return &alone == &method(*banks, among) && keeps(alone) &&
           (!has_second_format || keeps(banks->packing.parts[1].format.method));
  });
}

// An expert's places from `place` on that are computed together: one batch's, and those of the next while that changes
// no bit. Its weights are then read once for all of them.
int Job::end_of_run(int place, int end) const {
  if (route_.ends.size() < 2) return end;
  const auto batch_end = [&](int at) {
    const int64_t token = *std::ranges::upper_bound(route_.ends, route_.token_at(at));
    while (at < end && route_.token_at(at) < token) ++at;
    return at;
  };
  int stop = batch_end(place);
  for (int next; stop < end; stop = next) {
    next = batch_end(stop);
    const int among = next - place;
    if (among > kBlockRows / 2 || !keeps_bits(stop - place, among) || !keeps_bits(next - stop, among)) break;
  }
  return stop;
}

// Cuts each expert's buffer into blocks of whole panels and of about one size. The team has room for just those.
Team Job::cut_blocks_for(int threads) {
  const int panel_rows = method(firsts_.empty() ? *second_ : firsts_[0], kBlockRows).panel_rows,
            most_rows = kBlockRows / panel_rows * panel_rows;
  memory_.blocks.clear();
  for (int expert = 0; expert < route_.experts; ++expert) {
    for (int place = route_.offsets[expert], end = place; place < route_.offsets[expert + 1];) {
      if (place == end) end = end_of_run(place, route_.offsets[expert + 1]);
      const int left = end - place;
      const int panels = divide_up(divide_up(left, divide_up(left, most_rows)), panel_rows);
      const int rows = std::min(left, panels * panel_rows);
      for (size_t i = 0; i < std::max<size_t>(firsts_.size(), 1); ++i)
        memory_.blocks.push_back({firsts_.data() + i, expert, place, rows, 0, 0, 0});
      place += rows;
    }
  }
  int64_t inputs = 0, rounded = 0;
  for (const Block& block : memory_.blocks) {
    const Banks* first = block.first;
    if (first) inputs = std::max(inputs, method(*first, block.rows).packed_words(block.rows, first->inputs));
    rounded = std::max({rounded, rounded_floats(first, block.rows), rounded_floats(second_, block.rows)});
  }
  return Team(threads, rounded, inputs);
}

// The width of tiles with which the last thread ends soonest. Narrow ones help if there are few.
int Job::even_columns(int threads) const {
  constexpr int kStep = 32, kOverhead = 8;
  const auto time = [&](int columns) {
    int64_t tiles = 0;
    for (const Block& block : memory_.blocks) {
      if (columns > most_columns(*block.first, block)) return INT64_MAX;
      tiles += divide_up(block.first->outputs, columns);
    }
    return divide_up(tiles, threads) * (columns + kOverhead);
  };
  return std::ranges::min({8 * kStep, 6 * kStep, 4 * kStep, kTileColumns, 2 * kStep, kStep}, {}, time);
}

// With 0 for `wanted`, a matrix's columns are all of its outputs. The tiles are made even for `threads`.
void Job::cut_tiles(int64_t wanted, int least_tiles, int threads) {
  memory_.tiles.clear();
  const int even = wanted ? 0 : even_columns(threads);
  for (Block& block : memory_.blocks) {
    const int64_t columns = wanted ? wanted : block.first->outputs;
    // Narrow tiles cost transposed weights their long runs, and cost others little.
    const bool transposed = block.first->transposed;
    const int64_t share = divide_up(least_tiles * (transposed ? 1 : 4), memory_.blocks.size());
    const int step = wanted || transposed ? tile_columns(*block.first, block, columns, share) : even;
    block.first_tile = memory_.tiles.size();
    for (int64_t column = 0; column < columns; column += step)
      memory_.tiles.push_back({&block, column, int(std::min<int64_t>(step, columns - column))});
    block.end_tile = memory_.tiles.size();
  }
}

// Returns the words that the largest wave needs.
int64_t Job::cut_waves(int threads) {
  memory_.wave_ends.clear();
  int64_t words = 0, most = 0;
  for (size_t i = 0; i < memory_.blocks.size(); ++i) {
    memory_.blocks[i].hidden_at = words;
    words += method(*second_, memory_.blocks[i].rows).packed_words(memory_.blocks[i].rows, second_->inputs);
    most = std::max(most, words);
    if (words >= kWaveWords * threads || i + 1 == memory_.blocks.size()) {
      memory_.wave_ends.push_back(i + 1);
      words = 0;
    }
  }
  return most;
}

// Both parts of a joined matrix must take the rows in one layout.
int Job::most_packed_rows(const Banks& banks) const {
  const Packing& packing = banks.packing;
  if (!packing.count || banks.transposed || packing.interleaved) return 0;
  const Format &first = packing.parts[0].format, &last = packing.parts[packing.count - 1].format;
  return first.method.pack == last.method.pack ? std::min(first.most_rows, kernels_.most_packed_rows) : 0;
}

int64_t Job::rounded_floats(const Banks* banks, int rows) const {
  if (!is_rounded(banks) || rows <= most_packed_rows(*banks)) return 0;
  const int columns = banks->transposed                          ? kWideColumns
                      : banks->packing.count && rows <= kFewRows ? kFewColumns
                                                                 : kTileColumns;
  return divide_up(banks->inputs * columns * kernels_.element_bytes, sizeof(float));
}

// A single row reads its weights in several runs at once, each of which is longer in a wider tile.
int Job::most_columns(const Banks& banks, const Block& block) const {
  constexpr int kSingleRowColumns = 6 * kTileColumns;
  if (block.rows == 1 && !banks.transposed && &banks.stored == &kernels_) return kSingleRowColumns;
  return std::min(plain_method(banks).tile_stride(block.rows), is_rounded(&banks) ? kWideColumns : kMostColumns);
}

// The width that cuts `columns` into tiles of about one size.
int Job::tile_columns(const Banks& banks, const Block& block, int64_t columns, int64_t least_tiles) const {
  const int64_t tiles = std::max(divide_up(columns, most_columns(banks, block)), least_tiles);
  return divide_up(divide_up(columns, tiles), kTileColumns) * kTileColumns;
}

bool Job::has_inputs(const Worker& worker, const Block& block) const {
  if (!worker.gathered || worker.gathered->place != block.place) return false;
  const Method &held = method(*worker.gathered->first, block.rows), &wanted = method(*block.first, block.rows);
  return held.pack == wanted.pack && held.finish == wanted.finish;
}

void Job::pack_inputs(Worker& worker, const Block& block) const {
  const Packed inputs{worker.inputs, block.rows, block.first->inputs};
  const Method& chosen = method(*block.first, block.rows);
  chosen.pack(inputs, worker.rows, 0, inputs.depth);
  if (chosen.finish) chosen.finish(inputs);
  worker.gathered = &block;
}

Packed Job::gather(Worker& worker, const Block& block, Rows rows) const {
  return gather_by(worker, block,
                   [&](int place) { return row_at(kernels_, route_, rows, block.first->inputs, place); });
}

void Job::pack_hidden(const Worker& worker, const Block& block, int64_t column, int64_t columns) const {
  method(*second_, block.rows).pack(packed_hidden(block), worker.rows, column, columns);
}

void Job::finish_hidden(std::span<const Block> wave) const {
  if (!method(*second_, 1).finish) return;  // nor for more rows, so no thread need wait
#pragma omp for schedule(dynamic)
  for (const Block& block : wave)
    if (const auto finish = method(*second_, block.rows).finish) finish(packed_hidden(block));
}

const void* Job::weights_at(const Banks& banks, const Block& block, int64_t column) const {
  if (banks.packing.count) return packed_row(banks, block.expert, banks.transposed ? 0 : column);
  const auto* matrix = reinterpret_cast<const void*>(banks.addresses[block.expert]);
  return element(banks.stored, matrix, banks.transposed ? column : column * banks.inputs);
}

const void* Job::weights_after(const Tile& tile, int64_t outputs_per_column) const {
  const Tile& next = &tile == &memory_.tiles.back() ? tile : (&tile)[1];
  return weights_at(*next.block->first, *next.block, next.column * outputs_per_column);
}

// Rounds one tile's weights to the engine's dtype, so that no copy of a whole stack is made.
Weights Job::round(Worker& worker, const Banks& banks, Weights weights) const {
  const int64_t runs = banks.transposed ? banks.inputs : 1;
  const int64_t length = banks.transposed ? weights.columns : weights.columns * banks.inputs;
  const int64_t piece = kWideColumns, piece_bytes = std::min(piece, length) * banks.stored.element_bytes;
  const int64_t ahead = 8 * (banks.transposed ? weights.stride : piece) * banks.stored.element_bytes;
  for (int64_t run = 0; run < runs; ++run)
    for (int64_t first = 0; first < length; first += piece) {
      const int64_t count = std::min(piece, length - first);
      const char* from = element(banks.stored, weights.at, run * weights.stride + first);
      for (int64_t line = 0; line < piece_bytes; line += 64) __builtin_prefetch(from + ahead + line, 0, 2);
      const bool is_wide = banks.stored.element_bytes == sizeof(float);
      if (!is_wide) banks.stored.widen(worker.row, from, count);
      kernels_.narrow(element(kernels_, worker.rounded, run * length + first),
                      is_wide ? reinterpret_cast<const float*>(from) : worker.row, count);
    }
  return {worker.rounded, banks.transposed ? length : banks.inputs, weights.columns, worker.rounded};
}

void Job::multiply_packed(Worker& worker, float* out, Packed inputs, const Banks& banks, Tile tile,
                          const void* next) const {
  const int expert = tile.block->expert;
  if (inputs.rows <= most_packed_rows(banks))
    return for_each_part(banks, expert, tile.column, tile.columns, next,
                         [&](const Format& format, Weights part, int at) {
                           format.method.multiply(out + at, inputs, part, worker.work);
                         });
  const Method& plain = plain_method(banks);
  if (banks.transposed) {
    expand_rows(kernels_, banks, expert, {0, banks.inputs}, {tile.column, tile.columns}, next, worker.rounded);
    return plain.multiply(out, inputs, {worker.rounded, tile.columns, tile.columns, worker.rounded}, worker.work);
  }
  // Few rows use each weight so briefly that it must not leave the cache in between.
  const int step = inputs.rows <= kFewRows ? kFewColumns : tile.columns;
  for (int first = 0; first < tile.columns; first += step) {
    const int columns = std::min(step, tile.columns - first);
    const void* after = first + step < tile.columns ? packed_row(banks, expert, tile.column + first + step) : next;
    expand_rows(kernels_, banks, expert, {tile.column + first, columns}, {0, banks.inputs}, after, worker.rounded);
    plain.multiply(out + first, inputs, {worker.rounded, banks.inputs, columns, worker.rounded}, worker.work);
  }
}

int Job::multiply(Worker& worker, float* out, Packed inputs, const Banks& banks, Tile tile, const void* next) const {
  const Method& plain = plain_method(banks);
  if (banks.packing.count) {
    multiply_packed(worker, out, inputs, banks, tile, next);
  } else {
    const Weights weights{weights_at(banks, *tile.block, tile.column), banks.transposed ? banks.outputs : banks.inputs,
                          tile.columns, next};
    plain.multiply(out, inputs, is_rounded(&banks) ? round(worker, banks, weights) : weights, worker.work);
  }
  const int stride = plain.tile_stride(inputs.rows);
  if (banks.bias) {
    kernels_.widen(worker.row, element(kernels_, banks.bias, tile.block->expert * banks.outputs + tile.column),
                   tile.columns);
    for (int row = 0; row < inputs.rows; ++row) kernels_.accumulate(out + row * stride, worker.row, 1.f, tile.columns);
  }
  return stride;
}

void Job::multiply_wave(Worker& worker, std::span<const Block> wave) const {
  const Banks& banks = *second_;
  const int64_t across = divide_up(banks.outputs, kTileColumns), tiles = across * wave.size();
#pragma omp for schedule(guided)
  for (int64_t tile = 0; tile < tiles; ++tile) {
    const Block& block = wave[tile / across];
    const int64_t column = tile % across * kTileColumns, after = std::min(tile + 1, tiles - 1);
    const int columns = std::min<int64_t>(kTileColumns, banks.outputs - column);
    const int stride = multiply(worker, worker.tile, packed_hidden(block), banks, {&block, column, columns},
                                weights_at(banks, wave[after / across], after % across * kTileColumns));
    for (int row = 0; row < block.rows; ++row)
      std::copy_n(worker.tile + row * stride, columns,
                  results_ + (block.place + row - wave[0].place) * banks.outputs + column);
  }
}

void Job::add_wave(Worker& worker, std::span<const Block> wave, const float* weights, float* sums, int64_t first,
                   int64_t last) const {
  if (first == last) return;
  const Banks& banks = *second_;
  for (const Block& block : wave) {
    const Block& following = &block == &wave.back() ? block : (&block)[1];
    const int step = tile_columns(banks, block, last - first, 1);
    for (int64_t column = first; column < last; column += step) {
      const int columns = std::min<int64_t>(step, last - column);
      const void* next =
          column + step < last ? weights_at(banks, block, column + step) : weights_at(banks, following, first);
      const float* tile = results_ ? results_ + (block.place - wave[0].place) * banks.outputs + column : worker.tile;
      const int64_t stride =
          results_ ? banks.outputs
                   : multiply(worker, worker.tile, packed_hidden(block), banks, {&block, column, columns}, next);
      for (int row = 0; row < block.rows; ++row) {
        const int place = block.place + row;
        // The tokens' sums lie far apart, and a batch's do not fit in L2.
        if (row + kRowsAhead < block.rows) {
          const float* ahead = sums + route_.token_at(place + kRowsAhead) * banks.outputs + column;
          for (int line = 0; line < std::min(columns, kWideColumns); line += 16) __builtin_prefetch(ahead + line, 1);
        }
        kernels_.accumulate(sums + route_.token_at(place) * banks.outputs + column, tile + row * stride,
                            weights ? weights[route_.pairs[place]] : 1.f, columns);
      }
    }
  }
}

}  // namespace pim
