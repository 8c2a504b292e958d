// Runs the calibrated kernels on the widest vectors that the CPU has.

#include "kernels/cpu/row_group.h"
#include "kernels/cpu/tiles.h"

namespace quantd::cpu {
namespace {

template <int kLanes>
QD_SHARED TaskResult RunGroup(const Kernel& kernel, const Task& task, int64_t first) {
  const RowGroup<kLanes> rows(task, kernel.dtype, first);
  if (kernel.op == Op::kCompare) return rows.Compare();
  const Format format = kernel.format;
  const bool nonfinite = format.is<NvFp4>()      ? rows.template Quantize<NvFp4>()
                         : format.is<MxFp4>()    ? rows.template Quantize<MxFp4>()
                         : format.is<Int4By32>() ? rows.template Quantize<Int4By32>()
                                                 : rows.template Quantize<Int4By128>();
  return {.nonfinite = nonfinite ? 1U : 0U};
}

[[gnu::target("avx512f,avx512vl,avx512bw,avx512dq,fma")]] TaskResult RunWithAvx512(
    const Kernel& kernel, const Task& task, int64_t first) {
  return RunGroup<kCalibratedRows>(kernel, task, first);
}

[[gnu::target("avx2,fma")]] TaskResult RunWithAvx2(const Kernel& kernel, const Task& task,
                                                   int64_t first) {
  return RunGroup<kCalibratedRows>(kernel, task, first);
}

}  // namespace

TaskResult CalibratedTile(const Kernel& kernel, const Task& task, const Tile& tile) {
  if (!task.context.software && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    return (__builtin_cpu_supports("avx512vl") ? RunWithAvx512 : RunWithAvx2)(kernel, task,
                                                                              tile.row);
  }
  TaskResult result{};
  for (int64_t row = tile.row; row < tile.row_end; ++row)
    Merge(RunGroup<1>(kernel, task, row), result);
  return result;
}

}  // namespace quantd::cpu
