// The numbering of exchanges, and the votes that end a span. docs/protocol.md gives the reasons.
#pragma once

#include "../grid/grid.h"

namespace fng {

// What the ranks of a span in step must have in common.
struct History {
  uint64_t members = 0;    // a digest of the ranks that were dropped
  uint64_t committed = 0;  // the last span that was

  uint32_t folded() const;
};

class Spans {
 public:
  // A span is (n, s) in one integer: n counts finished serves, and s the spans since.
  static constexpr int kSpanBits = 36;
  static constexpr uint64_t kLast = (uint64_t{1} << kSpanBits) - 1;
  static constexpr uint64_t kDone = uint64_t{1} << 62;

  static uint64_t bytes_for(int ranks) { return 2 * ranks * sizeof(Ballot); }

  Spans(Grid& grid, uint64_t base);

  uint64_t span() const { return span_; }
  uint64_t index() const { return index_; }
  void next_exchange() { ++index_; }
  // The current exchange's number in one word, so that one signal publishes it. Headers hold it whole.
  uint64_t stamp() const;

  // `span` is the current one, the last before the next serve, or kDone.
  void vote(uint64_t span);
  // The fault is kStepAborted for an error, and kRankLost for a lost member.
  void vote_no(Fault fault, const std::string& reason);
  bool voted() const { return vote_ >= span_; }
  bool voted(int peer) const { return latest(peer) >= span_; }
  bool voted_no() const { return voted() && no_; }
  uint64_t latest(int peer) const;
  // The peer's reason, if it voted no on this span.
  std::optional<Note> refusal(int peer) const;
  // That which came with its vote on this span.
  History history(int peer) const;

  // The ranks that this one has stopped waiting for. They change only in `notice_losses`, so between waits they hold.
  bool gone(int peer) const { return gone_[peer]; }
  int losses() const { return losses_; }
  void notice_losses();

  // A lost rank stays a member until a span in step is dropped for it.
  const History& history() const { return history_; }
  const std::vector<int>& members() const { return members_; }
  bool lacks_member() const { return losses_ + std::ssize(members_) > grid_.ranks(); }
  void drop_lost_members();
  void record_commit(uint64_t span) { history_.committed = span; }

  // A live rank that has not voted on this span, or Grid::kNobody.
  int laggard() const;
  // Once there is no laggard, goes to the span after the lowest vote.
  void advance();

 private:
  struct alignas(kLine) Ballot {
    uint64_t word;  // span * 2 + no
    Note reason;    // put before a no
    History history;
  };

  uint64_t ballot(int source, uint64_t span) const { return base_ + (2 * source + span % 2) * sizeof(Ballot); }
  void cast(uint64_t span, const Note* no);

  Grid& grid_;
  const uint64_t base_;
  // Other threads read it.
  std::atomic<uint64_t> span_ = kLast + 1;  // n starts at 1, so that fresh memory holds no vote
  uint64_t index_ = 0;
  uint64_t vote_ = 0;
  bool no_ = false;
  std::vector<char> gone_;
  int losses_ = 0;
  std::vector<int> members_;
  History history_;
};

}  // namespace fng
