// The kernels that reduce a tensor to a few numbers: amax, and the error of a round trip.
#include "kernels/cuda/chunk.cuh"
#include "kernels/cuda/quantize_chunks.cuh"

namespace quantd::cuda {
namespace {

template <class, DType kType>
struct Amax : BodyDefaults {
  static constexpr int kHeld = kType == DType::kF32 ? 1 : 2;
  static constexpr int kMinBlocks = 8;

  static Grid Plan(const Task& task) { return ChunkGrid(task, 1, kThreads * kHeld); }

  template <bool kEveryOption>
  static __device__ __forceinline__ void Run(const Task& task, const Grid& grid, uint32_t block) {
    // Last block first: the cast that follows starts on what this pass leaves in the L2 cache.
    const uint32_t first = (grid.blocks - 1 - block) * (kThreads * kHeld) + threadIdx.x;
    Chunk<kType> held[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const ChunkPosition at(grid, first + i * kThreads);
      held[i] = Chunk<kType>::Load(task, grid, at.row, at.chunk);
    }
    uint32_t amax = 0;
#pragma unroll
    for (const auto& values : held) amax = Max(amax, values.Amax());
    amax = WarpsMax(amax, kThreads / 32);
    if (threadIdx.x == 0) atomicMax(&task.result->amax, IsFinite(amax) ? amax : kQuietNanBits);
  }
};

template <class, DType kType>
struct Compare : BodyDefaults {
  static constexpr int kRounds = 8;

  static Grid Plan(const Task& task) { return ChunkGrid(task, 1, kThreads * kRounds); }

  static __device__ __forceinline__ void AddOverWarp(double* sum, double value) {
    for (int step = 1; step < 32; step *= 2) value += __shfl_xor_sync(kAllLanes, value, step);
    if (threadIdx.x % 32 == 0) atomicAdd(sum, value);
  }

  template <bool kEveryOption>
  static __device__ __forceinline__ void Run(const Task& task, const Grid& grid, uint32_t block) {
    using Restored = Chunk<DType::kF32>;
    double signal = 0;
    double noise = 0;
    uint32_t worst = 0;
#pragma unroll 1
    for (int round = 0; round < kRounds; ++round) {
      const ChunkPosition at(grid, (block * kRounds + round) * kThreads + threadIdx.x);
      const auto values = Chunk<kType>::Load(task, grid, at.row, at.chunk);
      const auto restored = Restored::Load(
          task.rowwise.data.At(at.row, int64_t{at.chunk} * Restored::kBytes), at.count);
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        const float difference = values[i] - restored[i];
        signal = fma(double{values[i]}, double{values[i]}, signal);
        noise = fma(double{difference}, double{difference}, noise);
        worst = Max(worst, MagnitudeBits(difference));
      }
    }
    AddOverWarp(&task.result->signal, signal);
    AddOverWarp(&task.result->noise, noise);
    worst = LaneMax<32>(worst);
    if (threadIdx.x % 32 == 0) atomicMax(&task.result->worst, worst);
  }
};

}  // namespace

KernelEntry ReduceEntry(const Kernel& kernel) {
  return kernel.op == Op::kAmax ? EntryFor<Amax, void>(kernel.dtype)
                                : EntryFor<Compare, void>(kernel.dtype);
}

}  // namespace quantd::cuda
