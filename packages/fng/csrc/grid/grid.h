// One rank's view of the job: its heap, a link to every rank, and waits that a loss ends.
#pragma once

#include <string_view>

#include "../transports/network.h"
#include "liveness.h"

namespace fng {

// A global address holds a rank above this many bits of offset.
constexpr int kOffsetBits = 48;

// Only the wait for an answer has a deadline. A peer may take any time to bring work.
// A service is idle, and has no peer to name.
enum class Waiting { kForAnswer, kForWork, kIdle };

using Networks = std::vector<std::shared_ptr<Network>>;

// With shared_from_this here and on the transport, the bindings pass on pointers that hold no Python object.
// So any thread may drop the last one, also while the interpreter ends.
class Grid : public std::enable_shared_from_this<Grid> {
 public:
  // `links[rank]` leads to this rank's own heap, and a rank that is absent has none.
  // `interrupt` runs between sleeps, and throws to end a wait.
  Grid(std::shared_ptr<Heap> heap, Links links, Networks networks, int rank, const Patience& patience,
       std::function<void()> interrupt, std::function<void(const std::string&)> warn);
  ~Grid();

  int rank() const { return rank_; }
  int ranks() const { return links_.size(); }
  // The ranks that were lost before this grid was made.
  const std::vector<int>& absent() const { return absent_; }
  const Heap& heap() const { return *heap_; }
  Seconds step_timeout() const { return step_timeout_; }
  bool survives() const { return liveness_->survives(); }
  Liveness& liveness() { return *liveness_; }
  // Throws unless the range lies in the part of a heap that callers may use.
  void check_range(uint64_t offset, uint64_t bytes) const;

  // A link's methods, but they wait for room. They check neither the range nor the peer.
  void put_at(int peer, uint64_t offset, const void* from, uint64_t bytes);
  void put_rows_at(int peer, uint64_t offset, const void* from, uint64_t row_bytes, std::span<const int64_t> rows);
  void put_device_at(int peer, uint64_t offset, const void* from, uint64_t bytes);
  void signal_at(int peer, uint64_t offset, uint64_t value);
  // Waits until the sources of those puts from a GPU may be overwritten.
  void await_device_puts(int peer);

  void put(uint64_t address, const void* from, uint64_t bytes);
  void put_rows(uint64_t address, const void* from, uint64_t row_bytes, std::span<const int64_t> rows);
  void signal(uint64_t address, uint64_t value);
  // Waits until `source` has set the local signal at `offset` to at least `value`, and returns it.
  uint64_t wait_for_signal(uint64_t offset, uint64_t value, int source);

  // Waits until `pending`, which names a rank that is still awaited and must not throw, gives kNobody.
  // `what` completes "waited for rank 1 to ...".
  static constexpr int kNobody = -1;
  // It returns the time waited, which counts on from `before`. If `restless`, `pending` may change without a signal
  // here.
  Seconds wait(const std::function<int()>& pending, std::string_view what, Waiting waiting = Waiting::kForAnswer,
               Seconds before = {}, bool restless = false);
  Error too_slow(int peer, std::string_view what) const;
  // Makes this rank's waits look again.
  void wake() { heap_->wake(); }
  // Takes in what has arrived over the networks. Returns how long no rows have moved there.
  Seconds progress();
  // Throws if the caller has been interrupted.
  void check_interrupt() const {
    if (!Uninterrupted::depth) interrupt_();
  }
  void warn(const std::string& text) const { warn_(text); }

  // While one exists, this thread's waits look for no interrupt. Their deadlines still hold.
  struct Uninterrupted {
    Uninterrupted() { ++depth; }
    Uninterrupted(const Uninterrupted&) = delete;
    ~Uninterrupted() { --depth; }
    static inline thread_local int depth = 0;
  };

  // Peers see the mark before anything that this rank sends later.
  void set_mark(uint64_t value);
  uint64_t mark_of(int rank) const;

  void cut(int peer) { liveness_->cut(peer); }
  // Both return once the peers have what was sent to them, or have had time to take it.
  void close();
  void leave(const std::string& reason, bool ends_job);

 private:
  int checked_peer(uint64_t address, uint64_t bytes);
  template <class Step>
  void with_room(int peer, Step step);
  void doze(const std::function<bool()>& ready, Seconds waited, bool restless);
  void note_idle(int peer, Seconds waited);
  void drain(bool interruptible);
  void check_rank(uint64_t rank) const;
  void check_signal(uint64_t offset) const;

  const std::shared_ptr<Heap> heap_;
  const std::vector<int> absent_;
  const Links links_;
  const Networks networks_;
  const int rank_;
  const Seconds peer_timeout_, step_timeout_;
  const std::function<void()> interrupt_;
  const std::function<void(const std::string&)> warn_;
  const int process_;
  std::unique_ptr<Liveness> liveness_;
  bool drained_ = false, idle_noted_ = false;
};

}  // namespace fng
