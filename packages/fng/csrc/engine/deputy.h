// A thread that answers for a caller who is blocked in the middle of a serving call. That may be in a collective of
// torch's, which a peer reaches only once its request is answered.
#pragma once

#include <semaphore.h>

#include <atomic>
#include <chrono>
#include <ctime>
#include <functional>
#include <mutex>
#include <thread>

namespace fng {

class Deputy {
 public:
  // Whoever has it may answer. A caller takes it for as long as it is inside the engine.
  using Seat = std::unique_lock<std::recursive_mutex>;

  // `answer` gets the turn of the call, and returns whether it found work.
  explicit Deputy(std::function<bool(uint64_t)> answer);
  Deputy(const Deputy&) = delete;
  ~Deputy() { stop(); }

  static bool is_this_thread();
  Seat take_seat();
  // From now on it watches the calling thread.
  void watch(uint64_t turn);
  // Both return once it answers no more.
  void dismiss(uint64_t turn);
  void stop();

 private:
  using Nanoseconds = std::chrono::nanoseconds;

  void run();
  bool nap(Nanoseconds length);

  const std::function<bool(uint64_t)> answer_;
  const int process_;
  std::recursive_mutex seat_;
  uint64_t seatings_ = 0;
  clockid_t callers_clock_{};
  std::atomic<uint64_t> turn_ = 0;

  std::mutex thread_mutex_;
  std::thread thread_;
  bool stopped_ = false;
  sem_t quit_;  // a forked child could not destroy a condition variable that has a waiter
};

}  // namespace fng
