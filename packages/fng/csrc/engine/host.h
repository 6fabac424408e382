// What the engine asks of the code above it.
#pragma once

#include <optional>
#include <string>

#include "../exchange/shipment.h"

namespace fng {

// Answers a layer's rows in host memory with no Python. Other packages implement it, so it is plain C.
struct NativeHandler {
  // Fills sums [count, width] from rows [count, width] and their local keys and weights [count, keys_per_row].
  // The rows are of several batches, of which the last `ends` at count. Each batch's sums must have the bits that
  // they would have alone. It returns null, or why it has failed.
  const char* (*function)(const void* context, const void* rows, const int64_t* keys, const float* weights,
                          const int64_t* ends, int64_t batches, int64_t keys_per_row, void* sums) = nullptr;
  const void* context = nullptr;
  int64_t keys = 0;  // it takes only the local keys below this
};

// Keeps memory alive.
using Owner = std::shared_ptr<void>;

// A rank and a key that it has refused.
using Refusals = std::vector<std::pair<int, int64_t>>;

// The engine calls it with no lock held that its own methods need. Only `route` and `forget_detours` run beside others.
class Host {
 public:
  struct Handlers {
    std::vector<NativeHandler> by_layer;
    Owner owner;
  };
  struct Room {
    Target target{};
    Owner owner;
  };
  struct Sums {
    const std::byte* rows = nullptr;
    int64_t refuses = -1;  // a key that it cannot answer now, and then there are no rows
    Owner owner;
  };

  virtual ~Host() = default;
  // This rank begins to serve. Its weights may have changed since it last did.
  virtual Handlers prepare() = 0;
  // For the layers that have no native handler, which get their rows in memory of the host's.
  virtual Room room(int64_t count) = 0;
  virtual Sums compute(uint64_t layer, uint64_t variant, const Room& room) = 0;
  // The answer to a message of at most `most` bytes, or none for a refusal.
  virtual std::optional<std::string> respond(const std::string& question, int64_t most) = 0;
  // Both reroute the exchange: round all lost ranks and these refusals, or as if there had been no refusal.
  virtual void route(const Refusals& refusals) = 0;
  virtual void forget_detours() = 0;
};

}  // namespace fng
