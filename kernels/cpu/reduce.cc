#include "kernels/cpu/tiles.h"

namespace quantd::cpu {

uint32_t AmaxOfTile(const Steps& steps, DType dtype, const Task& task, const Tile& tile) {
  uint32_t amax = 0;
  ForEachSpan(tile, [&](int64_t row, int64_t column, int64_t count) {
    alignas(64) float values[kSpan];
    steps.widen(dtype, task.values.At(row, column * SizeOf(dtype)), count, values);
    uint32_t of_span = 0;
    steps.amax(values, RoundUp(count, kSpanStep), kSpan, &of_span);
    amax = Max(amax, of_span);
  });
  return IsFinite(amax) ? amax : kQuietNanBits;
}

TaskResult CompareTile(const Steps& steps, DType dtype, const Task& task, const Tile& tile) {
  TaskResult result{};
  ForEachSpan(tile, [&](int64_t row, int64_t column, int64_t count) {
    alignas(64) float values[kSpan];
    alignas(64) float restored[kSpan];
    steps.widen(dtype, task.values.At(row, column * SizeOf(dtype)), count, values);
    steps.widen(DType::kF32, task.rowwise.data.At(row, column * SizeOf(DType::kF32)), count,
                restored);
    steps.compare(values, restored, RoundUp(count, kSpanStep), result);
  });
  return result;
}

}  // namespace quantd::cpu
