// Runs the calibrated kernels on the widest vectors that the CPU has.

#include "kernels/cpu/row_group.h"
#include "kernels/cpu/tiles.h"

namespace quantd::cpu {
namespace {

// With no format, it compares.
template <class F, int kLanes>
QD_SHARED TaskResult RunGroup(DType dtype, const Task& task, int64_t first) {
  const RowGroup<kLanes> rows(task, dtype, first);
  if constexpr (std::is_void_v<F>) {
    return rows.Compare();
  } else {
    return {.nonfinite = rows.template Quantize<F>() ? 1U : 0U};
  }
}

template <class F>
[[gnu::target("avx512f,avx512vl,avx512bw,avx512dq,fma")]] TaskResult RunWithAvx512(DType dtype,
                                                                                   const Task& task,
                                                                                   int64_t first) {
  return RunGroup<F, kCalibratedRows>(dtype, task, first);
}

template <class F>
[[gnu::target("avx2,fma")]] TaskResult RunWithAvx2(DType dtype, const Task& task, int64_t first) {
  return RunGroup<F, kCalibratedRows>(dtype, task, first);
}

template <class F>
[[gnu::noinline]] TaskResult RunTile(DType dtype, const Task& task, const Tile& tile) {
  if (!task.context.software && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    return __builtin_cpu_supports("avx512vl") ? RunWithAvx512<F>(dtype, task, tile.row)
                                              : RunWithAvx2<F>(dtype, task, tile.row);
  }
  TaskResult result{};
  for (int64_t row = tile.row; row < tile.row_end; ++row)
    Merge(RunGroup<F, 1>(dtype, task, row), result);
  return result;
}

}  // namespace

TaskResult CalibratedTile(const Kernel& kernel, const Task& task, const Tile& tile) {
  if (kernel.op == Op::kCompare) return RunTile<void>(kernel.dtype, task, tile);
  TaskResult result{};
  VisitFormat(kernel.format, [&]<class F>(F) {
    if constexpr (kCalibrates<F>) result = RunTile<F>(kernel.dtype, task, tile);
  });
  return result;
}

}  // namespace quantd::cpu
