// The 16-point Hadamard transform with fixed signs, which spreads a chunk's outliers over it.
#pragma once

#include <cstdint>

#include "kernels/bits.h"
#include "kernels/pack.h"

namespace quantd {

// Bit i is set if input i is negated. These are TransformerEngine's signs.
inline constexpr uint32_t kHadamardNegated = 0xD7E8;

// The order of the additions is part of the format. With kExactQuarters, as for values of 16 bits,
// a GPU saves a multiplication in each pair.
template <bool kExactQuarters = false>
QD_SHARED ChunkValues Hadamard(ChunkValues values) {
  float* const x = values.at;
  const auto weight = [](int i) { return (kHadamardNegated >> i & 1) != 0 ? -0.25F : 0.25F; };
  QD_UNROLL
  for (int i = 0; i < kChunk; i += 2) {
    const float first = x[i] * weight(i), other = x[i + 1];
    x[i] = kExactQuarters ? fmaf(other, weight(i + 1), first) : first + other * weight(i + 1);
    x[i + 1] = kExactQuarters ? fmaf(other, -weight(i + 1), first) : first - other * weight(i + 1);
  }
  QD_UNROLL
  for (int step = 2; step < kChunk; step *= 2) {
    QD_UNROLL
    for (int i = 0; i < kChunk; ++i) {
      if ((i & step) != 0) continue;
      const float first = x[i];
      x[i] = first + x[i + step];
      x[i + step] = first - x[i + step];
    }
  }
  return values;
}

}  // namespace quantd
