// Reads a tile's columns, as the rows of the transposed copy.
#pragma once

#include <algorithm>
#include <cstring>
#include <vector>

#include "kernels/cpu/tiles.h"
#include "kernels/hadamard.h"

namespace quantd::cpu {

struct alignas(64) Column {
  // Rows a power of two apart would share a cache set.
  float values[kSpan + kChunk];
};

// The Hadamard transform of each chunk, rounded to `dtype`.
inline void Transform(const Steps& steps, DType dtype, float* values, int64_t count) {
  for (int64_t i = 0; i < count; i += kChunk) {
    ChunkValues chunk;
    std::memcpy(chunk.at, values + i, sizeof(chunk));
    std::memcpy(values + i, Hadamard(chunk).at, sizeof(chunk));
  }
  uint8_t rounded[kSpan * sizeof(float)];
  steps.narrow(values, count, dtype, rounded);
  steps.widen(dtype, rounded, count, values);
}

// Calls `visit(columns, first, count)` for each strip of the tile, which is at most one span high.
// The columns are padded with zeros, and transformed if the task says so.
template <class Visitor>
void ForEachStrip(const Steps& steps, DType dtype, const Task& task, const Tile& tile,
                  const Visitor& visit) {
  constexpr int64_t kStrip = kSpanStep;
  thread_local std::vector<Column> columns(kStrip);
  const int64_t height = tile.row_end - tile.row;
  for (int64_t first = tile.column; first < tile.column_end; first += kStrip) {
    const int64_t width = std::min(kStrip, tile.column_end - first);
    for (int64_t row = 0; row < RoundUp(height, kSpanStep); ++row) {
      alignas(64) float line[kStrip] = {};
      if (row < height)
        steps.widen(dtype, task.values.At(tile.row + row, first * SizeOf(dtype)), width, line);
      for (int64_t i = 0; i < kStrip; ++i) columns[i].values[row] = line[i];
    }
    for (int64_t i = 0; task.hadamard && i < width; ++i)
      Transform(steps, dtype, columns[i].values, height);
    visit(columns.data(), first, width);
  }
}

}  // namespace quantd::cpu
