#include "kernels/cpu/columns.h"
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

uint32_t TransposedAmaxOfTile(const Steps& steps, DType dtype, const Task& task, const Tile& tile) {
  uint32_t amax = 0;
  ForEachStrip(steps, dtype, task, tile, [&](const Column* columns, int64_t, int64_t count) {
    for (int64_t i = 0; i < count; ++i) {
      uint32_t of_column = 0;
      steps.amax(columns[i].values, RoundUp(tile.row_end - tile.row, kSpanStep), kSpan, &of_column);
      amax = Max(amax, of_column);
    }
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
