// Engines and matrices as the front ends describe them.
#pragma once

#include <algorithm>
#include <tuple>

#include "layer.h"
#include "paths.h"

namespace pim {

using EngineArgs = std::tuple<std::string, std::string, int>;
using PackingArgs = std::tuple<std::vector<std::tuple<std::string, int64_t, int64_t>>, bool>;
using BanksArgs = std::tuple<std::vector<uintptr_t>, int64_t, int64_t, bool, std::string, uintptr_t, PackingArgs>;

template <class T = void>
T* at(uintptr_t address) {
  return reinterpret_cast<T*>(address);
}

inline Engine unpack(const EngineArgs& args) {
  const auto& [path, dtype, threads] = args;
  return {kernels_for(path, dtype), std::max(threads, 1)};
}

// The result points to the addresses in `args`.
inline Banks unpack(const EngineArgs& engine, const BanksArgs& args) {
  const auto& [addresses, outputs, inputs, transposed, dtype, bias, packed] = args;
  const std::string& path = std::get<0>(engine);
  Packing packing{.interleaved = std::get<1>(packed)};
  for (const auto& [format, bytes, detail] : std::get<0>(packed)) {
    const int64_t depth = transposed ? outputs : inputs;
    packing.parts[packing.count++] = {format_for(path, std::get<1>(engine), format, depth, detail), packing.line_bytes,
                                      detail};
    packing.line_bytes += bytes;
  }
  Format &first = packing.parts[0].format, &second = packing.parts[1].format;
  if (first.shared_pack && second.shared_pack && first.method.pack != second.method.pack)
    first.method.pack = second.method.pack = first.shared_pack;
  const std::string& stored = packing.count ? std::get<1>(engine) : dtype;
  return {addresses, outputs, inputs, transposed, kernels_for(path, stored), at(bias), packing};
}

}  // namespace pim
