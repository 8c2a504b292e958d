// Casts the quarters of a QuarterTile, and writes them to one output of a lean task. These kernels
// have few instructions to spare, so whatever holds for every tile is worked out once.
#pragma once

#include "kernels/cuda/quarter_tile.cuh"

namespace quantd::cuda {

template <class F, DType kType, bool kTransposed>
class QuarterWriter {
 public:
  using Values = Chunk<kType>;
  using Scale = typename F::Scale;
  using Base = Encoder<F, false, kTransposed>;
  static constexpr bool kAdjacent = F::Element::kStoredBits == 4;
  using Tile = QuarterTile<kType, kAdjacent>;
  static constexpr int kLineBytes = kSide * F::Element::kStoredBits / 8;
  static constexpr int kLineScales = kSide / Max(F::kRegionColumns, 1);

  static Grid::ScaleSteps StepsOf(const Task& task) {
    const uint32_t across = NarrowsScales<F>(task.layout) ? 4 : kLineScales;
    return {ScaleOffset(task, kSide, 0), ScaleOffset(task, 0, across), ScaleOffset(task, 8, 0)};
  }

  // The block must synchronize before its first Write.
  __device__ __forceinline__ QuarterWriter(const Task& task, const Grid& grid)
      : task_(task),
        steps_(grid.scale_steps[kTransposed ? 1 : 0]),
        encoder_(task, task.layout),
        rows_(kTransposed ? grid.whole_chunks * kChunk : grid.rows),
        chunks_(kTransposed ? grid.rows / kChunk : grid.whole_chunks) {
    const uint32_t q = threadIdx.x % 4;
    const uint32_t scale =
        kAdjacent ? q * kLineScales / 4 : (kLineScales == 4 ? q / 2 + q % 2 * 2 : 0);
    own_scale_ = ScaleOffset(task, OwnLine(), scale);
    if constexpr (kHasGlobalScale<F>) {
      quick_below_ = Scale::HasModerateFactors(encoder_.context()) ? BitsOf(0x1p60F) : 0;
      if (threadIdx.x / 128 == (kTransposed ? 1 : 0))
        Factors()[threadIdx.x % 128] =
            Scale::FromCode(threadIdx.x % 128, encoder_.context()).factor;
      if constexpr (kTrains<F>) seed_ = task.Seed();
    }
  }

  __device__ __forceinline__ bool wanted() const { return encoder_.planes().data.bytes != nullptr; }
  __device__ __forceinline__ const Base& encoder() const { return encoder_; }

  // Where this thread's quarters of one tile go.
  struct Target {
    uint32_t row, chunk;
    uint8_t *codes, *scales;
  };

  __device__ __forceinline__ Target TargetOf(TileAt tile) const {
    if (kTransposed) tile = {tile.column, tile.row};
    const uint32_t row = tile.row * kSide + OwnLine(), q = threadIdx.x % 4;
    const uint32_t across = NarrowsScales<F>(task_.layout)
                                ? tile.column / 4 * steps_.across + tile.column % 4
                                : tile.column * steps_.across;
    return {row, tile.column * kSideChunks + q * Tile::kLaneChunks,
            encoder_.planes().data.At(row, int64_t{tile.column} * kLineBytes + q * 16),
            encoder_.planes().scale.bytes + (tile.row * steps_.down + across + own_scale_)};
  }

  // Whether the warp's lines are in the matrix.
  __device__ __forceinline__ bool HasLines(const Target& to) const { return to.row < rows_; }
  __device__ __forceinline__ bool HasChunk(uint32_t chunk) const { return chunk < chunks_; }

  // Eight tiles share each sector of plain scales, and a store of part of a sector has to fetch the
  // rest. So the first of them asks for it early.
  __device__ __forceinline__ void PrefetchScales(TileAt tile) const {
    const Target to = TargetOf(tile);
    if (wanted() && to.chunk % (8 * kSideChunks) < 2 && HasLines(to))
      PrefetchToL2(to.scales + threadIdx.x % 2 * steps_.turn);
  }

  __device__ __forceinline__ void StoreCodes(const Target& to, int turn, Vector codes,
                                             int half = 0) const {
    if (HasChunk(to.chunk + half * Tile::kSecondChunk))
      StoreAligned<16>(to.codes + turn * 8 * encoder_.planes().data.pitch + half * 64, codes);
  }

  template <class Word>
  __device__ __forceinline__ void StoreScales(const Target& to, int turn, Word scales,
                                              int half = 0) const {
    if (HasChunk(to.chunk + half * Tile::kSecondChunk))
      StoreScattered(to.scales + turn * steps_.turn, scales);
  }

  // The whole warp must call this.
  __device__ __forceinline__ void Write(const Target& to, int turn, const Values (&two)[2]) const {
    const uint32_t amaxes[2] = {two[0].Amax(), two[1].Amax()};
    if constexpr (kHasGlobalScale<F>) {
      const Blocks blocks =
          Max(amaxes[0], amaxes[1]) < quick_below_
              ? CastBlocks(two, amaxes, to.row + 8 * turn, to.chunk)
              : CallCastBlocks(task_, two[0], two[1], to.row + 8 * turn, to.chunk);
      StoreCodes(to, turn, blocks.codes);
      StoreScales(to, turn, static_cast<uint16_t>(blocks.scales));
    } else if constexpr (kAdjacent) {
      const Scale scale = encoder_.ScaleFor(Max(amaxes[0], amaxes[1]));
      StoreCodes(to, turn,
                 Joined(encoder_.Encode(two[0], scale, {}), encoder_.Encode(two[1], scale, {})));
      StoreScales(to, turn, scale.stored);
    } else {
      WriteFp8(to, turn, two, amaxes);
    }
  }

 private:
  struct Blocks {
    Vector codes;
    uint32_t scales;
  };

  // The factor of each NVFP4 scale code.
  static __device__ __forceinline__ float* Factors() {
    __shared__ float factors[128];
    return factors;
  }

  static __device__ __forceinline__ Vector Joined(const ChunkCodes<E2M1>& low,
                                                  const ChunkCodes<E2M1>& high) {
    return {low.word[0], low.word[1], high.word[0], high.word[1]};
  }

  static QD_SHARED uint32_t ScaleOffset(const Task& task, uint32_t row, uint32_t column) {
    const QuantizedPlanes& planes = kTransposed ? task.transposed : task.rowwise;
    return ScaleAddress<F, uint32_t>(planes, task.layout, row, column) - planes.scale.bytes;
  }

  __device__ __forceinline__ Blocks CastBlocks(const Values (&two)[2], const uint32_t (&amaxes)[2],
                                               uint32_t row, uint32_t chunk) const {
    const uint32_t ideals[2] = {Scale::Ideal(amaxes[0], encoder_.context()),
                                Scale::Ideal(amaxes[1], encoder_.context())};
#if QD_HAS_FP8_CVT
    const uint32_t scales = EncodePair<E4M3>(FloatFrom(ideals[0]), FloatFrom(ideals[1]));
#else
    const uint32_t scales =
        Permute(BlockScale::Nearest(ideals[0]).code, BlockScale::Nearest(ideals[1]).code, 0x40) &
        0xFFFF;
#endif
    const float factors[2] = {Factors()[scales & 0xFF], Factors()[scales >> 8]};
    if (kTrains<F> && task_.stochastic) {
      const auto dither = [&](int i) {
        const ChunkRandomness random(seed_, encoder_.Indices(row, chunk + i).first, kTransposed);
        return PackDitheredE2m1(two[i], factors[i], Narrow<kType>{two[i]}.PlusZero(), random);
      };
      return {Joined(dither(0), dither(1)), scales};
    }
    return {Joined(PackBlock<F>(two[0], factors[0]), PackBlock<F>(two[1], factors[1])), scales};
  }

  // For a NaN, or an amax or a global scale near the ends of the range.
  static __device__ __noinline__ Blocks CallCastBlocks(const Task& task, Values left, Values right,
                                                       uint32_t row, uint32_t chunk) {
    const Base encoder(task);
    const Scale one = encoder.ScaleFor(left.Amax()), other = encoder.ScaleFor(right.Amax());
    return {Joined(encoder.Encode(left, one, {row, chunk}),
                   encoder.Encode(right, other, {row, chunk + 1})),
            one.stored | uint32_t{other.stored} << 8};
  }

  __device__ __forceinline__ void WriteFp8(const Target& to, int turn, const Values (&two)[2],
                                           const uint32_t (&amaxes)[2]) const {
    Scale scales[2];
    if constexpr (F::kRegionRows == kWhole) {
      scales[0] = scales[1] = encoder_.ScaleFor(encoder_.context().tensor_amax);
    } else if constexpr (kLineScales == 1) {
      scales[0] = scales[1] = encoder_.ScaleFor(LaneMax<4>(Max(amaxes[0], amaxes[1])));
      if (threadIdx.x % 4 == 0 && NarrowsScales<F>(task_.layout)) {
        StoreScales(to, turn, NarrowScale(scales[0].stored));
      } else if (threadIdx.x % 4 == 0) {
        StoreScales(to, turn, BitsOf(scales[0].stored));
      }
    } else {
      for (int i = 0; i < 2; ++i) scales[i] = encoder_.ScaleFor(LaneMax<2>(amaxes[i]));
      const int half = threadIdx.x % 2;
      StoreScales(to, turn, half == 0 ? scales[0].stored : scales[1].stored, half);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const auto codes = encoder_.Encode(two[i], scales[i], {});
      StoreCodes(to, turn, {codes.word[0], codes.word[1], codes.word[2], codes.word[3]}, i);
    }
  }

  const Task& task_;
  const Grid::ScaleSteps& steps_;
  const Base encoder_;
  const uint32_t rows_, chunks_;
  // The offset of this thread's scales from a tile's.
  uint32_t own_scale_;
  // NVFP4 blocks with a smaller amax need no care.
  uint32_t quick_below_ = 0;
  uint64_t seed_ = 0;
};

}  // namespace quantd::cuda
