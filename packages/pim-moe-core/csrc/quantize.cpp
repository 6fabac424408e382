#include "quantize.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <stdexcept>

#include "arrays.h"

namespace pim {
namespace {

constexpr int kBlock = 32, kVectors = kBlock / 4;
using Vec = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));
using Block = Vec[kVectors];

float total(Vec sums) { return (sums[0] + sums[1]) + (sums[2] + sums[3]); }
Vec size(Vec values) { return (Vec)((Ints)values & INT32_MAX); }

// The nearest integers within the bounds.
Vec nearest(Vec values, float least, float most) {
  values = values < least ? least : values;
  return ((values > most ? most : values) + 0x1.8p23f) - 0x1.8p23f;
}

float to_bf16(float value) {
  const uint32_t bits = std::bit_cast<uint32_t>(value);
  return std::bit_cast<float>((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000);
}

// The block's peak goes to the longer side of the codes, which a negative scale allows. Putting it a little beyond or
// short of the end often suits the other weights better, so a few such places are tried, each with its best scale.
template <int Width>
void to_integers(const Block& block, float peak, uint8_t* out) {
  constexpr float kEnd = 1 << (Width - 1);
  float scale = 0, best = 0;
  Block codes{};
  if (std::abs(peak) > 0x1p-100f) {
    Block units;
    for (int i = 0; i < kVectors; ++i) units[i] = block[i] * (1 / peak);
    for (int step = Width == 4 ? -3 : -2; step <= (Width == 4 ? 3 : 0); ++step) {
      Vec dot{}, norm{};
      for (const Vec unit : units) {
        const Vec code = nearest(unit * -(kEnd + step * (Width == 4 ? 0.3f : 1.f)), -kEnd, kEnd - 1);
        dot += code * unit, norm += code * code;
      }
      const float fitted = to_bf16(total(dot) / total(norm) * peak), unit_scale = fitted / peak;
      float gain = unit_scale * (2 * total(dot) - unit_scale * total(norm));
      // With 8 bits the differences are below the precision of that formula.
      if (Width == 8) {
        Vec error{};
        for (const Vec unit : units) {
          const Vec miss = nearest(unit * (1 / unit_scale), -kEnd, kEnd - 1) * unit_scale - unit;
          error += miss * miss;
        }
        gain = 1 / (total(error) + 1e-20f);
      }
      if (gain > best) best = gain, scale = fitted;
    }
    for (int i = 0; i < kVectors; ++i) codes[i] = nearest(block[i] * (1 / scale), -kEnd, kEnd - 1);
  }
  const uint16_t bits = std::bit_cast<uint32_t>(scale) >> 16;
  std::memcpy(out, &bits, 2);
  int32_t whole[kBlock];
  for (int i = 0; i < kBlock; ++i) whole[i] = codes[i / 4][i % 4];
  for (int i = 0; i < 4 * Width; ++i) out[2 + i] = Width == 8 ? whole[i] : (whole[i] + 8) | (whole[i + 16] + 8) << 4;
}

// The nearest of 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
Vec nearest_e2m1(Vec sizes) {
  return sizes < 2   ? nearest(sizes * 2, 0, 4) * 0.5f
         : sizes < 4 ? nearest(sizes, 2, 4)
                     : nearest(sizes * 0.5f, 2, 3) * 2;
}

// A peak between 6 and 8 times the scale is cut off, so the next power of two is tried too.
void to_mxfp4(const Block& block, float peak, uint8_t* out) {
  const int first = std::max<int>(std::bit_cast<uint32_t>(std::abs(peak)) >> 23, 4) - 2;
  const auto inverse = [](int exponent) { return std::bit_cast<float>(uint32_t(254 - exponent) << 23); };
  float errors[2];
  for (int step = 0; step < 2; ++step) {
    Vec error{};
    for (const Vec values : block) {
      const Vec sizes = size(values) * inverse(first + step), miss = nearest_e2m1(sizes) - sizes;
      error += miss * miss;
    }
    errors[step] = total(error) * (step ? 4 : 1);
  }
  out[0] = first + (errors[1] < errors[0] && first < 252);
  Ints codes[kVectors];
  for (int i = 0; i < kVectors; ++i) {
    const Vec level = nearest_e2m1(size(block[i]) * inverse(out[0]));
    const Ints code = __builtin_convertvector(level < 2 ? level * 2 : level < 5 ? level + 2 : Vec{} + 7, Ints);
    codes[i] = code | ((block[i] < 0) & (code != 0) & 8);
  }
  for (int i = 0; i < 16; ++i) out[1 + i] = codes[i / 4][i % 4] | codes[4 + i / 4][i % 4] << 4;
}

}  // namespace

void quantize(Engine engine, std::string_view format, const void* matrix, int64_t rows, int64_t depth, uint8_t* out) {
  const auto round = format == "int4" ? to_integers<4> : format == "int8" ? to_integers<8> : to_mxfp4;
  const int64_t bytes = format == "int4" ? 18 : format == "int8" ? 34 : 17, blocks = divide_up(depth, kBlock);
  int32_t overall = 0;
#pragma omp parallel for num_threads(engine.threads) reduction(max : overall)
  for (int64_t row = 0; row < rows; ++row)
    for (int64_t i = 0; i < blocks; ++i) {
      Block block{};
      engine.kernels.widen(reinterpret_cast<float*>(block), element(engine.kernels, matrix, row * depth + i * kBlock),
                           std::min<int64_t>(kBlock, depth - i * kBlock));
      // The sign goes to the last bit, so that integers order the weights by size, and NaN above all.
      uint32_t top = 0;
      for (int j = 0; j < kBlock; ++j)
        top = std::max(top, std::rotl(std::bit_cast<uint32_t>(float(block[j / 4][j % 4])), 1));
      overall = std::max<int32_t>(overall, top >> 24);

      if (top >> 24 != 255) round(block, std::bit_cast<float>(std::rotr(top, 1)), out + (row * blocks + i) * bytes);
    }
  if (overall == 255) throw std::invalid_argument("A weight is infinite or NaN, which no packed format can hold.");
}

}  // namespace pim
