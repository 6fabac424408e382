// The NIXL transport: writes over TCP, for hosts with no RDMA card.
#pragma once

#include "network.h"

namespace fng {

// `library` is the path of libnixl_capi.so, and `name` is this rank's alone.
std::shared_ptr<Network> open_nixl(std::shared_ptr<Heap> heap, const std::vector<int>& peers,
                                   const std::string& library, const std::string& name);

}  // namespace fng
