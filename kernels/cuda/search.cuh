// The rules that search for a region's scale.
#pragma once

#include "kernels/cuda/chunk.cuh"

namespace quantd::cuda {

static __device__ __noinline__ TwoLevelScale CallExactSearch(TwoLevelScale scale,
                                                             ChunkValues values,
                                                             float global_reciprocal,
                                                             int least_code) {
  return scale.Search(values, {.least_code = least_code, .global_reciprocal = global_reciprocal});
}

// TwoLevelScale::Search, in half the instructions. It finds each candidate's error to within 2^-16
// of itself, and leaves the choice to the exact search where the best two are nearer than that.
template <DType kType>
__device__ __forceinline__ TwoLevelScale Search(const TwoLevelScale& start,
                                                const Chunk<kType>& values, uint32_t amax,
                                                const ScaleContext& context) {
  constexpr int kBelow = TwoLevelScale::kSearchBelow, kAbove = TwoLevelScale::kSearchAbove;
  constexpr uint32_t kNear = 512;
  if (!start.finite || amax == 0) return start;
  // Steps are counted in units of 2^-25. Then the last place of a number from 1/8, 1/4 or 1/2 up is
  // one of E2M1's three spacings, and subtracting from that number rounds. The spacing may double
  // anywhere from 1.75 to 2.25 and from 3.5 to 4.5, which is room enough for three adjacent scales
  // to share one such rounder. A parabola puts the changes at 2.22 and 4.44 of the least of them.
  constexpr int kCount = kBelow + kAbove + 1, kSharing = 3;
  float scales[kCount], reciprocals[kCount], slopes[kCount / kSharing], errors[kCount] = {};
#pragma unroll
  for (int n = 0; n < kCount; ++n) {
    scales[n] = FloatFrom((start.stored + n - kBelow + ((120 + 25) << 3)) << 20);
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocals[n]) : "f"(scales[n]));
    if (n % kSharing == 0)
      slopes[n / kSharing] = reciprocals[n] * reciprocals[n] * (0x1p50F / (12 * 2.22F * 2.22F));
  }
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    const float x = fabsf(values[i]) * context.global_reciprocal;
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      const float rounder = __saturatef(fmaf(x * x, slopes[n / kSharing], 1 / 6.0F));
      float code = rounder - fmaf(-x, reciprocals[n], rounder);
      if (n < kBelow) code = fminf(code, E2M1::kLargest * 0x1p-25F);
      const float difference = fmaf(-code, scales[n], x);
      errors[n] = fmaf(difference, difference, errors[n]);
    }
  }
  uint32_t best = ~0U, second = ~0U;
#pragma unroll
  for (int n = 0; n < kCount; ++n) {
    const uint32_t key = (BitsOf(errors[n]) & ~15U) | n;
    second = Min(second, Max(best, key));
    best = Min(best, key);
  }
  if (second - best < kNear || start.stored < TwoLevelScale::kLeastNormalCode + kBelow ||
      start.stored > E4M3::kLargestCode - kAbove)
    return CallExactSearch(start, values.Widened(), context.global_reciprocal, context.least_code);
  const uint32_t code = start.stored + (best & 15) - kBelow;
  return {static_cast<uint8_t>(code), true,
          context.global_reciprocal / FloatFrom((code + (120 << 3)) << 20)};
}

// Of a region in `kLanes` adjacent lanes. The whole warp must call this.
template <class Scale, int kLanes>
__device__ __noinline__ Scale SearchIntegers(ChunkValues values, uint32_t amax,
                                             ScaleRounding rounding) {
  const ScaleContext context{.rounding = rounding};
  const Scale first = Scale::For(amax, context);
  Scale best = first;
  float least = FloatFrom(kInfinityBits);
#pragma unroll 1
  for (int n = 0; n < kIntegerCandidates; ++n) {
    const Scale scale = Scale::For(amax, context, n);
    const float error = scale.Comparable(LaneSum<kLanes>(scale.Error(values)), first);
    if (first.finite && error < least) least = error, best = scale;
  }
  return best;
}

}  // namespace quantd::cuda
