// Who is still in the job: heartbeats, lost masks and farewells.
#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "../errors.h"
#include "../transports/transport.h"

namespace fng {

constexpr int kMostRanks = 1024;

using Links = std::vector<std::shared_ptr<Link>>;

struct Patience {
  Seconds peer_timeout, step_timeout;
  // Whether the others go on without a lost rank. If not, all raise the same error and send nothing more.
  bool survive;
};

class Liveness {
 public:
  static uint64_t bytes_for(int ranks) { return ranks * sizeof(Slot); }

  // Uses the end of every heap, and starts the heartbeat thread.
  Liveness(Heap& heap, const Links& links, int rank, const Patience& patience, const std::vector<int>& absent);
  ~Liveness();

  bool survives() const { return survive_; }
  // On all ranks, after a commit. A loss that one sees before it has switched still ends the job for all.
  void start_surviving() { survive_ = true; }

  // Whether `check` has anything to do. Cheap enough for a spinning wait, as are the next three.
  bool troubled() const;
  bool ended() const { return ended_.load(std::memory_order_acquire); }
  int losses() const { return losses_.load(std::memory_order_acquire); }
  bool is_lost(int rank) const { return lost_[rank / 64].load(std::memory_order_acquire) >> rank % 64 & 1; }
  // Adopts the peers' masks, and throws if the job has ended for this rank.
  void check();
  std::vector<int> lost();
  // Whether this side is a strict majority of the ranks that are not proven dead. No two sides of a cut can be.
  bool has_majority() const;
  // For calls in step that change nothing, such as those that connect GPUs.
  void waive_majority(bool waived) { majority_waived_ = waived; }
  // Counts a peer as lost, and tells all.
  void expel(int peer, const std::string& reason);
  // As a broken cable would, which also hides whether the process behind it has exited.
  void cut(int peer);
  // Names the lost ranks, and says why they are.
  Error loss();

  // Whether `peer` has finished in good order. Its silence is then no loss.
  bool closed(int peer) const { return heap_.load(slot(peer) + offsetof(Slot, closed)) != 0; }
  void close();
  // Where `source` keeps a word for the layers above in each heap. It outlasts its rank.
  uint64_t mark(int source) const { return slot(source) + offsetof(Slot, mark); }
  // Names this rank in its own mask, so that no peer waits for it.
  void leave(Fault fault, const std::string& reason, bool ends_job = false);
  // For when the survivors cannot go on. All raise, and name the ranks that were lost.
  [[noreturn]] void end_job(const std::string& why);

 private:
  // What one source writes into each heap.
  struct alignas(kLine) Slot {
    uint64_t beat;
    uint64_t closed;
    uint64_t mark;
    uint64_t ends_job;  // what the mask means for the others
    alignas(kLine) uint64_t mask[kMostRanks / 64];
    Note note;  // why, put before the mask
  };

  uint64_t slot(int source) const { return base_ + source * sizeof(Slot); }
  uint64_t mask_word(int source, int word) const { return slot(source) + offsetof(Slot, mask) + 8 * word; }
  bool ends_job(int source) const { return heap_.load(slot(source) + offsetof(Slot, ends_job)) != 0; }
  bool has_news(int source) const;
  void beat();
  std::vector<int> named_by(int source) const;
  Note note_of(int source) const;
  // These need the mutex.
  void adopt();
  void lose(const std::vector<int>& ranks, const std::string& reason);
  void publish(const Error& error, bool ends_job);
  void tell(int peer);
  void end(const Error& error);

  Heap& heap_;
  const Links& links_;
  const int rank_, ranks_, words_;
  const uint64_t base_;
  const Seconds peer_timeout_;
  std::atomic<bool> survive_, majority_waived_ = false;

  std::mutex mutex_;
  std::condition_variable on_end_;
  std::optional<Error> error_;
  std::atomic<bool> ended_ = false;
  std::atomic<uint64_t> lost_[kMostRanks / 64]{};
  std::atomic<bool> cut_[kMostRanks]{};
  std::atomic<int> losses_ = 0;
  std::string reasons_;
  // What this rank has published, and whom a full link has kept from hearing it.
  Slot told_{};
  std::vector<char> untold_;
  std::thread thread_;
};

}  // namespace fng
