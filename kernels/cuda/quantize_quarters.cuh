// Transposed and both-ways quantize, and square blocks, of a lean task of 16-bit values.
#pragma once

#include "kernels/cuda/quarter_writer.cuh"
#include "kernels/cuda/square_blocks.cuh"

namespace quantd::cuda {

// NVFP4 is bound by arithmetic. With kOverlaps a block takes several tiles, and the next is on its
// way to shared memory while one is cast. The others are bound by memory, which is fastest if
// neighbouring tiles are written at the same moment: a block takes one tile, and FP8's wait for
// each other in clusters.
template <class F, DType kType, bool kOverlaps = kHasGlobalScale<F>>
struct QuantizeQuarters : BodyDefaults {
  using Rowwise = QuarterWriter<F, kType, false>;
  using Transposed = QuarterWriter<F, kType, true>;
  using Tile = typename Rowwise::Tile;
  static constexpr bool kFp8 = F::Element::kStoredBits == 8;
  static constexpr int kSharedBytes = (kOverlaps ? 2 : 1) * kQuarterTileBytes;
  static constexpr int kMinBlocks = kOverlaps ? 3 : 4;
  static constexpr int kCluster = kFp8 ? 4 : 1;
  // The blocks that an H200 runs at once. One block's tiles are this far apart.
  static constexpr uint32_t kWave = 132 * kMinBlocks;

  static Grid Plan(const Task& task) {
    const bool rowwise = task.rowwise.data.bytes != nullptr;
    Grid grid = GridOfTiles<F>(task, rowwise ? (kFp8 ? 1 : 3) : 7);
    grid.scale_steps[0] = Rowwise::StepsOf(task), grid.scale_steps[1] = Transposed::StepsOf(task);
    if (kOverlaps) {
      grid.turns = !rowwise ? 6 : (F::kBlockRows > 1 ? 2 : 4);
      const uint32_t round = grid.turns * kWave;
      grid.work_blocks = grid.tiles / round * kWave + Min(grid.tiles % round, kWave);
    }
    grid.blocks = RoundUp<uint32_t>(grid.work_blocks + TileRest<F>::Blocks(task), kCluster);
    return grid;
  }

  static __device__ __forceinline__ void CastLines(const Task& task, const Tile& tile,
                                                   const Rowwise& rowwise,
                                                   const Transposed& transposed, TileAt at) {
    Chunk<kType> two[2];
    if (const auto to = rowwise.TargetOf(at); rowwise.wanted() && rowwise.HasLines(to)) {
#pragma unroll
      for (int turn = 0; turn < 2; ++turn) {
        tile.GetRow(turn, two);
        rowwise.Write(to, turn, two);
      }
    }
    if (const auto to = transposed.TargetOf(at); transposed.HasLines(to)) {
#pragma unroll
      for (int turn = 0; turn < 2; ++turn) {
        tile.GetColumn(turn, two);
        if (kTrains<F> && task.hadamard) two[0] = Transformed(two[0]), two[1] = Transformed(two[1]);
        transposed.Write(to, turn, two);
      }
    }
  }

  template <bool kGeneral>
  static __device__ __forceinline__ void Run(const Task& task, const Grid& grid, uint32_t block) {
    extern __shared__ __align__(128) Vector shared[];
    if (block >= grid.work_blocks) return TileRest<F>::Run(task, block - grid.work_blocks);
    const auto memory = [](uint32_t stage) {
      return reinterpret_cast<uint8_t*>(shared) + stage * kQuarterTileBytes;
    };
    uint32_t index = kOverlaps ? block + block / kWave * (grid.turns - 1) * kWave : block;
    const uint32_t end = Min(index + grid.turns * kWave, grid.tiles);
    TileAt next = TileAt::Nth(grid, index);
    Tile(memory(0)).Fetch(task.values, grid.rows, next);
    const Rowwise rowwise(task, grid);
    const Transposed transposed(task, grid);
    if (kFp8 && F::kRegionRows != kWhole && task.layout == ScaleLayout::kPlain && rowwise.wanted())
      rowwise.PrefetchScales(next), transposed.PrefetchScales(next);
    uint32_t stage = 0;
#pragma unroll 1
    do {
      const TileAt at = next;
      index += kWave;
      next = TileAt::Nth(grid, index);
      AwaitCopies();
      __syncthreads();
      if (kCluster > 1) AwaitCluster();
      if (kOverlaps && index < end) Tile(memory(stage ^ 1)).Fetch(task.values, grid.rows, next);
      if constexpr (F::kBlockRows > 1) {
        CastSquareBlocks(task, memory(stage), rowwise, transposed, at);
      } else {
        CastLines(task, Tile(memory(stage)), rowwise, transposed, at);
      }
      stage ^= 1;
    } while (kOverlaps && index < end);
  }
};

}  // namespace quantd::cuda
