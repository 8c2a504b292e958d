// The CPU kernels. Each works on a tile: the share of a task that one thread takes at a time.
#pragma once

#include <cstdint>

#include "kernels/cpu/simd.h"
#include "kernels/task.h"

namespace quantd::cpu {

// Elements from `row` and `column` up to `row_end` and `column_end`. It holds whole regions, but
// for a region that spans the tensor.
struct Tile {
  int64_t row, row_end, column, column_end;
};

// With `task.context.software` these use the scalar arithmetic that the CUDA kernels share, in
// place of the vector steps. Returns whether the tile holds a NaN or an infinity.
bool QuantizeTile(const Steps& steps, const Kernel& kernel, const Task& task, const Tile& tile);
void DequantizeTile(const Steps& steps, const Kernel& kernel, const Task& task, const Tile& tile);

// Writes what no tile does: the padding of scales, and the scale of a whole tensor.
void StartQuantize(const Kernel& kernel, const Task& task);

// The F32 bits of the largest magnitude.
uint32_t AmaxOfTile(const Steps& steps, DType dtype, const Task& task, const Tile& tile);
// The same after the task's transform of the columns. The tile is at most one span high.
uint32_t TransposedAmaxOfTile(const Steps& steps, DType dtype, const Task& task, const Tile& tile);
TaskResult CompareTile(const Steps& steps, DType dtype, const Task& task, const Tile& tile);

// Quantizes or compares whole rows: this many, or the task's last.
inline constexpr int kCalibratedRows = 16;
TaskResult CalibratedTile(const Kernel& kernel, const Task& task, const Tile& tile);

inline void Merge(const TaskResult& part, TaskResult& whole) {
  whole.amax = Max(whole.amax, part.amax);
  whole.transposed_amax = Max(whole.transposed_amax, part.transposed_amax);
  whole.nonfinite |= part.nonfinite;
  whole.signal += part.signal;
  whole.noise += part.noise;
  whole.worst = Max(whole.worst, part.worst);
}

// Computes one row of a fused op into `wide`. For a quantize, it writes the task's outputs too.
void ComputeRow(const Kernel& kernel, const Task& task, int64_t row, uint8_t* wide);

// Adds neighbours, then neighbouring sums, and so on, as a GPU's lanes do. `count` is a power of
// two.
inline float SumInPairs(const float* values, int64_t count) {
  if (count == 1) return *values;
  return SumInPairs(values, count / 2) + SumInPairs(values + count / 2, count / 2);
}

// Calls `visit(row, column, count)` for each span of the tile.
template <class Visitor>
void ForEachSpan(const Tile& tile, const Visitor& visit) {
  for (int64_t row = tile.row; row < tile.row_end; ++row) {
    for (int64_t column = tile.column; column < tile.column_end; column += kSpan) {
      visit(row, column, Min(kSpan, tile.column_end - column));
    }
  }
}

// The elements of a span that share a scale.
template <class F>
inline constexpr int64_t kSpanRegion = F::kRegionColumns == kWhole ? kSpan : F::kRegionColumns;

}  // namespace quantd::cpu
