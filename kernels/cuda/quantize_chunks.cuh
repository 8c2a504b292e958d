// Quantize kernels in which a thread casts one chunk, in row-major order: the formats whose
// regions are short runs of a row, and fp8-tensor. More work for each thread is slower on mid-size
// tensors.
#pragma once

#include "kernels/cuda/encode.cuh"

namespace quantd::cuda {

// The position of a thread's chunk. `across` holds the chunks of a row, padded to whole regions.
struct ChunkPosition {
  uint32_t row, chunk;
  int count;

  __device__ __forceinline__ ChunkPosition(const Grid& grid, uint32_t index)
      : row(grid.across.Divide(index)),
        chunk(index - row * grid.across.value),
        count(ElementsIn<kChunk>(grid, row, chunk)) {}
};

inline Grid ChunkGrid(const Task& task, int lanes_per_region, int chunks_per_block) {
  Grid grid = GridOfUnits(task, kChunk);
  const int64_t across = RoundUp<int64_t>(CeilDiv<int64_t>(task.columns, kChunk), lanes_per_region);
  grid.across = Divisor::Of(across);
  grid.blocks = grid.work_blocks = CeilDiv<int64_t>(task.rows * across, chunks_per_block);
  return grid;
}

// The padding of swizzled scales: the columns beside the matrix, then the rows beneath it.
struct SwizzlePadding {
  int64_t rows, columns, extra_columns, beside, total;

  QD_SHARED SwizzlePadding(int64_t rows, int64_t columns)
      : rows(rows),
        columns(columns),
        extra_columns(-columns & (kSwizzleColumns - 1)),
        beside(rows * extra_columns),
        total(beside + (-rows & (kSwizzleRows - 1)) * (columns + extra_columns)) {}
};

// Clears the padding's bytes from `first` on, `step` apart.
template <class F>
__device__ __noinline__ void ClearSwizzlePadding(Plane scale, int64_t rows, int64_t columns,
                                                 int64_t first, int64_t step) {
  const SwizzlePadding padding(rows, columns);
  for (int64_t i = first; i < padding.total; i += step) {
    const bool beside = i < padding.beside;
    const int64_t width = beside ? padding.extra_columns : columns + padding.extra_columns;
    const int64_t n = beside ? i : i - padding.beside;
    *ScaleAddress<F>({.scale = scale}, true, n / width + (beside ? 0 : rows),
                     n % width + (beside ? columns : 0)) = 0;
  }
}

template <class F, DType kType>
struct QuantizeChunks : BodyDefaults {
  static constexpr int kMinBlocks = kType == DType::kF32 ? 6 : 8;
  static constexpr bool kSwizzles = sizeof(typename F::Scale::Stored) == 1;

  static Grid Plan(const Task& task) {
    Grid grid = ChunkGrid(task, F::kRegionColumns / kChunk, kThreads);
    if (task.swizzled) {
      grid.blocks += CeilDiv<int64_t>(
          SwizzlePadding(task.rows, task.columns / F::kRegionColumns).total, kThreads);
    }
    return grid;
  }

  template <bool kEveryOption>
  static __device__ __forceinline__ void Run(const Task& task, const Grid& grid, uint32_t block) {
    if (kSwizzles && block >= grid.work_blocks) {
      ClearSwizzlePadding<F>(task.rowwise.scale, task.rows, task.columns / F::kRegionColumns,
                             int64_t{block - grid.work_blocks} * kThreads + threadIdx.x,
                             int64_t{grid.blocks - grid.work_blocks} * kThreads);
      return;
    }
    const ChunkPosition at(grid, block * kThreads + threadIdx.x);
    const auto values = Chunk<kType>::Load(task, grid, at.row, at.chunk);
    Encoder<F, kEveryOption>(task).Write(values, at.row, at.chunk, at.count);
  }
};

// mx4. A warp's 16 groups are 272 bytes, which it lines up in shared memory and stores as 17
// vectors, where the output has no gaps.
template <class F, DType kType>
struct QuantizeInline : BodyDefaults {
  static constexpr int kMinBlocks = kType == DType::kF32 ? 6 : 8;

  static Grid Plan(const Task& task) { return ChunkGrid(task, 2, kThreads); }

  template <bool kEveryOption>
  static __device__ __forceinline__ void Run(const Task& task, const Grid& grid, uint32_t block) {
    __shared__ Vector lined_up[kThreads / 32][kInlineGroupBytes];
    const uint32_t index = block * kThreads + threadIdx.x;
    const ChunkPosition at(grid, index);
    const auto values = Chunk<kType>::Load(task, grid, at.row, at.chunk);
    const Encoder<F, kEveryOption> encoder(task);
    const auto scale = encoder.ScaleAcrossLanes(values);
    const auto codes = encoder.Encode(values, scale, at.row, at.chunk);

    const Plane& data = task.rowwise.data;
    if (data.pitch != ChunkOffset<F>(grid.across.value) || !IsAligned<16>(data.bytes) ||
        (index | 31) >= grid.rows * grid.across.value) {
      if (at.row >= grid.rows) return;
      encoder.StoreCodes(codes, at.row, at.chunk, kChunk);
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
    Grid grid = ChunkGrid(task, 1, kThreads);
    grid.blocks = Max(grid.blocks, 1U);  // An empty tensor still has a scale.
    return grid;
  }

  template <bool kEveryOption>
  static __device__ __forceinline__ void Run(const Task& task, const Grid& grid, uint32_t block) {
    const ChunkPosition at(grid, block * kThreads + threadIdx.x);
    const auto values = Chunk<kType>::Load(task, grid, at.row, at.chunk);
    const Encoder<F, kEveryOption> encoder(task);
    const auto scale = encoder.ScaleFor(encoder.context().tensor_amax);
    if (block == 0 && threadIdx.x == 0) encoder.StoreScale(scale.stored, 0, 0);
    auto codes = encoder.Encode(values, scale, at.row, at.chunk);
    // A supplied amax cannot answer for a NaN, so the element's own code does.
    if (scale.finite && !IsFinite(values.Amax())) {
      task.result->nonfinite = 1;
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        if (IsFinite(MagnitudeBits(values[i]))) continue;
        codes.word[i / 4] = (codes.word[i / 4] & ~(0xFFU << (i % 4 * 8))) | kE4m3Nan << (i % 4 * 8);
      }
    }
    encoder.StoreCodes(codes, at.row, at.chunk, at.count);
  }
};

}  // namespace quantd::cuda
