// Rounding weights into blocks of 32. Every CPU runs this one code, without fused multiplication, so that ranks on
// different machines get the same bytes.
#pragma once

#include <string_view>

#include "layer.h"

namespace pim {

// `format` is int4, int8 or mxfp4. A row's last block is filled up with zeros. Throws if a weight is not finite.
void quantize(Engine engine, std::string_view format, const void* matrix, int64_t rows, int64_t depth, uint8_t* out);

}  // namespace pim
