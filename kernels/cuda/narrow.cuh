// Arithmetic on a chunk of 16-bit numbers, rounded after each step: the vector of kernels/fused.h.
#pragma once

#include <cuda_bf16.h>

#include <type_traits>

#include "kernels/cuda/chunk.cuh"
#include "kernels/cuda/convert.cuh"
#include "kernels/hadamard.h"

namespace quantd::cuda {

static __device__ __noinline__ float CallExactly(float x, bool silu) {
  return silu ? Silu(x) : Sigmoid(x);
}

// With kExactly it uses no approximate exponential.
template <DType kType, bool kExactly = false>
struct Narrow : Chunk<kType> {
  using Pair = std::conditional_t<kType == DType::kBf16, __nv_bfloat162, __half2>;

  template <class Function>
  static __device__ __forceinline__ Narrow Of(const Function& element) {
    Narrow result;
#pragma unroll
    for (int w = 0; w < kChunk / 2; ++w)
      result.word[w] = NarrowPair<kType>(element(2 * w), element(2 * w + 1));
    return result;
  }

  __device__ __forceinline__ Narrow operator*(const Narrow& other) const {
    return ByPairs([&](int w) { return __hmul2_rn(PairAt(w), other.PairAt(w)); });
  }
  __device__ __forceinline__ Narrow operator+(const Narrow& other) const {
    return ByPairs([&](int w) { return __hadd2_rn(PairAt(w), other.PairAt(w)); });
  }
  __device__ __forceinline__ Narrow AtMost(float x) const {
    return ByPairs([&](int w) { return __hmin2_nan(PairAt(w), Twice(x)); });
  }
  __device__ __forceinline__ Narrow AtLeast(float x) const {
    return ByPairs([&](int w) { return __hmax2_nan(PairAt(w), Twice(x)); });
  }
  // Changes a negative zero alone.
  __device__ __forceinline__ Narrow PlusZero() const { return *this + Narrow{}; }

  __device__ __forceinline__ Narrow Silu() const { return Activate<true>(); }
  __device__ __forceinline__ Narrow Sigmoid() const { return Activate<false>(); }
  template <float (*kFunction)(float)>
  __device__ __forceinline__ float Through(int i) const {
    return kFunction((*this)[i]);
  }

 private:
  static __device__ __forceinline__ Pair AsPair(uint32_t bits) {
    return reinterpret_cast<const Pair&>(bits);
  }
  static __device__ __forceinline__ Pair Twice(float x) { return AsPair(NarrowPair<kType>(x, x)); }
  __device__ __forceinline__ Pair PairAt(int w) const { return AsPair(this->word[w]); }

  template <class Function>
  static __device__ __forceinline__ Narrow ByPairs(const Function& pair_at) {
    Narrow result;
#pragma unroll
    for (int w = 0; w < kChunk / 2; ++w) {
      const Pair pair = pair_at(w);
      result.word[w] = reinterpret_cast<const uint32_t&>(pair);
    }
    return result;
  }

  // SiLU, or else the sigmoid. Rounded to BF16, the fast instructions give the exact result until
  // the reciprocal is subnormal. For F16 they do unless it is near a tie. The check at start and
  // the tests try every value.
  template <bool kSilu>
  __device__ __forceinline__ Narrow Activate() const {
    if (kExactly || this->Amax() > BitsOf(87)) return CallActivate(*this, kSilu);
    return Of([&](int i) {
      const float x = (*this)[i];
      float power, reciprocal;
      asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * -1.442695041F));
      asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(1 + power));
      const float y = kSilu ? x * reciprocal : Reciprocal(1 + power);
      if constexpr (kType == DType::kF16) {
        const uint32_t around = NarrowPair<kType>(y * (1 - 0x1p-20F), y * (1 + 0x1p-20F));
        if (around >> 16 != (around & 0xFFFF)) return CallExactly(x, kSilu);
      }
      return y;
    });
  }

  static __device__ __noinline__ Narrow CallActivate(Narrow values, bool silu) {
    return Of([&](int i) { return CallExactly(values[i], silu); });
  }
};

// The Hadamard transform, rounded to the values' type.
template <DType kType>
__device__ __forceinline__ Chunk<kType> Transformed(Chunk<kType> values) {
  const ChunkValues wide = Hadamard<kType != DType::kF32>(values.Widened());
  if constexpr (kType == DType::kF32) {
#pragma unroll
    for (int i = 0; i < kChunk; ++i) values.word[i] = BitsOf(wide.at[i]);
    return values;
  } else {
    return Narrow<kType>::Of([&](int i) { return wide.at[i]; });
  }
}

}  // namespace quantd::cuda
