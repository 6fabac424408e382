// The regions of the heaps: where a chunk is written, and how it is read back out.
#pragma once

#include "device_rows.h"
#include "shipment.h"
#include "spans.h"

namespace fng {

enum class Phase : uint8_t {
  kDispatch,
  kCombine,
  kDispatchBackward,
  kCombineBackward,
  kShare,
  kAddUp,
};

// What a chunk carries.
struct Cargo {
  DType dtype = DType::kFloat32;
  uint8_t rows = 1, weights = 0;

  bool operator==(const Cargo&) const = default;
};

// The layer of the empty dispatch that ends a call in step.
constexpr int64_t kConfirmation = -2;

struct Header {
  Phase phase;
  Cargo cargo;
  uint32_t history = 0;  // the sender's Spans::history, folded
  uint64_t subject = 0;  // a dispatch's layer, or the ticket of the dispatch that this answers
  int64_t count = 0;     // the rows in this chunk, or its bytes if it has no rows
  int64_t total = 0;     // in all of the sender's chunks
  int64_t chunks = 0;    // that the sender needs
  uint64_t span = 0, index = 0;
};

// One rank's part of the sums of some tokens, which rise.
struct Addends {
  std::span<const int64_t> tokens;
  const std::byte* rows;
};

// Each source has two regions in each peer's heap, chosen by the parity of an `index`: that of the exchange in step,
// or a served request's way.
class Regions {
 public:
  static uint64_t bytes_for(const Layout& layout, int ranks) { return 2 * (ranks - 1) * Offsets(layout).end; }

  Regions(Grid& grid, const Spans& spans, const Layout& layout, uint64_t base)
      : grid_(grid), spans_(spans), layout_(layout), offsets_(layout), base_(base), stride_(offsets_.end) {}

  // For other rows from the next exchange on. The regions stay where they are, so this sets the layout's capacity.
  void reformat(Layout& layout);

  // The puts return their bytes. The header goes last.
  // Those columns of `source` that are not null go.
  uint64_t put_tokens(int peer, uint64_t index, Source source, DType dtype, std::span<const int64_t> tokens);
  uint64_t put_keys(int peer, uint64_t index, std::span<const int64_t> keys) const;
  uint64_t put_run(int peer, uint64_t index, Source source, DType dtype, int64_t first, int64_t count);
  uint64_t put_bytes(int peer, uint64_t index, const std::byte* bytes, int64_t count) const;
  void put_header(int peer, Header header);
  // With rows on a device, those and the headers go only now.
  void flush();
  // After an error: forgets what `flush` would have moved.
  void discard_moves();

  // Copies `count` rows, or the chosen ones, within this rank. On a device that waits for `flush`.
  void copy_rows(std::byte* to, const std::byte* from, std::span<const int64_t> chosen, int64_t count,
                 DType dtype) const;
  // Writes the sums of the tokens from `first` up to `end` into their rows of `out`, adding in the order of `parts`.
  void add_up(std::span<Addends> parts, int64_t first, int64_t end, DType dtype, std::byte* out) const;

  bool arrived(int peer) const { return grid_.heap().load(from(peer, spans_.index()) + kStampAt) == spans_.stamp(); }
  Header header(int peer) const;
  // The keys and weights, valid until this rank sends the header of the exchange after `index`.
  Source payload(int peer, uint64_t index, int64_t count) const;
  // The same for its rows, where the device can read them if there is one.
  const std::byte* rows(int peer, uint64_t index, uint64_t bytes) const;
  const std::byte* bytes(int peer, uint64_t index) const { return grid_.heap().data() + from(peer, index) + kLine; }
  int64_t most_bytes() const { return stride_ - kLine; }

  std::shared_ptr<DeviceRows> device;  // null if rows are in host memory

 private:
  static constexpr uint64_t kStampAt = sizeof(Header);
  static_assert(kStampAt + 8 <= kLine);

  struct Offsets {
    explicit Offsets(const Layout& layout)
        : keys(kLine),
          weights(keys + whole_lines(layout.capacity * layout.keys_per_row * sizeof(int64_t))),
          rows(weights + whole_lines(layout.capacity * layout.keys_per_row * sizeof(float))),
          end(rows + whole_lines(layout.capacity * layout.row_bytes(layout.dtype))) {}
    uint64_t keys, weights, rows, end;
  };

  // From 0, and with no hole for the heap's own rank.
  int distance(int source, int target) const { return (source - target - 1 + grid_.ranks()) % grid_.ranks(); }
  uint64_t region(int source, int target, uint64_t index) const {
    return base_ + (2 * distance(source, target) + index % 2) * stride_;
  }
  uint64_t from(int peer, uint64_t index) const { return region(peer, grid_.rank(), index); }
  uint64_t to(int peer, uint64_t index) const { return region(grid_.rank(), peer, index); }
  std::byte* target_on_device(int peer, uint64_t index, uint64_t bytes);
  std::byte* waiting_room(int peer) const;
  void send_header(int peer, const Header& header) const;

  Grid& grid_;
  const Spans& spans_;
  Layout layout_;
  Offsets offsets_;
  const uint64_t base_, stride_;
  std::vector<std::tuple<int, uint64_t, uint64_t>> waiting_;  // a rank, an offset there, and bytes
  std::vector<std::pair<int, Header>> held_back_;
};

}  // namespace fng
