// How a span in step ends: with a commit, with an error, or with the loss of a member.
#include "exchange.h"

namespace fng {

// After this rank's vote, waits for the others' and goes to the next span. Returns why this one has no result, if so.
std::optional<Error> Exchange::conclude() {
  await_votes();
  std::optional<std::string> error;
  bool loss = false, diverged = false;
  for (int peer = 0; peer < ranks_; ++peer) {
    if (spans_.gone(peer)) continue;
    const auto no = spans_.refusal(peer);
    if (no && no->fault != Fault::kRankLost && !error) error = no->text();
    loss |= no.has_value();
    if (!grid_->survives()) continue;
    loss |= spans_.history(peer).members != spans_.history().members;
    diverged |= spans_.history(peer).committed != spans_.history().committed;
  }
  spans_.advance();

  // A mask comes before the vote that it caused.
  Liveness& liveness = grid_->liveness();
  if (grid_->survives()) liveness.check();
  if (diverged) liveness.end_job("The survivors disagree on whether a step was applied. Resume from a checkpoint.");
  if (liveness.losses() && !liveness.has_majority())
    liveness.end_job("The ranks that are left are no majority, so others may be going on. Resume from a checkpoint.");
  // The rank that raised does not wait here, so nobody drops a member. The next span will.
  if (error) return aborted(*error);
  if (!loss) return std::nullopt;
  spans_.notice_losses();
  spans_.drop_lost_members();
  const Error lost = liveness.loss();
  Error dropped(lost.fault, std::string(lost.what()) + "This step has no result on any rank.", lost.ranks);
  dropped.ends_only_span = true;
  return dropped;
}

void Exchange::drop_span() {
  spans_.vote_no(Fault::kRankLost, "");
  throw conclude().value();
}

// Takes up a span on which this rank voted without waiting. Its error has been raised already.
void Exchange::settle() {
  if (!spans_.voted()) return;
  if (const auto error = conclude(); error && error->fault == Fault::kRankLost) throw *error;
}

void Exchange::confirm_step() { dispatch({}, layout_.dtype, kConfirmation); }

void Exchange::commit() {
  or_leave([&] {
    settle();
    const uint64_t span = spans_.span();
    spans_.vote(span);
    if (const auto error = conclude()) throw *error;
    spans_.record_commit(span);
  });
}

void Exchange::abort_step(const std::string& reason) {
  or_leave([&] {
    settle();
    spans_.vote_no(Fault::kStepAborted, reason);
  });
}

void Exchange::end_step() {
  if (spans_.index() > 0 && !spans_.voted()) or_leave([&] { spans_.vote(spans_.span()); });
}

}  // namespace fng
