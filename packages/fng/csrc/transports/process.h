// Whether another process of this host has ended.
#pragma once

#include <fcntl.h>
#include <poll.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <filesystem>
#include <string>

namespace fng {

class Process {
 public:
  // Before Linux 5.3 there is no pidfd, and only the heartbeat shows an exit.
  explicit Process(int pid) : pidfd_(syscall(SYS_pidfd_open, pid, 0)), stat_(open_stat(pid)) {}
  Process(const Process&) = delete;
  ~Process() {
    for (const int fd : {pidfd_, stat_})
      if (fd >= 0) close(fd);
  }

  bool ended() const {
    pollfd process{pidfd_, POLLIN, 0};
    return poll(&process, 1, 0) > 0 || killed();
  }

 private:
  static int open_stat(int pid) {
    // The /proc of another PID namespace would show a stranger under this number.
    std::error_code missing;
    if (std::filesystem::read_symlink("/proc/self", missing) != std::to_string(getpid())) return -1;
    return open(("/proc/" + std::to_string(pid) + "/stat").c_str(), O_RDONLY | O_CLOEXEC);
  }

  // A pidfd fires only once the memory is freed and any core is dumped, which takes 150 ms for each GiB.
  // The kernel sets this flag before both, and the process runs none of its own code after it.
  bool killed() const {
    constexpr unsigned kSignaled = 0x400;  // PF_SIGNALED
    char text[256] = {};
    if (pread(stat_, text, sizeof text - 1, 0) <= 0) return false;
    const char* after_name = std::strrchr(text, ')');
    unsigned flags = 0;
    return after_name && std::sscanf(after_name, ") %*c %*d %*d %*d %*d %*d %u", &flags) == 1 && flags & kSignaled;
  }

  const int pidfd_, stat_;
};

}  // namespace fng
