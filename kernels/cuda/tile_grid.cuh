// How a matrix is cut into 128x128 tiles, for the kernels that cast its columns.
#pragma once

#include "kernels/cuda/encode.cuh"

namespace quantd::cuda {

inline constexpr int kSide = 128;
inline constexpr int kSideChunks = kSide / kChunk;

// A tile's place among the tiles.
struct TileAt {
  uint32_t row, column;

  // Tiles are visited down bands of tile rows, so that those that are cast together give long runs
  // of each output's rows. The last band may reach past the matrix.
  static __device__ __forceinline__ TileAt Nth(const Grid& grid, uint32_t index) {
    const uint32_t band = grid.band_tiles.Divide(index);
    const uint32_t within = index - band * grid.band_tiles.value, column = within >> grid.band_log2;
    return {((band - column) << grid.band_log2) + within, column};
  }
};

// Blocks at the end of the grid write the zeros around the scales, or a tensor's one scale.
template <class F>
struct TileRest {
  static constexpr int kThreads = BodyDefaults::kThreads;

  static QD_SHARED ScalePadding PaddingOf(const Task& task, bool transposed) {
    return {task.layout, transposed ? task.columns : task.rows,
            CeilDiv<int64_t>(transposed ? task.rows : task.columns, Max(F::kRegionColumns, 1))};
  }

  static int64_t Blocks(const Task& task) {
    if (F::kRegionRows == kWhole) return 1;
    return CeilDiv<int64_t>(Max(PaddingOf(task, false).total, PaddingOf(task, true).total),
                            kThreads);
  }

  static __device__ __noinline__ void Run(const Task& task, uint32_t block) {
    const int64_t i = int64_t{block} * kThreads + threadIdx.x;
    if (task.rowwise.scale.bytes != nullptr) Write<false>(task, i);
    if (task.transposed.scale.bytes != nullptr) Write<true>(task, i);
  }

  template <bool kTransposed>
  static __device__ __forceinline__ void Write(const Task& task, int64_t i) {
    const Encoder<F, true, kTransposed> encoder(task, task.layout);
    if constexpr (F::kRegionRows == kWhole) {
      if (i == 0) encoder.StoreScale(encoder.ScaleFor(encoder.context().tensor_amax).stored, 0, 0);
    } else if (const ScalePadding padding = PaddingOf(task, kTransposed); i < padding.total) {
      const bool beside = i < padding.beside;
      const int64_t width = padding.extra_columns + (beside ? 0 : padding.columns);
      const int64_t n = beside ? i : i - padding.beside;
      encoder.StoreScale(0, n / width + (beside ? 0 : padding.rows),
                         n % width + (beside ? padding.columns : 0));
    }
  }
};

// With a block for each tile. Bands should be tall for transposed output alone, and low otherwise.
template <class F>
Grid GridOfTiles(const Task& task, uint32_t tallest_log2) {
  Grid grid = GridOfRows(task);
  const int64_t down = CeilDiv<int64_t>(task.rows, kSide);
  while (grid.band_log2 < tallest_log2 && 2 << grid.band_log2 <= down) ++grid.band_log2;
  const int64_t band_tiles = CeilDiv<int64_t>(task.columns, kSide) << grid.band_log2;
  grid.band_tiles = Divisor::Of(band_tiles);
  grid.tiles = grid.work_blocks = band_tiles * CeilDiv<int64_t>(down, 1 << grid.band_log2);
  grid.blocks = grid.work_blocks + TileRest<F>::Blocks(task);
  return grid;
}

}  // namespace quantd::cuda
