#include "deputy.h"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

namespace fng {
namespace {

using namespace std::chrono_literals;

constexpr std::chrono::nanoseconds kLongestNap = 50ms, kShortestNap = 200us;
thread_local bool is_deputy = false;

std::chrono::nanoseconds time_of(clockid_t clock) {
  timespec time{};
  clock_gettime(clock, &time);
  return time.tv_sec * 1s + time.tv_nsec * 1ns;
}

}  // namespace

Deputy::Deputy(std::function<bool(uint64_t)> answer) : answer_(std::move(answer)), process_(getpid()) {
  sem_init(&quit_, 0, 0);
}

bool Deputy::is_this_thread() { return is_deputy; }

Deputy::Seat Deputy::take_seat() {
  Seat seat(seat_);
  ++seatings_;
  return seat;
}

void Deputy::watch(uint64_t turn) {
  if (const std::lock_guard lock(thread_mutex_); !thread_.joinable() && !stopped_) {
    thread_ = std::thread([this] { run(); });
    pthread_setname_np(thread_.native_handle(), "fng-deputy");
  }
  const Seat seat = take_seat();
  pthread_getcpuclockid(pthread_self(), &callers_clock_);
  turn_ = turn;
}

void Deputy::dismiss(uint64_t turn) {
  if (turn_ != turn) return;
  const Seat seat = take_seat();
  turn_ = 0;
}

void Deputy::stop() {
  if (getpid() != process_) return void(new std::thread(std::move(thread_)));  // a forked child does not have it
  const std::lock_guard lock(thread_mutex_);
  stopped_ = true;
  sem_post(&quit_);
  if (thread_.joinable()) thread_.get_id() == std::this_thread::get_id() ? thread_.detach() : thread_.join();
}

// Returns whether to go on.
bool Deputy::nap(Nanoseconds length) {
  const Nanoseconds end = time_of(CLOCK_REALTIME) + length;
  const timespec deadline{end / 1s, (end % 1s).count()};
  return sem_timedwait(&quit_, &deadline) != 0;
}

// It leaves the work to a caller that computes, because each of them would use all cores.
void Deputy::run() {
  is_deputy = true;
  uint64_t seen = 0;
  Nanoseconds used{};
  for (Nanoseconds length = kLongestNap; nap(length);) {
    const Seat seat(seat_, std::try_to_lock);
    const bool stayed_away = seat && turn_ && std::exchange(seen, seatings_) == seatings_;
    const Nanoseconds before = seat && turn_ ? std::exchange(used, time_of(callers_clock_)) : used;
    const bool acts = stayed_away && used - before < length / 20;
    length = !acts ? kLongestNap : answer_(turn_) ? kShortestNap : std::min(2 * length, kLongestNap);
  }
}

}  // namespace fng
