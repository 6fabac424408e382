#include "regions.h"

namespace fng {

void Regions::reformat(Layout& layout) {
  // A line for the header, and at most one for the rounding of each column.
  const uint64_t row = layout.row_bytes(layout.dtype) + layout.keys_per_row * (sizeof(int64_t) + sizeof(float));
  layout.capacity = (stride_ - 4 * kLine) / row;
  if (layout.capacity == 0)
    throw std::invalid_argument("A region of the heap has " + std::to_string(stride_) + " bytes, and one row needs " +
                                std::to_string(row + 4 * kLine) + ". Raise heap_bytes.");
  layout_ = layout;
  offsets_ = Offsets(layout);
}

uint64_t Regions::put_tokens(int peer, uint64_t index, Source source, DType dtype, std::span<const int64_t> tokens) {
  const auto put = [&](uint64_t offset, const void* column, uint64_t row_bytes) -> uint64_t {
    if (!column) return 0;
    grid_.put_rows_at(peer, to(peer, index) + offset, column, row_bytes, tokens);
    return tokens.size() * row_bytes;
  };
  const uint64_t row_bytes = layout_.row_bytes(dtype),
                 labels = put(offsets_.keys, source.keys, layout_.keys_per_row * sizeof(int64_t)) +
                          put(offsets_.weights, source.weights, layout_.keys_per_row * sizeof(float));
  if (!device || !source.rows) return labels + put(offsets_.rows, source.rows, row_bytes);
  copy_rows(target_on_device(peer, index, tokens.size() * row_bytes), source.rows, tokens, tokens.size(), dtype);
  return labels + tokens.size() * row_bytes;
}

uint64_t Regions::put_keys(int peer, uint64_t index, std::span<const int64_t> keys) const {
  grid_.put_at(peer, to(peer, index) + offsets_.keys, keys.data(), keys.size_bytes());
  return keys.size_bytes();
}

uint64_t Regions::put_run(int peer, uint64_t index, Source source, DType dtype, int64_t first, int64_t count) {
  const auto put = [&](uint64_t offset, const void* column, uint64_t row_bytes) -> uint64_t {
    if (!column) return 0;
    grid_.put_at(peer, to(peer, index) + offset, static_cast<const std::byte*>(column) + first * row_bytes,
                 count * row_bytes);
    return count * row_bytes;
  };
  const uint64_t row_bytes = layout_.row_bytes(dtype),
                 labels = put(offsets_.weights, source.weights, layout_.keys_per_row * sizeof(float));
  if (!device || !source.rows) return labels + put(offsets_.rows, source.rows, row_bytes);
  copy_rows(target_on_device(peer, index, count * row_bytes), source.rows + first * row_bytes, {}, count, dtype);
  return labels + count * row_bytes;
}

std::byte* Regions::target_on_device(int peer, uint64_t index, uint64_t bytes) {
  if (device->heap(peer)) return device->heap(peer) + to(peer, index) + offsets_.rows;
  if (bytes && device->direct(peer)) grid_.await_device_puts(peer);
  waiting_.emplace_back(peer, to(peer, index) + offsets_.rows, bytes);
  return waiting_room(peer);
}

// Where the rows for another host lie until `flush`. A peer's two regions in the staging memory are one for each way.
std::byte* Regions::waiting_room(int peer) const {
  if (device->direct(peer)) return device->outbox() + distance(peer, grid_.rank()) * stride_;
  return device->staging() + from(peer, 0) + offsets_.rows;
}

const std::byte* Regions::rows(int peer, uint64_t index, uint64_t bytes) const {
  const uint64_t at = from(peer, index) + offsets_.rows;
  if (!device) return grid_.heap().data() + at;
  if (device->heap(peer) || device->direct(peer)) return device->heap(grid_.rank()) + at;
  std::byte* staged = device->staging() + from(peer, 1) + offsets_.rows;
  std::memcpy(staged, grid_.heap().data() + at, bytes);
  return staged;
}

void Regions::flush() {
  if (!device) return;
  device->finish();
  for (const auto& [peer, offset, bytes] : std::exchange(waiting_, {})) {
    if (device->direct(peer)) {
      grid_.put_device_at(peer, offset, waiting_room(peer), bytes);
    } else {
      grid_.put_at(peer, offset, waiting_room(peer), bytes);
      device->staged_bytes += bytes;
    }
  }
  for (const auto& [peer, header] : std::exchange(held_back_, {})) send_header(peer, header);
}

void Regions::discard_moves() {
  if (device) device->discard(), waiting_.clear();
}

void Regions::copy_rows(std::byte* to, const std::byte* from, std::span<const int64_t> chosen, int64_t count,
                        DType dtype) const {
  const uint64_t row_bytes = layout_.row_bytes(dtype);
  if (!device)
    return chosen.empty() ? void(std::memcpy(to, from, count * row_bytes)) : gather_rows(to, from, row_bytes, chosen);
  for (int64_t i = 0; i < count; ++i)
    device->copy(to + i * row_bytes, from + (chosen.empty() ? i : chosen[i]) * row_bytes, dtype);
}

void Regions::add_up(std::span<Addends> parts, int64_t first, int64_t end, DType dtype, std::byte* out) const {
  const uint64_t row_bytes = layout_.row_bytes(dtype);
  std::vector<const std::byte*> rows;
  for (int64_t token = first; token < end; ++token) {
    rows.clear();
    for (Addends& part : parts)
      if (!part.tokens.empty() && part.tokens.front() == token) {
        rows.push_back(part.rows);
        part = {part.tokens.subspan(1), part.rows + row_bytes};
      }
    if (device)
      device->add(out + token * row_bytes, rows, dtype);
    else
      sum_rows(out + token * row_bytes, rows, layout_.width, dtype);
  }
  if (device) device->finish();
}

uint64_t Regions::put_bytes(int peer, uint64_t index, const std::byte* bytes, int64_t count) const {
  grid_.put_at(peer, to(peer, index) + kLine, bytes, count);
  return count;
}

void Regions::put_header(int peer, Header header) {
  header.span = spans_.span();
  header.index = spans_.index();
  header.history = spans_.history().folded();
  if (device) return void(held_back_.emplace_back(peer, header));
  send_header(peer, header);
}

void Regions::send_header(int peer, const Header& header) const {
  grid_.put_at(peer, to(peer, header.index), &header, sizeof header);
  // Publishes the payload and the header to the peer's `arrived`.
  grid_.signal_at(peer, to(peer, header.index) + kStampAt, spans_.stamp());
}

Header Regions::header(int peer) const {
  Header header;
  std::memcpy(&header, grid_.heap().data() + from(peer, spans_.index()), sizeof header);
  return header;
}

Source Regions::payload(int peer, uint64_t index, int64_t count) const {
  const std::byte* at = grid_.heap().data() + from(peer, index);
  return {nullptr, reinterpret_cast<const int64_t*>(at + offsets_.keys),
          reinterpret_cast<const float*>(at + offsets_.weights), count};
}

}  // namespace fng
