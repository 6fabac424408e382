// The packed formats on one instruction set, which the build names in PIM_PATH.
#include "../kernels.h"
#include "expand.h"
#include "fp8_dots.h"
#include "integer.h"
#include "stream.h"

namespace pim {
namespace {

[[maybe_unused]] int tile_stride(int) { return kTileColumns; }

#if defined(__AVX2__)
template <int Room>
auto rounding(DType dtype) {
  return dtype == DType::kFloat16 ? round_rows<Float16, Room> : round_rows<BFloat16, Room>;
}
#endif

template <class F>
Format integers([[maybe_unused]] DType dtype) {
  static_assert(Slab::kDepth / F::kWeights * F::kBytes <= Unpacker::kMostSlabBytes);
  static constexpr Unpacker kFormat{unpack<F>, F::kWeights, F::kBytes, F::kGroup, F::kZero};
  Format format{[](auto... arguments) { expand_integers(kFormat, arguments...); }};
#if defined(__AVX2__)
  // Whoever asks for float32 wants its precision.
  if (dtype == DType::kFloat32) return format;
  format.most_rows = kBlockRows;
  format.method = {1, tile_stride, rounded_words, rounding<kRoomOf<F>>(dtype),
                   [](auto... given) { multiply_integers<F>(kFormat, given...); }};
  format.method.keeps_bits = keeps_bits<F>;
  format.shared_pack = rounding<kHasVnni ? kAny : kLeastRoom>(dtype);
#endif
  return format;
}

Format fp8([[maybe_unused]] DType dtype, [[maybe_unused]] int64_t depth, [[maybe_unused]] int64_t width) {
#if defined(__AVX2__)
  if (dtype != DType::kFloat32 && width == Fp8Dots::kGroup && depth % width == 0) {
    const auto pack = dtype == DType::kFloat16 ? Stream<Float16>::pack : Stream<BFloat16>::pack;
    return {Fp8::expand, kBlockRows, {1, tile_stride, Fp8Dots::packed_words, pack, Fp8Dots::multiply, Fp8Dots::round}};
  }
#endif
  return {Fp8::expand};
}

}  // namespace

Format PIM_PATH(const char* name, DType dtype, int64_t depth, int64_t detail) {
  const auto is = [&](const char* known) { return std::strcmp(name, known) == 0; };
#define PIM_FORMAT(known) \
  if (is(#known)) return integers<formats::known>(dtype)
  PIM_FORMAT(int4);
  PIM_FORMAT(int4_f32);
  PIM_FORMAT(int8);
  PIM_FORMAT(int8_f32);
  PIM_FORMAT(mxfp4);
  PIM_FORMAT(q4_0);
  PIM_FORMAT(q4_1);
  PIM_FORMAT(q5_0);
  PIM_FORMAT(q5_1);
  PIM_FORMAT(q8_0);
  PIM_FORMAT(q2_k);
  PIM_FORMAT(q3_k);
  PIM_FORMAT(q4_k);
  PIM_FORMAT(q5_k);
  PIM_FORMAT(q6_k);
  PIM_FORMAT(iq1_m);
  PIM_FORMAT(iq1_s);
  PIM_FORMAT(iq2_s);
  PIM_FORMAT(iq2_xs);
  PIM_FORMAT(iq2_xxs);
  PIM_FORMAT(iq3_s);
  PIM_FORMAT(iq3_xxs);
  PIM_FORMAT(iq4_nl);
  PIM_FORMAT(iq4_xs);
  if (is("fp8")) return fp8(dtype, depth, detail);
  if (is("f32")) return {expand_floats<Float32>};
  if (is("f16")) return {expand_floats<Float16>};
  if (is("bf16")) return {expand_floats<BFloat16>};
  return {};
}

}  // namespace pim
