#include "network.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <thread>

#include "../errors.h"

namespace fng {
namespace {

constexpr uint64_t kLeastRing = 128 << 10, kMostRing = 4 << 20, kPage = 4096;
constexpr Seconds kPatienceAtExit{2};

// About one of the two regions that a peer has in the heap.
uint64_t ring_bytes(uint64_t heap_bytes, int peers) {
  return std::clamp(heap_bytes / (2 * std::max(peers, 1)) / kPage * kPage, kLeastRing, kMostRing);
}

struct Roll {
  std::mutex mutex;
  std::vector<std::weak_ptr<Network>> networks;
};

// Never destroyed, since it is used while the process ends.
Roll& roll() {
  static auto* one = new Roll;
  return *one;
}

}  // namespace

uint64_t Network::staging_bytes(uint64_t heap_bytes, int peers) {
  return std::max(peers, 1) * ring_bytes(heap_bytes, peers);
}

Network::Network(std::shared_ptr<Heap> heap, const std::vector<int>& peers)
    : heap_(std::move(heap)), ring_bytes_(ring_bytes(heap_->size(), peers.size())), process_(getpid()) {
  const uint64_t bytes = staging_bytes(heap_->size(), peers.size());
  void* base = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (base == MAP_FAILED)
    throw Error(Fault::kSetupError, "Cannot map " + std::to_string(bytes) + " bytes to send from: " +
                                        std::strerror(errno) + ". Raise ulimit -v, or lower heap_bytes.");
  // After a fork, a write would move this process's pages away from under the card.
  madvise(base, bytes, MADV_DONTFORK);
  staging_ = {static_cast<std::byte*>(base), bytes};
}

Network::~Network() { munmap(staging_.data(), staging_.size()); }

void Network::enrol() {
  const std::lock_guard lock(roll().mutex);
  std::erase_if(roll().networks, [](const auto& each) { return each.expired(); });
  roll().networks.push_back(weak_from_this());
}

void Network::halt_all() {
  std::vector<std::shared_ptr<Network>> networks;
  {
    const std::lock_guard lock(roll().mutex);
    for (const auto& each : roll().networks)
      if (const auto network = each.lock(); network && network->process_ == getpid()) networks.push_back(network);
  }
  const auto start = Clock::now();
  for (const auto& network : networks)
    for (const auto& [peer, link] : network->links_)
      while (!link->delivered() && !link->failure() && Clock::now() - start < kPatienceAtExit)
        std::this_thread::sleep_for(nap_after(Clock::now() - start));
  for (const auto& network : networks) {
    for (const auto& [peer, link] : network->links_) link->cut();
    const std::lock_guard lock(network->mutex_);
    network->halted_ = true;
  }
}

Seconds nap_after(Seconds quiet) {
  const Seconds longest = std::clamp(quiet / 256, Seconds(2e-3), Seconds(10e-3));
  return std::clamp(quiet / 16, Seconds(20e-6), longest);
}

Library::Library(const std::string& path) : path_(path), handle_(dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL)) {
  if (!handle_) throw Error(Fault::kSetupError, std::string(dlerror()) + ".");
}

void* Library::symbol(const std::string& name) const {
  void* found = dlsym(handle_, name.c_str());
  if (!found) throw Error(Fault::kSetupError, path_ + " has no function " + name + ".");
  return found;
}

}  // namespace fng
