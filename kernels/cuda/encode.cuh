// The steps that every quantize kernel shares once a chunk is in registers.
#pragma once

#include "kernels/cuda/access.cuh"
#include "kernels/cuda/chunk.cuh"
#include "kernels/cuda/convert.cuh"
#include "kernels/cuda/e2m1.cuh"
#include "kernels/cuda/entry.cuh"
#include "kernels/cuda/narrow.cuh"
#include "kernels/cuda/search.cuh"
#include "kernels/cuda/store_codes.cuh"

namespace quantd::cuda {

// The rare options are calls, so that they cost the common path no registers.
template <class E>
__device__ __noinline__ ChunkCodes<E> CallPackInSoftware(ChunkValues values) {
  return PackInSoftware<E>(values);
}

template <class E>
__device__ __noinline__ ChunkCodes<E> CallPackStochastic(ChunkValues values, uint64_t seed,
                                                         ElementIndices indices) {
  return PackStochastic<E>(values, seed, indices);
}

template <class Scale, DType kType>
__device__ __forceinline__ ChunkValues Scaled(const Chunk<kType>& values, float factor) {
  ChunkValues scaled;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) scaled.at[i] = Scale{.factor = factor}.Apply(values[i]);
  return scaled;
}

template <class Scale, DType kType>
__device__ __noinline__ ChunkCodes<E2M1> CallPackScaled(Chunk<kType> values, float factor) {
  return PackInSoftware<E2M1>(Scaled<Scale>(values, factor));
}

template <DType kType>
__device__ __noinline__ ChunkCodes<E2M1> CallPackDithered(Chunk<kType> values, float factor,
                                                          ChunkRandomness random) {
  return PackDithered(Scaled<TrainingScale>(values, factor), random);
}

// The nearest codes of an NVFP4 block of 16-bit values, under moderate factors.
template <class F, DType kType>
__device__ __forceinline__ ChunkCodes<E2M1> PackBlock(const Chunk<kType>& values, float factor) {
  const Chunk<kType> signs = kTrains<F> ? Narrow<kType>{values}.PlusZero() : values;
#if QD_HAS_NARROW_CVT
  return Pack<E2M1>(Scaled<TwoLevelScale>(signs, factor));
#else
  return PackScaledE2m1(values, factor, signs);
#endif
}

// Writes one of a task's two outputs. Positions are those of that output. A lean task's rule is
// the search only with kSearches.
template <class F, bool kGeneral, bool kTransposed = false, bool kSearches = false>
class Encoder {
 public:
  using Element = typename F::Element;
  using Scale = typename F::Scale;
  using Codes = ChunkCodes<Element>;
  using At = Position<kGeneral>;
  static constexpr int kCodeBytes = Codes::kBytes;
  static constexpr int kLanes = F::kRegionColumns / kChunk;

  // With `scatters`, a block has only a few bytes of each line of the scales.
  __device__ __forceinline__ explicit Encoder(const Task& task,
                                              ScaleLayout layout = ScaleLayout::kPlain,
                                              bool scatters = false)
      : task_(task),
        layout_(layout),
        scatters_(scatters && !kGeneral),
        context_(ContextOf<F>(task, kTransposed)) {
    if (!kGeneral) context_.software = false;
  }

  __device__ __forceinline__ const ScaleContext& context() const { return context_; }

  __device__ __forceinline__ Scale ScaleFor(uint32_t amax) const {
    const Scale scale = Scale::For(amax, context_);
    if (!scale.finite) NoteNonfinite();
    return scale;
  }

  __device__ __forceinline__ void NoteNonfinite() const {
    if (task_.result != nullptr) task_.result->nonfinite = 1;
  }

  // The scale of a region that lies along a row, in adjacent lanes. The whole warp must call this.
  template <DType kType>
  __device__ __forceinline__ Scale ScaleAcrossLanes(const Chunk<kType>& values) const {
    const uint32_t amax = LaneMax<kLanes>(values.Amax());
    const Scale scale = ScaleFor(amax);
    if constexpr (kSearchesBlocks<F> && kSearches && !kGeneral) {
      return Search(scale, values, amax, context_);
    } else if constexpr (kSearchesBlocks<F> && kGeneral) {
      if (context_.rule == Rule::kSearch)
        return CallExactSearch(scale, values.Widened(), context_.global_reciprocal,
                               context_.least_code);
    } else if constexpr (kIsInteger<Element> && (kGeneral || kSearches)) {
      if (context_.rule == Rule::kSearch)
        return SearchIntegers<Scale, kLanes>(values.Widened(), amax, context_.rounding);
    }
    return scale;
  }

  template <DType kType>
  __device__ __forceinline__ Codes Encode(const Chunk<kType>& values, const Scale& scale,
                                          At at) const {
    if (!scale.finite) return {};
    Codes codes = EncodeFinite(values, scale, at);
    // A supplied amax cannot answer for a NaN, so the element's own code does.
    if (F::kRegionRows == kWhole && !IsFinite(values.Amax())) {
      NoteNonfinite();
#pragma unroll
      for (int i = 0; i < kCodeBytes; ++i) {
        if (IsFinite(MagnitudeBits(values[i]))) continue;
        codes.word[i / 4] = (codes.word[i / 4] & ~(0xFFU << (i % 4 * 8))) | kE4m3Nan << (i % 4 * 8);
      }
    }
    return codes;
  }

  // For a lean task that is known not to round stochastically.
  template <DType kType>
  __device__ __forceinline__ Codes EncodeNearest(const Chunk<kType>& values,
                                                 const Scale& scale) const {
    return scale.finite ? RoundToNearest(values, scale) : Codes{};
  }

  __device__ __forceinline__ void StoreCodes(const Codes& codes, At at) const {
    // The scale between groups leaves mx4's codes unaligned, and it stores its padding too.
    const int count = F::kRagged && !F::kFbgemm ? at.count : kChunk;
    StoreChunk<kGeneral || F::kFbgemm>(planes().data.At(at.row, ChunkOffset<F>(at.chunk)), codes,
                                       count);
  }

  // `row` and `column` count regions.
  __device__ __forceinline__ void StoreScale(typename Scale::Stored stored, uint32_t row,
                                             uint32_t column) const {
    uint8_t* to = FindScale<F, kGeneral>(planes(), layout_, row, column);
    if constexpr (sizeof(stored) == 1) {
      StoreWord(to, stored);
    } else if (NarrowsScales<F>(layout_)) {
      StoreWord(to, NarrowScale(stored));
    } else if (scatters_) {
      StoreScattered(to, BitsOf(stored));
    } else {
      Store<4, kGeneral>(to, {BitsOf(stored)});
    }
  }

  // All the steps, for a region that lies along a row. With `pads`, a region outside the matrix
  // gets a scale of zero. The whole warp must call this.
  template <DType kType>
  __device__ __forceinline__ void Write(const Chunk<kType>& values, At at,
                                        bool pads = false) const {
    const Scale scale = ScaleAcrossLanes(values);
    if constexpr (kStraddles<Element> && !kGeneral) {
      StoreWarpsChunks(planes().data.At(0, ChunkOffset<F>(at.chunk)), Encode(values, scale, at),
                       at.count > 0);
    } else if (at.count > 0) {
      StoreCodes(Encode(values, scale, at), at);
    }
    if (at.chunk % kLanes == 0 && (pads || at.count > 0))
      StoreScale(at.count > 0 ? scale.stored : 0, at.row, at.chunk / kLanes);
  }

  // The same for two adjacent chunks, from an even one, of a format with regions of one or two.
  // They share their stores, and need no other lane.
  template <DType kType>
  __device__ __forceinline__ void WritePair(const Chunk<kType>& left, const Chunk<kType>& right,
                                            At first, At second, bool pads = false) const {
    if constexpr (kGeneral && kLanes == 1) {
      Write(left, first, pads);
      Write(right, second, pads);
    } else {
      uint32_t stored = 0;
      if (first.count > 0) {
        const uint32_t amaxes[2] = {left.Amax(), right.Amax()};
        const Scale one = ScaleFor(kLanes == 1 ? amaxes[0] : Max(amaxes[0], amaxes[1]));
        const Scale other = kLanes == 1 ? ScaleFor(amaxes[1]) : one;
        const Codes low = Encode(left, one, first), high = Encode(right, other, second);
        if constexpr (kCodeBytes == 8) {
          Store<16, kGeneral>(planes().data.At(first.row, ChunkOffset<F>(first.chunk)),
                              {low.word[0], low.word[1], high.word[0], high.word[1]});
        } else {
          StoreCodes(low, first);
          StoreCodes(high, second);
        }
        stored = one.stored | other.stored << 8;
      } else if (!pads) {
        return;
      }
      using Stored = std::conditional_t<kLanes == 1, uint16_t, uint8_t>;
      StoreWord<Stored>(FindScale<F, kGeneral>(planes(), layout_, first.row, first.chunk / kLanes),
                        stored);
    }
  }

  __device__ __forceinline__ const QuantizedPlanes& planes() const {
    return kTransposed ? task_.transposed : task_.rowwise;
  }

  __device__ __forceinline__ ElementIndices Indices(uint32_t row, uint32_t chunk) const {
    const uint64_t row_stride = kTransposed ? 1 : task_.index_pitch;
    const uint64_t stride = kTransposed ? task_.index_pitch : 1;
    return {task_.first_index + row * row_stride + uint64_t{chunk} * kChunk * stride, stride};
  }

 private:
  template <DType kType>
  __device__ __forceinline__ Codes EncodeFinite(const Chunk<kType>& values, const Scale& scale,
                                                At at) const {
    if constexpr (kTrains<F>) {
      if (task_.stochastic) return Dither(values, scale.factor, at);
    } else if (kGeneral && task_.stochastic) {
      return CallPackStochastic<Element>(Map(values, [&](float x) { return scale.Apply(x); }),
                                         task_.Seed(), Indices(at.row, at.chunk));
    }
    return RoundToNearest(values, scale);
  }

  template <DType kType>
  __device__ __forceinline__ Codes RoundToNearest(const Chunk<kType>& values,
                                                  const Scale& scale) const {
#if !QD_HAS_NARROW_CVT
    if constexpr (!kGeneral && std::is_same_v<Element, E2M1> && kType != DType::kF32) {
      if constexpr (kHasGlobalScale<F>) {
        if (!Scale::HasModerateFactors(context_))
          return CallPackScaled<Scale>(values, scale.factor);
        return PackBlock<F>(values, scale.factor);
      } else if constexpr (kType == DType::kBf16) {
        return PackShiftedE2m1<F::kFbgemm>(values, scale.factor);
      } else if constexpr (!F::kFbgemm) {
        return PackScaledE2m1(values, scale.factor, values);
      }
    }
#endif
    const ChunkValues scaled = Map(values, [&](float x) {
      // Only a scale that was capped, or given, can be too small for its region.
      if constexpr (Scale::kDivides)
        return scale.template Apply < kGeneral || kUsesTensorAmax < F >> (x);
      return F::kFbgemm ? BreakTieAway(scale.Apply(x)) : scale.Apply(x);
    });
    return context_.software ? CallPackInSoftware<Element>(scaled) : Pack<Element>(scaled);
  }

  template <DType kType>
  __device__ __forceinline__ Codes Dither(const Chunk<kType>& values, float factor, At at) const {
    const ChunkRandomness random(task_.Seed(), Indices(at.row, at.chunk).first, kTransposed);
    if constexpr (kType != DType::kF32) {
      if (!context_.software && Scale::HasModerateFactors(context_))
        return PackDitheredE2m1(values, factor, Narrow<kType>{values}.PlusZero(), random);
    }
    return CallPackDithered(values, factor, random);
  }

  template <class Word>
  __device__ __forceinline__ void StoreWord(uint8_t* to, Word word) const {
    if (scatters_) return StoreScattered(to, word);
    *reinterpret_cast<Word*>(to) = word;
  }

  template <DType kType, class Function>
  static __device__ __forceinline__ ChunkValues Map(const Chunk<kType>& values, Function function) {
    ChunkValues mapped;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) mapped.at[i] = function(values[i]);
    return mapped;
  }

  const Task& task_;
  const ScaleLayout layout_;
  const bool scatters_;
  ScaleContext context_;
};

}  // namespace quantd::cuda
