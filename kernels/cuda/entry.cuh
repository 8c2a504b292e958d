// Turns the body of a kernel into its entry points.
//
// A body has kThreads, a host function Plan that lays a task over blocks, and a device function
// Run<kGeneral>(task, grid, block). Without kGeneral the task is lean. A body may set what
// BodyDefaults has.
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
  // The blocks of a lone task start in clusters of this many, on a GPU that has clusters.
  static constexpr int kCluster = 1;
};

// Ada and consumer Blackwell hold 1536 threads, and the others 2048.
constexpr int FittingBlocks(int threads, int wanted) {
#if defined(__CUDA_ARCH__) && (__CUDA_ARCH__ == 890 || __CUDA_ARCH__ >= 1200)
  return Min(wanted, 1536 / threads);
#else
  return Min(wanted, 2048 / threads);
#endif
}

// A kernel may be launched while the one before it still runs, and must call this before it touches
// memory.
__device__ __forceinline__ void AwaitEarlierKernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;\ngriddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Waits for the other blocks of the cluster that have not ended. It orders no access.
__device__ __forceinline__ void AwaitCluster() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive.relaxed.aligned;\nbarrier.cluster.wait.aligned;");
#endif
}

// A launch's arguments are in no cache, and a tiny cast would miss each of their lines in turn. The
// first blocks read them while the kernel before still runs.
__device__ __forceinline__ void TouchArguments(const PlannedTask& planned) {
  if (blockIdx.x >= 256) return;
  uint32_t mixed = planned.grid.chunks;
#pragma unroll
  for (size_t i = 0; i < sizeof(planned) / sizeof(uint32_t); i += 12)
    mixed ^= reinterpret_cast<const uint32_t*>(&planned)[i];
  // Unless something depends on them, the compiler drops the reads.
  if (mixed == 0x51ED270B) __nanosleep(0);
}

template <class Body>
__global__ void __launch_bounds__(Body::kThreads, FittingBlocks(Body::kThreads, Body::kMinBlocks))
    RunOne(const __grid_constant__ PlannedTask planned) {
  TouchArguments(planned);
  AwaitEarlierKernels();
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

static __device__ __noinline__ void TakeExpert(PlannedTask& planned, int64_t scale_rows) {
  planned.task.TakeExpert(blockIdx.y, scale_rows);
  planned.grid.KeepRows(planned.task.rows);
}

template <class Body>
__global__ void __launch_bounds__(Body::kThreads,
                                  FittingBlocks(Body::kThreads,
                                                Min(Body::kMinBlocks, 1536 / Body::kThreads)))
    RunMany(const __grid_constant__ PlannedTask lone, const Batch batch) {
  constexpr int kWords = sizeof(PlannedTask) / sizeof(uint32_t);
  __shared__ alignas(PlannedTask) uint32_t words[kWords];
  __shared__ uint32_t first;
  auto& planned = reinterpret_cast<PlannedTask&>(words);
  AwaitEarlierKernels();
  if (threadIdx.x < 32 && batch.count == 0) {
    for (int i = threadIdx.x; i < kWords; i += 32)
      words[i] = reinterpret_cast<const uint32_t*>(&lone)[i];
    __syncwarp();
    if (threadIdx.x == 0) first = blockIdx.x * batch.repeats;
    if (threadIdx.x == 0 && lone.task.row_counts.bytes != nullptr)
      TakeExpert(planned, batch.expert_scale_rows);
  } else if (threadIdx.x < 32) {
    const int index = FindTask(batch);
    for (int i = threadIdx.x; i < kWords; i += 32)
      words[i] = __ldg(reinterpret_cast<const uint32_t*>(batch.tasks + index) + i);
    if (threadIdx.x == 0)
      first = (blockIdx.x - (index == 0 ? 0 : __ldg(batch.ends + index - 1))) * batch.repeats;
  }
  __syncthreads();
  const uint32_t end = Min(first + batch.repeats, planned.grid.blocks);
#pragma unroll 1
  for (uint32_t block = first; block < end; ++block) {
    if (planned.lean) {
      Body::template Run<false>(planned.task, planned.grid, block);
    } else {
      Body::template Run<true>(planned.task, planned.grid, block);
    }
    if (Body::kSharesMemory) __syncthreads();
  }
}

template <class Body>
KernelForm LoneForm() {
  return {reinterpret_cast<const void*>(RunOne<Body>),
          Body::Plan,
          Body::kThreads,
          Body::kSharedBytes,
          true,
          Body::kCluster};
}

template <class Body>
KernelForm BatchForm() {
  return {reinterpret_cast<const void*>(RunMany<Body>), Body::Plan, Body::kThreads,
          Body::kSharedBytes};
}

template <class Body>
KernelForm FormOf(const Choice& choice) {
  return choice.lone == nullptr ? BatchForm<Body>() : LoneForm<Body>();
}

// Calls `choose<kType>()` for the kernel's type.
template <class Chooser>
KernelForm ByType(const Choice& choice, const Chooser& choose) {
  if (choice.kernel.dtype == DType::kBf16) return choose.template operator()<DType::kBf16>();
  if (choice.kernel.dtype == DType::kF16) return choose.template operator()<DType::kF16>();
  return choose.template operator()<DType::kF32>();
}

// The form of Body<F, the kernel's type>.
template <template <class, DType> class Body, class F>
KernelForm FormFor(const Choice& choice) {
  return ByType(choice, [&]<DType kType> { return FormOf<Body<F, kType>>(choice); });
}

// `lanes_per_region` adjacent chunks share a scale.
inline Grid GridOfRows(const Task& task, int lanes_per_region = 1,
                       ScaleLayout layout = ScaleLayout::kPlain) {
  Grid grid{.rows = static_cast<uint32_t>(task.rows),
            .whole_chunks = static_cast<uint32_t>(task.columns / kChunk),
            .tail = static_cast<uint32_t>(task.columns % kChunk)};
  if (layout != ScaleLayout::kPlain)
    grid.row_step = layout == ScaleLayout::kSwizzled ? kSwizzleRows : kColumnRows;
  grid.padded_rows = RoundUp(grid.rows, grid.row_step);
  const bool fours = layout == ScaleLayout::kSwizzled || layout == ScaleLayout::kPackedE8m0;
  const int64_t chunks =
      RoundUp<int64_t>(CeilDiv<int64_t>(task.columns, kChunk), lanes_per_region * (fours ? 4 : 1));
  grid.row_chunks = Divisor::Of(chunks);
  grid.chunks = grid.padded_rows * chunks;
  return grid;
}

// For kernels that take chunks in row-major order.
inline Grid GridOfChunks(const Task& task, int lanes_per_region, int chunks_per_block,
                         ScaleLayout layout = ScaleLayout::kPlain) {
  Grid grid = GridOfRows(task, lanes_per_region, layout);
  grid.blocks = CeilDiv<int64_t>(grid.chunks, chunks_per_block);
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

  // In a GridOfChunks. A lean task has no gaps, so it is addressed as one long row.
  static __device__ __forceinline__ Position Nth(const Grid& grid, uint32_t index) {
    if (!kGeneral) return {0, index, index < grid.chunks ? kChunk : 0};
    return NthByRow(grid, index);
  }

  static __device__ __forceinline__ Position NthByRow(const Grid& grid, uint32_t index) {
    const uint32_t row = grid.row_chunks.Divide(index);
    return At(grid, row, index - row * grid.row_chunks.value);
  }

  // Whether the scales' layout has a place for it.
  __device__ __forceinline__ bool InLayout(const Grid& grid) const {
    return row < grid.padded_rows && chunk < grid.row_chunks.value;
  }
};

// ScaleAddress, in the 32 bits that are enough for a lean task's scales.
template <class F, bool kGeneral>
__device__ __forceinline__ uint8_t* FindScale(const QuantizedPlanes& planes, ScaleLayout layout,
                                              uint32_t row, uint32_t column) {
  return ScaleAddress<F, std::conditional_t<kGeneral, int64_t, uint32_t>>(planes, layout, row,
                                                                          column);
}

// The sum over each run of `kLanes` lanes, added in pairs. The whole warp must call this.
template <int kLanes>
__device__ __forceinline__ float LaneSum(float value) {
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) value += __shfl_xor_sync(kAllLanes, value, step);
  return value;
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

// The same for a whole block, of any number of warps.
__device__ __forceinline__ uint32_t BlockMax(uint32_t value) {
  __shared__ uint32_t of_warp[32];
  const uint32_t lane = threadIdx.x % 32;
  value = LaneMax<32>(value);
  if (lane == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  return LaneMax<32>(lane < blockDim.x / 32 ? of_warp[lane] : 0);
}

__device__ __forceinline__ void RaiseAmax(uint32_t* so_far, uint32_t amax) {
  atomicMax(so_far, IsFinite(amax) ? amax : kQuietNanBits);
}

}  // namespace quantd::cuda
