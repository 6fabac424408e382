// Values that every rank gets, through the same regions as the rows.
#include <numeric>

#include "exchange.h"

namespace fng {
namespace {

// What lies in [first, first + most) of `bytes`.
std::span<std::byte> window(std::span<std::byte> bytes, uint64_t first, uint64_t most) {
  first = std::min<uint64_t>(first, bytes.size());
  return bytes.subspan(first, std::min<uint64_t>(most, bytes.size() - first));
}

}  // namespace

// One exchange, but for its end: `mine(peer)` goes to each peer, whose own bytes must be as many as `theirs(peer)`.
template <class Mine, class Theirs>
void Exchange::swap_bytes(Header ours, Mine mine, Theirs theirs) {
  for_each_peer([&](int peer) {
    ours.count = mine(peer).size();
    counters_.bytes_sent += regions_.put_bytes(peer, spans_.index(), mine(peer).data(), ours.count);
    regions_.put_header(peer, ours);
  });
  await_headers("share its values");
  for_each_peer([&](int peer) {
    const Header header = read_header(peer, ours);
    if (header.total != ours.total || header.count != std::ssize(theirs(peer)))
      throw out_of_step(peer, "shares " + std::to_string(header.total) + " bytes",
                        "shares " + std::to_string(ours.total) + " or splits them otherwise");
  });
}

void Exchange::swap_parts(Parts sends, Parts receives, uint64_t longest, int64_t total) {
  if (std::ssize(sends) != ranks_ || std::ssize(receives) != ranks_)
    throw std::invalid_argument("Pass one part for each rank.");
  Header ours{Phase::kShare, {}};
  ours.total = total;
  or_leave([&] {
    settle();
    // Empty parts still make an exchange.
    for (uint64_t at = 0; at < std::max<uint64_t>(longest, 1); at += regions_.most_bytes()) {
      const auto mine = [&](int peer) { return window(sends[peer], at, regions_.most_bytes()); };
      const auto theirs = [&](int peer) { return window(receives[peer], at, regions_.most_bytes()); };
      swap_bytes(ours, mine, theirs);
      for_each_peer([&](int peer) {
        std::copy_n(regions_.bytes(peer, spans_.index()), theirs(peer).size(), theirs(peer).data());
      });
      spans_.next_exchange();
    }
  });
}

void Exchange::share(Parts parts) {
  uint64_t longest = 0, total = 0;
  for (const auto part : parts) {
    total += part.size();
    longest = std::max<uint64_t>(longest, part.size());
  }
  const std::vector sends(ranks_, std::ssize(parts) == ranks_ ? parts[rank_] : std::span<std::byte>());
  swap_parts(sends, parts, longest, total);
}

void Exchange::swap(Parts sends, Parts receives, uint64_t longest) {
  for (const Parts parts : {sends, receives})
    for (const auto part : parts)
      if (part.size() > longest)
        throw std::invalid_argument("A part is longer than `longest`. Raise that on all ranks.");
  swap_parts(sends, receives, longest, longest);
}

// Each rank adds one slice and hands it out, so a rank sends the values twice however many ranks there are.
void Exchange::add_up(std::byte* values, int64_t count, DType dtype, int stride, float scale) {
  std::vector<int> group, position(ranks_, -1);
  for (const int rank : spans_.members())
    if (rank % stride == rank_ % stride) {
      position[rank] = group.size();
      group.push_back(rank);
    }
  const int members = group.size();
  if (members == 1 && scale == 1) return;
  const std::span all(values, count * bytes_of(dtype));
  Header ours{Phase::kAddUp, {dtype}};
  ours.total = all.size();
  const uint64_t step = members * regions_.most_bytes();
  const auto is_member = [&](int rank) { return position[rank] >= 0; };
  std::vector<const std::byte*> parts(members);
  or_leave([&] {
    settle();
    for (uint64_t at = 0; at < std::max<uint64_t>(all.size(), 1); at += step) {
      const auto run = window(all, at, step);
      const uint64_t each = whole_lines((run.size() + members - 1) / members);
      const auto slice = [&](int rank) {
        return is_member(rank) ? window(run, position[rank] * each, each) : run.first(0);
      };
      const auto own = [&](int peer) { return is_member(peer) ? slice(rank_) : run.first(0); };

      swap_bytes(ours, slice, own);
      for (const int rank : group)
        parts[position[rank]] = rank == rank_ ? slice(rank_).data() : regions_.bytes(rank, spans_.index());
      sum_scaled(slice(rank_).data(), parts, slice(rank_).size() / bytes_of(dtype), dtype, scale);
      spans_.next_exchange();

      swap_bytes(ours, own, slice);
      for_each_peer(
          [&](int peer) { std::copy_n(regions_.bytes(peer, spans_.index()), slice(peer).size(), slice(peer).data()); });
      spans_.next_exchange();
    }
  });
}

// As the combine of a dispatch that sent each row to the whole group, where every rank answers with its own rows.
void Exchange::add_up_rows(std::byte* rows, int64_t count, int stride) {
  Shipment shipment;
  shipment.dtype = layout_.dtype;
  for (int64_t cut = 0; cut < count; cut += layout_.capacity) shipment.cuts.push_back(cut);
  shipment.cuts.push_back(count);
  shipment.chunks = shipment.cuts.size() - 1;
  shipment.in.resize(ranks_);
  shipment.out.resize(ranks_);
  for (int rank = rank_ % stride; rank < ranks_; rank += stride) {
    Shipment::Out& out = shipment.out[rank];
    out.tokens.resize(count);
    std::iota(out.tokens.begin(), out.tokens.end(), 0);
    shipment.in[rank].ends = out.ends = {shipment.cuts.begin() + 1, shipment.cuts.end()};
  }
  send_back(shipment, {Phase::kAddUp, {layout_.dtype}}, {rows, nullptr, nullptr, count},
            {rows, nullptr, nullptr, count});
}

}  // namespace fng
