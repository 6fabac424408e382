#include "grid.h"

#include <unistd.h>

#include <algorithm>
#include <thread>
#include <utility>

namespace fng {
namespace {

using std::to_string;

// How soon Ctrl-C ends a wait.
constexpr Seconds kNap{0.05};
constexpr Seconds kLongestFarewell{10}, kLongestLastWords{1};
constexpr Seconds kLongIdle{300};

uint64_t offset_of(uint64_t address) { return address & ((uint64_t{1} << kOffsetBits) - 1); }

Error has_closed(int peer) {
  return Error(Fault::kRankLost,
               rank_name(peer) + " has closed its connections, but is still needed. Close only after the last call.",
               {peer});
}

class DeadEnd final : public Link {
  uint64_t put(uint64_t, const void*, uint64_t bytes, Urgency) override { return bytes; }
  size_t put_rows(uint64_t, const void*, uint64_t, std::span<const int64_t> rows) override { return rows.size(); }
  bool signal(uint64_t, uint64_t, Urgency) override { return true; }
  bool delivered() override { return true; }
  std::optional<std::string> failure() override { return "it has not come back"; }
  void cut() override {}
};

std::vector<int> without_link(const Links& links) {
  std::vector<int> ranks;
  for (int rank = 0; rank < std::ssize(links); ++rank)
    if (!links[rank]) ranks.push_back(rank);
  return ranks;
}

Links with_dead_ends(Links links) {
  for (auto& link : links)
    if (!link) link = std::make_shared<DeadEnd>();
  return links;
}

}  // namespace

Grid::Grid(std::shared_ptr<Heap> heap, Links links, Networks networks, int rank, const Patience& patience,
           std::function<void()> interrupt, std::function<void(const std::string&)> warn)
    : heap_(std::move(heap)),
      absent_(without_link(links)),
      links_(with_dead_ends(std::move(links))),
      networks_(std::move(networks)),
      rank_(rank),
      peer_timeout_(patience.peer_timeout),
      step_timeout_(patience.step_timeout),
      interrupt_(std::move(interrupt)),
      warn_(std::move(warn)),
      process_(getpid()),
      liveness_(std::make_unique<Liveness>(*heap_, links_, rank, patience, absent_)) {}

Grid::~Grid() {
  if (getpid() == process_) {
    liveness_->close();
    drain(/*interruptible=*/false);
  } else {
    // A forked child has neither the heaps to say farewell in, nor the threads to join.
    liveness_.release();
    new Networks(networks_);
  }
}

void Grid::close() {
  liveness_->close();
  drain(/*interruptible=*/true);
}

void Grid::leave(const std::string& reason, bool ends_job) {
  liveness_->leave(Fault::kRankLost, reason, ends_job);
  drain(/*interruptible=*/true);
}

void Grid::drain(bool interruptible) {
  if (networks_.empty() || std::exchange(drained_, true)) return;
  const Seconds patience = std::min(peer_timeout_, liveness_->closed(rank_) ? kLongestFarewell : kLongestLastWords);
  const auto start = Clock::now();
  // The lost ranks too, since one that was only paused or cut off learns its fate in no other way.
  for (int peer = 0; peer < ranks(); ++peer) {
    Link& link = *links_[peer];
    while (!link.delivered() && !link.failure() && !liveness_->closed(peer) && Clock::now() - start < patience) {
      std::this_thread::sleep_for(nap_after(Clock::now() - start));
      if (interruptible) interrupt_();
    }
  }
}

void Grid::check_range(uint64_t offset, uint64_t bytes) const {
  const uint64_t size = heap_->size() - Liveness::bytes_for(ranks());
  if (offset > size || bytes > size - offset)
    throw std::invalid_argument(to_string(bytes) + " bytes at offset " + to_string(offset) + " do not fit a heap of " +
                                to_string(size) + ". Use a lower offset, or raise heap_bytes.");
}

void Grid::check_rank(uint64_t rank) const {
  if (rank >= links_.size())
    throw std::invalid_argument("There is no rank " + to_string(static_cast<int64_t>(rank)) + ". Use 0 to " +
                                to_string(ranks() - 1) + ".");
}

void Grid::check_signal(uint64_t offset) const {
  check_range(offset, 8);
  if (offset % 8)
    throw std::invalid_argument("A signal cannot lie at offset " + to_string(offset) + ". Use a multiple of 8.");
}

int Grid::checked_peer(uint64_t address, uint64_t bytes) {
  const uint64_t peer = address >> kOffsetBits;
  check_rank(peer);
  check_range(offset_of(address), bytes);
  liveness_->check();
  if (liveness_->is_lost(peer)) throw liveness_->loss();
  if (liveness_->closed(peer)) throw has_closed(peer);
  return peer;
}

// Repeats `step` until the link has taken something.
template <class Step>
void Grid::with_room(int peer, Step step) {
  if (!step()) wait([&] { return step() ? kNobody : peer; }, "take what it is sent");
}

void Grid::put_at(int peer, uint64_t offset, const void* from, uint64_t bytes) {
  for (uint64_t done = 0, taken = 0; done < bytes; done += taken)
    with_room(peer, [&] {
      const std::byte* rest = static_cast<const std::byte*>(from) + done;
      return taken = links_[peer]->put(offset + done, rest, bytes - done, Urgency::kData);
    });
}

void Grid::put_rows_at(int peer, uint64_t offset, const void* from, uint64_t row_bytes, std::span<const int64_t> rows) {
  for (size_t done = 0; done < rows.size();) {
    const size_t taken = links_[peer]->put_rows(offset + done * row_bytes, from, row_bytes, rows.subspan(done));
    if (!taken)
      put_at(peer, offset + done * row_bytes, static_cast<const std::byte*>(from) + rows[done] * row_bytes, row_bytes);
    done += std::max<size_t>(taken, 1);
  }
}

void Grid::put_device_at(int peer, uint64_t offset, const void* from, uint64_t bytes) {
  Link& link = *links_.at(peer);
  for (uint64_t done = 0, taken = 0; done < bytes; done += taken)
    with_room(peer, [&] {
      return taken = link.put_device(offset + done, static_cast<const std::byte*>(from) + done, bytes - done);
    });
}

void Grid::await_device_puts(int peer) {
  with_room(peer, [&] { return !links_.at(peer)->reads_device(); });
}

void Grid::signal_at(int peer, uint64_t offset, uint64_t value) {
  with_room(peer, [&] { return links_[peer]->signal(offset, value, Urgency::kData); });
}

void Grid::put(uint64_t address, const void* from, uint64_t bytes) {
  put_at(checked_peer(address, bytes), offset_of(address), from, bytes);
}

void Grid::put_rows(uint64_t address, const void* from, uint64_t row_bytes, std::span<const int64_t> rows) {
  put_rows_at(checked_peer(address, rows.size() * row_bytes), offset_of(address), from, row_bytes, rows);
}

void Grid::signal(uint64_t address, uint64_t value) {
  check_signal(offset_of(address));
  signal_at(checked_peer(address, 8), offset_of(address), value);
}

uint64_t Grid::wait_for_signal(uint64_t offset, uint64_t value, int source) {
  check_rank(source);
  check_signal(offset);
  wait([&] { return heap_->load(offset) >= value || liveness_->is_lost(source) ? kNobody : source; }, "set a signal");
  if (heap_->load(offset) < value && liveness_->is_lost(source)) throw liveness_->loss();
  return heap_->load(offset);
}

void Grid::set_mark(uint64_t value) {
  for (int peer = 0; peer < ranks(); ++peer) signal_at(peer, liveness_->mark(rank_), value);
}

uint64_t Grid::mark_of(int rank) const {
  check_rank(rank);
  return heap_->load(liveness_->mark(rank));
}

Seconds Grid::progress() {
  Seconds quiet = Seconds::max();
  for (const auto& network : networks_) quiet = std::min(quiet, network->progress());
  return quiet;
}

// Returns once `ready` holds, or after a nap.
void Grid::doze(const std::function<bool()>& ready, Seconds waited, bool restless) {
  if (networks_.empty() && !restless) return heap_->wait(ready, kNap, waited.count() == 0);
  const auto start = Clock::now();
  bool done = false;
  Seconds quiet = waited;
  const std::function<bool()> look = [&] {
    quiet = std::min<Seconds>(waited + (Clock::now() - start), progress());
    return done = ready();
  };
  for (bool spin = waited.count() == 0; !done && Clock::now() - start < kNap; spin = false)
    heap_->wait(look, nap_after(quiet), spin);
}

// For a wait with no deadline. Says once that it has lasted long.
void Grid::note_idle(int peer, Seconds waited) {
  const Seconds limit = std::min(step_timeout_, kLongIdle);
  if (waited <= limit || std::exchange(idle_noted_, true)) return;
  warn_(rank_name(rank_) + " has had no work for " + seconds_text(limit.count()) + ". It keeps serving until rank " +
        to_string(peer) + ", which is alive, also calls serve, closes or exits.");
}

Seconds Grid::wait(const std::function<int()>& pending, std::string_view what, Waiting waiting, Seconds before,
                   bool restless) {
  int peer = pending();
  Seconds waited{0};
  while (peer != kNobody) {
    const auto start = Clock::now();
    doze([&] { return (peer = pending()) == kNobody || liveness_->troubled(); }, waited, restless);
    // A pause of this rank's own, such as Ctrl-Z, is not the peer's time.
    waited += std::min<Seconds>(Clock::now() - start, 4 * kNap);
    if (peer == kNobody) break;
    // What arrived before a rank left still counts, so look once more after seeing that it has.
    const int awaited = peer;
    const bool troubled = liveness_->troubled(), closed = liveness_->closed(awaited);
    if ((peer = pending()) == kNobody) break;
    if (troubled) liveness_->check();
    if (closed && peer == awaited) throw has_closed(peer);
    check_interrupt();
    if (waiting == Waiting::kForWork) note_idle(peer, before + waited);
    if (waiting == Waiting::kForAnswer && before + waited > step_timeout_) throw too_slow(peer, what);
  }
  return before + waited;
}

Error Grid::too_slow(int peer, std::string_view what) const {
  return Error(Fault::kStepTimeout, rank_name(rank_) + " waited " + seconds_text(step_timeout_.count()) + " for rank " +
                                        to_string(peer) + " to " + std::string(what) +
                                        ". That rank is alive. If it is only slow, raise step_timeout. If it "
                                        "waits for something else, such as a collective, call serve first.");
}

}  // namespace fng
