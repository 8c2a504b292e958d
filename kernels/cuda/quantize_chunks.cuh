// Quantize kernels in which a thread casts one chunk, in row-major order: the formats whose
// regions are short runs of a row, and fp8-tensor. More work for each thread is slower on mid-size
// tensors.
#pragma once

#include "kernels/cuda/encode.cuh"
#include "kernels/cuda/swizzle_padding.cuh"

namespace quantd::cuda {

template <class F, DType kType>
struct QuantizeChunks : BodyDefaults {
  static constexpr int kMinBlocks = kType == DType::kF32 ? 6 : 8;
  static constexpr bool kSwizzles = sizeof(typename F::Scale::Stored) == 1;

  static Grid Plan(const Task& task) {
    Grid grid = GridOfChunks(task, F::kRegionColumns / kChunk, kThreads);
    if (task.swizzled) {
      grid.blocks += CeilDiv<int64_t>(
          SwizzlePadding(task.rows, task.columns / F::kRegionColumns).total, kThreads);
    }
    return grid;
  }

  template <bool kGeneral>
  static __device__ __forceinline__ void Run(const Task& task, const Grid& grid, uint32_t block) {
    if (kSwizzles && block >= grid.work_blocks) {
      ClearSwizzlePadding<F>(task.rowwise.scale, task.rows, task.columns / F::kRegionColumns,
                             int64_t{block - grid.work_blocks} * kThreads + threadIdx.x,
                             int64_t{grid.blocks - grid.work_blocks} * kThreads);
      return;
    }
    const uint32_t index = block * kThreads + threadIdx.x;
    const auto at = Position<kGeneral>::Nth(grid, index);
    const auto values = Chunk<kType>::Load(task.values, at);
    Encoder<F, kGeneral>(task).Write(values, at, [&] { return Position<true>::Nth(grid, index); });
  }
};

// mx4. A warp's 16 groups are 272 bytes, which it lines up in shared memory and stores as 17
// vectors, where the output has no gaps.
template <class F, DType kType>
struct QuantizeInline : BodyDefaults {
  static constexpr int kMinBlocks = kType == DType::kF32 ? 6 : 8;

  static Grid Plan(const Task& task) { return GridOfChunks(task, 2, kThreads); }

  template <bool kGeneral>
  static __device__ __forceinline__ void Run(const Task& task, const Grid& grid, uint32_t block) {
    __shared__ Vector lined_up[kThreads / 32][kInlineGroupBytes];
    const uint32_t index = block * kThreads + threadIdx.x;
    const auto at = Position<kGeneral>::Nth(grid, index);
    const auto values = Chunk<kType>::Load(task.values, at);
    const Encoder<F, kGeneral> encoder(task);
    const auto scale = encoder.ScaleAcrossLanes(values);
    const auto codes = encoder.Encode(values, scale, at);

    const Plane& data = task.rowwise.data;
    const bool gapless =
        data.pitch == ChunkOffset<F>(grid.across.value) && IsAligned<16>(data.bytes);
    if ((kGeneral && !gapless) || (index | 31) >= grid.chunks) {
      if (index >= grid.chunks) return;
      encoder.StoreCodes(codes, at);
      if (at.chunk % 2 == 0) encoder.StoreScale(scale.stored, at.row, at.chunk / 2);
      return;
    }
    const uint32_t lane = threadIdx.x % 32;
    Vector* line = lined_up[threadIdx.x / 32];
    uint8_t* mine = reinterpret_cast<uint8_t*>(line) + ChunkOffset<F>(lane);
#pragma unroll
    for (int i = 0; i < 8; ++i) mine[i] = codes.word[i / 4] >> (i % 4 * 8);
    if (lane % 2 == 1) mine[8] = scale.stored;
    __syncwarp();
    if (lane < kInlineGroupBytes)
      StoreAligned<16>(data.bytes + ChunkOffset<F>(index - lane) + 16 * lane, line[lane]);
  }
};

// fp8-tensor, once its amax is known.
template <class F, DType kType>
struct QuantizeTensor : BodyDefaults {
  static constexpr int kMinBlocks = kType == DType::kF32 ? 6 : 8;

  static Grid Plan(const Task& task) {
    Grid grid = GridOfChunks(task, 1, kThreads);
    grid.blocks = Max(grid.blocks, 1U);  // An empty tensor still has a scale.
    return grid;
  }

  template <bool kGeneral>
  static __device__ __forceinline__ void Run(const Task& task, const Grid& grid, uint32_t block) {
    const auto at = Position<kGeneral>::Nth(grid, block * kThreads + threadIdx.x);
    const auto values = Chunk<kType>::Load(task.values, at);
    const Encoder<F, kGeneral> encoder(task);
    const auto scale = encoder.ScaleFor(encoder.context().tensor_amax);
    if (block == 0 && threadIdx.x == 0) encoder.StoreScale(scale.stored, 0, 0);
    auto codes = encoder.Encode(values, scale, at);
    // A supplied amax cannot answer for a NaN, so the element's own code does.
    if (scale.finite && !IsFinite(values.Amax())) {
      task.result->nonfinite = 1;
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        if (IsFinite(MagnitudeBits(values[i]))) continue;
        codes.word[i / 4] = (codes.word[i / 4] & ~(0xFFU << (i % 4 * 8))) | kE4m3Nan << (i % 4 * 8);
      }
    }
    if (at.count > 0) encoder.StoreCodes(codes, at);
  }
};

}  // namespace quantd::cuda
