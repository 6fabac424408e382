#include "paths.h"

#include <stdexcept>

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace pim {

// Each is cpu/kernels.cpp, compiled with other flags.
const Kernels& portable(DType);
const Kernels& avx2(DType);
const Kernels& avx512(DType);
const Kernels& avx512_bf16(DType);
const Kernels& amx_bf16(DType);

// And each of these cpu/packed.cpp.
using Formats = Format(const char* name, DType, int64_t depth, int64_t detail);
Formats portable_formats, avx2_formats, avx512_formats, avx512_vnni_formats;

namespace {

struct Path {
  std::string_view name;
  const Kernels& (*kernels)(DType);
  Formats* formats;
};

#if defined(__x86_64__)
// Linux lets a process use the tiles only once it has asked.
bool enable_amx() {
  constexpr unsigned kBf16AndTiles = 1 << 22 | 1 << 24;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx & kBf16AndTiles) == kBf16AndTiles &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

std::vector<Path> detect() {
  std::vector<Path> found;
#if defined(__x86_64__)
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool has_vnni = has_avx512 && __builtin_cpu_supports("avx512vnni");
  const bool has_bf16 = has_vnni && __builtin_cpu_supports("avx512bf16");
  if (has_bf16 && enable_amx()) found.push_back({"amx_bf16", amx_bf16, avx512_vnni_formats});
  if (has_bf16) found.push_back({"avx512_bf16", avx512_bf16, avx512_vnni_formats});
  if (has_vnni) found.push_back({"avx512_vnni", avx512, avx512_vnni_formats});
  if (has_avx512) found.push_back({"avx512", avx512, avx512_formats});
  if (has_avx2) found.push_back({"avx2", avx2, avx2_formats});
#endif
  found.push_back({"portable", portable, portable_formats});
  return found;
}

const std::vector<Path>& paths() {
  static const std::vector<Path> found = detect();
  return found;
}

DType parse(std::string_view dtype) {
  if (dtype == "float32") return DType::kFloat32;
  if (dtype == "bfloat16") return DType::kBFloat16;
  if (dtype == "float16") return DType::kFloat16;
  throw std::invalid_argument("There is no kernel for " + std::string(dtype) + ". Use float32, bfloat16 or float16.");
}

const Path& path_named(std::string_view name) {
  for (const Path& path : paths())
    if (name.empty() || name == path.name) return path;
  std::string known;
  for (const Path& path : paths()) known += (known.empty() ? "" : ", ") + std::string(path.name);
  throw std::invalid_argument("This CPU cannot run the path '" + std::string(name) + "'. Use one of: " + known + ".");
}

}  // namespace

std::vector<std::string> path_names() {
  std::vector<std::string> names;
  for (const Path& path : paths()) names.emplace_back(path.name);
  return names;
}

const Kernels& kernels_for(std::string_view name, std::string_view dtype) {
  return path_named(name).kernels(parse(dtype));
}

Format format_for(std::string_view name, std::string_view dtype, const std::string& format, int64_t depth,
                  int64_t detail) {
  const Format found = path_named(name).formats(format.c_str(), parse(dtype), depth, detail);
  if (!found.expand) throw std::invalid_argument("There is no kernel for " + format + ". Reinstall pim-moe-core.");
  return found;
}

}  // namespace pim
