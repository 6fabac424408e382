#include "shm.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <climits>

#include "../errors.h"
#include "../rows.h"
#include "process.h"

namespace fng {
namespace {

// Waking from sleep costs tens of microseconds, and ranks in step wait about this long for each other.
constexpr Seconds kSpin{1e-3};

struct Doorbell {
  std::atomic<uint32_t> rings;
  std::atomic<uint32_t> sleepers;
};

class Mapping {
 public:
  explicit Mapping(int fd) {
    struct stat status;
    if (fstat(fd, &status) == 0) {
      bytes_ = status.st_size;
      base_ = mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    }
    if (base_ == MAP_FAILED)
      throw Error(Fault::kSetupError, "Cannot map a heap of " + std::to_string(bytes_) + " bytes: " +
                                          std::strerror(errno) + ". Raise ulimit -v, or lower heap_bytes.");
    // A forked worker must not keep the job's memory alive.
    madvise(base_, bytes_, MADV_DONTFORK);
  }
  Mapping(const Mapping&) = delete;
  ~Mapping() {
    if (getpid() == owner_) munmap(base_, bytes_);
  }

  uint64_t size() const { return bytes_ - kShmPrefix; }
  std::byte* at(uint64_t offset) const { return static_cast<std::byte*>(base_) + kShmPrefix + offset; }
  std::atomic_ref<uint64_t> word(uint64_t offset) const {
    return std::atomic_ref(*reinterpret_cast<uint64_t*>(at(offset)));
  }
  Doorbell& bell() const { return *static_cast<Doorbell*>(base_); }

  void replace_with_scratch() const {
    mmap(base_, bytes_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0);
  }

  void ring() const {
    // Pairs with the fence in wait: the sleeper sees what was stored before this, or this sees the sleeper.
    std::atomic_thread_fence(std::memory_order_seq_cst);
    if (bell().sleepers.load(std::memory_order_relaxed) == 0) return;
    bell().rings.fetch_add(1);
    syscall(SYS_futex, &bell().rings, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  }

 private:
  void* base_ = MAP_FAILED;
  uint64_t bytes_ = 0;
  const pid_t owner_ = getpid();
};

class ShmHeap final : public Heap {
 public:
  explicit ShmHeap(int fd) : mapping_(fd) {}

  uint64_t size() const override { return mapping_.size(); }
  const std::byte* data() const override { return mapping_.at(0); }
  uint64_t load(uint64_t offset) const override { return mapping_.word(offset).load(std::memory_order_acquire); }
  void wake() override { mapping_.ring(); }

  void wait(const std::function<bool()>& ready, Seconds limit, bool spin) override {
    const auto start = Clock::now();
    // Yielding lets the awaited rank run when there are more ranks than cores.
    for (; spin && Clock::now() - start < kSpin; sched_yield())
      if (ready()) return;

    Doorbell& bell = mapping_.bell();
    bell.sleepers.fetch_add(1);
    for (;;) {
      const uint32_t rings = bell.rings.load();
      std::atomic_thread_fence(std::memory_order_seq_cst);
      const int64_t left = Seconds(limit - (Clock::now() - start)).count() * 1e9;
      if (ready() || left <= 0) break;
      const timespec nap{left / 1'000'000'000, left % 1'000'000'000};
      syscall(SYS_futex, &bell.rings, FUTEX_WAIT, rings, &nap, nullptr, 0);
    }
    bell.sleepers.fetch_sub(1);
  }

 private:
  Mapping mapping_;
};

class ShmLink final : public Link {
 public:
  ShmLink(int fd, int pid) : mapping_(fd), process_(pid) {}

  uint64_t put(uint64_t offset, const void* from, uint64_t bytes, Urgency) override {
    if (bytes > 0) std::memcpy(mapping_.at(offset), from, bytes);
    return bytes;
  }

  size_t put_rows(uint64_t offset, const void* from, uint64_t row_bytes, std::span<const int64_t> rows) override {
    gather_rows(mapping_.at(offset), from, row_bytes, rows);
    return rows.size();
  }

  bool signal(uint64_t offset, uint64_t value, Urgency urgency) override {
    // Publishes the puts above to the peer's Heap::load.
    mapping_.word(offset).store(value, std::memory_order_release);
    if (urgency != Urgency::kBeat) mapping_.ring();
    return true;
  }

  bool delivered() override { return true; }
  void cut() override { mapping_.replace_with_scratch(); }

  std::optional<std::string> failure() override {
    if (exited()) return "its process ended";
    return std::nullopt;
  }

  bool exited() override { return process_.ended(); }

 private:
  Mapping mapping_;
  const Process process_;
};

}  // namespace

std::shared_ptr<Heap> shm_heap(int fd) { return std::make_shared<ShmHeap>(fd); }
std::shared_ptr<Link> shm_link(int fd, int pid) { return std::make_shared<ShmLink>(fd, pid); }

}  // namespace fng
