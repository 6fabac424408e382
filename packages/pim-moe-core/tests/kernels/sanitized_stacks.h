// Buffers of exactly a stack's size, in the format that the kernels were built for.
#include "sanitized.h"

#if defined(PIM_FORMAT)
int bytes_of(int depth) { return depth / Format::kWeights * Format::kBytes; }
#elif defined(PIM_FP8)
int bytes_of(int depth) { return depth + 4 * ((depth + 63) / 64); }
#else
int bytes_of(int depth) { return depth * sizeof(Element); }
#endif

std::vector<Pack> packs(int bytes) { return std::vector<Pack>(bytes / sizeof(Pack)); }

const Byte* bytes(const std::vector<Pack>& stack) { return reinterpret_cast<const Byte*>(stack.data()); }
