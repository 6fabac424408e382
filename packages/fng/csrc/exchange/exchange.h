// Dispatch and combine in step. One thread at a time may call it. The engine serves over the same regions and spans.
// exchange.cpp has the waits, voting.cpp ends the spans in step,
// transfer.cpp moves rows, and sharing.cpp moves values that all ranks get.
#pragma once

#include "regions.h"

namespace fng {

struct Counters {
  std::vector<int64_t> sent_per_key, received_per_key, sent_per_rank;
  uint64_t bytes_sent = 0;
};

class Exchange {
 public:
  static uint64_t bytes_for(const Layout& layout, int ranks) {
    return Spans::bytes_for(ranks) + Regions::bytes_for(layout, ranks);
  }

  // A row goes to `owners[key]` for each of its keys, and arrives with `local_keys[key]` in the key's stead.
  // On a grid that survives losses, a key may have copies on several ranks, and each rank its own `owners`.
  Exchange(std::shared_ptr<Grid> grid, Layout layout, uint64_t base, std::vector<int> owners,
           std::vector<int64_t> local_keys);

  // Before the first call. All rows are then in that device's memory.
  void use_device(std::shared_ptr<DeviceRows> device) { regions_.device = std::move(device); }
  // Between two calls in step, or at any time while the engine serves.
  void reroute(std::vector<int> owners);
  // The same keys on other ranks, or under other local keys, after a commit.
  void relocate(std::vector<int> owners, std::vector<int64_t> local_keys);
  // Changes the rows between two calls in step, on all ranks. Key k is then rank k / `per_rank`'s
  // local key k % `per_rank`.
  void reformat(int64_t width, int64_t keys_per_row, DType dtype, int64_t per_rank);

  // In step. A dispatch has two halves, because the caller learns between them how many rows to allocate.
  Shipment dispatch(Source source, DType dtype, int64_t layer);
  void receive(Shipment& shipment, Source source, Target target);
  // The shipment of an earlier dispatch, from its tokens' keys and its rows' origins.
  Shipment restore(Source tokens, std::span<const int64_t> origins, int64_t ticket, DType dtype);
  void combine(Shipment& shipment, const std::byte* sums, std::byte* out);
  // Each received row gets its token's row of `tokens`.
  void combine_backward(Shipment& shipment, const std::byte* tokens, std::byte* out);
  // Each token gets the sum of its rows, and each slot the weight from its key's owner. `out.keys` is read.
  void dispatch_backward(Shipment& shipment, Cargo cargo, Source received, Target out);

  // In step, with no rows. Every rank gets each rank's part, whose size it must know. Its own is the source.
  using Parts = std::span<const std::span<std::byte>>;
  void share(Parts parts);
  // The same with other bytes for each pair. No part on any rank is longer than `longest`.
  void swap(Parts sends, Parts receives, uint64_t longest);
  // Replaces `values` with `scale` times their sum over the ranks that equal this one modulo `stride`.
  // All of those get the same bits.
  void add_up(std::byte* values, int64_t count, DType dtype, int stride, float scale);
  // The same for `count` rows of the layout, also on a device. Each rank gets all of the others' rows.
  void add_up_rows(std::byte* rows, int64_t count, int stride);
  // What one chunk can carry.
  int64_t most_bytes() const { return regions_.most_bytes(); }

  // The ranks of the calls in step. They change only where one of those throws for a loss.
  const std::vector<int>& members() const { return spans_.members(); }
  // Ends the span, and throws on every rank if any voted no.
  void commit();
  // An exchange of no rows, which shows that every rank got this far.
  void confirm_step();
  // Votes no on the span, which makes the peers' matching call raise.
  void abort_step(const std::string& reason);
  // Votes yes on an open span, without waiting for the others.
  void end_step();

  Counters counters() const {
    const std::lock_guard lock(tables_);
    return counters_;
  }

  // The rest is for the engine.
  Grid& grid() const { return *grid_; }
  Spans& spans() { return spans_; }
  Regions& regions() { return regions_; }
  const Layout& layout() const { return layout_; }
  int64_t num_keys() const { return local_keys_.size(); }
  // The first offset behind the regions.
  uint64_t end() const { return end_; }
  // Calls `body` with the owners, the local keys and the counters, from any thread.
  template <class Body>
  void with_tables(Body body) {
    const std::lock_guard lock(tables_);
    body(std::span<const int>(owners_), std::span<const int64_t>(local_keys_), counters_);
  }
  // Takes up a span in step on which this rank has voted. It has to wait only while there is an `awaited_voter`.
  void settle();
  int awaited_voter() const;
  Error out_of_step(int peer, const std::string& it_does, const std::string& we_do) const;
  // For a peer whose header has arrived while this rank serves.
  Error in_step_alone(int peer) const;
  Error garbled(int peer) const;

 private:
  template <class Body>
  auto or_leave(Body body);
  template <class Body>
  void for_each_peer(Body body) const;

  void await(const std::function<int()>& pending, std::string_view what);
  int busy_peer() const;
  void await_votes();
  std::optional<Error> conclude();
  [[noreturn]] void drop_span();
  void await_headers(std::string_view what);
  Header read_header(int peer, const Header& ours) const;
  void read_reply(int peer, const Header& ours, int64_t count, Shipment& shipment) const;

  void check_dtype(DType dtype) const;
  uint64_t put_tokens(int peer, Source source, DType dtype, std::span<const int64_t> tokens);
  void send_chunk(Shipment& shipment, Source source, int64_t chunk);
  void copy_chunk(const Shipment& shipment, Source source, int64_t chunk, Target target);
  void label(const int64_t* keys, const float* weights, Target target, int64_t row, bool own);
  void send_back(Shipment& shipment, Header header, Source received, Target out);
  void add_chunk(const Shipment& shipment, const std::byte* sums, int64_t chunk, std::byte* out) const;
  void pick_weights(const Shipment& shipment, const float* weights, int64_t chunk, Target out) const;

  void swap_parts(Parts sends, Parts receives, uint64_t longest, int64_t total);
  template <class Mine, class Theirs>
  void swap_bytes(Header header, Mine mine, Theirs theirs);

  const std::shared_ptr<Grid> grid_;
  const int rank_, ranks_;
  Layout layout_;
  std::vector<int> owners_;
  std::vector<int64_t> local_keys_;
  Spans spans_;
  Regions regions_;
  const uint64_t end_;
  Counters counters_;
  mutable std::mutex tables_;
};

// An exchange that breaks off cannot be taken up again, so the peers are told at once.
template <class Body>
auto Exchange::or_leave(Body body) {
  try {
    grid_->liveness().check();
    return body();
  } catch (const Error& error) {
    if (!error.ends_only_span) grid_->liveness().leave(error.fault, error.what());
    throw;
  } catch (...) {
    grid_->liveness().leave(Fault::kRankLost,
                            rank_name(rank_) + " was interrupted during an exchange. Start the job again.");
    throw;
  }
}

// The live ones. Starts after this rank, so that the ranks do not all write to the same one first.
template <class Body>
void Exchange::for_each_peer(Body body) const {
  for (int step = 1; step < ranks_; ++step)
    if (const int peer = (rank_ + step) % ranks_; !spans_.gone(peer)) body(peer);
}

}  // namespace fng
