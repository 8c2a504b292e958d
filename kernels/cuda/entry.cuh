// Turns the body of a kernel into its entry points.
//
// A body has kThreads, a host function Plan that lays a task over blocks, and a device function
// Run<kGeneral>(task, grid, block). Without kGeneral the task is plain. A body may set
// what BodyDefaults has, and name other bodies as Batched and Large.
#pragma once

#include "kernels/cuda/launch.h"

namespace quantd::cuda {

inline constexpr unsigned kAllLanes = 0xFFFFFFFF;

struct BodyDefaults {
  static constexpr int kThreads = 256;
  static constexpr int kSharedBytes = 0;
  // Its threads pass values through shared memory.
  static constexpr bool kSharesMemory = false;
  // Blocks that must fit on a multiprocessor, which bounds the registers. A memory-bound kernel
  // on Hopper needs about 48 KiB of loads in flight on each.
  static constexpr int kMinBlocks = 1;
};

// Ada and consumer Blackwell hold 1536 threads, and the others 2048.
constexpr int FittingBlocks(int threads, int wanted) {
#if defined(__CUDA_ARCH__) && (__CUDA_ARCH__ == 890 || __CUDA_ARCH__ >= 1200)
  return Min(wanted, 1536 / threads);
#else
  return Min(wanted, 2048 / threads);
#endif
}

template <class Body>
__global__ void __launch_bounds__(Body::kThreads, FittingBlocks(Body::kThreads, Body::kMinBlocks))
    RunOne(const __grid_constant__ PlannedTask planned) {
  Body::template Run<false>(planned.task, planned.grid, blockIdx.x);
}

// The index of the task that owns this block. Each lane tests one boundary, twice over.
__device__ __forceinline__ int FindTask(const Batch& batch) {
  const int lane = threadIdx.x % 32;
  const auto ended = [&](int index) {
    const bool before = index < batch.count && __ldg(batch.ends + index) <= blockIdx.x;
    return __popc(__ballot_sync(kAllLanes, before));
  };
  const int first = batch.count > 32 ? ended(lane * 32 + 31) * 32 : 0;
  return first + ended(first + lane);
}

template <class Body>
__global__ void __launch_bounds__(Body::kThreads,
                                  FittingBlocks(Body::kThreads,
                                                Min(Body::kMinBlocks, 1536 / Body::kThreads)))
    RunMany(const Batch batch) {
  constexpr int kWords = sizeof(PlannedTask) / sizeof(uint32_t);
  __shared__ alignas(PlannedTask) uint32_t words[kWords];
  __shared__ uint32_t first;
  if (threadIdx.x < 32) {
    const int index = FindTask(batch);
    for (int i = threadIdx.x; i < kWords; i += 32)
      words[i] = __ldg(reinterpret_cast<const uint32_t*>(batch.tasks + index) + i);
    if (threadIdx.x == 0)
      first = (blockIdx.x - (index == 0 ? 0 : __ldg(batch.ends + index - 1))) * batch.repeats;
  }
  __syncthreads();
  const auto& planned = reinterpret_cast<const PlannedTask&>(words);
  const uint32_t end = Min(first + batch.repeats, planned.grid.blocks);
#pragma unroll 1
  for (uint32_t block = first; block < end; ++block) {
    if (planned.plain) {
      Body::template Run<false>(planned.task, planned.grid, block);
    } else {
      Body::template Run<true>(planned.task, planned.grid, block);
    }
    if (Body::kSharesMemory) __syncthreads();
  }
}

template <class Body>
KernelForm FormOf(auto* function) {
  return {reinterpret_cast<const void*>(function), Body::Plan, Body::kThreads, Body::kSharedBytes};
}

template <class Body>
KernelEntry EntryOf() {
  if constexpr (requires { typename Body::Batched; }) {
    using Batched = typename Body::Batched;
    using Large = typename Body::Large;
    return {FormOf<Body>(RunOne<Body>), FormOf<Large>(RunOne<Large>),
            FormOf<Batched>(RunMany<Batched>)};
  } else {
    return {FormOf<Body>(RunOne<Body>), FormOf<Body>(RunOne<Body>), FormOf<Body>(RunMany<Body>)};
  }
}

// The entry of Body<Leading..., dtype>.
template <template <class, DType> class Body, class F>
KernelEntry EntryFor(DType dtype) {
  if (dtype == DType::kBf16) return EntryOf<Body<F, DType::kBf16>>();
  if (dtype == DType::kF16) return EntryOf<Body<F, DType::kF16>>();
  return EntryOf<Body<F, DType::kF32>>();
}

inline Grid GridOfRows(const Task& task) {
  return {.rows = static_cast<uint32_t>(task.rows),
          .whole_chunks = static_cast<uint32_t>(task.columns / kChunk),
          .tail = static_cast<uint32_t>(task.columns % kChunk)};
}

// For kernels that take chunks in row-major order. `across` holds the chunks of a row, padded to
// whole regions.
inline Grid GridOfChunks(const Task& task, int lanes_per_region, int chunks_per_block) {
  Grid grid = GridOfRows(task);
  const int64_t across = RoundUp<int64_t>(CeilDiv<int64_t>(task.columns, kChunk), lanes_per_region);
  grid.across = Divisor::Of(across);
  grid.chunks = task.rows * across;
  grid.blocks = grid.work_blocks = CeilDiv<int64_t>(grid.chunks, chunks_per_block);
  return grid;
}

// A chunk, and how many of its elements lie inside the matrix.
template <bool kGeneral>
struct Position {
  uint32_t row, chunk;
  int count;

  static __device__ __forceinline__ Position At(const Grid& grid, uint32_t row, uint32_t chunk) {
    const int ragged = kGeneral && chunk == grid.whole_chunks ? grid.tail : 0;
    return {row, chunk, row >= grid.rows ? 0 : (chunk < grid.whole_chunks ? kChunk : ragged)};
  }

  // In a GridOfChunks. A plain task has no gaps, so it is addressed as one long row.
  static __device__ __forceinline__ Position Nth(const Grid& grid, uint32_t index) {
    if (!kGeneral) return {0, index, index < grid.chunks ? kChunk : 0};
    const uint32_t row = grid.across.Divide(index);
    return At(grid, row, index - row * grid.across.value);
  }
};

// ScaleAddress, in the 32 bits that are enough for a plain task's scales.
template <class F, bool kGeneral>
__device__ __forceinline__ uint8_t* FindScale(const QuantizedPlanes& planes, bool swizzled,
                                              uint32_t row, uint32_t column) {
  if (kGeneral || F::kFbgemm) return ScaleAddress<F>(planes, swizzled, row, column);
  constexpr uint32_t kBytes = sizeof(typename F::Scale::Stored);
  const auto pitch = static_cast<uint32_t>(planes.scale.pitch);
  if (kBytes == 1 && swizzled)
    return planes.scale.bytes +
           (row / kSwizzleRows * pitch + column / 4 * 512 + WithinSwizzleTile(row, column));
  return planes.scale.bytes + (row * pitch + column * kBytes);
}

// The largest `value` among each run of `kLanes` lanes. The whole warp must call this.
template <int kLanes>
__device__ __forceinline__ uint32_t LaneMax(uint32_t value) {
  if constexpr (kLanes == 32) {
    return __reduce_max_sync(kAllLanes, value);
  } else {
#pragma unroll
    for (int step = 1; step < kLanes; step *= 2)
      value = Max(value, __shfl_xor_sync(kAllLanes, value, step));
    return value;
  }
}

// The largest `value` among each run of `warps` warps, a power of two. The whole block must call
// this, and only once.
__device__ __forceinline__ uint32_t WarpsMax(uint32_t value, int warps) {
  __shared__ uint32_t of_warp[32];
  const int warp = threadIdx.x / 32;
  value = LaneMax<32>(value);
  if (threadIdx.x % 32 == 0) of_warp[warp] = value;
  __syncthreads();
  return LaneMax<32>(of_warp[(warp & -warps) + (threadIdx.x & (warps - 1))]);
}

}  // namespace quantd::cuda
