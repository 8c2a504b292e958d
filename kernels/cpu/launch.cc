#include "kernels/cpu/launch.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <vector>

#include "kernels/cpu/tiles.h"

namespace quantd::cpu {
namespace {

// Large enough to hide the cost of taking a tile, and small enough to stay in the L2 cache.
constexpr int64_t kTileElements = int64_t{1} << 17;

// How a task is cut.
struct Tiling {
  int64_t rows, columns, across, count;

  Tiling(const Kernel& kernel, const Task& task) {
    const bool quantizes = kernel.op == Op::kQuantize;
    const bool whole_rows = kernel.fused != FusedOp::kNone || kernel.calibrated ||
                            (quantizes && kernel.format.is<Fp8Row>());
    columns =
        std::max<int64_t>(whole_rows ? task.columns : std::min(task.columns, kTileElements), 1);
    rows = std::max<int64_t>(kTileElements / columns, 1);
    if (kernel.hadamard || (quantizes && (kernel.orientation != Orientation::kRowwise ||
                                          kernel.format->block_rows > 1)))
      rows = columns = 256;
    if (quantizes && kernel.format->region_rows > 1)
      rows = kernel.format->region_rows, columns = kSpan;
    if (kernel.calibrated) rows = kCalibratedRows;
    // A row with no elements still has a scale.
    across = whole_rows ? 1 : CeilDiv(task.columns, columns);
    count = across * CeilDiv(task.rows, rows);
  }

  Tile At(const Task& task, int64_t index) const {
    const int64_t row = index / across * rows;
    const int64_t column = index % across * columns;
    return {row, std::min(row + rows, task.rows), column, std::min(column + columns, task.columns)};
  }
};

TaskResult RunTile(const Steps& steps, const Kernel& kernel, const Task& task, const Tile& tile) {
  if (kernel.calibrated) return CalibratedTile(kernel, task, tile);
  if (kernel.op == Op::kQuantize)
    return {.nonfinite = QuantizeTile(steps, kernel, task, tile) ? 1U : 0U};
  if (kernel.op == Op::kAmax) {
    return {AmaxOfTile(steps, kernel.dtype, task, tile),
            kernel.hadamard ? TransposedAmaxOfTile(steps, kernel.dtype, task, tile) : 0};
  }
  if (kernel.op == Op::kCompare) return CompareTile(steps, kernel.dtype, task, tile);
  DequantizeTile(steps, kernel, task, tile);
  return {};
}

// The op's result is cast from a buffer, a row at a time.
TaskResult RunFusedTile(const Steps& steps, const Kernel& kernel, const Task& task,
                        const Tile& tile) {
  std::vector<uint8_t> wide(task.columns * SizeOf(kernel.dtype));
  Task cast = task;
  cast.values = {wide.data(), 0};
  TaskResult result{};
  for (int64_t row = tile.row; row < tile.row_end; ++row) {
    ComputeRow(kernel, task, row, wide.data());
    Merge(RunTile(steps, kernel, cast, {row, row + 1, 0, task.columns}), result);
  }
  return result;
}

// Each expert becomes a task.
std::vector<Task> Expand(const Kernel& kernel, std::span<const Task> tasks, bool software) {
  std::vector<Task> expanded;
  for (const Task& task : tasks) {
    for (int64_t expert = 0; expert < task.experts; ++expert) {
      Task& one = expanded.emplace_back(task);
      one.context.software |= software;
      if (task.row_counts.bytes != nullptr) one.TakeExpert(expert, ExpertScaleRows(kernel, task));
    }
  }
  return expanded;
}

// Copies what both sides have, and reads or fills the rest, in step through both buffers.
void RunTraffic(const Task& task, const Loop& loop) {
  const Plane& from = task.values;
  const Plane& to = task.rowwise.data;
  const int64_t pieces = CeilDiv(std::max(from.pitch, to.pitch), 2 * kTileElements);
  const auto share = [pieces](const Plane& plane, int64_t piece) {
    const int64_t size = RoundUp<int64_t>(CeilDiv(plane.pitch, pieces), 64);
    const int64_t begin = std::min(piece * size, plane.pitch);
    return std::span(plane.bytes + begin, std::min(size, plane.pitch - begin));
  };
  std::atomic<uint8_t> sink = 0;
  loop(pieces, [&](int64_t piece) {
    const std::span<uint8_t> read = share(from, piece);
    const std::span<uint8_t> written = share(to, piece);
    const size_t both = std::min(read.size(), written.size());
    std::ranges::copy(read.first(both), written.begin());
    uint8_t mixed = 0;
    for (const uint8_t byte : read.subspan(both)) mixed ^= byte;
    std::ranges::fill(written.subspan(both), mixed);
    sink.store(mixed, std::memory_order_relaxed);
  });
}

}  // namespace

void Run(const Kernel& kernel, std::span<const Task> tasks, bool software, const Loop& loop) {
  const std::vector<Task> expanded = Expand(kernel, tasks, software);
  tasks = expanded;
  if (kernel.op == Op::kTraffic) {
    for (const Task& task : tasks) RunTraffic(task, loop);
    return;
  }
  std::vector<Tiling> tilings;
  std::vector<int64_t> starts = {0};
  for (const Task& task : tasks) {
    if (kernel.op == Op::kQuantize) StartQuantize(kernel, task);
    starts.push_back(starts.back() + tilings.emplace_back(kernel, task).count);
  }
  const Steps& steps = BestSteps();
  const auto run = kernel.fused == FusedOp::kNone ? RunTile : RunFusedTile;
  std::vector<TaskResult> results(starts.back());
  loop(starts.back(), [&](int64_t index) {
    const size_t owner = std::ranges::upper_bound(starts, index) - starts.begin() - 1;
    const Task& task = tasks[owner];
    results[index] = run(steps, kernel, task, tilings[owner].At(task, index - starts[owner]));
  });
  for (size_t i = 0; i < tasks.size() && kernel.op != Op::kDequantize; ++i) {
    for (int64_t index = starts[i]; index < starts[i + 1] && tasks[i].result != nullptr; ++index)
      Merge(results[index], *tasks[i].result);
  }
}

}  // namespace quantd::cpu
