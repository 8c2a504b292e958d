// A tile of 16-bit values in shared memory, of which a thread takes a quarter of a row or a column
// at a time: two chunks. Warp w has lines 16w to 16w + 15, and takes eight of them on each of two
// turns.
#pragma once

#include "kernels/cuda/tile_grid.cuh"

namespace quantd::cuda {

inline constexpr int kQuarterTileBytes = kSide * kSide * 2;

// The line that this thread takes on its first turn.
__device__ __forceinline__ uint32_t OwnLine() {
  return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
}

// Each 16-byte store of four lanes is to fill whole sectors. So with kAdjacent, for 4-bit codes,
// lane q has chunks 2q and 2q + 1, and otherwise q and q + 4. The vectors of each row are permuted
// so that no access has a bank conflict.
template <DType kType, bool kAdjacent>
class QuarterTile {
 public:
  static constexpr uint32_t kLaneChunks = kAdjacent ? 2 : 1, kSecondChunk = kAdjacent ? 1 : 4;
  static constexpr uint32_t kPitch = kSide * 2;

  // `memory` must be aligned to a row.
  __device__ __forceinline__ explicit QuarterTile(uint8_t* memory) : memory_(memory) {}

  // Begins to copy a tile of a lean task, with zeros outside the matrix.
  __device__ __forceinline__ void Fetch(const Plane& plane, uint32_t rows, TileAt at) const {
    const uint32_t vector = threadIdx.x % 16, line = threadIdx.x / 32 * 16 + threadIdx.x / 16 % 2;
    const int64_t offset = int64_t{at.column} * kPitch + vector * 16;
    // Rows come in multiples of 32.
    const bool inside = offset < plane.pitch && at.row * kSide + line < rows;
    const uint8_t* from = plane.At(at.row * kSide + line, offset);
#pragma unroll
    for (int i = 0; i < 16; i += 2, from += 2 * plane.pitch)
      CopyAsync<16>(memory_ + Place(line, vector) + i * kPitch, from, inside);
  }

  __device__ __forceinline__ Vector Get(uint32_t row, uint32_t vector) const {
    return *reinterpret_cast<const Vector*>(memory_ + Place(row, vector));
  }

  __device__ __forceinline__ void GetRow(int turn, Chunk<kType> (&two)[2]) const {
#pragma unroll
    for (int v = 0; v < 4; ++v) {
      const uint32_t vector = 2 * (threadIdx.x % 4 * kLaneChunks + v / 2 * kSecondChunk) + v % 2;
      two[v / 2].Set(v % 2, *reinterpret_cast<const Vector*>(memory_ + Place(OwnLine(), vector) +
                                                             turn * 8 * kPitch));
    }
  }

  // ldmatrix gives a lane two rows of one column of each 8x8 matrix, whose rows may be anywhere.
  __device__ __forceinline__ void GetColumn(int turn, Chunk<kType> (&two)[2]) const {
    const uint32_t lane = threadIdx.x % 32;
    const uint32_t row = lane % 8 / 2 * kLaneChunks * kChunk + lane / 8 * 2 + lane % 2;
    const auto top = static_cast<uint32_t>(
        __cvta_generic_to_shared(memory_ + Place(row, threadIdx.x / 32 * 2 + turn)));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      uint32_t* words = two[i / 2].word + i % 2 * 4;
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                   : "r"(top + (i / 2 * kSecondChunk * kChunk + i % 2 * 8) * kPitch)
                   : "memory");
    }
  }

 private:
  static __device__ __forceinline__ uint32_t Place(uint32_t row, uint32_t vector) {
    const uint32_t of_row = row / (kLaneChunks * kChunk) % 4 * 2 + row % 2;
    return row * kPitch + 16 * (vector ^ (kAdjacent ? vector / 8 * 2 : 0) ^ of_row);
  }

  uint8_t* const memory_;
};

}  // namespace quantd::cuda
