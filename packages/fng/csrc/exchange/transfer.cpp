// The rows of a dispatch and a combine, and their gradients, which take the same way in reverse.
#include "exchange.h"

namespace fng {
namespace {

// Beyond any real batch, and too small to overflow a sum.
constexpr int64_t kMostRows = int64_t{1} << 32;

}  // namespace

void Exchange::check_dtype(DType dtype) const {
  if (bytes_of(dtype) > bytes_of(layout_.dtype))
    throw std::invalid_argument("These rows are wider than the exchange's dtype. Convert them to that.");
}

// A peer may hold a copy of a key that this rank sends elsewhere, so it is shown only the keys meant for it.
uint64_t Exchange::put_tokens(int peer, Source source, DType dtype, std::span<const int64_t> tokens) {
  if (!grid_->survives()) return regions_.put_tokens(peer, spans_.index(), source, dtype, tokens);
  std::vector<int64_t> keys;
  for (const int64_t token : tokens)
    for (const int64_t key : std::span(source.keys + token * layout_.keys_per_row, layout_.keys_per_row))
      keys.push_back(key >= 0 && owners_[key] == peer ? key : -1);
  source.keys = nullptr;
  return regions_.put_keys(peer, spans_.index(), keys) +
         regions_.put_tokens(peer, spans_.index(), source, dtype, tokens);
}

void Exchange::send_chunk(Shipment& shipment, Source source, int64_t chunk) {
  Header ours{Phase::kDispatch, {shipment.dtype}, 0, uint64_t(shipment.layer)};
  ours.chunks = shipment.chunks;
  for_each_peer([&](int peer) {
    const Shipment::Out& out = shipment.out[peer];
    counters_.bytes_sent += put_tokens(peer, source, shipment.dtype, out.tokens_in(chunk));
    ours.count = out.in(chunk);
    ours.total = out.tokens.size();
    regions_.put_header(peer, ours);
  });
  await_headers("dispatch");

  for_each_peer([&](int peer) {
    const Header header = read_header(peer, ours);
    if (header.count < 0 || header.count > layout_.capacity || header.total < 0 ||
        header.total > std::min(kMostRows, header.chunks * layout_.capacity))
      throw garbled(peer);
    Shipment::In& in = shipment.in[peer];
    if (chunk == 0) {
      in.total = header.total;
      shipment.chunks = std::max(shipment.chunks, header.chunks);
    }
    in.ends.push_back(in.before(chunk) + header.count);
    if (in.ends.back() > in.total) throw garbled(peer);
  });
  if (chunk == 0) {
    Shipment::In& own = shipment.in[rank_];
    own.ends = shipment.out[rank_].ends;
    own.total = own.ends.back();
    shipment.ticket = (spans_.stamp() << 1 | 1) & INT64_MAX;
    for (Shipment::In& from : shipment.in) from.first_row = std::exchange(shipment.rows, shipment.rows + from.total);
  }
  spans_.next_exchange();
}

void Exchange::label(const int64_t* keys, const float* weights, Target target, int64_t row, bool own) {
  for (int64_t slot = 0, at = row * layout_.keys_per_row; slot < layout_.keys_per_row; ++slot, ++at) {
    const uint64_t key = keys[slot];
    const bool here = key < local_keys_.size() && local_keys_[key] >= 0 && (!own || owners_[key] == rank_);
    target.keys[at] = here ? local_keys_[key] : -1;
    target.weights[at] = here ? weights[slot] : 0.f;
    if (here) ++counters_.received_per_key[key];
  }
}

// Without `target.keys`, only the rows are copied.
void Exchange::copy_chunk(const Shipment& shipment, Source source, int64_t chunk, Target target) {
  const int64_t keys = layout_.keys_per_row, row_bytes = layout_.row_bytes(shipment.dtype);
  for (int peer = 0; peer < ranks_; ++peer) {
    const Shipment::In& in = shipment.in[peer];
    const int64_t count = in.in(chunk), first = in.first_row + in.before(chunk), labels = target.keys ? count : 0;
    if (count == 0) continue;
    std::byte* to = target.rows + first * row_bytes;
    if (peer == rank_) {
      const auto tokens = shipment.out[peer].tokens_in(chunk);
      regions_.copy_rows(to, source.rows, tokens, count, shipment.dtype);
      for (int64_t i = 0; i < labels; ++i)
        label(source.keys + tokens[i] * keys, source.weights + tokens[i] * keys, target, first + i, true);
    } else {
      const Source payload = regions_.payload(peer, spans_.index() - 1, count);
      const std::byte* rows = regions_.rows(peer, spans_.index() - 1, count * row_bytes);
      regions_.copy_rows(to, rows, {}, count, shipment.dtype);
      for (int64_t i = 0; i < labels; ++i)
        label(payload.keys + i * keys, payload.weights + i * keys, target, first + i, false);
    }
  }
  regions_.flush();
}

void Exchange::add_chunk(const Shipment& shipment, const std::byte* sums, int64_t chunk, std::byte* out) const {
  if (chunk + 1 >= std::ssize(shipment.cuts)) return;
  const int64_t row_bytes = layout_.row_bytes(shipment.dtype);
  std::vector<Addends> parts;
  for (int peer = 0; peer < ranks_; ++peer) {
    const Shipment::Out& sent = shipment.out[peer];
    if (sent.in(chunk) == 0) continue;
    parts.push_back({sent.tokens_in(chunk), peer == rank_
                                                ? sums + (shipment.in[peer].first_row + sent.before(chunk)) * row_bytes
                                                : regions_.rows(peer, spans_.index(), sent.in(chunk) * row_bytes)});
  }
  regions_.add_up(parts, shipment.cuts[chunk], shipment.cuts[chunk + 1], shipment.dtype, out);
}

void Exchange::pick_weights(const Shipment& shipment, const float* weights, int64_t chunk, Target out) const {
  const int64_t keys = layout_.keys_per_row;
  for (int peer = 0; peer < ranks_; ++peer) {
    const Shipment::Out& sent = shipment.out[peer];
    if (sent.in(chunk) == 0) continue;
    const float* from = peer == rank_ ? weights + (shipment.in[peer].first_row + sent.before(chunk)) * keys
                                      : regions_.payload(peer, spans_.index(), sent.in(chunk)).weights;
    for (const int64_t token : sent.tokens_in(chunk))
      for (int64_t slot = token * keys; slot < (token + 1) * keys; ++slot, ++from)
        if (out.keys[slot] >= 0 && owners_[out.keys[slot]] == peer) out.weights[slot] = *from;
  }
}

Shipment Exchange::dispatch(Source source, DType dtype, int64_t layer) {
  check_dtype(dtype);
  check_keys(source, layout_.keys_per_row, owners_.size());
  return or_leave([&] {
    settle();
    Shipment shipment = plan_shipment(source, layout_, owners_, rank_, ranks_);
    shipment.layer = layer;
    shipment.dtype = dtype;
    send_chunk(shipment, source, 0);
    return shipment;
  });
}

void Exchange::receive(Shipment& shipment, Source source, Target target) {
  or_leave([&] {
    for (int64_t chunk = 0; chunk < shipment.chunks; ++chunk) {
      if (chunk > 0) send_chunk(shipment, source, chunk);
      copy_chunk(shipment, source, chunk, target);
    }
    for_each_peer([&](int peer) {
      if (shipment.in[peer].before(shipment.chunks) != shipment.in[peer].total) throw garbled(peer);
    });
    for (int64_t slot = shipment.cuts.front() * layout_.keys_per_row;
         slot < shipment.cuts.back() * layout_.keys_per_row; ++slot)
      if (const int64_t key = source.keys[slot]; key >= 0) {
        ++counters_.sent_per_key[key];
        ++counters_.sent_per_rank[owners_[key]];
      }
  });
}

Shipment Exchange::restore(Source tokens, std::span<const int64_t> origins, int64_t ticket, DType dtype) {
  // After a loss the owners may no longer be those of the dispatch.
  spans_.notice_losses();
  if (spans_.lacks_member())
    or_leave([&] {
      settle();
      drop_span();
    });
  check_dtype(dtype);
  check_keys(tokens, layout_.keys_per_row, owners_.size());
  Shipment shipment = plan_shipment(tokens, layout_, owners_, rank_, ranks_);
  shipment.read_origins(origins, rank_, layout_.capacity);
  shipment.ticket = ticket;
  shipment.dtype = dtype;
  return shipment;
}

void Exchange::send_back(Shipment& shipment, Header ours, Source received, Target out) {
  ours.subject = shipment.ticket;
  or_leave([&] {
    settle();
    for (int64_t chunk = 0; chunk < shipment.chunks; ++chunk) {
      ours.chunks = shipment.chunks;
      for_each_peer([&](int peer) {
        const Shipment::In& in = shipment.in[peer];
        ours.count = in.in(chunk);
        counters_.bytes_sent += regions_.put_run(peer, spans_.index(), received, shipment.dtype,
                                                 in.first_row + in.before(chunk), ours.count);
        regions_.put_header(peer, ours);
      });
      await_headers(ours.phase == Phase::kCombine ? "combine" : "return gradients");
      for_each_peer([&](int peer) { read_reply(peer, ours, shipment.out[peer].in(chunk), shipment); });
      if (ours.cargo.rows) add_chunk(shipment, received.rows, chunk, out.rows);
      if (ours.cargo.weights) pick_weights(shipment, received.weights, chunk, out);
      spans_.next_exchange();
    }
  });
}

void Exchange::combine(Shipment& shipment, const std::byte* sums, std::byte* out) {
  send_back(shipment, {Phase::kCombine, {shipment.dtype}}, {sums, nullptr, nullptr, shipment.rows},
            {out, nullptr, nullptr, shipment.cuts.back()});
}

void Exchange::dispatch_backward(Shipment& shipment, Cargo cargo, Source received, Target out) {
  if (cargo.weights) std::fill_n(out.weights, out.count * layout_.keys_per_row, 0.f);
  send_back(shipment, {Phase::kDispatchBackward, cargo}, received, out);
}

void Exchange::combine_backward(Shipment& shipment, const std::byte* tokens, std::byte* out) {
  const Source source{tokens, nullptr, nullptr, shipment.cuts.back()};
  Header ours{Phase::kCombineBackward, {shipment.dtype}, 0, uint64_t(shipment.ticket)};
  or_leave([&] {
    settle();
    for (int64_t chunk = 0; chunk < shipment.chunks; ++chunk) {
      ours.chunks = shipment.chunks;
      for_each_peer([&](int peer) {
        counters_.bytes_sent +=
            regions_.put_tokens(peer, spans_.index(), source, shipment.dtype, shipment.out[peer].tokens_in(chunk));
        ours.count = shipment.out[peer].in(chunk);
        regions_.put_header(peer, ours);
      });
      await_headers("send gradients");
      for_each_peer([&](int peer) { read_reply(peer, ours, shipment.in[peer].in(chunk), shipment); });
      spans_.next_exchange();
      copy_chunk(shipment, source, chunk, {out, nullptr, nullptr, shipment.rows});
    }
  });
}

}  // namespace fng
