#include "spans.h"

#include <algorithm>
#include <numeric>

namespace fng {

namespace {

// One-to-one, and scatters neighbours.
uint64_t mix(uint64_t value) {
  for (int round = 0; round < 3; ++round) value = (value ^ value >> 32) * 0x9E3779B97F4A7C15;
  return value;
}

}  // namespace

uint32_t History::folded() const { return (members + mix(committed)) >> 32; }

Spans::Spans(Grid& grid, uint64_t base) : grid_(grid), base_(base), gone_(grid.ranks()), members_(grid.ranks()) {
  std::iota(members_.begin(), members_.end(), 0);
  for (const int rank : grid.absent()) gone_[rank] = true, ++losses_;
  drop_lost_members();
}

// No stale stamp is near a later span's.
uint64_t Spans::stamp() const { return mix(span_) + index_; }

void Spans::vote(uint64_t span) { cast(span, nullptr); }

void Spans::vote_no(Fault fault, const std::string& reason) {
  const Note note(fault, reason);
  cast(span_, &note);
}

// Every vote goes in the slot of the span that this rank is in: the other may still be unread.
void Spans::cast(uint64_t span, const Note* no) {
  grid_.liveness().check();
  vote_ = span;
  no_ = no != nullptr;
  const uint64_t at = ballot(grid_.rank(), span_);
  for (int peer = 0; peer < grid_.ranks(); ++peer) {
    if (grid_.survives()) grid_.put_at(peer, at + offsetof(Ballot, history), &history_, sizeof history_);
    if (no) grid_.put_at(peer, at + offsetof(Ballot, reason), no, sizeof *no);
    grid_.signal_at(peer, at, span * 2 + no_);
  }
}

uint64_t Spans::latest(int peer) const {
  return std::max(grid_.heap().load(ballot(peer, 0)), grid_.heap().load(ballot(peer, 1))) / 2;
}

std::optional<Note> Spans::refusal(int peer) const {
  const uint64_t at = ballot(peer, span_);
  if (grid_.heap().load(at) != span_ * 2 + 1) return std::nullopt;
  Note reason;
  std::memcpy(&reason, grid_.heap().data() + at + offsetof(Ballot, reason), sizeof reason);
  return reason;
}

History Spans::history(int peer) const {
  History history;
  // A vote for a later span may lie in either slot, but the history has not changed since.
  const uint64_t at = ballot(peer, grid_.heap().load(ballot(peer, span_)) / 2 >= span_ ? span() : span() + 1);
  std::memcpy(&history, grid_.heap().data() + at + offsetof(Ballot, history), sizeof history);
  return history;
}

void Spans::drop_lost_members() {
  std::erase_if(members_, [&](int rank) {
    if (gone(rank)) history_.members += mix(rank + 1);
    return gone(rank);
  });
}

void Spans::notice_losses() {
  const int losses = grid_.liveness().losses();
  if (losses == losses_) return;
  losses_ = losses;
  for (int peer = 0; peer < grid_.ranks(); ++peer) gone_[peer] = grid_.liveness().is_lost(peer);
}

int Spans::laggard() const {
  for (int peer = 0; peer < grid_.ranks(); ++peer)
    if (!gone(peer) && !voted(peer)) return peer;
  return Grid::kNobody;
}

void Spans::advance() {
  uint64_t lowest = vote_;
  for (int peer = 0; peer < grid_.ranks(); ++peer)
    if (!gone(peer)) lowest = std::min(lowest, latest(peer));
  span_ = lowest + 1;
  index_ = 0;
  if ((span_ & kLast) == kLast || span_ == kDone)
    throw Error(Fault::kFabricError, "The job has used up its span numbers. Connect again to go on.");
}

}  // namespace fng
