#include "rows.h"

#include <algorithm>
#include <bit>
#include <cstring>

#if defined(__x86_64__)
#define FNG_BEST_VECTORS __attribute__((target_clones("avx2", "default")))
#else
#define FNG_BEST_VECTORS
#endif

namespace fng {
namespace {

using std::bit_cast;

// The conversions have no branch, so that the compiler makes vectors of the loops around them.
struct Float32 {
  using Element = float;
  static float widen(float value) { return value; }
  static float narrow(float value) { return value; }
};

struct BFloat16 {
  using Element = uint16_t;
  static float widen(uint32_t half) { return bit_cast<float>(half << 16); }
  // A NaN here came from bf16 or from inf - inf, so its low bits are clear and cannot carry.
  static uint16_t narrow(float value) {
    const uint32_t bits = bit_cast<uint32_t>(value);
    return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  }
};

struct Float16 {
  using Element = uint16_t;
  static float widen(uint32_t half) {
    const int32_t size = half & 0x7FFF;
    const uint32_t tiny = bit_cast<uint32_t>(size * 0x1p-24f);
    const uint32_t other = (size << 13) + (size < 0x7C00 ? 112 << 23 : 224 << 23);
    return bit_cast<float>((size < 0x400 ? tiny : other) | (half & 0x8000) << 16);
  }
  static uint16_t narrow(float value) {
    const uint32_t bits = bit_cast<uint32_t>(value);
    const int32_t size = bits & 0x7FFFFFFF;
    // Adding 0.5 makes the hardware round at fp16's smallest step.
    const uint32_t tiny = bit_cast<uint32_t>(bit_cast<float>(size) + 0.5f) - 0x3F000000;
    const uint32_t normal = (size - (112u << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
    const uint32_t special = size > 0x7F800000 ? 0x7E00 : 0x7C00;
    return (size < 113 << 23 ? tiny : size < 143 << 23 ? normal : special) | (bits >> 16 & 0x8000);
  }
};

constexpr int64_t kRun = 512;

template <class F>
inline __attribute__((always_inline)) void sum(std::byte* to, std::span<const std::byte* const> parts, int64_t width) {
  using Element = typename F::Element;
  for (int64_t at = 0; at < width; at += kRun) {
    const int64_t count = std::min(kRun, width - at);
    const auto run = [&](size_t part) { return reinterpret_cast<const Element*>(parts[part]) + at; };
    const Element *first = run(0), *last = run(parts.size() - 1);
    Element* out = reinterpret_cast<Element*>(to) + at;
    float sums[kRun];
    for (int64_t i = 0; i < count; ++i) sums[i] = F::widen(first[i]);
    for (size_t part = 1; part + 1 < parts.size(); ++part) {
      const Element* middle = run(part);
      for (int64_t i = 0; i < count; ++i) sums[i] += F::widen(middle[i]);
    }
    for (int64_t i = 0; i < count; ++i) out[i] = F::narrow(sums[i] + F::widen(last[i]));
  }
}

FNG_BEST_VECTORS void sum_several(std::byte* to, std::span<const std::byte* const> parts, int64_t width, DType dtype) {
  if (dtype == DType::kFloat32) return sum<Float32>(to, parts, width);
  if (dtype == DType::kBFloat16) return sum<BFloat16>(to, parts, width);
  sum<Float16>(to, parts, width);
}

template <class F>
inline __attribute__((always_inline)) void scaled(std::byte* to, std::span<const std::byte* const> parts, int64_t width,
                                                  float scale) {
  using Element = typename F::Element;
  for (int64_t at = 0; at < width; at += kRun) {
    const int64_t count = std::min(kRun, width - at);
    float sums[kRun] = {};
    for (const std::byte* part : parts)
      for (int64_t i = 0; i < count; ++i) sums[i] += scale * F::widen(reinterpret_cast<const Element*>(part)[at + i]);
    for (int64_t i = 0; i < count; ++i) reinterpret_cast<Element*>(to)[at + i] = F::narrow(sums[i]);
  }
}

FNG_BEST_VECTORS void scaled_any(std::byte* to, std::span<const std::byte* const> parts, int64_t width, DType dtype,
                                 float scale) {
  if (dtype == DType::kFloat32) return scaled<Float32>(to, parts, width, scale);
  if (dtype == DType::kBFloat16) return scaled<BFloat16>(to, parts, width, scale);
  scaled<Float16>(to, parts, width, scale);
}

}  // namespace

void sum_scaled(std::byte* to, std::span<const std::byte* const> parts, int64_t width, DType dtype, float scale) {
  scaled_any(to, parts, width, dtype, scale);
}

void gather_rows(std::byte* to, const void* from, uint64_t row_bytes, std::span<const int64_t> rows) {
  for (size_t first = 0, end; first < rows.size(); first = end) {
    // Neighbours go as one copy.
    for (end = first + 1; end < rows.size() && rows[end] == rows[end - 1] + 1;) ++end;
    std::memcpy(to + first * row_bytes, static_cast<const std::byte*>(from) + rows[first] * row_bytes,
                (end - first) * row_bytes);
  }
}

void widen(std::span<float> to, const std::byte* from, DType dtype) {
  if (dtype == DType::kFloat32) return void(std::memcpy(to.data(), from, to.size_bytes()));
  const auto* half = reinterpret_cast<const uint16_t*>(from);
  for (float& value : to) value = dtype == DType::kBFloat16 ? BFloat16::widen(*half++) : Float16::widen(*half++);
}

void sum_rows(std::byte* to, std::span<const std::byte* const> parts, int64_t width, DType dtype) {
  if (parts.empty())
    std::memset(to, 0, width * bytes_of(dtype));
  else if (parts.size() == 1)
    std::memcpy(to, parts[0], width * bytes_of(dtype));
  else
    sum_several(to, parts, width, dtype);
}

}  // namespace fng
