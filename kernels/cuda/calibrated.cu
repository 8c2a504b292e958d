// The calibrated kernels. A row's columns follow one another, and a slab has few rows, so the time
// is the latency of one row. Four adjacent lanes share a row, each with a quarter of the directions
// in registers, and a block's rows share the factors, which reach shared memory a step ahead.

#include <cstddef>
#include <utility>

#include "kernels/cuda/chunk.cuh"
#include "kernels/cuda/store_codes.cuh"
#include "kernels/feedback.h"

namespace quantd::cuda {
namespace {

constexpr int kRowLanes = 4, kBlockThreads = 128, kBlockRows = kBlockThreads / kRowLanes;

__device__ __forceinline__ int LaneOfRow() { return threadIdx.x % kRowLanes; }

// One lane's part of a vector over the directions: every fourth number.
class Quarter {
 public:
  // Where a vector in shared memory has direction k. A row's lanes then read 64 adjacent bytes.
  static __device__ __forceinline__ int Place(int k) { return k / 16 * 16 + k % 4 * 4 + k / 4 % 4; }

  static __device__ __forceinline__ Quarter Of(const float* placed) {
    Quarter quarter;
#pragma unroll
    for (int v = 0; v < kCount / 4; ++v) {
      const float4 four = reinterpret_cast<const float4*>(placed)[v * kRowLanes + LaneOfRow()];
      float* to = quarter.at_ + 4 * v;
      to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
    }
    return quarter;
  }

  // Of the whole vectors. The whole warp must call this.
  __device__ __forceinline__ float Dot(const Quarter& other) const {
    float sum = 0;
#pragma unroll
    for (int k = 0; k < kCount; ++k) sum = fmaf(other.at_[k], at_[k], sum);
    return LaneSum<kRowLanes>(sum);
  }

  __device__ __forceinline__ void Add(const Quarter& direction, float amount) {
#pragma unroll
    for (int k = 0; k < kCount; ++k) at_[k] = fmaf(direction.at_[k], amount, at_[k]);
  }

  __device__ __forceinline__ double Squares() const {
    double sum = 0;
#pragma unroll
    for (const double x : at_) sum += x * x;
    return sum;
  }

 private:
  static constexpr int kCount = kMaxRank / kRowLanes;
  float at_[kCount] = {};
};

// The vectors of a ColumnFactors that a step reads, as a range of their numbers.
struct Vectors {
  int first, end;
};
constexpr Vectors kTargets{0, 1}, kFeedback{1, 3}, kDirections{2, 3};

// Brings a chunk of each row, and its columns' factors, while the step before is computed. What
// lies past the last column is zero. The whole block must call these.
template <DType kType>
class Feed {
 public:
  struct Step {
    Chunk<kType> values;
    const ColumnFactors* factors;
  };

  __device__ __forceinline__ Feed(const Task& task, uint32_t row)
      : values_(task.values),
        factors_(reinterpret_cast<const ColumnFactors*>(task.statistics.bytes)),
        columns_(task.columns),
        row_(Min<int64_t>(row, task.rows - 1)) {}

  template <Vectors kVectors>
  __device__ __forceinline__ void Fetch(int chunk) {
    const int count = Min(columns_ - chunk * kChunk, kChunk);
    if (count <= 0) return;
    ColumnFactors* to = Buffer(turn_ ^= 1);
    const ColumnFactors* from = factors_ + chunk * kChunk;
    const auto copy = [&](int column, int to_word, int from_word) {
      CopyAsync<4>(reinterpret_cast<float*>(to + column) + to_word,
                   reinterpret_cast<const float*>(from + column) + from_word, column < count);
    };
    const int k = threadIdx.x % kMaxRank;
#pragma unroll
    for (int column = 0; column < kChunk; column += kBlockThreads / kMaxRank) {
#pragma unroll
      for (int v = kVectors.first; v < kVectors.end; ++v)
        copy(column + threadIdx.x / kMaxRank, v * kMaxRank + Quarter::Place(k), v * kMaxRank + k);
    }
    const int scalar = offsetof(ColumnFactors, weight) / sizeof(float) + threadIdx.x % 2;
    if (threadIdx.x < 2 * kChunk) copy(threadIdx.x / 2, scalar, scalar);
    next_ = {Chunk<kType>::Load(values_, Position<true>{row_, static_cast<uint32_t>(chunk), count}),
             to};
  }

  // The factors last until the second Fetch from now.
  __device__ __forceinline__ Step Await() const {
    AwaitCopies();
    __syncthreads();
    return next_;
  }

 private:
  static __device__ __forceinline__ ColumnFactors* Buffer(int turn) {
    __shared__ ColumnFactors buffers[2][kChunk];
    return buffers[turn];
  }

  const Plane values_;
  const ColumnFactors* const factors_;
  const int columns_;
  const uint32_t row_;
  int turn_ = 0;
  Step next_{};
};

// A row's lanes share out the candidates. `targets` has a block's rows side by side.
template <class F>
__device__ __forceinline__ typename F::Scale ChooseScale(const float* targets, const float* weights,
                                                         uint32_t amax,
                                                         const ScaleContext& context) {
  using Scale = typename F::Scale;
  constexpr int kOwn = CeilDiv(kCandidates<F>, kRowLanes);
  const auto number = [](int own) { return Min(LaneOfRow() * kOwn + own, kCandidates<F> - 1); };
  const Scale plain = Scale::For(amax, context);
  Scale candidates[kOwn];
  float errors[kOwn] = {};
#pragma unroll
  for (int c = 0; c < kOwn; ++c) candidates[c] = Candidate<F>(plain, amax, context, number(c));
#pragma unroll 16
  for (int i = 0; i < F::kRegionColumns; ++i) {
#pragma unroll
    for (int c = 0; c < kOwn; ++c)
      AddError<F>(targets[i * kBlockRows] * candidates[c].factor, weights[i], errors[c]);
  }
  Scale best = plain;
  float least = FloatFrom(kInfinityBits);
#pragma unroll
  for (int c = 0; c < kOwn; ++c) {
    const float error = Comparable(errors[c], candidates[c].factor, plain.factor);
    if (plain.finite && error < least) least = error, best = candidates[c];
  }
#pragma unroll
  for (int step = 1; step < kRowLanes; step *= 2) {
    const float error = __shfl_xor_sync(kAllLanes, least, step);
    const float factor = __shfl_xor_sync(kAllLanes, best.factor, step);
    const auto stored = __shfl_xor_sync(kAllLanes, best.stored, step);
    if ((LaneOfRow() & step) != 0 ? error <= least : error < least)
      least = error, best.factor = factor, best.stored = stored;
  }
  return best;
}

template <class F, DType kType>
__device__ __noinline__ void QuantizeRow(const Task& task, uint32_t row) {
  using Element = typename F::Element;
  constexpr int kChunks = F::kRegionColumns / kChunk;
  // What would cancel the error so far, if no rounding followed, and what its error counts for.
  __shared__ float all_targets[F::kRegionColumns][kBlockRows];
  __shared__ float all_weights[kBlockThreads / 32][F::kRegionColumns];
  float* const targets = &all_targets[0][threadIdx.x / kRowLanes];
  float* const weights = all_weights[threadIdx.x / 32];
  const ScaleContext context = ContextOf<F>(task);
  const QuantizedPlanes planes = task.rowwise;
  const bool stores = row < task.rows && LaneOfRow() == 0;
  const int chunks = task.columns / kChunk;

  // The row's error so far, along each direction.
  Quarter state;
  Feed<kType> feed(task, row);
  feed.template Fetch<kTargets>(0);
  for (int first = 0; first < chunks; first += kChunks) {
    uint32_t amax = 0;
#pragma unroll 1
    for (int c = 0; c < kChunks; ++c) {
      const auto [values, factors] = feed.Await();
      if (c + 1 < kChunks) {
        feed.template Fetch<kTargets>(first + c + 1);
      } else {
        feed.template Fetch<kFeedback>(first);
      }
      float own[kChunk];
#pragma unroll
      for (int i = 0; i < kChunk; ++i)
        own[i] = values[i] - state.Dot(Quarter::Of(factors[i].target));
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        amax = Max(amax, MagnitudeBits(own[i]));
        if (LaneOfRow() == 0) targets[(c * kChunk + i) * kBlockRows] = own[i];
      }
      if (const int i = threadIdx.x % 32; i < kChunk) weights[c * kChunk + i] = factors[i].weight;
    }
    __syncwarp();
    const auto scale = ChooseScale<F>(targets, weights, amax, context);
    const float value = F::Scale::Value(scale.stored, context);
    if (stores) {
      constexpr int kBytes = sizeof(scale.stored);
      memcpy(planes.scale.At(row, first / kChunks * kBytes), &scale.stored, kBytes);
      if (!scale.finite && task.result != nullptr) task.result->nonfinite = 1;
    }

#pragma unroll 1
    for (int c = 0; c < kChunks; ++c) {
      const auto [values, factors] = feed.Await();
      if (c + 1 < kChunks) {
        feed.template Fetch<kFeedback>(first + c + 1);
      } else {
        feed.template Fetch<kTargets>(first + kChunks);
      }
      ChunkCodes<Element> codes{};
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        const float element = Nearest<Element>(
            (values[i] - state.Dot(Quarter::Of(factors[i].feedback))) * scale.factor);
        state.Add(Quarter::Of(factors[i].direction),
                  scale.finite ? element * value - values[i] : 0);
        codes.Put(i, CodeOf<Element>(element));
      }
      if (stores)
        StoreChunk<true>(planes.data.At(row, ChunkOffset<F>(first + c)),
                         scale.finite ? codes : ChunkCodes<Element>{});
    }
  }
}

// As Op::kCompare, but the sums are those of the layer's outputs.
template <DType kType>
__device__ __noinline__ void CompareRow(const Task& task, uint32_t row) {
  const Plane restored_plane = task.rowwise.data;
  const int columns = task.columns;
  const bool inside = row < task.rows;
  const auto load_restored = [&](int chunk) {
    const int count = inside ? Min(columns - chunk * kChunk, kChunk) : 0;
    return Chunk<DType::kF32>::Load(restored_plane,
                                    Position<true>{row, static_cast<uint32_t>(chunk), count});
  };
  Quarter of_values, of_errors;
  double signal = 0, noise = 0;
  uint32_t worst = 0;
  Feed<kType> feed(task, row);
  feed.template Fetch<kDirections>(0);
  Chunk<DType::kF32> next = load_restored(0);
  for (int chunk = 0; chunk * kChunk < columns; ++chunk) {
    const auto [values, factors] = feed.Await();
    const auto restored = std::exchange(next, load_restored(chunk + 1));
    feed.template Fetch<kDirections>(chunk + 1);
#pragma unroll
    for (int first = 0; first < kChunk; first += kRowLanes) {
      // Each lane squares one column in four, since most GPUs are slow in F64.
      float own_value = 0, own_error = 0;
#pragma unroll
      for (int i = first; i < first + kRowLanes; ++i) {
        const float error = restored[i] - values[i];
        const Quarter direction = Quarter::Of(factors[i].direction);
        of_values.Add(direction, values[i]);
        of_errors.Add(direction, error);
        if (i - first == LaneOfRow()) own_value = values[i], own_error = error;
      }
      const double diagonal = factors[first + LaneOfRow()].diagonal;
      signal += double{own_value} * own_value * diagonal;
      noise += double{own_error} * own_error * diagonal;
      worst = Max(worst, MagnitudeBits(own_error));
    }
  }
  if (!inside) return;
  atomicAdd(&task.result->signal, (signal + of_values.Squares()) * task.RowWeight(row));
  atomicAdd(&task.result->noise, (noise + of_errors.Squares()) * task.RowWeight(row));
  atomicMax(&task.result->worst, worst);
}

// With no format, it compares.
template <class F, DType kType>
struct Rows : BodyDefaults {
  static constexpr bool kSharesMemory = true;
  static constexpr int kThreads = kBlockThreads;

  static Grid Plan(const Task& task) {
    return {.blocks = static_cast<uint32_t>(CeilDiv<int64_t>(task.rows, kBlockRows))};
  }

  template <bool kGeneral>
  static __device__ __forceinline__ void Run(const Task& task, const Grid& /*grid*/,
                                             uint32_t block) {
    const uint32_t row = block * kBlockRows + threadIdx.x / kRowLanes;
    if constexpr (std::is_void_v<F>) {
      CompareRow<kType>(task, row);
    } else {
      QuantizeRow<F, kType>(task, row);
    }
  }
};

template <class F>
KernelForm RowsForm(const Choice& choice) {
  return ByType(choice, [&]<DType kType> { return BatchForm<Rows<F, kType>>(); });
}

}  // namespace

KernelForm CalibratedForm(const Choice& choice) {
  if (choice.kernel.op == Op::kCompare) return RowsForm<void>(choice);
  KernelForm form;
  VisitFormat(choice.kernel.format, [&]<class F>(F) {
    if constexpr (kCalibrates<F>) form = RowsForm<F>(choice);
  });
  return form;
}

}  // namespace quantd::cuda
