// Which rows go to which rank, and in which chunk.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "../rows.h"

namespace fng {

// Every rank has the same layout.
struct Layout {
  int64_t width;
  int64_t keys_per_row;
  DType dtype;       // a single call may use one that is no wider
  int64_t capacity;  // the rows in one region

  uint64_t row_bytes(DType of) const { return width * bytes_of(of); }
};

// Rows with their labels: [T, width], [T, K] and [T, K].
template <class Byte, class Key, class Weight>
struct Columns {
  Byte* rows;
  Key* keys;
  Weight* weights;
  int64_t count;
};
using Source = Columns<const std::byte, const int64_t, const float>;
using Target = Columns<std::byte, int64_t, float>;

// The rows between this rank and one other, in one direction. `ends[c]` of them go in chunks up to c.
struct Traffic {
  std::vector<int64_t> ends;

  int64_t before(int64_t chunk) const {
    return chunk == 0 || ends.empty() ? 0 : ends[std::min<size_t>(chunk, ends.size()) - 1];
  }
  int64_t in(int64_t chunk) const { return before(chunk + 1) - before(chunk); }
};

// What a dispatch leaves for its combine.
struct Shipment {
  struct Out : Traffic {
    std::vector<int64_t> tokens;

    std::span<const int64_t> tokens_in(int64_t chunk) const {
      return std::span(tokens).subspan(before(chunk), in(chunk));
    }
  };
  struct In : Traffic {
    int64_t first_row = 0, total = 0;
  };

  // Chunk c holds the tokens from cuts[c] up to cuts[c + 1], so all of a token's parts come back together.
  std::vector<int64_t> cuts;
  std::vector<Out> out;  // by rank
  std::vector<In> in;    // by rank
  int64_t layer = 0, rows = 0;
  int64_t chunks = 1;  // the most that any rank needs
  int64_t ticket = 0;  // tells the dispatch from all others. 0 is unknown
  DType dtype{};

  // For each received row, chunk * ranks + source. With the keys, that is all of an in-step shipment.
  void write_origins(int64_t* origins) const;
  // Spare rows at the end have the origin -1.
  void read_origins(std::span<const int64_t> origins, int rank, int64_t capacity);
};

// Throws unless every key is -1, `spare_key` or below `num_keys`.
void check_keys(Source source, int64_t keys_per_row, int64_t num_keys, int64_t spare_key = -1);

// Sends each token once to every rank that owns one of its keys.
Shipment plan_shipment(Source source, const Layout& layout, std::span<const int> owners, int rank, int ranks);

}  // namespace fng
