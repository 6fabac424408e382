// The waits, in which a rank answers its peers, and the votes that end a serving call, `serve` and closing.
#include "engine.h"

namespace fng {
namespace {

// How soon Ctrl-C reaches a rank that never runs out of work.
constexpr Seconds kBusySpell{0.05};

}  // namespace

uint64_t Engine::stamp() const { return id_ + spans_.span(); }

// Before a request or a vote, so that a peer who waits in a sibling can tell whether this rank has gone past it.
void Engine::post_stamps() {
  const Engines others = siblings();
  if (others.empty()) return;
  const Grid::Uninterrupted uninterrupted;
  const std::lock_guard lock(posting_stamps_);
  for (size_t index = 0; index < stamps_.size(); ++index) {
    const uint64_t stamp = index < others.size() ? others[index]->stamp() : 0;
    if (std::exchange(stamps_[index], stamp) == stamp) continue;
    for (int peer = 0; peer < ranks_; ++peer) slots_.post_stamp(peer, index, stamp);
  }
}

// A peer that moves in step where this rank serves.
int Engine::intruder() const {
  for (int peer = 0; peer < ranks_ && may_answer(); ++peer)
    if (peer != rank_ && regions_.arrived(peer) && !liveness_.is_lost(peer)) return peer;
  return Grid::kNobody;
}

// Whether a sibling's wait should take this engine's next step towards the end of a span. A rank that has finished its
// call there joins in the vote on each call that a peer makes here meanwhile.
bool Engine::steps_for(const Engine& waiter) const {
  if ((mode() && std::max(goal_, next_goal_) != Goal::kClose) || blocker() != Grid::kNobody) return false;
  if (goal_ != Goal::kNone) return goal_ == Goal::kCall || goal_ == Goal::kClose || cast_;
  if (spans_.voted()) return true;
  for (int peer = 0; peer < ranks_ && waiter.goal_ != Goal::kNone; ++peer)
    if (peer != rank_ && !liveness_.is_lost(peer) && spans_.voted(peer) && !spans_.refusal(peer) &&
        (is_in_step() || spans_.latest(peer) == spans_.span()) && slots_.has_stamp(peer, waiter.stamp()))
      return true;
  return false;
}

// In the middle of a call, a rank answers only for the siblings whose calls are open too. It may yet change the others.
bool Engine::has_work(const Visit& visit) const {
  const auto is_asked = [&](const Engine& engine, const Engine* waiter) {
    for (int peer = 0; peer < ranks_ && engine.may_answer(); ++peer)
      if (engine.asks(peer, waiter)) return true;
    return false;
  };
  if (is_asked(*this, nullptr) || intruder() != Grid::kNobody) return true;
  return std::ranges::any_of(visit.siblings, [&](const auto& sibling) {
    const Loan loan(*sibling);
    if (!loan) return false;
    sibling->grid_.progress();
    sibling->spans_.notice_losses();
    if (sibling->liveness_.troubled() || sibling->steps_for(*this)) return true;
    return sibling->is_open() ? is_asked(*sibling, nullptr) : goal_ != Goal::kNone && is_asked(*sibling, this);
  });
}

bool Engine::work(const Visit& visit) {
  liveness_.check();
  if (const int peer = intruder(); peer != Grid::kNobody) throw exchange_->in_step_alone(peer);
  bool worked = answer_all(nullptr, visit.turn, /*exact=*/!visit.is_service);
  for (const auto& sibling : visit.siblings) {
    const Loan loan(*sibling);
    if (!loan) continue;
    try {
      sibling->or_leave([&] {
        sibling->liveness_.check();
        sibling->spans_.notice_losses();
        for (; sibling->steps_for(*this); worked = had_work_ = true) {
          if (sibling->goal_ == Goal::kNone && !sibling->is_in_step()) sibling->aim_at(Goal::kCall);
          sibling->step();
        }
        const Visit* own = sibling->visit();
        const bool is_open = sibling->is_open();
        if ((is_open || goal_ != Goal::kNone) &&
            sibling->answer_all(is_open ? nullptr : this, own ? own->turn : visit.turn, /*exact=*/true))
          worked = had_work_ = true;
      });
    } catch (const Error& error) {
      // Its own next call raises it.
      if (error.ends_only_span) sibling->unreported_ = error;
    }
  }
  return worked;
}

void Engine::await(const Visit& visit, const std::function<int()>& pending, std::string_view what, Waiting waiting) {
  // A service's thread does the work for its guests.
  const bool works = visit.pass == Gate::Pass::kAlone, has_siblings = !visit.siblings.empty();
  const auto progress = [&] { return works && goal_ != Goal::kNone ? slots_.progress_of_all() : 0; };
  uint64_t seen = progress();
  auto looked = Clock::now();
  const bool watches = works && waiting == Waiting::kForWork;
  if (watches) begin_wait();
  for (Seconds waited{0};;) {
    // A peer's request comes before its answer, so it is looked for after it. Or it would wait for this rank's next
    // layer.
    int peer = pending();
    const bool worked = (works && work(visit)) || progress() != seen;
    seen = progress();
    if (peer == Grid::kNobody) return;
    if (has_siblings) post_stamps();
    if (worked) {
      if (watches) begin_wait();
      // Only one request's answer has a deadline that other work does not put off.
      if (goal_ != Goal::kNone || waiting != Waiting::kForAnswer) waited = Seconds(0);
      if (Clock::now() - looked > kBusySpell) grid_.check_interrupt(), looked = Clock::now();
      if (waiting == Waiting::kForAnswer && waited > grid_.step_timeout()) throw grid_.too_slow(peer, what);
    } else if (watches) {
      break_deadlock(peer);
    }
    const auto look = [&] {
      peer = pending();
      return peer == Grid::kNobody || (works && has_work(visit)) || progress() != seen || (watches && is_look_due())
                 ? Grid::kNobody
                 : peer;
    };
    waited = grid_.wait(look, what, waiting, waited, /*restless=*/has_siblings);
  }
}

void Engine::aim_at(Goal goal) {
  if (goal_ == Goal::kNone || (!cast_ && goal > goal_))
    goal_ = goal;
  else if (goal != goal_)
    next_goal_ = goal;
}

// Whether a span in step is still open, or waits for the others' votes.
bool Engine::is_in_step() const { return !cast_ && (spans_.index() > 0 || spans_.voted()); }

// The rank for which the next step must wait.
int Engine::blocker() const {
  if (is_in_step()) return spans_.voted() ? exchange_->awaited_voter() : Grid::kNobody;
  if (cast_) return spans_.laggard();
  for (int peer = 0; peer < ranks_ && goal_ != Goal::kNone; ++peer)
    if (!is_quiet(peer)) return peer;
  return Grid::kNobody;
}

// It never waits for a peer, and no interrupt splits it.
void Engine::step() {
  const Grid::Uninterrupted uninterrupted;
  if (is_in_step() && spans_.voted()) return exchange_->settle();
  if (!cast_) {
    post_stamps();
    if (is_in_step()) return exchange_->end_step();
    const uint64_t last = spans_.span() | Spans::kLast;
    for (int peer = 0; peer < ranks_ && goal_ < Goal::kServe && (spans_.span() & Spans::kLast) == 0; ++peer)
      slots_.post_call(peer, spans_.span());
    // A service is the span before the last, which no call reaches.
    const uint64_t votes[] = {0, spans_.span(), last - 2, last, Spans::kDone};
    spans_.vote(votes[static_cast<int>(goal_)]);
    cast_ = true;
    return;
  }
  // Any span but the first since the last `serve` follows some rank's call.
  had_work_ |= (spans_.span() & Spans::kLast) > 0;
  for (int peer = 0; peer < ranks_ && goal_ == Goal::kServe; ++peer)
    had_work_ |= slots_.has_called_since(peer, spans_.span() & ~Spans::kLast);
  spans_.advance();
  if (spans_.voted()) return;
  cast_ = false;
  goal_ = std::exchange(next_goal_, Goal::kNone);
}

// Ends a span in step, and goes on until this rank owes no vote.
void Engine::pursue(const Visit& visit) {
  or_leave([&] {
    const auto owes = [&] { return is_in_step() || goal_ != Goal::kNone; };
    const auto pending = [&] {
      spans_.notice_losses();
      return blocker();
    };
    while (owes()) {
      await(visit, pending, is_in_step() ? "end its calls in step" : "finish its call or to serve",
            std::max(goal_, next_goal_) >= Goal::kService ? Waiting::kForWork : Waiting::kForAnswer);
      if (owes() && pending() == Grid::kNobody) step();
    }
  });
}

}  // namespace fng
