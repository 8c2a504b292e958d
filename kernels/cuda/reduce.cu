// The kernels that reduce a tensor to a few numbers: amax, and the error of a round trip.
#include "kernels/cuda/narrow.cuh"

namespace quantd::cuda {
namespace {

template <class, DType kType>
struct Amax : BodyDefaults {
  static constexpr bool kSharesMemory = true;
  static constexpr int kHeld = kType == DType::kF32 ? 1 : 2;
  static constexpr int kMinBlocks = 8;

  static Grid Plan(const Task& task) { return GridOfChunks(task, 1, kThreads * kHeld); }

  template <bool kGeneral>
  static __device__ __forceinline__ void Run(const Task& task, const Grid& grid, uint32_t block) {
    // Last block first: the cast that follows starts on what this pass leaves in the L2 cache.
    const uint32_t first = (grid.blocks - 1 - block) * (kThreads * kHeld) + threadIdx.x;
    Chunk<kType> held[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      held[i] =
          Chunk<kType>::Load(task.values, Position<kGeneral>::Nth(grid, first + i * kThreads));
    }
    uint32_t amax = 0;
#pragma unroll
    for (const auto& values : held) amax = Max(amax, values.Amax());
    amax = WarpsMax(amax, kThreads / 32);
    if (threadIdx.x == 0) RaiseAmax(task.amaxes(), amax);
  }
};

// The amax, and that of the Hadamard transform of the columns. A thread takes 8 bytes of 16 rows.
template <class, DType kType>
struct BothAmaxes : BodyDefaults {
  static constexpr bool kSharesMemory = true;
  static constexpr int kThreads = 128, kMinBlocks = 8;
  static constexpr int kPerWord = 4 / SizeOf(kType), kOwnColumns = 2 * kPerWord;

  static Grid Plan(const Task& task) {
    const int64_t strips = CeilDiv<int64_t>(task.columns, kOwnColumns * kThreads);
    return {.blocks = static_cast<uint32_t>(strips * (task.rows / kChunk)),
            .strips = Divisor::Of(strips)};
  }

  template <bool kGeneral>
  static __device__ __forceinline__ void Run(const Task& task, const Grid& grid, uint32_t block) {
    // Last block first, as above.
    const uint32_t index = grid.blocks - 1 - block, band = grid.strips.Divide(index);
    const int64_t offset = (int64_t{index - band * grid.strips.value} * kThreads + threadIdx.x) * 8;
    const auto bytes =
        static_cast<int>(Max<int64_t>(Min<int64_t>(task.columns * SizeOf(kType) - offset, 8), 0));
    const uint8_t* from = task.values.At(int64_t{band} * kChunk, offset);
    uint32_t words[2][kChunk] = {};
#pragma unroll
    for (int i = 0; i < kChunk && bytes > 0; ++i, from += task.values.pitch) {
      const Vector loaded = Load<8, kGeneral>(from, bytes);
      words[0][i] = loaded.x, words[1][i] = loaded.y;
    }
    uint32_t amax = 0;
    float most = 0;
#pragma unroll
    for (const auto& of_rows : words) {
      Chunk<kType> rows[kPerWord];
#pragma unroll
      for (int i = 0; i < kChunk; ++i)
        rows[i * kPerWord / kChunk].word[i % (kChunk / kPerWord)] = of_rows[i];
#pragma unroll
      for (int part = 0; part < kPerWord; ++part) {
        amax = Max(amax, rows[part].Amax());
        ChunkValues column;
#pragma unroll
        for (int i = 0; i < kChunk; ++i) column.at[i] = Chunk<kType>{of_rows[i]}[part];
        const ChunkValues transformed = Hadamard<kType != DType::kF32>(column);
#pragma unroll
        for (const float x : transformed.at) most = fmaxf(most, fabsf(x));
      }
    }
    // Rounding keeps the order, so the largest is rounded alone. fmaxf has passed over any NaN.
    if constexpr (kType != DType::kF32) most = Chunk<kType>{NarrowPair<kType>(most, most)}[0];
    const uint32_t transposed = BlockMax(IsFinite(amax) ? BitsOf(most) : amax);
    amax = WarpsMax(amax, kThreads / 32);
    if (threadIdx.x < 2)
      RaiseAmax(task.amaxes() + threadIdx.x, threadIdx.x == 0 ? amax : transposed);
  }
};

template <class, DType kType>
struct Compare : BodyDefaults {
  static constexpr int kRounds = 8;

  static Grid Plan(const Task& task) { return GridOfChunks(task, 1, kThreads * kRounds); }

  static __device__ __forceinline__ void AddOverWarp(double* sum, double value) {
    for (int step = 1; step < 32; step *= 2) value += __shfl_xor_sync(kAllLanes, value, step);
    if (threadIdx.x % 32 == 0) atomicAdd(sum, value);
  }

  template <bool kGeneral>
  static __device__ __forceinline__ void Run(const Task& task, const Grid& grid, uint32_t block) {
    double signal = 0;
    double noise = 0;
    uint32_t worst = 0;
#pragma unroll 1
    for (int round = 0; round < kRounds; ++round) {
      // This is no hot path, so it has only the general form.
      const auto at = Position<true>::Nth(grid, (block * kRounds + round) * kThreads + threadIdx.x);
      const auto values = Chunk<kType>::Load(task.values, at);
      const auto restored = Chunk<DType::kF32>::Load(task.rowwise.data, at);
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

__global__ void WriteGlobalScale(const __grid_constant__ Task task, float* to) {
  WriteGlobalScales(task, to);
}

}  // namespace

KernelForm ReduceForm(const Choice& choice) {
  if (choice.kernel.op == Op::kCompare) return FormFor<Compare, void>(choice);
  return choice.kernel.hadamard ? FormFor<BothAmaxes, void>(choice) : FormFor<Amax, void>(choice);
}

cudaError_t StoreGlobalScale(const Task& task, float* to, cudaStream_t stream) {
  WriteGlobalScale<<<1, 1, 0, stream>>>(task, to);
  return cudaGetLastError();
}

}  // namespace quantd::cuda
