// The shared-memory transport, over a memory file that Python has made or opened.
#pragma once

#include <memory>

#include "transport.h"

namespace fng {

// The file holds this many bytes before the heap, for the doorbell that sleepers wait on.
constexpr uint64_t kShmPrefix = 4096;

// Neither keeps `fd`.
std::shared_ptr<Heap> shm_heap(int fd);
std::shared_ptr<Link> shm_link(int fd, int pid);

}  // namespace fng
