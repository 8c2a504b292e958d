// Element conversions with the best instructions that the target has.
//
//   Ampere           software
//   Ada and Hopper   FP8 instructions, which also serve FP6; FP4 in software
//   Blackwell        an instruction for every type
#pragma once

#include <cuda_fp16.h>

#include <type_traits>

#include "kernels/cuda/access.cuh"
#include "kernels/element.h"
#include "kernels/format.h"
#include "kernels/pack.h"

#if __CUDA_ARCH__ >= 890
#define QD_HAS_FP8_CVT 1
#endif
#if defined(__CUDA_ARCH_FAMILY_SPECIFIC__) && __CUDA_ARCH__ >= 1000
#define QD_HAS_NARROW_CVT 1
#endif

namespace quantd::cuda {

// The FP8 type with E's mantissa. Scaled so that their subnormals line up, the two have the same
// codes but for the place of the sign.
template <class E>
using Fp8Like = std::conditional_t<E::kMantissaBits == 3, E4M3, E5M2>;

template <class E>
inline constexpr float kFp8LikeRatio = 1 << (E::kMinExponent - Fp8Like<E>::kMinExponent);

// Two codes of a one-byte type.
template <class E>
__device__ __forceinline__ uint32_t EncodePair(float low, float high) {
  uint16_t pair;
  if constexpr (std::is_same_v<E, E4M3>) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  } else if constexpr (std::is_same_v<E, E5M2>) {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  } else if constexpr (std::is_same_v<E, E2M3>) {
    asm("cvt.rn.satfinite.e2m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.satfinite.e3m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// One word of codes, on a target that has an instruction for E.
template <class E>
__device__ __forceinline__ uint32_t EncodeWord(const float* x) {
  if constexpr (std::is_same_v<E, E2M1>) {
    uint32_t word;
    asm("{ .reg .b8 a, b, c, d;\n"
        "cvt.rn.satfinite.e2m1x2.f32 a, %2, %1;\n"
        "cvt.rn.satfinite.e2m1x2.f32 b, %4, %3;\n"
        "cvt.rn.satfinite.e2m1x2.f32 c, %6, %5;\n"
        "cvt.rn.satfinite.e2m1x2.f32 d, %8, %7;\n"
        "mov.b32 %0, {a, b, c, d}; }"
        : "=r"(word)
        : "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]), "f"(x[4]), "f"(x[5]), "f"(x[6]), "f"(x[7]));
    return word;
  } else {
    return __byte_perm(EncodePair<E>(x[0], x[1]), EncodePair<E>(x[2], x[3]), 0x5410);
  }
}

template <class E>
__device__ __forceinline__ uint32_t EncodeFp6ThroughFp8(const float* x) {
  float scaled[4];
#pragma unroll
  for (int i = 0; i < 4; ++i)
    scaled[i] = ClampMagnitude(x[i], E::kLargest) * (1 / kFp8LikeRatio<E>);
  const uint32_t word = EncodeWord<Fp8Like<E>>(scaled);
  return (word & 0x1F1F1F1F) | (word >> 2 & 0x20202020);
}

template <class E>
__device__ __forceinline__ ChunkCodes<E> Pack(const ChunkValues& values) {
  [[maybe_unused]] const auto by_words = [&](auto encode) {
    ChunkCodes<E> codes;
#pragma unroll
    for (int w = 0; w < codes.kWords; ++w)
      codes.word[w] = encode(values.at + w * kChunk / codes.kWords);
    return codes;
  };
#if QD_HAS_NARROW_CVT
  return by_words(EncodeWord<E>);
#elif QD_HAS_FP8_CVT
  if constexpr (E::kSignBit == 7)
    return by_words(EncodeWord<E>);
  else if constexpr (E::kSignBit == 5)
    return by_words(EncodeFp6ThroughFp8<E>);
  else
    return PackInSoftware<E>(values);
#else
  return PackInSoftware<E>(values);
#endif
}

template <IntegerElement E>
__device__ __forceinline__ ChunkCodes<E> Pack(const ChunkValues& values) {
  return PackInSoftware<E>(values);
}

template <DType kType>
__device__ __forceinline__ uint32_t NarrowPair(float low, float high) {
  uint32_t pair;
  if constexpr (kType == DType::kBf16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// The values of two codes, which every type can hold exactly as F16.
template <class E>
__device__ __forceinline__ float2 DecodePair(uint32_t codes) {
  uint32_t halves;
  const auto pair = static_cast<uint16_t>(codes);
  if constexpr (std::is_same_v<E, E4M3>) {
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
  } else if constexpr (std::is_same_v<E, E5M2>) {
    halves = __byte_perm(codes, 0, 0x1404);
  } else if constexpr (std::is_same_v<E, E2M3>) {
    asm("cvt.rn.f16x2.e2m3x2 %0, %1;" : "=r"(halves) : "h"(static_cast<uint16_t>(pair & 0x3F3F)));
  } else if constexpr (std::is_same_v<E, E3M2>) {
    asm("cvt.rn.f16x2.e3m2x2 %0, %1;" : "=r"(halves) : "h"(static_cast<uint16_t>(pair & 0x3F3F)));
  } else {
    asm("{ .reg .b8 low, high; mov.b16 {low, high}, %1; cvt.rn.f16x2.e2m1x2 %0, low; }"
        : "=r"(halves)
        : "h"(pair));
  }
  return __half22float2(reinterpret_cast<const __half2&>(halves));
}

template <class E>
__device__ __forceinline__ float4 DecodeFourInSoftware(uint32_t codes) {
  constexpr int kBits = E::kStoredBits;
  return {Decode<E>(codes), Decode<E>(codes >> kBits), Decode<E>(codes >> 2 * kBits),
          Decode<E>(codes >> 3 * kBits)};
}

// The values of the four lowest codes of a word.
template <class E>
__device__ __forceinline__ float4 DecodeFour(uint32_t codes) {
#if QD_HAS_NARROW_CVT
  constexpr bool kDirect = true;
#elif QD_HAS_FP8_CVT
  constexpr bool kDirect = E::kSignBit == 7;
#else
  constexpr bool kDirect = std::is_same_v<E, E5M2>;
#endif
  if constexpr (kIsInteger<E>) {
    return DecodeFourInSoftware<E>(codes);
  } else if constexpr (kDirect) {
    const float2 low = DecodePair<E>(codes);
    const float2 high = DecodePair<E>(codes >> 2 * E::kStoredBits);
    return {low.x, low.y, high.x, high.y};
  } else if constexpr (std::is_same_v<E, E2M1>) {
    // Nibbles are byte selectors, so one permute looks up four magnitudes as E5M2, and one the
    // signs.
    const uint32_t magnitudes = __byte_perm(0x3E3C3800, 0x46444240, codes & 0x7777);
    return DecodeFour<E5M2>(magnitudes | __byte_perm(0x8000, 0, codes >> 3 & 0x1111));
  } else if constexpr (E::kSignBit == 5) {
    const float4 x = DecodeFour<Fp8Like<E>>((codes & 0x1F1F1F1F) | (codes << 2 & 0x80808080));
    constexpr float kRatio = kFp8LikeRatio<E>;
    return {x.x * kRatio, x.y * kRatio, x.z * kRatio, x.w * kRatio};
  } else {
    return DecodeFourInSoftware<E>(codes);
  }
}

}  // namespace quantd::cuda
