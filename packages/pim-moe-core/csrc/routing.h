// Routing without a sort: a running count gives each (token, slot) pair its place in its expert's buffer.
#pragma once

#include <cstdint>
#include <span>

namespace pim {

// The experts' buffers lie one after another, and keep their pairs in token order.
struct Route {
  int64_t tokens;
  int top_k;
  int experts;
  int64_t size;      // P, at least offsets[E]
  int32_t* offsets;  // [E + 1], where each expert's buffer starts
  int32_t* pairs;    // [P], the pair at each place, as token * K + slot, or -1
  int32_t* places;   // [T, K], the place of each pair, or -1
  // If there are several batches in one, the token before which each ends. Each gets the bits that it would get alone.
  std::span<const int64_t> ends = {};

  int64_t token_at(int64_t place) const { return pairs[place] / top_k; }
};

// Fills `route` from ids [T, K], in which -1 is an unused slot. Throws on any other id outside [0, E).
// `first_token` is added to the token that the error names.
void fill_route(const Route& route, const int64_t* ids, int64_t first_token = 0);

}  // namespace pim
