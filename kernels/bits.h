// Bit-level F32 helpers for the arithmetic that host and device code share.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

#ifdef __CUDACC__
#define QD_SHARED __host__ __device__ __forceinline__
#define QD_IN_KERNEL __device__ __forceinline__
#define QD_UNROLL _Pragma("unroll")
#else
#define QD_SHARED inline __attribute__((always_inline))
#define QD_IN_KERNEL inline
#define QD_UNROLL
#endif

namespace quantd {

inline constexpr uint32_t kMagnitudeMask = 0x7FFFFFFF;
inline constexpr uint32_t kInfinityBits = 0x7F800000;
// The NaN of scales and amaxes.
inline constexpr uint32_t kQuietNanBits = 0x7FC00000;

QD_SHARED uint32_t BitsOf(float x) {
#ifdef __CUDA_ARCH__
  return __float_as_uint(x);
#else
  return std::bit_cast<uint32_t>(x);
#endif
}

QD_SHARED float FloatFrom(uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __uint_as_float(bits);
#else
  return std::bit_cast<float>(bits);
#endif
}

// Magnitudes travel as F32 bits: integers order them as floats do, with NaN on top.
QD_SHARED uint32_t MagnitudeBits(float x) { return BitsOf(x) & kMagnitudeMask; }
QD_SHARED bool IsFinite(uint32_t magnitude) { return magnitude < kInfinityBits; }

inline constexpr float kLargestFloat = 0x1.fffffep127F;

// For exponents from -126 to 127.
QD_SHARED float PowerOfTwo(int exponent) {
  return FloatFrom(static_cast<uint32_t>(exponent + 127) << 23);
}

template <class T>
QD_SHARED constexpr T Min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
QD_SHARED constexpr T Max(T a, T b) {
  return a < b ? b : a;
}

template <class T>
QD_SHARED constexpr T CeilDiv(T n, T divisor) {
  return (n + divisor - 1) / divisor;
}

template <class T>
QD_SHARED constexpr T RoundUp(T n, T step) {
  return CeilDiv(n, step) * step;
}

QD_SHARED uint32_t Min3(uint32_t a, uint32_t b, uint32_t c) {
#ifdef __CUDA_ARCH__
  return __vimin3_u32(a, b, c);
#else
  return Min(Min(a, b), c);
#endif
}

// These two round as a division does, provided that nothing comes near the ends of F32's range. On
// a GPU they leave out the checks and calls that a division needs for those.
QD_SHARED float Reciprocal(float x) {
#ifdef __CUDA_ARCH__
  float estimate;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(estimate) : "f"(x));
  return fmaf(estimate, -fmaf(estimate, x, -1), estimate);
#else
  return 1 / x;
#endif
}

QD_SHARED float Quotient(float x, float divisor, [[maybe_unused]] float reciprocal) {
#ifdef __CUDA_ARCH__
  const float estimate = x * reciprocal;
  return fmaf(fmaf(-estimate, divisor, x), reciprocal, estimate);
#else
  return x / divisor;
#endif
}

// Whether a magnitude is from 2^-60 up to 2^60, where Quotient can divide by it.
QD_SHARED bool IsModerate(uint32_t magnitude) { return magnitude - (67U << 23) < (120U << 23); }

// `x` with its magnitude limited to `limit`.
QD_SHARED float ClampMagnitude(float x, float limit) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 860
  asm("min.xorsign.abs.f32 %0, %0, %1;" : "+f"(x) : "f"(limit));
  return x;
#else
  return copysignf(fminf(fabsf(x), limit), x);
#endif
}

}  // namespace quantd
