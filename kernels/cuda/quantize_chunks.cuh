// Quantize kernels in which a thread casts one chunk, in row-major order: the formats whose
// regions are short runs of a row, and fp8-tensor. More work for each thread is slower on mid-size
// tensors.
#pragma once

#include "kernels/cuda/encode.cuh"
#include "kernels/cuda/sources.cuh"

namespace quantd::cuda {

// The blocks that fit on a multiprocessor if each thread holds this many bytes.
constexpr int BlocksHolding(int threads, size_t bytes) {
  return (bytes <= 32 ? 2048 : (bytes <= 64 ? 1536 : 1024)) / threads;
}

// Plain values and plain scales.
template <class F, DType kType, int kHeld, bool kSearches = false>
struct QuantizeChunks : BodyDefaults {
  static constexpr int kThreads = 128 * kHeld;
  static constexpr int kMinBlocks =
      BlocksHolding(kThreads, sizeof(Chunk<kType>) * (kSearches ? 4 : kHeld));

  static Grid Plan(const Task& task) {
    return GridOfChunks(task, F::kRegionColumns / kChunk, kThreads * kHeld);
  }

  template <bool kGeneral>
  static __device__ __forceinline__ void Run(const Task& task, const Grid& grid, uint32_t block) {
    const auto at = [&](int i) {
      return Position<kGeneral>::Nth(grid, (block * kHeld + i) * kThreads + threadIdx.x);
    };
    Chunk<kType> held[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; ++i) held[i] = Chunk<kType>::Load(task.values, at(i));
    const Encoder<F, kGeneral, false, kSearches> encoder(task);
#pragma unroll
    for (int i = 0; i < kHeld; ++i) encoder.Write(held[i], at(i));
  }
};

// Any source and any layout, at the cost of a division. The grid covers the layout's padding too.
template <class F, class Source, int kHeld, int kBlockThreads = 128>
struct QuantizeByRow : BodyDefaults {
  static constexpr int kThreads = kBlockThreads;
  static constexpr int kMinBlocks = BlocksHolding(kThreads, sizeof(typename Source::Raw) * kHeld);

  static Grid Plan(const Task& task) {
    return GridOfChunks(task, F::kRegionColumns / kChunk, kThreads * kHeld, task.layout);
  }

  template <bool kGeneral>
  static __device__ __forceinline__ void Run(const Task& task, const Grid& grid, uint32_t block) {
    Position<kGeneral> at[kHeld];
    typename Source::Raw raw[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      at[i] = Position<kGeneral>::NthByRow(grid, (block * kHeld + i) * kThreads + threadIdx.x);
      raw[i] = Source::Load(task, at[i]);
    }
    const Encoder<F, kGeneral> encoder(task, task.layout);
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      encoder.Write(Keeping<Source>(task, Source::Finish(task, raw[i], at[i]), at[i]), at[i],
                    at[i].row < grid.padded_rows);
    }
  }
};

// An op with several result runs, of which a thread casts the chunks at one place. For lean tasks
// whose runs need no padding at their ends. With kPlain the op's options are the defaults, which
// leaves registers for a second place.
template <class F, class Source, bool kPlain>
struct QuantizeRuns : BodyDefaults {
  static constexpr int kThreads = 128, kHeld = kPlain ? 2 : 1, kMinBlocks = kPlain ? 7 : 8;

  static Grid Plan(const Task& task) {
    Task run = task;
    run.columns /= Source::kRuns;
    return GridOfChunks(run, F::kRegionColumns / kChunk, kThreads * kHeld, task.layout);
  }

  static bool Takes(const Task& task) {
    return (!kPlain || task.fused.gates_plainly()) &&
           int64_t{Plan(task).row_chunks.value} * kChunk * Source::kRuns == task.columns;
  }

  template <bool kGeneral>
  static __device__ __forceinline__ void Run(const Task& task, const Grid& grid, uint32_t block) {
    using At = Position<kGeneral>;
    At at[kHeld];
    typename Source::Raw raw[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      at[i] = At::NthByRow(grid, (block * kHeld + i) * kThreads + threadIdx.x);
      // Past the end it reads the last row again, which takes fewer instructions than a test.
      raw[i] = Source::LoadRuns(task, At{Min(at[i].row, grid.rows - 1), at[i].chunk, kChunk});
    }
    const Encoder<F, kGeneral> encoder(task, task.layout);
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const auto results = Source::Apply(kPlain ? FusedOptions{} : task.fused, raw[i]);
      At to = at[i];
#pragma unroll
      for (int run = 0; run < Source::kRuns; ++run, to.chunk += grid.whole_chunks)
        encoder.Write(Keeping<Source>(task, results.run[run], to), to, to.row < grid.padded_rows);
    }
  }
};

// Swizzled scales. A tile keeps the scales of rows 32 apart side by side, so a warp takes a strip
// of such rows, and a thread one chunk or adjacent pairs. With four lanes to a row, on its first
// turn:
//
//   lanes   0-3  4-7  8-11  12-15  16-19  20-23  24-27  28-31
//   row       0   32    64     96      1     33     65     97
//
// Warps go along the rows, and then take the band's next turn.
template <class F, class Source, int kHeld, int kRowLanes>
struct QuantizeStrips : BodyDefaults {
  static constexpr int kThreads = 128;
  static constexpr int kMinBlocks = BlocksHolding(kThreads, sizeof(typename Source::Raw) * kHeld);
  static constexpr uint32_t kRows = 32 / kRowLanes, kTurns = kSwizzleRows / kRows;

  static Grid Plan(const Task& task) {
    Grid grid = GridOfRows(task, F::kRegionColumns / kChunk, ScaleLayout::kSwizzled);
    grid.strips = Divisor::Of(CeilDiv<int64_t>(grid.row_chunks.value, kRowLanes * kHeld));
    if (grid.chunks > 0)
      grid.blocks = grid.padded_rows / kRows / (kThreads / 32) * grid.strips.value;
    return grid;
  }

  template <bool kGeneral>
  static __device__ __forceinline__ void Run(const Task& task, const Grid& grid, uint32_t block) {
    const uint32_t warp = block * (kThreads / 32) + threadIdx.x / 32;
    const uint32_t turn = grid.strips.Divide(warp), strip = warp - turn * grid.strips.value;
    const uint32_t line = threadIdx.x % 32 / kRowLanes;
    const uint32_t row =
        turn / kTurns * kSwizzleRows + turn % kTurns * (kRows / 4) + line % 4 * 32 + line / 4;
    const uint32_t chunk = strip * kRowLanes * kHeld + threadIdx.x % kRowLanes * Min(kHeld, 2);
    Position<kGeneral> at[kHeld];
    typename Source::Raw raw[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      at[i] = Position<kGeneral>::At(grid, row, chunk + i / 2 * 2 * kRowLanes + i % 2);
      // A lean task has whole pairs.
      if (!kGeneral) at[i].count = at[i / 2 * 2].count;
      raw[i] = Source::Load(task, at[i]);
    }
    const Encoder<F, kGeneral> encoder(task, ScaleLayout::kSwizzled);
    typename Source::Values held[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; ++i)
      held[i] = Keeping<Source>(task, Source::Finish(task, raw[i], at[i]), at[i]);
#pragma unroll
    for (int i = 0; i < kHeld; i += 2) {
      const bool pads = at[i].chunk < grid.row_chunks.value;
      if constexpr (kHeld == 1) {
        encoder.Write(held[0], at[0], pads);
      } else {
        encoder.WritePair(held[i], held[i + 1], at[i], at[i + 1], pads);
      }
    }
  }
};

// For a batch, whose tasks may differ in layout: `Special` takes those of kLayout.
template <ScaleLayout kLayout, class Special, class Other>
struct ByLayout : BodyDefaults {
  static_assert(Special::kThreads == Other::kThreads);
  static constexpr int kThreads = Other::kThreads;
  static constexpr int kMinBlocks = Min(Special::kMinBlocks, Other::kMinBlocks);

  static Grid Plan(const Task& task) {
    return task.layout == kLayout ? Special::Plan(task) : Other::Plan(task);
  }

  template <bool kGeneral>
  static __device__ __forceinline__ void Run(const Task& task, const Grid& grid, uint32_t block) {
    if (task.layout == kLayout) return Special::template Run<kGeneral>(task, grid, block);
    Other::template Run<kGeneral>(task, grid, block);
  }
};

// mx4. A warp's 16 groups are 272 bytes, which it lines up in shared memory and stores as 17
// vectors, where the output has no gaps.
template <class F, DType kType>
struct QuantizeInline : BodyDefaults {
  static constexpr bool kSharesMemory = true;
  static constexpr int kThreads = 128;
  static constexpr int kMinBlocks = kType == DType::kF32 ? 12 : 16;

  static Grid Plan(const Task& task) { return GridOfChunks(task, 2, kThreads); }

  template <bool kGeneral>
  static __device__ __forceinline__ void Run(const Task& task, const Grid& grid, uint32_t block) {
    __shared__ Vector lined_up[kThreads / 32][kInlineGroupBytes];
    const uint32_t index = block * kThreads + threadIdx.x;
    const auto at = Position<kGeneral>::Nth(grid, index);
    const auto values = Chunk<kType>::Load(task.values, at);
    const Encoder<F, kGeneral> encoder(task);
    const auto scale = encoder.ScaleAcrossLanes(values);
    const auto codes = encoder.Encode(values, scale, at);

    const Plane& data = task.rowwise.data;
    const bool gapless =
        data.pitch == ChunkOffset<F>(grid.row_chunks.value) && IsAligned<16>(data.bytes);
    if ((kGeneral && !gapless) || (index | 31) >= grid.chunks) {
      if (index >= grid.chunks) return;
      encoder.StoreCodes(codes, at);
      if (at.chunk % 2 == 0) encoder.StoreScale(scale.stored, at.row, at.chunk / 2);
      return;
    }
    const uint32_t lane = threadIdx.x % 32;
    Vector* line = lined_up[threadIdx.x / 32];
    uint8_t* mine = reinterpret_cast<uint8_t*>(line) + ChunkOffset<F>(lane);
#pragma unroll
    for (int i = 0; i < 8; ++i) mine[i] = codes.word[i / 4] >> (i % 4 * 8);
    if (lane % 2 == 1) mine[8] = scale.stored;
    __syncwarp();
    if (lane < kInlineGroupBytes)
      StoreAligned<16>(data.bytes + ChunkOffset<F>(index - lane) + 16 * lane, line[lane]);
  }
};

// fp8-tensor, once its amax is known.
template <class F, DType kType>
struct QuantizeTensor : BodyDefaults {
  static constexpr int kMinBlocks = kType == DType::kF32 ? 6 : 8;

  static Grid Plan(const Task& task) {
    Grid grid = GridOfChunks(task, 1, kThreads);
    grid.blocks = Max(grid.blocks, 1U);  // An empty tensor still has a scale.
    return grid;
  }

  template <bool kGeneral>
  static __device__ __forceinline__ void Run(const Task& task, const Grid& grid, uint32_t block) {
    const auto at = Position<kGeneral>::Nth(grid, block * kThreads + threadIdx.x);
    const auto values = Chunk<kType>::Load(task.values, at);
    const Encoder<F, kGeneral> encoder(task);
    const auto scale = encoder.ScaleFor(encoder.context().tensor_amax);
    if (block == 0 && threadIdx.x == 0) encoder.StoreScale(scale.stored, 0, 0);
    const auto codes = encoder.Encode(values, scale, at);
    if (at.count > 0) encoder.StoreCodes(codes, at);
  }
};

}  // namespace quantd::cuda
