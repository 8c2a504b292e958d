// E2M1 from 16-bit values, for GPUs with no instruction for it. These casts are bound by
// arithmetic there, so this is PackE2m1 with a third to a half of its instructions taken out.
//
// The code of a magnitude t below 8 is the least of 2t, t + 2 and 0.3t + 5, each rounded to an
// integer. The last has to be 6 from 3.5 to 5 and 7 above, and no more. A slope just under 0.3 puts
// its step between 5 and the next number.
#pragma once

#include <cuda_bf16.h>

#include "kernels/cuda/chunk.cuh"

namespace quantd::cuda {

// A selector of 8 or more gives its byte's sign in every bit.
__device__ __forceinline__ uint32_t Permute(uint32_t a, uint32_t b, uint32_t selectors) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(selectors));
  return a;
}

// At most 1, which costs nothing, and stops t at 8.
__device__ __forceinline__ float SaturatedProduct(float a, float b) {
  asm("mul.rn.sat.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// `pair_codes(w)` has the codes of word w's magnitudes in its first and third bytes.
template <DType kType, class Function>
__device__ __forceinline__ ChunkCodes<E2M1> GatherE2m1(const Chunk<kType>& values,
                                                       Function pair_codes) {
  // As bytes, in the order 0, 2, 1, 3.
  const auto four = [&](int w) {
    const uint32_t signs = Permute(values.word[w], values.word[w + 1], 0xFBD9);
    return Permute(pair_codes(w), pair_codes(w + 1), 0x6240) | (signs & 0x08080808);
  };
  const auto eight = [&](int w) {
    const uint32_t low = four(w), high = four(w + 2);
    return Permute(low, high, 0x7632) * 16 + Permute(low, high, 0x5410);
  };
  return {eight(0), eight(4)};
}

// The magnitudes of `values` times `factor`, an eighth of which must be exact, with `signs`' signs.
template <DType kType>
__device__ __forceinline__ ChunkCodes<E2M1> PackScaledE2m1(const Chunk<kType>& values, float factor,
                                                           const Chunk<kType>& signs) {
  constexpr float kRounder = 0x1p23F;
  const float eighth = factor / 8;
  const auto code = [&](int i) {
    const float u = SaturatedProduct(fabsf(values[i]), eighth);
    return Min3(BitsOf(fmaf(u, 16, kRounder)), BitsOf(fmaf(u, 8, kRounder + 2)),
                BitsOf(fmaf(u, 8 * 0x1.333332p-2F, kRounder + 5)));
  };
  return GatherE2m1(signs, [&](int w) { return code(2 * w + 1) * 0x10000 + code(2 * w); });
}

// The same for PackDithered.
template <DType kType>
__device__ __forceinline__ ChunkCodes<E2M1> PackDitheredE2m1(const Chunk<kType>& values,
                                                             float factor,
                                                             const Chunk<kType>& signs,
                                                             const ChunkRandomness& random) {
  constexpr float kRounder = 1 << (23 - ChunkRandomness::kBits);
  const auto place = [&](int i) {
    const float u = SaturatedProduct(fabsf(values[i]), factor / 8);
    return Min3(BitsOf(fmaf(u, 16, kRounder)), BitsOf(fmaf(u, 8, kRounder + 2)),
                BitsOf(fmaf(u, 4, kRounder + 4)));
  };
  // A code in the top of each half.
  const auto two = [&](int w) {
    const uint32_t places = Permute(place(2 * w), place(2 * w + 1), 0x5410);
    return __viaddmin_u16x2(places, random.Pair(w), 0x7FFF7FFF) | (signs.word[w] & 0x80008000);
  };
  const auto eight = [&](int w) {
    const uint32_t low = Permute(two(w), two(w + 1), 0x7351);
    const uint32_t high = Permute(two(w + 2), two(w + 3), 0x7351);
    return (Permute(low, high, 0x7632) & 0xF0F0F0F0) |
           (Permute(low, high, 0x5410) >> 4 & 0x0F0F0F0F);
  };
  return {eight(0), eight(4)};
}

// BF16 values times an MX scale's `factor`, which is exact and leaves them below 8. So the
// arithmetic can stay in 16 bits, two values at a time.
template <bool kTiesAway>
__device__ __forceinline__ ChunkCodes<E2M1> PackShiftedE2m1(const Chunk<DType::kBf16>& values,
                                                            float factor) {
  const auto bits = [](const auto& pair) { return reinterpret_cast<const uint32_t&>(pair); };
  const uint32_t factors = Permute(BitsOf(factor), 0, 0x3232);
  return GatherE2m1(values, [&](int w) {
    const __nv_bfloat162 t =
        __hmul2_rn(__habs2(reinterpret_cast<const __nv_bfloat162&>(values.word[w])),
                   reinterpret_cast<const __nv_bfloat162&>(factors));
    if constexpr (kTiesAway) {
      // As F16, whose last place lies below BF16's and can break the tie.
      const uint32_t nudged = bits(__hmul2_rn(t, __float2bfloat162_rn(0x1p-112F))) * 8 + 0x10001;
      const auto piece = [&](float slope, float start) {
        return bits(__hfma2(reinterpret_cast<const __half2&>(nudged), __float2half2_rn(slope),
                            __float2half2_rn(1024 + start)));
      };
      return __vimin3_u16x2(piece(2, 0), piece(1, 2), piece(0x1.334p-2F, 5));
    } else {
      const auto piece = [&](float slope, float start) {
        return bits(__hfma2(t, __float2bfloat162_rn(slope), __float2bfloat162_rn(128 + start)));
      };
      return __vimin3_u16x2(piece(2, 0), piece(1, 2), piece(0x1.32p-2F, 5));
    }
  });
}

}  // namespace quantd::cuda
