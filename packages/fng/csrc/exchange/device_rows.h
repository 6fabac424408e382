// Rows that lie in a GPU's memory. Headers, keys and weights stay on the host, so the protocol is the same.
//
// Moves are listed, and `finish` has one kernel make them all and waits for it. So a row has arrived before its
// header is written, and has been read before the next header lets the peer overwrite it.
#pragma once

#include <functional>
#include <utility>
#include <vector>

#include "../rows.h"

namespace fng {

class DeviceRows {
 public:
  // Runs copy_rows or add_rows of cuda/moves.cu on a table, to its end. `bits` is all its addresses, or-ed.
  using Run = std::function<void(bool add, uintptr_t table, int64_t lines, int64_t columns, DType, uintptr_t bits)>;

  // The rows for the ranks that have no heap here. Those that are `direct` get them from `outbox` in the device's
  // memory, which has one region for each peer. The others' pass through `staging` in pinned memory.
  struct Far {
    std::vector<bool> direct;
    uintptr_t outbox, staging;
  };

  // `heaps` has each rank's device heap, or 0 if it is not mapped. They and `staging` are laid out as the host's heap.
  DeviceRows(std::vector<uintptr_t> heaps, Far far, int64_t most_parts, Run run)
      : heaps_(std::move(heaps)), far_(std::move(far)), most_parts_(most_parts), run_(std::move(run)) {}

  std::byte* heap(int rank) const { return reinterpret_cast<std::byte*>(heaps_.at(rank)); }
  bool direct(int rank) const { return far_.direct.at(rank); }
  std::byte* outbox() const { return reinterpret_cast<std::byte*>(far_.outbox); }
  std::byte* staging() const { return reinterpret_cast<std::byte*>(far_.staging); }

  void copy(std::byte* to, const std::byte* from, DType dtype) {
    dtype_ = dtype;
    copies_.insert(copies_.end(), {to, from});
  }

  void add(std::byte* to, std::span<const std::byte* const> parts, DType dtype) {
    dtype_ = dtype;
    sums_.push_back(to);
    sums_.insert(sums_.end(), parts.begin(), parts.end());
    sums_.resize(sums_.size() + most_parts_ - parts.size());
  }

  void finish() {
    run(false, copies_, 2);
    run(true, sums_, 1 + most_parts_);
  }

  // After an error, since the listed addresses may be gone by the next run.
  void discard() { copies_.clear(), sums_.clear(); }

  uint64_t staged_bytes = 0;

 private:
  using Table = std::vector<const std::byte*>;

  void run(bool add, Table& table, int64_t columns) {
    if (table.empty()) return;
    const Table taken = std::exchange(table, {});
    uintptr_t bits = 0;
    for (const std::byte* address : taken) bits |= reinterpret_cast<uintptr_t>(address);
    run_(add, reinterpret_cast<uintptr_t>(taken.data()), taken.size() / columns, columns, dtype_, bits);
  }

  const std::vector<uintptr_t> heaps_;
  const Far far_;
  const int64_t most_parts_;
  const Run run_;
  Table copies_, sums_;
  DType dtype_{};
};

}  // namespace fng
