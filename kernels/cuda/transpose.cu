// Transposed and both-ways quantize. A thread block reads a 128x128 tile into shared memory, and
// casts its columns from there, and its rows too if they are wanted.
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

  // Copies the whole tile of a plain task, with zeros outside the matrix. No register is held while
  // the bytes are on their way, so more blocks fit on a multiprocessor.
  template <int kThreads>
  __device__ __forceinline__ void Fill(const Plane& plane, uint32_t first_row, int rows,
                                       uint32_t tile_column) {
    constexpr int kStep = kThreads / kRowVectors;
    const int vector = threadIdx.x % kRowVectors, top = threadIdx.x / kRowVectors;
    const int64_t offset = (int64_t{tile_column} * kRowVectors + vector) * 16;
    if (offset >= plane.pitch) rows = 0;
    const uint8_t* from = plane.At(first_row + top, offset);
#pragma unroll
    for (int row = 0; row < kSide; row += kStep, from += kStep * plane.pitch) {
      const auto to =
          static_cast<uint32_t>(__cvta_generic_to_shared(vectors_ + Place(top + row, vector)));
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                   "r"(top + row < rows ? 16 : 0)
                   : "memory");
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
  }

  __device__ __forceinline__ Values GetRow(int row, int chunk) const {
    Values values;
#pragma unroll
    for (int v = 0; v < Values::kVectors; ++v)
      values.Set(v, vectors_[Place(row, chunk * Values::kVectors + v)]);
    return values;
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

// Tiles are visited down bands of tile rows, so that the blocks that run together write long runs
// of the output's rows: tall bands for transposed output alone, and low ones for both. `across`
// holds the tiles of a band.
template <class F, DType kType>
struct QuantizeTiles : BodyDefaults {
  static constexpr bool kSharesMemory = true;
  using Tile = SharedTile<kType>;
  static constexpr int kSharedBytes = kSide * Tile::kRowVectors * sizeof(Vector);
  static constexpr int kMinBlocks = kType == DType::kF32 ? 3 : 5;
  static constexpr int kRowStep = kThreads / kLanes;
  static constexpr int kHeld = kSide / kRowStep;

  static Grid Plan(const Task& task) {
    Grid grid = GridOfRows(task);
    const int64_t down = CeilDiv<int64_t>(task.rows, kSide);
    const uint32_t band_log2 = task.rowwise.data.bytes == nullptr ? 7 : 2;
    while (grid.lanes_log2 < band_log2 && 2 << grid.lanes_log2 <= down) ++grid.lanes_log2;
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
    extern __shared__ __align__(128) Vector shared[];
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
    if constexpr (kGeneral) {
#pragma unroll 2
      for (int i = 0; i < kHeld; ++i)
        tile.Put(line + i * kRowStep, lane, Chunk<kType>::Load(task.values, at(i)));
    } else {
      tile.template Fill<kThreads>(task.values, tile_row * kSide,
                                   Min<uint32_t>(grid.rows - tile_row * kSide, kSide), tile_column);
    }
    __syncthreads();
    if (task.rowwise.data.bytes != nullptr) {
      const Encoder<F, kGeneral> encoder(task, task.swizzled);
#pragma unroll 2
      for (int i = 0; i < kHeld; ++i) encoder.Write(tile.GetRow(line + i * kRowStep, lane), at(i));
    }

    const Encoder<F, kGeneral, /*kTransposed=*/true> encoder(task, task.swizzled);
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
