// A NIXL agent with the UCX back end, through NIXL's C interface. One thread at a time may use it.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace fng {

class NixlAgent {
 public:
  struct Piece {
    uintptr_t from, to;
    uint64_t bytes;
  };
  enum class State { kDone, kRunning, kFailed };
  using Handle = std::unique_ptr<void, std::function<void(void*)>>;

  // `library` is the path of libnixl_capi.so. The agent has no thread, and moves only inside these calls.
  NixlAgent(const std::string& library, const std::string& name, const std::vector<std::span<std::byte>>& memory);

  std::string metadata() const;
  // Returns the peer's name.
  std::string meet(const std::string& metadata);

  // Sends `message` once the pieces have landed, within a later call of `state`. Null if it cannot start.
  Handle write(const std::string& peer, std::span<const Piece> pieces, std::string_view message);
  State state(const Handle& transfer);
  bool tell(const std::string& peer, std::string_view message);
  void receive(const std::function<void(const char* peer, std::string_view message)>& take);

 private:
  struct Api;

  const Api& api_;
  Handle agent_, backend_, registered_, inbox_;
};

}  // namespace fng
