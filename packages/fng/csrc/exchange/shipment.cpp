#include "shipment.h"

#include <stdexcept>
#include <string>

namespace fng {

void Shipment::write_origins(int64_t* origins) const {
  const int64_t ranks = in.size();
  for (int64_t source = 0; source < ranks; ++source)
    for (int64_t chunk = 0; chunk < std::ssize(in[source].ends); ++chunk)
      origins = std::fill_n(origins, in[source].in(chunk), chunk * ranks + source);
}

void Shipment::read_origins(std::span<const int64_t> origins, int rank, int64_t capacity) {
  const int64_t ranks = in.size();
  const auto refuse = [] {
    throw std::invalid_argument("This receipt is not one that dispatch returned. Pass its keys and origins unchanged.");
  };
  int64_t previous = 0;
  for (; rows < std::ssize(origins) && origins[rows] >= 0; ++rows) {
    const int64_t source = origins[rows] % ranks, chunk = origins[rows] / ranks;
    In& from = in[source];
    if (source < previous || chunk + 1 < std::ssize(from.ends) || chunk >= INT32_MAX) refuse();
    if (from.total == 0) from.first_row = rows;
    from.ends.resize(chunk + 1, from.total);
    from.ends[chunk] = ++from.total;
    if (source != rank && from.in(chunk) > capacity) refuse();
    chunks = std::max(chunks, chunk + 1);
    previous = source;
  }
  for (int64_t chunk = 1; chunk <= chunks; ++chunk)
    if (in[rank].before(chunk) != out[rank].before(chunk)) refuse();
}

void check_keys(Source source, int64_t keys_per_row, int64_t num_keys, int64_t spare_key) {
  using std::to_string;
  for (int64_t slot = 0; slot < source.count * keys_per_row; ++slot)
    if (const int64_t key = source.keys[slot]; key < -1 || (key >= num_keys && key != spare_key))
      throw std::invalid_argument("Token " + to_string(slot / keys_per_row) + " has the id " + to_string(key) +
                                  ". Use ids from 0 to " + to_string(num_keys - 1) + ", or -1 for an unused slot.");
}

Shipment plan_shipment(Source source, const Layout& layout, std::span<const int> owners, int rank, int ranks) {
  Shipment shipment;
  shipment.dtype = layout.dtype;
  shipment.out.resize(ranks);
  shipment.in.resize(ranks);
  shipment.cuts.push_back(0);
  int64_t token = 0;
  do {
    for (bool full = false; !full && token < source.count; ++token)
      for (const int64_t key : std::span(source.keys + token * layout.keys_per_row, layout.keys_per_row)) {
        if (key < 0) continue;
        Shipment::Out& out = shipment.out[owners[key]];
        if (out.tokens.empty() || out.tokens.back() != token) out.tokens.push_back(token);
        // A rank's own rows pass through no region.
        full |= owners[key] != rank && std::ssize(out.tokens) - out.before(out.ends.size()) == layout.capacity;
      }
    shipment.cuts.push_back(token);
    for (Shipment::Out& out : shipment.out) out.ends.push_back(out.tokens.size());
  } while (token < source.count);
  shipment.chunks = shipment.cuts.size() - 1;
  return shipment;
}

}  // namespace fng
