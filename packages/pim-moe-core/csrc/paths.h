// The choice of instruction set, made at run time.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "kernels.h"

namespace pim {

// The paths that this CPU can run, fastest first.
std::vector<std::string> path_names();

// An empty `path` means the fastest.
const Kernels& kernels_for(std::string_view path, std::string_view dtype);

// A packed format on that path, for rows of `dtype` and of `depth` weights.
Format format_for(std::string_view name, std::string_view dtype, const std::string& format, int64_t depth,
                  int64_t detail);

}  // namespace pim
