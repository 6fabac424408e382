// Follows few_rows.cu, and runs each kernel on buffers of exactly its size, under a sanitizer.
#include "sanitized_stacks.h"

int main() {
  constexpr int kTokens = 2, kTopK = 3, kPairs = 6, kExperts = 2, kHidden = 96, kWidth = 32, kLanes = 2,
                kOne = 0x3F800000;
  const std::vector<int64> ids{1, -1, 0, 1, 1, 2};
  const int up_row = bytes_of(kHidden), down_row = bytes_of(kWidth), up = 2 * kWidth * up_row,
            down = kHidden * down_row;
  auto x = packs(2 * kTokens * kHidden), y = x, hidden = packs(2 * kPairs * kWidth);
  auto first = packs(kExperts * up), second = packs(kExperts * down);
  auto first_bias = packs(2 * kExperts * 2 * kWidth), second_bias = packs(2 * kExperts * kHidden);
  const std::vector<float> weights(kPairs);
  // Each grid has threads beyond the last row.
  run(kPairs, 64, [&] {
    gated_rows(hidden[0].at, x[0].at, ids.data(), nullptr, kExperts, bytes(first), first_bias[0].at, up, up_row,
               2 * kWidth, kHidden, 64, kLanes, kPairs, kTopK, kExperts, kOne, kOne, kOne, false);
  });
  run(2 * kTokens, 64, [&] {
    summed_rows(y[0].at, hidden[0].at, ids.data(), weights.data(), bytes(second), second_bias[0].at, down, down_row,
                kHidden, kWidth, 64, kLanes, true, kTokens, kTopK, kExperts);
  });
  run(kTokens, 64, [&] {
    plain_rows(y[0].at, hidden[0].at, bytes(second) + down, second_bias[0].at + kHidden, down, down_row, kHidden,
               kWidth, 64, kLanes, kTokens);
  });
}
