// Follows route.cu, rows.cu and sum_places.cu, and runs each kernel on buffers of exactly its size, under a sanitizer.
#include "sanitized.h"

void run_layer(int tokens, int experts, int packs) {
  constexpr int kTopK = 3;
  const int count = tokens * kTopK;
  std::vector<int64> ids(count);
  for (int64& id : ids) id = std::rand() % (experts + 1) - 1;
  std::vector<int> offsets(experts + 1), pairs(count), places(count), bad(1), expected;
  run(experts + 1, 96, [&] { route(ids.data(), count, offsets.data(), pairs.data(), places.data(), bad.data(), -1); });
  for (int expert = 0; expert < experts; ++expert)
    for (int pair = 0; pair < count; ++pair)
      if (ids[pair] == expert) expected.push_back(pair);
  expected.resize(count, -1);
  if (pairs != expected) std::exit(std::fprintf(stderr, "The route is wrong.\n"));

  std::vector<Pack> x(tokens * packs), y(x), rows(count * packs), d_rows(rows), gates(2 * rows.size()), d_gates(gates);
  std::vector<float> weights(count), d_weights(count), sums(x.size() * kPack);
  const int* by = pairs.data();
  run(count, 64, [&] { gather(rows.data(), x.data(), by, kTopK, packs); });
  run(count, 64, [&] { swiglu(rows.data(), gates.data(), by, packs); });
  run(count, 64, [&] { swiglu_backward(d_gates.data(), rows.data(), gates.data(), by, packs); });
  run(count, 64, [&] { sum_places_atomic(rows[0].at, sums.data(), by, weights.data(), kTopK, packs); });
  run(tokens, 64, [&] { sum_places_ordered(y.data(), rows.data(), places.data(), weights.data(), 1, kTopK, packs); });
  run(count, 64, [&] {
    sum_places_backward(d_rows.data(), y.data(), rows.data(), d_weights.data(), by, weights.data(), kTopK, packs);
  });
}

int main() {
  run_layer(1, 8, 1);
  run_layer(33, 9, 77);
  run_layer(70, 33, 3);
}
