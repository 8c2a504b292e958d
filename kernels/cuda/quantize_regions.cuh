// Quantize kernels whose regions span many warps: fp8-row and fp8-block. A region stays in
// registers between its amax and its cast, so it is read once.
#pragma once

#include "kernels/cuda/encode.cuh"

namespace quantd::cuda {

// A row belongs to 2^row_lanes_log2 adjacent threads. What they cannot hold is read a second time.
template <class F, DType kType>
struct QuantizeRows : BodyDefaults {
  static constexpr bool kSharesMemory = true;
  static constexpr int kHeld = kType == DType::kF32 ? 2 : 4;
  static constexpr int kMinBlocks = 4;

  static Grid Plan(const Task& task) {
    // Enough threads to occupy any current GPU. With fewer, rows spread over more of them.
    constexpr int64_t kFullGrid = 1 << 17;
    Grid grid = GridOfRows(task);
    const int64_t chunks = CeilDiv<int64_t>(task.columns, kChunk);
    for (int64_t lanes = 1; lanes < Min<int64_t>(kThreads, chunks);
         lanes *= 2, ++grid.row_lanes_log2) {
      if (lanes >= 8 && lanes * kHeld >= chunks && task.rows * lanes >= kFullGrid) break;
    }
    grid.row_chunks.value = chunks;
    grid.blocks = CeilDiv<int64_t>(task.rows << grid.row_lanes_log2, kThreads);
    return grid;
  }

  template <bool kGeneral>
  static __device__ __forceinline__ void Run(const Task& task, const Grid& grid, uint32_t block) {
    const uint32_t lanes = 1U << grid.row_lanes_log2;
    const uint32_t lane = threadIdx.x & (lanes - 1);
    const uint32_t row =
        block * (kThreads >> grid.row_lanes_log2) + (threadIdx.x >> grid.row_lanes_log2);

    const auto at = [&](uint32_t chunk) { return Position<kGeneral>::At(grid, row, chunk); };

    Chunk<kType> held[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; ++i) held[i] = Chunk<kType>::Load(task.values, at(lane + i * lanes));
    uint32_t amax = 0;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) amax = Max(amax, held[i].Amax());
    for (uint32_t chunk = lane + kHeld * lanes; chunk < grid.row_chunks.value; chunk += lanes) {
      amax = Max(amax, Chunk<kType>::Load(task.values, at(chunk)).Amax());
    }
    if (lanes >= 32) {
      amax = WarpsMax(amax, lanes / 32);
    } else {
      for (uint32_t step = 1; step < lanes; step *= 2)
        amax = Max(amax, __shfl_xor_sync(kAllLanes, amax, step));
    }
    if (row >= grid.rows) return;

    const Encoder<F, kGeneral> encoder(task);
    const auto scale = encoder.ScaleFor(amax);
    if (lane == 0) encoder.StoreScale(scale.stored, row, 0);
    const auto write = [&](const Chunk<kType>& values, uint32_t chunk) {
      encoder.StoreCodes(encoder.Encode(values, scale, at(chunk)), at(chunk));
    };
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (lane + i * lanes < grid.row_chunks.value) write(held[i], lane + i * lanes);
    }
    for (uint32_t chunk = lane + kHeld * lanes; chunk < grid.row_chunks.value; chunk += lanes) {
      write(Chunk<kType>::Load(task.values, at(chunk)), chunk);
    }
  }
};

// A thread block casts one region.
template <class F, DType kType>
struct QuantizeBlocks : BodyDefaults {
  static constexpr bool kSharesMemory = true;
  static constexpr int kThreads = 512;
  static constexpr int kMinBlocks = kType == DType::kF32 ? 2 : 3;
  static constexpr int kLanes = F::kRegionColumns / kChunk;
  static constexpr int kRowStep = kThreads / kLanes;
  static constexpr int kHeld = F::kRegionRows / kRowStep;

  static Grid Plan(const Task& task) {
    Grid grid = GridOfRows(task);
    const int64_t across = CeilDiv<int64_t>(task.columns, F::kRegionColumns);
    grid.band_tiles = Divisor::Of(across);
    grid.row_step = F::kRegionRows;
    grid.padded_rows = RoundUp(grid.rows, grid.row_step);
    grid.blocks = across * (grid.padded_rows / F::kRegionRows);
    return grid;
  }

  template <bool kGeneral>
  static __device__ __forceinline__ void Run(const Task& task, const Grid& grid, uint32_t block) {
    const uint32_t region_row = grid.band_tiles.Divide(block);
    const uint32_t region_column = block - region_row * grid.band_tiles.value;
    const uint32_t first_row = region_row * F::kRegionRows + threadIdx.x / kLanes;
    const uint32_t chunk = region_column * kLanes + threadIdx.x % kLanes;

    const auto at = [&](int i) {
      return Position<kGeneral>::At(grid, first_row + i * kRowStep, chunk);
    };

    Chunk<kType> held[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; ++i) held[i] = Chunk<kType>::Load(task.values, at(i));
    uint32_t amax = 0;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) amax = Max(amax, held[i].Amax());
    amax = WarpsMax(amax, kThreads / 32);
    if (first_row >= grid.rows) return;

    const Encoder<F, kGeneral> encoder(task);
    const auto scale = encoder.ScaleFor(amax);
    if (threadIdx.x == 0) encoder.StoreScale(scale.stored, region_row, region_column);
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (at(i).count > 0) encoder.StoreCodes(encoder.Encode(held[i], scale, at(i)), at(i));
    }
  }
};

}  // namespace quantd::cuda
