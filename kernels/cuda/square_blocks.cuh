// Casts a tile to a 4-bit format with 16x16 blocks. Both outputs have the same codes, so a thread
// encodes 8x8 values once, and transposes the codes.
#pragma once

#include "kernels/cuda/quarter_writer.cuh"

namespace quantd::cuda {

// Each word is a row of eight codes. Three rounds trade ever smaller squares.
__device__ __forceinline__ void TransposeCodes(uint32_t (&words)[8]) {
#pragma unroll
  for (int step = 4; step > 0; step /= 2) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if ((i & step) != 0) continue;
      const uint32_t a = words[i], b = words[i + step];
      words[i] = step == 1 ? (a & 0x0F0F0F0F) | (b << 4 & 0xF0F0F0F0)
                           : Permute(a, b, step == 4 ? 0x5410 : 0x6240);
      words[i + step] = step == 1 ? (a >> 4 & 0x0F0F0F0F) | (b & 0xF0F0F0F0)
                                  : Permute(a, b, step == 4 ? 0x7632 : 0x7351);
    }
  }
}

// The transposed codes pass through the tile's own memory.
template <class F, DType kType>
__device__ __forceinline__ void CastSquareBlocks(const Task& task, uint8_t* memory,
                                                 const QuarterWriter<F, kType, false>& rowwise,
                                                 const QuarterWriter<F, kType, true>& transposed,
                                                 TileAt at) {
  __shared__ alignas(2) uint8_t scales[2][kSideChunks][kSideChunks];
  const QuarterTile<kType, true> tile(memory);
  const uint32_t across = threadIdx.x % 16, down = threadIdx.x / 16;
  Chunk<kType> two_rows[4];
  uint32_t amax = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    two_rows[i].Set(0, tile.Get(8 * down + 2 * i, across));
    two_rows[i].Set(1, tile.Get(8 * down + 2 * i + 1, across));
    amax = Max(amax, two_rows[i].Amax());
  }
  amax = LaneMax<2>(amax);
  const auto scale = rowwise.encoder().ScaleFor(Max(amax, __shfl_xor_sync(kAllLanes, amax, 16)));
  scales[0][down / 2][across / 2] = scales[1][across / 2][down / 2] = scale.stored;
  __syncthreads();
  uint32_t words[8];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const auto codes = rowwise.encoder().EncodeNearest(two_rows[i], scale);
    words[2 * i] = codes.word[0], words[2 * i + 1] = codes.word[1];
  }
  const auto own_scales = [&](int way) {
    return reinterpret_cast<const uint16_t*>(scales[way][threadIdx.x / 32])[threadIdx.x % 4];
  };

  if (const auto to = rowwise.TargetOf(at); rowwise.wanted() && rowwise.HasLines(to)) {
    for (int turn = 0; turn < 2; ++turn) rowwise.StoreScales(to, turn, own_scales(0));
    const Plane& data = task.rowwise.data;
    uint8_t* codes =
        data.At(at.row * kSide + 8 * down, int64_t{at.column} * (kSide / 2) + 4 * across);
#pragma unroll
    for (int i = 0; i < 8 && rowwise.HasChunk(at.column * kSideChunks + across / 2);
         ++i, codes += data.pitch)
      StoreAligned<4>(codes, {words[i]});
  }
  if (!transposed.wanted()) return;
  TransposeCodes(words);
  // Columns, and the vectors of each, are permuted against bank conflicts.
  const auto place = [memory](uint32_t column, uint32_t vector) {
    return memory + (column ^ column / 8 % 2) * 64 + (vector ^ column / 16 % 4) * 16;
  };
#pragma unroll
  for (int i = 0; i < 8; ++i)
    reinterpret_cast<uint32_t*>(place(8 * across + i, down / 4))[down % 4] = words[i];
  __syncthreads();
  if (const auto to = transposed.TargetOf(at); transposed.HasLines(to)) {
#pragma unroll
    for (int turn = 0; turn < 2; ++turn) {
      transposed.StoreCodes(
          to, turn, *reinterpret_cast<const Vector*>(place(OwnLine() + 8 * turn, threadIdx.x % 4)));
      transposed.StoreScales(to, turn, own_scales(1));
    }
  }
}

}  // namespace quantd::cuda
