// A norm's kernel for many rows. Its threads wait for each row's sum, so a block may take several
// rows in turn, and the next is on its way to shared memory while one is cast. A thread has two
// adjacent chunks of each row, which share its weights, its addresses and often a scale.
#pragma once

#include "kernels/cuda/encode.cuh"
#include "kernels/cuda/sources.cuh"

namespace quantd::cuda {

using Bf16Chunk = Narrow<DType::kBf16>;

// A warp's part of one row, in shared memory. Lanes copy adjacent vectors and then take four each,
// and the vectors are permuted so that neither has a bank conflict.
class WarpPairs {
 public:
  static constexpr int kOwnVectors = 2 * Bf16Chunk::kVectors, kVectors = 32 * kOwnVectors;

  // The row has `bytes`.
  __device__ __forceinline__ WarpPairs(Vector* of_block, int bytes)
      : vectors_(of_block + threadIdx.x / 32 * kVectors),
        first_((threadIdx.x / 32 * kVectors + threadIdx.x % 32) * 16),
        bytes_(bytes) {}

  // Past the row's end it has zeros.
  __device__ __forceinline__ void Fetch(const uint8_t* row) const {
#pragma unroll
    for (int v = 0; v < kOwnVectors; ++v)
      CopyAsync<16>(Copied(v), row + first_ + v * 512, first_ + v * 512 < bytes_);
  }

  __device__ __forceinline__ void Store(uint8_t* row) const {
#pragma unroll
    for (int v = 0; v < kOwnVectors; ++v) {
      if (first_ + v * 512 < bytes_) StoreAligned<16>(row + first_ + v * 512, *Copied(v));
    }
  }

  __device__ __forceinline__ Bf16Chunk Get(int chunk) const {
    Bf16Chunk values;
    values.Set(0, *Own(2 * chunk)), values.Set(1, *Own(2 * chunk + 1));
    return values;
  }

  __device__ __forceinline__ void Put(int chunk, const Bf16Chunk& values) const {
    *Own(2 * chunk) = values.Get(0), *Own(2 * chunk + 1) = values.Get(1);
  }

 private:
  __device__ __forceinline__ Vector* Copied(int v) const {
    const int lane = threadIdx.x % 32;
    return vectors_ + (lane ^ lane / 8) + 32 * v;
  }
  __device__ __forceinline__ Vector* Own(int v) const {
    const int lane = threadIdx.x % 32;
    return vectors_ + lane * kOwnVectors + (v ^ lane / 2 % 4);
  }

  Vector* const vectors_;
  const int first_, bytes_;
};

template <class F, bool kAdds>
struct QuantizeNorms : BodyDefaults {
  using Source = NormSource<kAdds>;
  using At = Position<false>;
  static constexpr int kThreads = 512, kMinBlocks = 2;
  static constexpr int kLanes = F::kRegionColumns / kChunk;
  // A residual keeps memory busy as it is, and more rows are then slower.
  static constexpr int kRows = kAdds ? 1 : 4;

  // Of lean tasks. Its stores of a BF16 result would be slow.
  static bool Takes(const Task& task) {
    return task.wide.bytes == nullptr && task.columns > 0 &&
           task.columns <= kThreads * 2 * kChunk && task.columns % (4 * kChunk) == 0;
  }

  static Grid Plan(const Task& task) {
    Grid grid = GridOfRows(task, Max(kLanes, 1), task.layout);
    grid.threads = RoundUp(grid.row_chunks.value / 2, 32U);
    grid.blocks = CeilDiv<uint32_t>(grid.padded_rows, kRows);
    return grid;
  }

  static KernelForm Form(const Task& task) {
    KernelForm form = LoneForm<QuantizeNorms>();
    form.shared_bytes = Plan(task).threads * WarpPairs::kOwnVectors * 16 * (kAdds ? 2 : 1);
    return form;
  }

  // The whole block must call this, for one row after another.
  static __device__ __forceinline__ float SumOfSquares(const Bf16Chunk (&pair)[2], uint32_t turn) {
    constexpr int kSegmentLanes = kSegmentChunks / 2;
    __shared__ float of_turns[2][kThreads / kSegmentLanes];
    float* segments = of_turns[turn % 2];
    const float own = LaneSum<kSegmentLanes>(Source::Squares(pair[0]) + Source::Squares(pair[1]));
    if (threadIdx.x % kSegmentLanes == 0) segments[threadIdx.x / kSegmentLanes] = own;
    __syncthreads();
    const uint32_t lane = threadIdx.x % 32;
    return LaneSum<32>(lane * kSegmentLanes < blockDim.x ? segments[lane] : 0);
  }

  static __device__ __forceinline__ void WriteFp8(const Encoder<F, false>& encoder,
                                                  const Bf16Chunk (&pair)[2], At first, bool pads) {
    const uint32_t own = first.count > 0 ? Max(pair[0].Amax(), pair[1].Amax()) : 0;
    const auto scale = encoder.ScaleFor(kLanes == 0 ? BlockMax(own) : LaneMax<kLanes / 2>(own));
    auto low = encoder.Encode(pair[0], scale, first), high = encoder.Encode(pair[1], scale, first);
    // Adjacent lanes trade a chunk, so that each store fills whole sectors.
    const uint32_t odd = threadIdx.x % 2;
#pragma unroll
    for (int w = 0; w < 4; ++w) {
      const uint32_t taken = __shfl_xor_sync(kAllLanes, odd ? low.word[w] : high.word[w], 1);
      low.word[w] = odd ? taken : low.word[w], high.word[w] = odd ? high.word[w] : taken;
    }
    if (first.count > 0) {
      encoder.StoreCodes(low, {first.row, first.chunk - odd, kChunk});
      encoder.StoreCodes(high, {first.row, first.chunk - odd + 2, kChunk});
    }
    constexpr int kStep = Max(kLanes, 1);
    if (kLanes == 0 ? first.chunk == 0 : pads && first.chunk % kStep == 0)
      encoder.StoreScale(first.count > 0 ? scale.stored : 0, first.row, first.chunk / kStep);
  }

  template <bool kGeneral>
  static __device__ __forceinline__ void Run(const Task& task, const Grid& grid, uint32_t block) {
    extern __shared__ __align__(128) Vector shared[];
    const int row_bytes = grid.whole_chunks * Bf16Chunk::kBytes;
    const WarpPairs values(shared, row_bytes);
    const WarpPairs residual(shared + blockDim.x * WarpPairs::kOwnVectors, row_bytes);
    const auto fetch = [&](uint32_t row) {
      if (row >= grid.rows) return;
      values.Fetch(task.values.At(row, 0));
      if (kAdds) residual.Fetch(task.residual.At(row, 0));
    };
    uint32_t row = block * kRows;
    fetch(row);
    const uint32_t chunk = 2 * threadIdx.x;
    const int count = chunk < grid.whole_chunks ? kChunk : 0;
    const bool pads = chunk < grid.row_chunks.value;
    const Bf16Chunk weights[2] = {Source::LoadWeights(task, At{0, chunk, count}),
                                  Source::LoadWeights(task, At{0, chunk + 1, count})};
    const Encoder<F, false> encoder(task, task.layout, /*scatters=*/kLanes > 0);

#pragma unroll 1
    for (int turn = 0; turn < kRows && row < grid.padded_rows; ++turn, ++row) {
      if (row >= grid.rows) {
        if constexpr (kLanes > 0) {
          for (uint32_t i = threadIdx.x; i < grid.row_chunks.value / kLanes; i += blockDim.x)
            encoder.StoreScale(0, row, i);
        }
        continue;
      }
      AwaitCopies();
      __syncwarp();
      Bf16Chunk pair[2] = {values.Get(0), values.Get(1)};
      if constexpr (kAdds) {
#pragma unroll
        for (int i = 0; i < 2; ++i) values.Put(i, pair[i] = pair[i] + residual.Get(i));
        __syncwarp();
        if (task.sum.bytes != nullptr) values.Store(task.sum.At(row, 0));
      }
      __syncwarp();
      if (turn + 1 < kRows) fetch(row + 1);
      const float r =
          ReciprocalRms(SumOfSquares(pair, turn), static_cast<float>(grid.whole_chunks * kChunk),
                        task.fused.epsilon);
      const At at[2] = {{row, chunk, count}, {row, chunk + 1, count}};
#pragma unroll
      for (int i = 0; i < 2; ++i) pair[i] = Source::Normalize(task, pair[i], weights[i], r);
      if constexpr (F::Element::kStoredBits == 4) {
        encoder.WritePair(pair[0], pair[1], at[0], at[1], pads);
      } else {
        WriteFp8(encoder, pair, at[0], pads);
      }
    }
  }
};

}  // namespace quantd::cuda
