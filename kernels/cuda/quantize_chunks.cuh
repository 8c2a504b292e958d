// Quantize kernels in which a thread casts one chunk, in row-major order: the formats whose
// regions are short runs of a row, and fp8-tensor. More work for each thread is slower on mid-size
// tensors.
#pragma once

#include "kernels/cuda/encode.cuh"

namespace quantd::cuda {

template <class F, DType kType, int kHeld = 1>
struct QuantizeChunks : BodyDefaults {
  static constexpr int kThreads = 128 * kHeld;
  static constexpr int kMinBlocks = (SizeOf(kType) * kHeld > 2 ? 1536 : 2048) / kThreads;
  // A batch's blocks wait for their task first, and need more loads in flight to make up for it.
  using Batched = QuantizeChunks<F, kType, kType == DType::kF32 ? 1 : 2>;
  // So does nvfp4, whose threads compute for longer. On smaller tensors it is slower.
  using Large = std::conditional_t<kHasGlobalScale<F>, Batched, QuantizeChunks>;
  static constexpr uint32_t kLanes = F::kRegionColumns / kChunk;
  // With swizzled scales a warp takes a tile's width from each of kRows rows, whose scales are
  // adjacent. The grid covers the padding too, and `across` holds the tiles of a row.
  static constexpr uint32_t kRun = kLanes * kSwizzleColumns, kRows = 32 / kRun;

  static Grid Plan(const Task& task) {
    if (!task.swizzled) return GridOfChunks(task, kLanes, kThreads * kHeld);
    Grid grid = GridOfRows(task);
    const int64_t across = CeilDiv(grid.whole_chunks, kRun);
    grid.across = Divisor::Of(across);
    grid.chunks = RoundUp<int64_t>(task.rows, kSwizzleRows) * across * kRun;
    grid.blocks = grid.chunks / (kThreads * kHeld);
    return grid;
  }

  template <bool kGeneral>
  static __device__ __forceinline__ void RunSwizzled(const Task& task, const Grid& grid,
                                                     uint32_t block) {
    constexpr uint32_t kWarpsOfTile = kSwizzleRows / kRows;
    const uint32_t lane = threadIdx.x % 32;
    Position<kGeneral> at[kHeld];
    Chunk<kType> held[kHeld];
    uint8_t* scales[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const uint32_t warp = (block * kHeld + i) * (kThreads / 32) + threadIdx.x / 32;
      const uint32_t group = grid.across.Divide(warp), tile = warp - group * grid.across.value;
      const uint32_t band = group / kWarpsOfTile, turn = group % kWarpsOfTile;
      const uint32_t row =
          band * kSwizzleRows + turn * (kRows / 4) + lane / kRun % 4 * 32 + lane / kRun / 4;
      at[i] = Position<kGeneral>::At(grid, row, tile * kRun + lane % kRun);
      if (!kGeneral) at[i].row = 0, at[i].chunk += row * grid.whole_chunks;
      held[i] = Chunk<kType>::Load(task.values, at[i]);
      const uint32_t within = (turn * 32 + lane) / kLanes;
      scales[i] =
          kGeneral ? task.rowwise.scale.At(band, int64_t{tile} * 512 + within)
                   : task.rowwise.scale.bytes + ((band * grid.across.value + tile) * 512 + within);
    }
    const Encoder<F, kGeneral> encoder(task);
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const auto scale = encoder.ScaleAcrossLanes(held[i]);
      if (lane % kLanes == 0) *scales[i] = at[i].count > 0 ? scale.stored : 0;
      if (at[i].count > 0) encoder.StoreCodes(encoder.Encode(held[i], scale, at[i]), at[i]);
    }
  }

  template <bool kGeneral>
  static __device__ __forceinline__ void Run(const Task& task, const Grid& grid, uint32_t block) {
    if constexpr (sizeof(typename F::Scale::Stored) == 1) {
      if (task.swizzled) return RunSwizzled<kGeneral>(task, grid, block);
    }
    const auto at = [&](int i) {
      return Position<kGeneral>::Nth(grid, (block * kHeld + i) * kThreads + threadIdx.x);
    };
    Chunk<kType> held[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; ++i) held[i] = Chunk<kType>::Load(task.values, at(i));
    const Encoder<F, kGeneral> encoder(task);
#pragma unroll
    for (int i = 0; i < kHeld; ++i) encoder.Write(held[i], at(i));
  }
};

// mx4. A warp's 16 groups are 272 bytes, which it lines up in shared memory and stores as 17
// vectors, where the output has no gaps.
template <class F, DType kType>
struct QuantizeInline : BodyDefaults {
  static constexpr bool kSharesMemory = true;
  static constexpr int kThreads = 128;
  static constexpr int kMinBlocks = kType == DType::kF32 ? 12 : 16;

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
