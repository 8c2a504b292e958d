// Where a quantize kernel's chunks come from. A source has:
//
//   Values                 the chunk that is cast
//   Raw, Load(task, at)    what a thread reads for it. Nothing waits for these loads
//   Finish(task, raw, at)  the chunk. Outside the matrix it is zero
//   kNormalizes            whether Finish gives only the values that Normalize is yet to scale
#pragma once

#include <type_traits>

#include "kernels/cuda/narrow.cuh"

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

// An op that has Apply.
template <class O, DType kType>
struct MappedSource {
  using Values = Chunk<kType>;
  static constexpr int kInputs = O::kValueRuns + O::kGradientRuns, kRuns = O::kResultRuns;
  struct Raw {
    Values run[kInputs];
  };
  struct Results {
    Values run[kRuns];
  };
  static constexpr bool kFused = true, kNormalizes = false;

  // `at` is a place in a run.
  template <bool kGeneral>
  static __device__ __forceinline__ Raw LoadRuns(const Task& task, Position<kGeneral> at) {
    const int64_t run_bytes = static_cast<uint64_t>(task.columns) / kRuns * SizeOf(kType);
    Raw raw;
#pragma unroll
    for (int i = 0; i < kInputs; ++i) {
      const Plane& plane = i < O::kValueRuns ? task.values : task.gradient;
      const int run = i < O::kValueRuns ? i : i - O::kValueRuns;
      raw.run[i] = Values::Load({plane.bytes + run * run_bytes, plane.pitch}, at);
    }
    return raw;
  }

  template <bool kExactly = false>
  static __device__ __forceinline__ Results Apply(const FusedOptions& options, const Raw& raw) {
    Narrow<kType, kExactly> in[kInputs], out[kRuns];
#pragma unroll
    for (int i = 0; i < kInputs; ++i) in[i] = {raw.run[i]};
    O::Apply(options, in, out);
    Results results;
#pragma unroll
    for (int i = 0; i < kRuns; ++i) results.run[i] = out[i];
    return results;
  }

  template <bool kGeneral>
  static __device__ __forceinline__ Raw Load(const Task& task, Position<kGeneral> at) {
    at.chunk -= RunOf(task, at.chunk) * RunChunks(task);
    return LoadRuns(task, at);
  }

  template <bool kGeneral>
  static __device__ __forceinline__ Values Finish(const Task& task, const Raw& raw,
                                                  Position<kGeneral> at) {
    const Results results =
        kGeneral && task.context.software ? CallExactly(task.fused, raw) : Apply(task.fused, raw);
    Values values = results.run[0];
#pragma unroll
    for (int i = 1; i < kRuns; ++i) {
      if (RunOf(task, at.chunk) == i) values = results.run[i];
    }
    return values;
  }

 private:
  // Several runs have whole chunks.
  static __device__ __forceinline__ uint32_t RunChunks(const Task& task) {
    return static_cast<uint64_t>(task.columns) / (kRuns * kChunk);
  }

  static __device__ __forceinline__ int RunOf(const Task& task, uint32_t chunk) {
    int run = 0;
#pragma unroll
    for (int i = 1; i < kRuns; ++i) run += chunk >= i * RunChunks(task) ? 1 : 0;
    return run;
  }

  static __device__ __noinline__ Results CallExactly(FusedOptions options, Raw raw) {
    return Apply<true>(options, raw);
  }
};

template <bool kAdds, DType kType = DType::kBf16>
struct NormSource {
  using Values = Narrow<kType>;
  struct Raw {
    Values values, residual;
  };
  static constexpr bool kFused = true, kNormalizes = true;
  // A lean task's have the type of its values.
  template <bool kGeneral>
  using Weights = std::conditional_t<kGeneral, Chunk<DType::kF32>, Values>;

  template <bool kGeneral>
  static __device__ __forceinline__ Raw Load(const Task& task, Position<kGeneral> at) {
    return {{Values::Load(task.values, at)},
            {kAdds ? Values::Load(task.residual, at) : Chunk<kType>{}}};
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
  static __device__ __forceinline__ Weights<kGeneral> LoadWeights(const Task& task,
                                                                  Position<kGeneral> at) {
    const Plane plane{task.weight.bytes, 0};
    if constexpr (kGeneral) {
      if (task.fused.f32_weight) return Chunk<DType::kF32>::Load(plane, at);
      const Chunk<kType> narrow = Values::Load(plane, at);
      Chunk<DType::kF32> wide;
#pragma unroll
      for (int i = 0; i < kChunk; ++i) wide.word[i] = BitsOf(narrow[i]);
      return wide;
    } else {
      return {Values::Load(plane, at)};
    }
  }

  static __device__ __forceinline__ float Squares(const Values& values) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) sum = fmaf(values[i], values[i], sum);
    return sum;
  }

  // `r` is the reciprocal of the row's root mean square.
  template <class Factors>
  static __device__ __forceinline__ Values Normalize(const Task& task, const Values& values,
                                                     const Factors& weights, float r) {
    if (task.fused.weight_plus_one)
      return Values::Of([&](int i) { return values[i] * r * (1 + weights[i]); });
    const Values scaled = Values::Of([&](int i) { return values[i] * r; });
    if constexpr (std::is_same_v<Factors, Values>) {
      return scaled * weights;
    } else {
      return Values::Of([&](int i) { return scaled[i] * weights[i]; });
    }
  }
};

template <class O, DType kType>
using SourceOf =
    std::conditional_t<O::kNormalizes, NormSource<O::kAdds, kType>, MappedSource<O, kType>>;

// Gives a source's final values back, once it has stored them if the task wants them.
template <class Source, bool kGeneral>
__device__ __forceinline__ typename Source::Values Keeping(const Task& task,
                                                           const typename Source::Values& values,
                                                           Position<kGeneral> at) {
  if (Source::kFused && task.wide.bytes != nullptr) values.Store(task.wide, at);
  return values;
}

}  // namespace quantd::cuda
