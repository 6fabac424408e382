// The loops that touch every byte of an exchange.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace fng {

enum class DType : uint8_t { kFloat32, kBFloat16, kFloat16 };

constexpr int64_t bytes_of(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }

// Copies the chosen rows of `from` to `to`, one after another.
void gather_rows(std::byte* to, const void* from, uint64_t row_bytes, std::span<const int64_t> rows);

void widen(std::span<float> to, const std::byte* from, DType dtype);

// Adds `parts` in fp32, in their order, and rounds once. No parts give zeros.
void sum_rows(std::byte* to, std::span<const std::byte* const> parts, int64_t width, DType dtype);

// The same with each part scaled first, so that a mean cannot overflow. `to` may be one of the parts.
void sum_scaled(std::byte* to, std::span<const std::byte* const> parts, int64_t width, DType dtype, float scale);

}  // namespace fng
