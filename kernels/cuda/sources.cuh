// Where a quantize kernel's chunks come from. A source has:
//
//   Values                 the chunk that is cast
//   Raw, Load(task, at)    what a thread reads for it. Nothing waits for these loads
//   Finish(task, raw, at)  the chunk. Outside the matrix it is zero
//   kNormalizes            whether Finish gives only the values that Normalize is yet to scale
#pragma once

#include <cuda_bf16.h>

#include "kernels/cuda/chunk.cuh"
#include "kernels/cuda/convert.cuh"

namespace quantd::cuda {

template <DType kType>
struct PlainSource {
  using Values = Chunk<kType>;
  using Raw = Values;
  static constexpr bool kFused = false, kNormalizes = false;

  template <bool kGeneral>
  static __device__ __forceinline__ Raw Load(const Task& task, Position<kGeneral> at) {
    return Values::Load(task.values, at);
  }
  template <bool kGeneral>
  static __device__ __forceinline__ Values Finish(const Task&, const Raw& raw, Position<kGeneral>) {
    return raw;
  }
};

using Bf16Chunk = Chunk<DType::kBf16>;

// A word as two BF16 values.
struct Bf16Pair {
  uint32_t bits;

  static __device__ __forceinline__ Bf16Pair Of(float low, float high) {
    return {NarrowPair<DType::kBf16>(low, high)};
  }
  static __device__ __forceinline__ Bf16Pair Of(const __nv_bfloat162& pair) {
    return {reinterpret_cast<const uint32_t&>(pair)};
  }
  __device__ __forceinline__ __nv_bfloat162 pair() const {
    return reinterpret_cast<const __nv_bfloat162&>(bits);
  }
  __device__ __forceinline__ Bf16Pair operator*(Bf16Pair other) const {
    return Of(__hmul2_rn(pair(), other.pair()));
  }
  __device__ __forceinline__ Bf16Pair operator+(Bf16Pair other) const {
    return Of(__hadd2_rn(pair(), other.pair()));
  }
};

// Each value's `function`, rounded.
template <class Function>
__device__ __forceinline__ Bf16Chunk MapRounding(const Bf16Chunk& values,
                                                 const Function& function) {
  Bf16Chunk mapped;
#pragma unroll
  for (int w = 0; w < kChunk / 2; ++w)
    mapped.word[w] = Bf16Pair::Of(function(values[2 * w]), function(values[2 * w + 1])).bits;
  return mapped;
}

template <class Function>
__device__ __forceinline__ Bf16Chunk MapPairs(const Bf16Chunk& one, const Bf16Chunk& other,
                                              const Function& function) {
  Bf16Chunk mapped;
#pragma unroll
  for (int w = 0; w < kChunk / 2; ++w)
    mapped.word[w] = function(Bf16Pair{one.word[w]}, Bf16Pair{other.word[w]}).bits;
  return mapped;
}

__device__ __forceinline__ Bf16Chunk operator*(const Bf16Chunk& one, const Bf16Chunk& other) {
  return MapPairs(one, other, [](Bf16Pair a, Bf16Pair b) { return a * b; });
}

__device__ __forceinline__ Bf16Chunk operator+(const Bf16Chunk& one, const Bf16Chunk& other) {
  return MapPairs(one, other, [](Bf16Pair a, Bf16Pair b) { return a + b; });
}

static __device__ __noinline__ float CallExactly(float x, bool silu) {
  return silu ? Silu(x) : Sigmoid(x);
}

struct SiluMulSource {
  using Values = Bf16Chunk;
  struct Raw {
    Values gate, up;
  };
  static constexpr bool kFused = true, kNormalizes = false;

  template <bool kGeneral>
  static __device__ __forceinline__ Raw Load(const Task& task, Position<kGeneral> at) {
    return {Values::Load(task.values, at),
            Values::Load({task.values.bytes + 2 * task.columns, task.values.pitch}, at)};
  }

  template <bool kGeneral>
  static __device__ __forceinline__ Values Finish(const Task& task, Raw raw, Position<kGeneral>) {
    const FusedOptions& options = task.fused;
    const bool exactly = kGeneral && task.context.software;
    if (IsFinite(BitsOf(options.limit))) {
      const auto most = Bf16Pair::Of(options.limit, options.limit).pair();
      const auto below = [most](Bf16Pair x, Bf16Pair) {
        return Bf16Pair::Of(__hmin2_nan(x.pair(), most));
      };
      raw.gate = MapPairs(raw.gate, {}, below);
      raw.up = MapPairs(MapPairs(raw.up, {}, below), {}, [most](Bf16Pair x, Bf16Pair) {
        return Bf16Pair::Of(__hmax2_nan(x.pair(), __hneg2(most)));
      });
    }
    if (options.beta != 0) raw.up = MapRounding(raw.up, [&](float x) { return x + options.beta; });
    if (options.alpha == 1) return Activate<true>(raw.gate, exactly) * raw.up;
    const Values scaled = MapRounding(raw.gate, [&](float x) { return x * options.alpha; });
    return raw.gate * Activate<false>(scaled, exactly) * raw.up;
  }

 private:
  // SiLU, or else the sigmoid. Rounded to BF16, the fast instructions give the exact result until
  // the reciprocal is subnormal. The check at start and the tests try every value.
  template <bool kSilu>
  static __device__ __forceinline__ Values Activate(const Values& values, bool exactly) {
    if (exactly || values.Amax() > BitsOf(87)) return CallActivate(values, kSilu);
    return MapRounding(values, [](float x) {
      float power, reciprocal;
      asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * -1.442695041F));
      if (!kSilu) return Reciprocal(1 + power);
      asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(1 + power));
      return x * reciprocal;
    });
  }

  static __device__ __noinline__ Values CallActivate(Values values, bool silu) {
    return MapRounding(values, [silu](float x) { return CallExactly(x, silu); });
  }
};

template <bool kAdds>
struct NormSource {
  using Values = Bf16Chunk;
  struct Raw {
    Values values, residual;
  };
  static constexpr bool kFused = true, kNormalizes = true;

  template <bool kGeneral>
  static __device__ __forceinline__ Raw Load(const Task& task, Position<kGeneral> at) {
    return {Values::Load(task.values, at), kAdds ? Values::Load(task.residual, at) : Values{}};
  }

  template <bool kGeneral>
  static __device__ __forceinline__ Values Finish(const Task& task, const Raw& raw,
                                                  Position<kGeneral> at) {
    if (!kAdds) return raw.values;
    const Values sum = raw.values + raw.residual;
    if (task.sum.bytes != nullptr) sum.Store(task.sum, at);
    return sum;
  }

  template <bool kGeneral>
  static __device__ __forceinline__ Values LoadWeights(const Task& task, Position<kGeneral> at) {
    return Values::Load({task.weight.bytes, 0}, at);
  }

  static __device__ __forceinline__ float Squares(const Values& values) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) sum = fmaf(values[i], values[i], sum);
    return sum;
  }

  // `r` is the reciprocal of the row's root mean square.
  static __device__ __forceinline__ Values Normalize(const Task& task, const Values& values,
                                                     const Values& weights, float r) {
    if (!task.fused.weight_plus_one)
      return MapRounding(values, [r](float x) { return x * r; }) * weights;
    const auto product = [&](int i) { return values[i] * r * (1 + weights[i]); };
    Values result;
#pragma unroll
    for (int w = 0; w < kChunk / 2; ++w)
      result.word[w] = Bf16Pair::Of(product(2 * w), product(2 * w + 1)).bits;
    return result;
  }
};

// Gives a source's final values back, once it has stored them if the task wants them.
template <class Source, bool kGeneral>
__device__ __forceinline__ typename Source::Values Keeping(const Task& task,
                                                           const typename Source::Values& values,
                                                           Position<kGeneral> at) {
  if (Source::kFused && task.wide.bytes != nullptr) values.Store(task.wide, at);
  return values;
}

}  // namespace quantd::cuda
