// Follows tiles.cu, and runs each kernel on buffers of exactly its size, under a sanitizer.
#include "sanitized_stacks.h"

int main() {
  // A row ends inside a step, an expert has two tiles and another none, and each grid has lanes beyond the last line.
  constexpr int kRowsIn = 10, kTopK = 2, kPlaces = 20, kExperts = 3, kHidden = 288, kWidth = 24, kOne = 0x3F800000;
  const std::vector<int> offsets{0, 17, 17, kPlaces};
  std::vector<int> pairs;
  for (int place = 0; place < kPlaces; ++place) pairs.push_back(kPlaces - 1 - place);
  const int row = bytes_of(kHidden), matrix = 2 * kWidth * row, tiles = kPlaces / kTokens + kExperts;
  auto x = packs(2 * kRowsIn * kHidden), rows = packs(2 * kPlaces * kHidden), stack = packs(kExperts * matrix);
  auto hidden = packs(2 * kPlaces * kWidth), out = packs(4 * kPlaces * kWidth), bias = packs(4 * kExperts * kWidth);
  run(tiles, kThreads, [&] {
    gated_tiles(hidden[0].at, x[0].at, offsets.data(), pairs.data(), bytes(stack), bias[0].at, matrix, row, 2 * kWidth,
                kHidden, 0, kExperts, 1, kTopK, kOne, kOne, kOne, false);
  });
  run(tiles, kThreads, [&] {
    plain_tiles(out[0].at, rows[0].at, offsets.data(), bytes(stack), bias[0].at, matrix, row, 2 * kWidth, kHidden, 0,
                kExperts, 1, kPlaces);
  });
}
