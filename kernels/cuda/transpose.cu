// Transposed and both-ways quantize. A thread block reads a 128x128 tile once, casts its rows from
// registers if they are wanted, and casts its columns through shared memory.
#include "kernels/cuda/encode.cuh"
#include "kernels/cuda/swizzle_padding.cuh"

namespace quantd::cuda {
namespace {

constexpr int kSide = 128;
constexpr int kLanes = kSide / kChunk;

// A tile in shared memory. Eight lanes write a row or read a column together, and the vectors of
// each row are permuted so that neither has a bank conflict.
template <DType kType>
class SharedTile {
 public:
  using Values = Chunk<kType>;
  static constexpr int kRowVectors = kLanes * Values::kVectors;
  static constexpr int kColumnsPerWord = 4 / Values::kElementBytes;

  __device__ __forceinline__ explicit SharedTile(Vector* vectors) : vectors_(vectors) {}

  __device__ __forceinline__ void Put(int row, int chunk, const Values& values) {
#pragma unroll
    for (int v = 0; v < Values::kVectors; ++v)
      vectors_[Place(row, chunk * Values::kVectors + v)] = values.Get(v);
  }

  // Chunk number `chunk` of each column in word number `word` of the rows.
  __device__ __forceinline__ void GetColumns(int word, int chunk,
                                             Values (&columns)[kColumnsPerWord]) const {
    const auto* top =
        reinterpret_cast<const uint32_t*>(vectors_ + Place(chunk * kChunk, word / 4)) + word % 4;
    constexpr int kPitch = kRowVectors * 4;
#pragma unroll
    for (int i = 0; i < kChunk; i += kColumnsPerWord) {
      if constexpr (kColumnsPerWord == 1) {
        columns[0].word[i] = top[i * kPitch];
      } else {
        columns[0].word[i / 2] = __byte_perm(top[i * kPitch], top[(i + 1) * kPitch], 0x5410);
        columns[1].word[i / 2] = __byte_perm(top[i * kPitch], top[(i + 1) * kPitch], 0x7632);
      }
    }
  }

 private:
  static __device__ __forceinline__ int Place(int row, int vector) {
    return row * kRowVectors + (vector ^ (vector / 8) ^ (row / kChunk));
  }

  Vector* vectors_;
};

// Tiles are visited down bands of kBand tile rows, so that the blocks that run together cover long
// runs of both the input's rows and the output's. `across` holds the tiles of a band.
template <class F, DType kType>
struct QuantizeTiles : BodyDefaults {
  using Tile = SharedTile<kType>;
  static constexpr int kSharedBytes = kSide * Tile::kRowVectors * sizeof(Vector);
  static constexpr int kMinBlocks = kType == DType::kF32 ? 2 : 4;
  static constexpr int kRowStep = kThreads / kLanes;
  static constexpr int kHeld = kSide / kRowStep;
  static constexpr int kBandLog2 = 4;

  static Grid Plan(const Task& task) {
    Grid grid = GridOfRows(task);
    const int64_t down = CeilDiv<int64_t>(task.rows, kSide);
    while (grid.lanes_log2 < kBandLog2 && 2 << grid.lanes_log2 <= down) ++grid.lanes_log2;
    const int64_t band_tiles = CeilDiv<int64_t>(task.columns, kSide) << grid.lanes_log2;
    grid.across = Divisor::Of(band_tiles);
    grid.blocks = grid.work_blocks = band_tiles * CeilDiv<int64_t>(down, 1 << grid.lanes_log2);
    if (task.swizzled) {
      const int64_t padding =
          Max(SwizzlePadding(task.rows, task.columns / F::kRegionColumns).total,
              SwizzlePadding(task.columns, task.rows / F::kRegionColumns).total);
      grid.blocks += CeilDiv<int64_t>(padding, kThreads);
    }
    return grid;
  }

  static __device__ __forceinline__ void ClearPadding(const Task& task, const Grid& grid,
                                                      uint32_t block) {
    const int64_t first = int64_t{block - grid.work_blocks} * kThreads + threadIdx.x;
    const int64_t step = int64_t{grid.blocks - grid.work_blocks} * kThreads;
    ClearSwizzlePadding<F>(task.transposed.scale, task.columns, task.rows / F::kRegionColumns,
                           first, step);
    if (task.rowwise.data.bytes == nullptr) return;
    ClearSwizzlePadding<F>(task.rowwise.scale, task.rows, task.columns / F::kRegionColumns, first,
                           step);
  }

  template <bool kGeneral>
  static __device__ __forceinline__ void Run(const Task& task, const Grid& grid, uint32_t block) {
    extern __shared__ Vector shared[];
    if (block >= grid.work_blocks) return ClearPadding(task, grid, block);
    const uint32_t band = grid.across.Divide(block);
    const uint32_t within = block - band * grid.across.value;
    const uint32_t tile_column = within >> grid.lanes_log2;
    const uint32_t tile_row = (band << grid.lanes_log2) + within - (tile_column << grid.lanes_log2);
    if (tile_row * kSide >= grid.rows) return;
    const int lane = threadIdx.x % kLanes;
    const int line = threadIdx.x / kLanes;
    Tile tile(shared);

    const uint32_t first_row = tile_row * kSide + line;
    const uint32_t chunk = tile_column * kLanes + lane;
    const auto at = [&](int i) {
      return Position<kGeneral>::At(grid, first_row + i * kRowStep, chunk);
    };
    Chunk<kType> held[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; ++i) held[i] = Chunk<kType>::Load(task.values, at(i));
#pragma unroll
    for (int i = 0; i < kHeld; ++i) tile.Put(line + i * kRowStep, lane, held[i]);
    if (task.rowwise.data.bytes != nullptr) {
      const Encoder<F, kGeneral> encoder(task);
#pragma unroll
      for (int i = 0; i < kHeld; ++i) encoder.Write(held[i], at(i));
    }
    __syncthreads();

    const Encoder<F, kGeneral, /*kTransposed=*/true> encoder(task);
    const uint32_t chunk_down = tile_row * kLanes + lane;
    const int count = Min(Max<int>(grid.rows - chunk_down * kChunk, 0), kChunk);
#pragma unroll 1
    for (int word = line; word < Tile::kRowVectors * 4; word += kRowStep) {
      Chunk<kType> columns[Tile::kColumnsPerWord];
      tile.GetColumns(word, lane, columns);
#pragma unroll
      for (int i = 0; i < Tile::kColumnsPerWord; ++i) {
        const uint32_t column = tile_column * kSide + word * Tile::kColumnsPerWord + i;
        encoder.Write(columns[i], {column, chunk_down, column < task.columns ? count : 0});
      }
    }
  }
};

}  // namespace

KernelEntry TransposeEntry(const Kernel& kernel) {
  KernelEntry entry;
  VisitFormat(kernel.format, [&]<class F>(F) {
    if constexpr (F::kTransposes) entry = EntryFor<QuantizeTiles, F>(kernel.dtype);
  });
  return entry;
}

}  // namespace quantd::cuda
