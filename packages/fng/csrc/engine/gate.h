// Who may use an exchange: one thread at a time, or during a service any number of guests.
#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>

namespace fng {

class Gate {
 public:
  enum class Pass { kAlone, kGuest };

  // `interrupt` runs between naps, and throws to end the wait.
  template <class Interrupt>
  Pass enter(Interrupt interrupt) {
    std::unique_lock lock(mutex_);
    while (!changed_.wait_for(lock, std::chrono::milliseconds(50), [&] { return state_ == kOpen || take(); })) {
      lock.unlock();
      interrupt();
      lock.lock();
    }
    if (state_ != kOpen) return Pass::kAlone;
    ++guests_;
    return Pass::kGuest;
  }

  bool try_alone() {
    const std::lock_guard lock(mutex_);
    return take();
  }

  // Returns whether that was the last guest of a service that is ending.
  bool leave(Pass pass) {
    const std::lock_guard lock(mutex_);
    if (--(pass == Pass::kAlone ? depth_ : guests_) == 0) changed_.notify_all();
    return state_ == kEnding && guests_ == 0;
  }

  // The thread that is alone hands the exchange to a service.
  void open() { move(kShut, kOpen); }
  // No further guest enters.
  void end() { move(kOpen, kEnding); }
  // The service hands the exchange back.
  void shut() { move(kEnding, kShut); }

  bool has_ended() const {
    const std::lock_guard lock(mutex_);
    return state_ == kEnding && guests_ == 0;
  }

 private:
  enum State { kShut, kOpen, kEnding };

  bool take() {
    if (state_ != kShut || (depth_ && owner_ != std::this_thread::get_id())) return false;
    owner_ = std::this_thread::get_id();
    ++depth_;
    return true;
  }

  void move(State from, State to) {
    const std::lock_guard lock(mutex_);
    if (state_ == from) state_ = to;
    changed_.notify_all();
  }

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  State state_ = kShut;
  std::thread::id owner_;
  int depth_ = 0, guests_ = 0;
};

}  // namespace fng
