#include <algorithm>
#include <cstring>

#include "kernels/cpu/narrow.h"
#include "kernels/cpu/tiles.h"

namespace quantd::cpu {
namespace {

constexpr int64_t kElementBytes = 2;

// Calls `visit(offset, count)` for each vector of a run, with its offset in bytes.
template <class V, class Visitor>
void ForEachVector(int64_t length, const Visitor& visit) {
  for (int64_t first = 0; first < length; first += V::kLength)
    visit(first * kElementBytes, std::min<int64_t>(V::kLength, length - first));
}

template <class O, DType kType>
void Map(const Task& task, int64_t row, uint8_t* result) {
  using V = Narrow<kType>;
  const int64_t length = task.columns / O::kResultRuns, run_bytes = length * kElementBytes;
  ForEachVector<V>(length, [&](int64_t offset, int64_t count) {
    V in[O::kValueRuns + O::kGradientRuns], out[O::kResultRuns];
    for (int i = 0; i < O::kValueRuns; ++i)
      in[i] = V::Read(task.values.At(row, i * run_bytes + offset), count);
    for (int i = 0; i < O::kGradientRuns; ++i)
      in[O::kValueRuns + i] = V::Read(task.gradient.At(row, i * run_bytes + offset), count);
    O::Apply(task.fused, in, out);
    for (int i = 0; i < O::kResultRuns; ++i) out[i].Write(result + i * run_bytes + offset, count);
  });
}

float SumOfSquares(DType dtype, const uint8_t* row, int64_t columns) {
  float lanes[kSegmentChunks] = {};
  ForEachSpan({0, 1, 0, columns}, [&](int64_t, int64_t column, int64_t count) {
    alignas(64) float values[kSpan];
    BestSteps().widen(dtype, row + column * kElementBytes, count, values);
    float chunks[kSpanChunks] = {};
    for (int i = 0; i < kChunk; ++i) {
      // A square is exact as a double, so this rounds as a fused multiply-add does.
      for (int64_t chunk = 0; chunk < CeilDiv<int64_t>(count, kChunk); ++chunk) {
        const double x = values[chunk * kChunk + i];
        chunks[chunk] = static_cast<float>(x * x + chunks[chunk]);
      }
    }
    for (int64_t first = 0; first < kSpanChunks; first += kSegmentChunks) {
      lanes[(column / kChunk + first) / kSegmentChunks % kSegmentChunks] +=
          SumInPairs(chunks + first, kSegmentChunks);
    }
  });
  return SumInPairs(lanes, kSegmentChunks);
}

template <class O, DType kType>
void Normalize(const Task& task, int64_t row, bool keeps_sum, uint8_t* result) {
  using V = Narrow<kType>;
  const uint8_t* values = task.values.At(row, 0);
  if (O::kAdds) {
    ForEachVector<V>(task.columns, [&](int64_t offset, int64_t count) {
      (V::Read(values + offset, count) + V::Read(task.residual.At(row, offset), count))
          .Write(result + offset, count);
    });
    values = result;
    if (keeps_sum) std::memcpy(task.sum.At(row, 0), values, task.columns * kElementBytes);
  }
  const float r = ReciprocalRms(SumOfSquares(kType, values, task.columns),
                                static_cast<float>(task.columns), task.fused.epsilon);
  const DType weight_type = task.fused.f32_weight ? DType::kF32 : kType;
  ForEachVector<V>(task.columns, [&](int64_t offset, int64_t count) {
    alignas(64) float weights[V::kLength] = {};
    BestSteps().widen(weight_type, task.weight.At(0, offset / kElementBytes * SizeOf(weight_type)),
                      count, weights);
    const V h = V::Read(values + offset, count);
    if (task.fused.weight_plus_one)
      return V::Of([&](int i) { return h[i] * r * (1 + weights[i]); })
          .Write(result + offset, count);
    const V scaled = V::Of([&](int i) { return h[i] * r; });
    V::Of([&](int i) { return scaled[i] * weights[i]; }).Write(result + offset, count);
  });
}

template <DType kType>
void Compute(const Kernel& kernel, const Task& task, int64_t row, uint8_t* result) {
  VisitFusedOp(kernel.fused, [&]<class O>(O) {
    if constexpr (O::kNormalizes) {
      Normalize<O, kType>(task, row, kernel.op == Op::kQuantize && task.sum.bytes != nullptr,
                          result);
    } else {
      Map<O, kType>(task, row, result);
    }
  });
}

}  // namespace

void ComputeRow(const Kernel& kernel, const Task& task, int64_t row, uint8_t* wide) {
  if (task.columns == 0) return;
  (kernel.dtype == DType::kF16 ? Compute<DType::kF16> : Compute<DType::kBf16>)(kernel, task, row,
                                                                               wide);
  if (kernel.op == Op::kQuantize && task.wide.bytes != nullptr)
    std::memcpy(task.wide.At(row, 0), wide, task.columns * kElementBytes);
}

}  // namespace quantd::cpu
