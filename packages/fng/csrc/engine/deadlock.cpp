// Notices two ranks that wait for each other in different engines. A wait for work has no deadline to end that.
#include "engine.h"

namespace fng {
namespace {

constexpr int kLooksPerTimeout = 8;

// What this thread's wait for work saw when it last looked.
struct Watch {
  Clock::time_point looked;
  int peer = Grid::kNobody, looks = 0;
  uint64_t progress = 0, absence = 0;
};
thread_local Watch watch;

}  // namespace

void Engine::begin_wait() { watch = {.looked = Clock::now()}; }

bool Engine::is_look_due() const { return Clock::now() - watch.looked > grid_.step_timeout() / kLooksPerTimeout; }

void Engine::break_deadlock(int peer) {
  if (!is_look_due()) return;
  const Absence absence = slots_.absence(peer);
  const Watch before = std::exchange(watch, {Clock::now(), peer, 0, slots_.progress_of_all(), absence.time});
  if (peer == before.peer && watch.progress == before.progress) watch.looks = before.looks + 1;
  if (watch.looks < kLooksPerTimeout) return;

  for (const auto& other : all()) {
    if (other.get() == this || other->rank_ != rank_ || other->stopped_ || other->liveness_.ended()) continue;
    const bool keeps = other->keeper_ == this_thread();
    // Only one that is repeated counts, since nobody takes it back.
    if (keeps && absence.time != before.absence && absence.waits_in == other->id_ + rank_)
      or_leave([&] {
        throw Error(Fault::kStepTimeout,
                    rank_name(rank_) + " waits for rank " + std::to_string(peer) +
                        " in one model or fabric, while that rank waits in another. Serve and close them in the same "
                        "order on every rank, or serve and close each on a thread of its own.");
      });
    if (keeps || !other->claimed_)
      other->post_absence({id_ + peer, static_cast<uint64_t>(watch.looked.time_since_epoch().count())});
  }
}

void Engine::post_absence(const Absence& absence) try {
  for (int peer = 0; peer < ranks_; ++peer)
    if (peer != rank_ && !liveness_.is_lost(peer)) slots_.post_absence(peer, absence);
} catch (const Error&) {
  // It is no matter for the wait in another engine, and this one's next call meets the cause itself.
}

}  // namespace fng
