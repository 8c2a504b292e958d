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
    const bool whole_rows = quantizes && kernel.format.is<Fp8Row>();
    columns =
        std::max<int64_t>(whole_rows ? task.columns : std::min(task.columns, kTileElements), 1);
    rows = std::max<int64_t>(kTileElements / columns, 1);
    if (quantizes && kernel.orientation != Orientation::kRowwise) rows = columns = 256;
    if (quantizes && kernel.format->region_rows > 1)
      rows = kernel.format->region_rows, columns = kSpan;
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
  if (kernel.op == Op::kQuantize)
    return {.nonfinite = QuantizeTile(steps, kernel, task, tile) ? 1U : 0U};
  if (kernel.op == Op::kAmax) return {.amax = AmaxOfTile(steps, kernel.dtype, task, tile)};
  if (kernel.op == Op::kCompare) return CompareTile(steps, kernel.dtype, task, tile);
  DequantizeTile(steps, kernel, task, tile);
  return {};
}

void Merge(const TaskResult& part, TaskResult& whole) {
  whole.amax = std::max(whole.amax, part.amax);
  whole.nonfinite |= part.nonfinite;
  whole.signal += part.signal;
  whole.noise += part.noise;
  whole.worst = std::max(whole.worst, part.worst);
}

// Copies what both sides have, and reads or fills the rest, in step through both buffers.
void RunTraffic(const Task& task, ThreadPool& pool) {
  const Plane& from = task.values;
  const Plane& to = task.rowwise.data;
  const int64_t pieces = CeilDiv(std::max(from.pitch, to.pitch), 2 * kTileElements);
  const auto share = [pieces](const Plane& plane, int64_t piece) {
    const int64_t size = RoundUp<int64_t>(CeilDiv(plane.pitch, pieces), 64);
    const int64_t begin = std::min(piece * size, plane.pitch);
    return std::span(plane.bytes + begin, std::min(size, plane.pitch - begin));
  };
  std::atomic<uint8_t> sink = 0;
  pool.For(pieces, [&](int64_t piece) {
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

void Run(const Launch& launch, bool software, ThreadPool& pool) {
  const Kernel& kernel = launch.kernel;
  if (kernel.op == Op::kTraffic) {
    for (const Task& task : launch.tasks) RunTraffic(task, pool);
    return;
  }
  std::vector<Tiling> tilings;
  std::vector<int64_t> starts = {0};
  for (const Task& task : launch.tasks) {
    if (kernel.op == Op::kQuantize) StartQuantize(kernel, task);
    starts.push_back(starts.back() + tilings.emplace_back(kernel, task).count);
  }
  const Steps& steps = BestSteps();
  std::vector<TaskResult> results(starts.back());
  pool.For(starts.back(), [&](int64_t index) {
    const size_t owner = std::ranges::upper_bound(starts, index) - starts.begin() - 1;
    Task task = launch.tasks[owner];
    task.context.software |= software;
    results[index] = RunTile(steps, kernel, task, tilings[owner].At(task, index - starts[owner]));
  });
  if (kernel.op == Op::kDequantize) return;
  for (size_t i = 0; i < launch.tasks.size(); ++i) {
    for (int64_t index = starts[i]; index < starts[i + 1]; ++index)
      Merge(results[index], *launch.tasks[i].result);
  }
}

}  // namespace quantd::cpu
