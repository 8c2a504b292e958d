// Stores a chunk's codes, which are 6 to 16 bytes.
#pragma once

#include "kernels/cuda/access.cuh"
#include "kernels/cuda/entry.cuh"
#include "kernels/pack.h"

namespace quantd::cuda {

// The first `count` of them.
template <bool kGeneral, class E>
__device__ __forceinline__ void StoreChunk(uint8_t* to, const ChunkCodes<E>& codes,
                                           int count = kChunk) {
  Vector vector{codes.word[0], codes.word[1]};
  if constexpr (ChunkCodes<E>::kWords > 2) vector.z = codes.word[2];
  if constexpr (ChunkCodes<E>::kWords > 3) vector.w = codes.word[3];
  if constexpr (kStraddles<E>) {
    StoreSlowly(to, vector, ChunkCodes<E>::kBytes);
  } else {
    Store<ChunkCodes<E>::kBytes, kGeneral>(to, vector, count * E::kStoredBits / 8);
  }
}

// For codes of 3, 5 or 6 bits, whose chunks no one store can take. The lanes' chunks are adjacent
// and begin at an aligned address, so the warp lines them up in shared memory and stores vectors.
// The whole warp must call this, in a block of up to 256 threads.
template <class E>
__device__ __forceinline__ void StoreWarpsChunks(uint8_t* to, const ChunkCodes<E>& codes,
                                                 bool inside) {
  constexpr int kBytes = ChunkCodes<E>::kBytes, kVectors = 32 * kBytes / 16;
  __shared__ Vector lined_up[256 / 32][kVectors];
  if (!__all_sync(kAllLanes, inside)) {
    if (inside) StoreChunk<true>(to, codes);
    return;
  }
  using Piece = std::conditional_t<kBytes % 4 == 0, uint32_t, uint16_t>;
  constexpr int kPieces = kBytes / sizeof(Piece), kInWord = 4 / sizeof(Piece);
  const int lane = threadIdx.x % 32;
  Vector* line = lined_up[threadIdx.x / 32];
#pragma unroll
  for (int i = 0; i < kPieces; ++i)
    reinterpret_cast<Piece*>(line)[lane * kPieces + i] =
        codes.word[i / kInWord] >> i % kInWord * 16;
  __syncwarp();
  if (lane < kVectors) StoreAligned<16>(to + lane * (16 - kBytes), line[lane]);
  __syncwarp();
}

}  // namespace quantd::cuda
