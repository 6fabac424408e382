// Follows exchange.cu and moves.cu. Two ranks are threads, so that a sanitizer sees both ends of each write.
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

constexpr int64 kRanks = 2, kTokens = 3, kTopK = 2, kKeys = 4, kPacks = 35, kRows = kRanks * kTokens;
constexpr int64 kWeightsAt = 64, kRowsAt = 128, kRegion = kRowsAt + kTokens * kPacks * sizeof(Pack);

template <class Body>
void run(int blocks, int threads, Body body) {
  if (const char* why = emulator::launch(blocks, threads, [](void* it) { (*static_cast<Body*>(it))(); }, &body))
    std::exit(std::fprintf(stderr, "%s\n", why));
}

void run_rank(int64 rank, char* const* heaps) {
  Status status{};
  const int64 owners[kKeys] = {0, 1, 0, 1}, banks[kKeys] = {rank ? -1 : 0, rank ? 0 : -1, rank ? -1 : 1, rank ? 1 : -1};
  std::vector<uint64> sent(kKeys), received(kKeys), by_rank(kRanks), rows_sent(1);
  Plan plan{0,     0,           0,     rank,        kRanks,          kTokens,        kTopK,
            kKeys, int64(6e10), 64,    kRegion,     kWeightsAt,      kRowsAt,        &status,
            heaps, owners,      banks, sent.data(), received.data(), by_rank.data(), rows_sent.data()};
  std::vector<Pack> x(kTokens * kPacks), y(x), rows(kRows * kPacks);
  std::vector<int64> keys = {0, 1, 3, -1, 2, 0}, local_keys(kRows * kTopK), origins(kRows);
  std::vector<float> weights(keys.size()), arrived(local_keys.size());
  for (int round = 1; round < 6; ++round) {
    for (Pack& pack : x) pack.at[0].set(round + 8 * rank);
    // Two dispatches in a row, as well as turns.
    for (int again = 0; again <= round % 2; ++again) {
      run(kRows, 32, [&] { send_tokens(x.data(), &plan, keys.data(), weights.data(), kTokens, kPacks); });
      run(1, kRanks, [&] { meet(&plan); });
      run(kRows, 32,
          [&] { take_tokens(rows.data(), &plan, local_keys.data(), arrived.data(), origins.data(), kPacks); });
    }
    run(kRows, 32, [&] { send_sums(rows.data(), &plan, arrived.data(), origins.data(), kPacks); });
    run(1, kRanks, [&] { meet(&plan); });
    run(kTokens, 32, [&] { take_sums(y.data(), &plan, weights.data(), keys.data(), kPacks); });
    if (y[0].at[0].get() != 2 * x[0].at[0].get()) std::exit(std::fprintf(stderr, "The sum is wrong.\n"));
  }
  const std::vector<Pack*> copies = {&y[2 * kPacks], &x[0]}, sums = {&y[0], &x[0], &x[2 * kPacks]};
  run(1, 32, [&] { copy_rows(copies.data(), 2, kPacks); });
  run(1, 32, [&] { add_rows(sums.data(), 3, kPacks); });
}

int main() {
  std::vector<char> first(64 + 2 * kRanks * kRegion), second(first);
  char* const heaps[] = {first.data(), second.data()};
  std::jthread peer(run_rank, 1, heaps);
  run_rank(0, heaps);
}
