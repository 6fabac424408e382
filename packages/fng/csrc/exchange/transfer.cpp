// The rows of a dispatch and a combine, and their gradients, which take the same way in reverse.
#include "exchange.h"

namespace fng {
namespace {

// Beyond any real batch and any layer's number with its variant, and too small to overflow a sum.
constexpr int64_t kMostRows = int64_t{1} << 32;
constexpr uint64_t kMostLayers = uint64_t{1} << 62;

}  // namespace

void Exchange::check_dtype(DType dtype) const {
  if (bytes_of(dtype) > bytes_of(layout_.dtype))
    throw std::invalid_argument("These rows are wider than the exchange's dtype. Convert them to that.");
}

// A peer may hold a copy of a key that this rank sends elsewhere, so it is shown only the keys meant for it.
uint64_t Exchange::put_tokens(int peer, Source source, DType dtype, std::span<const int64_t> tokens) {
  if (!grid_->survives()) return regions_.put_tokens(peer, source, dtype, tokens);
  std::vector<int64_t> keys;
  for (const int64_t token : tokens)
    for (const int64_t key : std::span(source.keys + token * layout_.keys_per_row, layout_.keys_per_row))
      keys.push_back(key >= 0 && owners_[key] == peer ? key : -1);
  source.keys = nullptr;
  return regions_.put_keys(peer, keys) + regions_.put_tokens(peer, source, dtype, tokens);
}

bool Exchange::send_chunk(Shipment& shipment, Source source, int64_t chunk) {
  Header ours{
      shipment.serving ? Phase::kServedDispatch : Phase::kDispatch, {shipment.dtype}, 0, uint64_t(shipment.layer)};
  ours.chunks = shipment.chunks;
  for_each_peer([&](int peer) {
    const Shipment::Out& out = shipment.out[peer];
    counters_.bytes_sent += put_tokens(peer, source, shipment.dtype, out.tokens_in(chunk));
    ours.count = out.in(chunk);
    ours.total = out.tokens.size();
    regions_.put_header(peer, ours);
  });
  if (!await_headers(shipment.serving, shipment.serving ? "join a round" : "dispatch")) return false;

  for_each_peer([&](int peer) {
    // A server that has voted brings no rows, and its next span may already be overwriting the header.
    if (shipment.serving && spans_.voted(peer)) return;
    const Header header = read_header(peer, ours);
    if (header.count < 0 || header.count > layout_.capacity || header.total < 0 ||
        header.total > std::min(kMostRows, header.chunks * layout_.capacity) ||
        (shipment.serving && (header.total != header.count || header.subject > kMostLayers)))
      throw garbled(peer);
    Shipment::In& in = shipment.in[peer];
    if (chunk == 0) {
      in.layer = header.subject;
      in.total = header.total;
      if (!shipment.serving) shipment.chunks = std::max(shipment.chunks, header.chunks);
    }
    in.ends.push_back(in.before(chunk) + header.count);
    if (in.ends.back() > in.total) throw garbled(peer);
  });
  if (chunk == 0) {
    Shipment::In& own = shipment.in[rank_];
    own.ends = shipment.out[rank_].ends;
    own.total = own.ends.back();
    own.layer = shipment.layer;
    shipment.ticket = (spans_.stamp() << 1 | 1) & INT64_MAX;
    shipment.group_by_layer();
  }
  spans_.next_exchange();
  return true;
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
  DeviceRows* device = regions_.device.get();
  for (int peer = 0; peer < ranks_; ++peer) {
    const Shipment::In& in = shipment.in[peer];
    const int64_t count = in.in(chunk), first = in.first_row + in.before(chunk), labels = target.keys ? count : 0;
    if (count == 0) continue;
    std::byte* to = target.rows + first * row_bytes;
    if (peer == rank_) {
      const auto tokens = shipment.out[peer].tokens_in(chunk);
      if (!device) gather_rows(to, source.rows, row_bytes, tokens);
      for (int64_t i = 0; device && i < count; ++i)
        device->copy(to + i * row_bytes, source.rows + tokens[i] * row_bytes, shipment.dtype);
      for (int64_t i = 0; i < labels; ++i)
        label(source.keys + tokens[i] * keys, source.weights + tokens[i] * keys, target, first + i, true);
    } else {
      const Source payload = regions_.payload(peer, spans_.index() - 1, count);
      const std::byte* rows = regions_.rows(peer, spans_.index() - 1, count * row_bytes);
      if (!device) std::memcpy(to, rows, count * row_bytes);
      for (int64_t i = 0; device && i < count; ++i)
        device->copy(to + i * row_bytes, rows + i * row_bytes, shipment.dtype);
      for (int64_t i = 0; i < labels; ++i)
        label(payload.keys + i * keys, payload.weights + i * keys, target, first + i, false);
    }
  }
  if (device) device->finish();
}

void Exchange::add_chunk(const Shipment& shipment, const std::byte* sums, int64_t chunk, std::byte* out) const {
  if (chunk + 1 >= std::ssize(shipment.cuts)) return;
  struct Cursor {
    std::span<const int64_t> tokens;
    const std::byte* row;
  };
  const int64_t row_bytes = layout_.row_bytes(shipment.dtype);
  std::vector<Cursor> cursors;
  for (int peer = 0; peer < ranks_; ++peer) {
    const Shipment::Out& sent = shipment.out[peer];
    if (sent.in(chunk) == 0) continue;
    cursors.push_back(
        {sent.tokens_in(chunk), peer == rank_ ? sums + (shipment.in[peer].first_row + sent.before(chunk)) * row_bytes
                                              : regions_.rows(peer, spans_.index(), sent.in(chunk) * row_bytes)});
  }
  std::vector<const std::byte*> parts;
  for (int64_t token = shipment.cuts[chunk]; token < shipment.cuts[chunk + 1]; ++token) {
    parts.clear();
    for (Cursor& cursor : cursors)
      if (!cursor.tokens.empty() && cursor.tokens.front() == token) {
        parts.push_back(cursor.row);
        cursor = {cursor.tokens.subspan(1), cursor.row + row_bytes};
      }
    if (regions_.device)
      regions_.device->add(out + token * row_bytes, parts, shipment.dtype);
    else
      sum_rows(out + token * row_bytes, parts, layout_.width, shipment.dtype);
  }
  if (regions_.device) regions_.device->finish();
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
    Shipment shipment = plan_shipment(source, 0, layout_, owners_, rank_, ranks_, /*one_chunk=*/false);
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
  Shipment shipment = plan_shipment(tokens, 0, layout_, owners_, rank_, ranks_, /*one_chunk=*/false);
  shipment.read_origins(origins, rank_, layout_.capacity);
  shipment.ticket = ticket;
  shipment.dtype = dtype;
  return shipment;
}

void Exchange::send_back(Shipment& shipment, Header ours, Source received, Target out) {
  ours.subject = shipment.ticket;
  ours.total = shipment.refuses + 1;
  if (shipment.refuses >= 0 && shipment.out[rank_].in(0)) shipment.refusals.emplace_back(rank_, shipment.refuses);
  or_leave([&] {
    if (!shipment.serving) settle();
    for (int64_t chunk = 0; chunk < shipment.chunks; ++chunk) {
      ours.chunks = shipment.chunks;
      for_each_peer([&](int peer) {
        const Shipment::In& in = shipment.in[peer];
        ours.count = in.in(chunk);
        counters_.bytes_sent +=
            regions_.put_run(peer, received, shipment.dtype, in.first_row + in.before(chunk), ours.count);
        regions_.put_header(peer, ours);
      });
      const char* what = shipment.serving                ? "answer a round"
                         : ours.phase == Phase::kCombine ? "combine"
                                                         : "return gradients";
      if (!await_headers(shipment.serving, what)) return;
      // A server that has voted expects nothing, and its peers may be in their next span.
      if (!spans_.voted())
        for_each_peer([&](int peer) { read_reply(peer, ours, shipment.out[peer].in(chunk), shipment); });
      shipment.answered = shipment.refusals.empty();
      for (int peer = 0; peer < ranks_ && spans_.losses(); ++peer)
        if (spans_.gone(peer) && shipment.out[peer].in(chunk)) shipment.answered = false;
      if (ours.cargo.rows && shipment.answered) add_chunk(shipment, received.rows, chunk, out.rows);
      if (ours.cargo.weights) pick_weights(shipment, received.weights, chunk, out);
      spans_.next_exchange();
    }
  });
}

void Exchange::combine(Shipment& shipment, const std::byte* sums, std::byte* out) {
  send_back(shipment, {shipment.serving ? Phase::kServedCombine : Phase::kCombine, {shipment.dtype}},
            {sums, nullptr, nullptr, shipment.rows}, {out, nullptr, nullptr, shipment.cuts.back()});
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
        counters_.bytes_sent += regions_.put_tokens(peer, source, shipment.dtype, shipment.out[peer].tokens_in(chunk));
        ours.count = shipment.out[peer].in(chunk);
        regions_.put_header(peer, ours);
      });
      await_headers(false, "send gradients");
      for_each_peer([&](int peer) { read_reply(peer, ours, shipment.in[peer].in(chunk), shipment); });
      spans_.next_exchange();
      copy_chunk(shipment, source, chunk, {out, nullptr, nullptr, shipment.rows});
    }
  });
}

}  // namespace fng
