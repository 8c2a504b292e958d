// Transposed and both-ways quantize. A thread block reads a 128x128 tile into shared memory, and
// casts its columns from there, and its rows too if they are wanted.
#pragma once

#include "kernels/cuda/encode.cuh"

namespace quantd::cuda {

inline constexpr int kSide = 128;
inline constexpr int kSideChunks = kSide / kChunk;

// A tile in shared memory. Eight lanes write a row or read a column together, and the vectors of
// each row are permuted so that neither has a bank conflict. With kPairs, it is read two chunks at
// a time, by four lanes.
template <DType kType, bool kPairs>
class SharedTile {
 public:
  using Values = Chunk<kType>;
  static constexpr int kRowVectors = kSideChunks * Values::kVectors;
  static constexpr int kColumnsPerWord = 4 / Values::kElementBytes;

  __device__ __forceinline__ explicit SharedTile(Vector* vectors) : vectors_(vectors) {}

  __device__ __forceinline__ void Put(int row, int chunk, const Values& values) {
#pragma unroll
    for (int v = 0; v < Values::kVectors; ++v)
      vectors_[Place(row, chunk * Values::kVectors + v)] = values.Get(v);
  }

  // Copies the whole tile of a lean task, with zeros outside the matrix. No register is held while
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
      CopyAsync<16>(vectors_ + Place(top + row, vector), from, top + row < rows);
    }
    AwaitCopies();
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

  // A warp takes the eight columns of one vector. Lane 4c + q gets pair q of column c: ldmatrix
  // gives it two rows of each 8x8 matrix, whose rows may be anywhere.
  __device__ __forceinline__ void GetColumnPairs(int vector, Values (&pair)[2]) const {
    const int lane = threadIdx.x % 32;
    const auto top = static_cast<uint32_t>(__cvta_generic_to_shared(
        vectors_ + Place(lane % 8 / 2 * 32 + lane / 8 * 2 + lane % 2, vector)));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      uint32_t* words = pair[i / 2].word + i % 2 * 4;
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                   : "r"(top + i * 8 * kRowVectors * 16)
                   : "memory");
    }
  }

 private:
  static __device__ __forceinline__ int Place(int row, int vector) {
    if (kPairs) return row * kRowVectors + (vector ^ (vector / 8 * 2) ^ (row / 32 * 2 + row % 2));
    return row * kRowVectors + (vector ^ (vector / 8) ^ (row / kChunk));
  }

  Vector* vectors_;
};

// Tiles are visited down bands of tile rows, so that the blocks that run together write long runs
// of the output's rows: tall bands for transposed output alone, and low ones for both. With kPairs,
// a lean task's threads cast two adjacent chunks at a time.
template <class F, DType kType, bool kPairs>
struct QuantizeTiles : BodyDefaults {
  static constexpr bool kSharesMemory = true;
  static constexpr int kSharedBytes = kSide * kSide * SizeOf(kType);
  static constexpr int kMinBlocks = kType == DType::kF32 ? 3 : 5;
  // NVFP4 is bound by arithmetic, and gains nothing by the hint.
  static constexpr bool kScatters = !kHasGlobalScale<F>;
  static constexpr int kRowStep = kThreads / kSideChunks;
  static constexpr int kHeld = kSide / kRowStep;

  static Grid Plan(const Task& task) {
    Grid grid = GridOfRows(task);
    const int64_t down = CeilDiv<int64_t>(task.rows, kSide);
    const uint32_t tallest = task.rowwise.data.bytes == nullptr ? 7 : 2;
    while (grid.band_log2 < tallest && 2 << grid.band_log2 <= down) ++grid.band_log2;
    const int64_t band_tiles = CeilDiv<int64_t>(task.columns, kSide) << grid.band_log2;
    grid.band_tiles = Divisor::Of(band_tiles);
    grid.blocks = grid.work_blocks = band_tiles * CeilDiv<int64_t>(down, 1 << grid.band_log2);
    const int64_t padding = Max(PaddingOf(task, false).total, PaddingOf(task, true).total);
    grid.blocks += CeilDiv<int64_t>(padding, kThreads);
    return grid;
  }

  static QD_SHARED ScalePadding PaddingOf(const Task& task, bool transposed) {
    return {task.layout, transposed ? task.columns : task.rows,
            CeilDiv<int64_t>(transposed ? task.rows : task.columns, F::kRegionColumns)};
  }

  // Extra blocks at the end of the grid write the zeros around the scales.
  template <bool kTransposed>
  static __device__ __noinline__ void ClearPadding(const Task& task, int64_t i) {
    const ScalePadding padding = PaddingOf(task, kTransposed);
    if (i >= padding.total) return;
    const bool beside = i < padding.beside;
    const int64_t width = padding.extra_columns + (beside ? 0 : padding.columns);
    const int64_t n = beside ? i : i - padding.beside;
    Encoder<F, true, kTransposed>(task, task.layout)
        .StoreScale(0, n / width + (beside ? 0 : padding.rows),
                    n % width + (beside ? padding.columns : 0));
  }

  static __device__ __forceinline__ void CastPairs(const Task& task, const Grid& grid,
                                                   const SharedTile<kType, true>& tile,
                                                   uint32_t tile_row, uint32_t tile_column) {
    using At = Position<false>;
    const int chunk = threadIdx.x % 4 * 2;
    if (task.rowwise.data.bytes != nullptr) {
      const Encoder<F, false> encoder(task, task.layout, kScatters);
#pragma unroll 1
      for (int row = threadIdx.x / 4; row < kSide; row += kThreads / 4) {
        const Chunk<kType> pair[2] = {tile.GetRow(row, chunk), tile.GetRow(row, chunk + 1)};
        const At at = At::At(grid, tile_row * kSide + row, tile_column * kSideChunks + chunk);
        encoder.WritePair(pair, at, {at.row, at.chunk + 1, at.count});
      }
    }
    const Encoder<F, false, /*kTransposed=*/true> encoder(task, task.layout, kScatters);
    const uint32_t down = tile_row * kSideChunks + chunk;
#pragma unroll 1
    for (int column = threadIdx.x / 4; column < kSide; column += kThreads / 4) {
      Chunk<kType> pair[2];
      tile.GetColumnPairs(column / 8, pair);
      const uint32_t row = tile_column * kSide + column;
      const int count = row < grid.whole_chunks * kChunk && down * kChunk < grid.rows ? kChunk : 0;
      encoder.WritePair(pair, {row, down, count}, {row, down + 1, count});
    }
  }

  template <bool kGeneral>
  static __device__ __forceinline__ void Run(const Task& task, const Grid& grid, uint32_t block) {
    extern __shared__ __align__(128) Vector shared[];
    if (block >= grid.work_blocks) {
      const int64_t i = int64_t{block - grid.work_blocks} * kThreads + threadIdx.x;
      if (task.rowwise.data.bytes != nullptr) ClearPadding<false>(task, i);
      return ClearPadding<true>(task, i);
    }
    const uint32_t band = grid.band_tiles.Divide(block);
    const uint32_t within = block - band * grid.band_tiles.value;
    const uint32_t tile_column = within >> grid.band_log2;
    const uint32_t tile_row = (band << grid.band_log2) + within - (tile_column << grid.band_log2);
    if (tile_row * kSide >= grid.rows) return;
    const int lane = threadIdx.x % kSideChunks;
    const int line = threadIdx.x / kSideChunks;
    using Tile = SharedTile<kType, kPairs && !kGeneral>;
    Tile tile(shared);

    const uint32_t first_row = tile_row * kSide + line;
    const uint32_t chunk = tile_column * kSideChunks + lane;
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
    if constexpr (kPairs && !kGeneral) return CastPairs(task, grid, tile, tile_row, tile_column);
    if (task.rowwise.data.bytes != nullptr) {
      const Encoder<F, kGeneral> encoder(task, task.layout, kScatters);
#pragma unroll 2
      for (int i = 0; i < kHeld; ++i) encoder.Write(tile.GetRow(line + i * kRowStep, lane), at(i));
    }

    const Encoder<F, kGeneral, /*kTransposed=*/true> encoder(task, task.layout, kScatters);
    const uint32_t chunk_down = tile_row * kSideChunks + lane;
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

}  // namespace quantd::cuda
