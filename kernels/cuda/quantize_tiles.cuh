// Transposed and both-ways quantize, and square blocks, of any task. A thread block reads a tile
// into shared memory, and casts its rows and its columns from there.
#pragma once

#include "kernels/cuda/quantize_quarters.cuh"

namespace quantd::cuda {

// A tile in shared memory. Eight lanes write a row or read a column together, and the vectors of
// each row are permuted so that neither has a bank conflict.
template <DType kType>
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

 private:
  static __device__ __forceinline__ int Place(int row, int vector) {
    return row * kRowVectors + (vector ^ (vector / 8) ^ (row / kChunk));
  }

  Vector* vectors_;
};

template <class F, DType kType>
struct QuantizeTiles : BodyDefaults {
  using Tile = SharedTile<kType>;
  static constexpr bool kSharesMemory = true;
  static constexpr int kSharedBytes = kSide * kSide * SizeOf(kType);
  static constexpr int kMinBlocks = kType == DType::kF32 ? 3 : (kHasGlobalScale<F> ? 4 : 5);
  // NVFP4 is bound by arithmetic, and gains nothing by the hint.
  static constexpr bool kScatters = !kHasGlobalScale<F>;
  static constexpr int kRowStep = kThreads / kSideChunks;

  static Grid Plan(const Task& task) {
    if constexpr (kType == DType::kF32) {
      return GridOfTiles<F>(task, task.rowwise.data.bytes == nullptr ? 7 : 2);
    } else {
      return QuantizeQuarters<F, kType, false>::Plan(task);
    }
  }

  // The amax of each square block of the tile. The whole thread block must call this.
  static __device__ __forceinline__ const uint32_t* BlockAmaxes(const Tile& tile) {
    __shared__ uint32_t amaxes[kSideChunks * kSideChunks];
    const int block = threadIdx.x / 4;
    uint32_t amax = 0;
    for (int row = threadIdx.x % 4; row < F::kBlockRows; row += 4)
      amax = Max(amax, tile.GetRow(block / kSideChunks * kChunk + row, block % kSideChunks).Amax());
    amaxes[block] = LaneMax<4>(amax);
    __syncthreads();
    return amaxes;
  }

  // `block_amax` is for square blocks. The whole warp must call this.
  template <bool kGeneral, bool kTransposed>
  static __device__ __forceinline__ void Write(const Encoder<F, kGeneral, kTransposed>& encoder,
                                               const Chunk<kType>& values, Position<kGeneral> at,
                                               const uint32_t* block_amax) {
    if constexpr (F::kRegionRows == kWhole || F::kBlockRows > 1) {
      if (at.count == 0) return;
      const auto scale =
          encoder.ScaleFor(F::kBlockRows > 1 ? *block_amax : encoder.context().tensor_amax);
      encoder.StoreCodes(encoder.Encode(values, scale, at), at);
      if (F::kBlockRows > 1) encoder.StoreScale(scale.stored, at.row, at.chunk);
    } else {
      encoder.Write(values, at);
    }
  }

  template <bool kGeneral>
  static __device__ __forceinline__ void Run(const Task& task, const Grid& grid, uint32_t block) {
    if constexpr (!kGeneral && kType != DType::kF32) {
      QuantizeQuarters<F, kType, false>::template Run<false>(task, grid, block);
    } else if (block >= grid.work_blocks) {
      TileRest<F>::Run(task, block - grid.work_blocks);
    } else if (const TileAt at = TileAt::Nth(grid, block); at.row * kSide < grid.rows) {
      Cast<kGeneral>(task, grid, at);
    }
  }

  template <bool kGeneral>
  static __device__ __forceinline__ void Cast(const Task& task, const Grid& grid, TileAt place) {
    extern __shared__ __align__(128) Vector shared[];
    const int lane = threadIdx.x % kSideChunks, line = threadIdx.x / kSideChunks;
    const uint32_t top = place.row * kSide;
    const auto at = [&](int row) {
      return Position<kGeneral>::At(grid, top + row, place.column * kSideChunks + lane);
    };
    Tile tile(shared);
    if constexpr (kGeneral) {
#pragma unroll 2
      for (int row = line; row < kSide; row += kRowStep)
        tile.Put(row, lane, Chunk<kType>::Load(task.values, at(row)));
    } else {
      tile.template Fill<kThreads>(task.values, top, Min<uint32_t>(grid.rows - top, kSide),
                                   place.column);
    }
    __syncthreads();
    const uint32_t* amaxes = F::kBlockRows > 1 ? BlockAmaxes(tile) : nullptr;
    if (task.rowwise.data.bytes != nullptr) {
      const Encoder<F, kGeneral> encoder(task, task.layout, kScatters);
#pragma unroll 2
      for (int i = 0; i < kSide / kRowStep; ++i) {
        const int row = line + i * kRowStep;
        Write(encoder, tile.GetRow(row, lane), at(row), amaxes + row / kChunk * kSideChunks + lane);
      }
    }
    if (task.transposed.data.bytes == nullptr) return;

    const Encoder<F, kGeneral, /*kTransposed=*/true> encoder(task, task.layout, kScatters);
    const uint32_t chunk_down = place.row * kSideChunks + lane;
    const int count = Min(Max<int>(grid.rows - chunk_down * kChunk, 0), kChunk);
#pragma unroll 1
    for (int word = line; word < Tile::kRowVectors * 4; word += kRowStep) {
      Chunk<kType> columns[Tile::kColumnsPerWord];
      tile.GetColumns(word, lane, columns);
#pragma unroll
      for (int i = 0; i < Tile::kColumnsPerWord; ++i) {
        const uint32_t within = word * Tile::kColumnsPerWord + i,
                       column = place.column * kSide + within;
        if (kTrains<F> && task.hadamard) columns[i] = Transformed(columns[i]);
        Write(encoder, columns[i], {column, chunk_down, column < task.columns ? count : 0},
              amaxes + lane * kSideChunks + within / kChunk);
      }
    }
  }
};

}  // namespace quantd::cuda
