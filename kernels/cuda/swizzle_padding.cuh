// Extra blocks at the end of a grid write the zeros around swizzled scales.
#pragma once

#include "kernels/task.h"

namespace quantd::cuda {

// The padding of swizzled scales: the columns beside the matrix, then the rows beneath it.
struct SwizzlePadding {
  int64_t rows, columns, extra_columns, beside, total;

  QD_SHARED SwizzlePadding(int64_t rows, int64_t columns)
      : rows(rows),
        columns(columns),
        extra_columns(-columns & (kSwizzleColumns - 1)),
        beside(rows * extra_columns),
        total(beside + (-rows & (kSwizzleRows - 1)) * (columns + extra_columns)) {}
};

// Clears the padding's bytes from `first` on, `step` apart.
template <class F>
__device__ __noinline__ void ClearSwizzlePadding(Plane scale, int64_t rows, int64_t columns,
                                                 int64_t first, int64_t step) {
  const SwizzlePadding padding(rows, columns);
  for (int64_t i = first; i < padding.total; i += step) {
    const bool beside = i < padding.beside;
    const int64_t width = beside ? padding.extra_columns : columns + padding.extra_columns;
    const int64_t n = beside ? i : i - padding.beside;
    *ScaleAddress<F>({.scale = scale}, true, n / width + (beside ? 0 : rows),
                     n % width + (beside ? columns : 0)) = 0;
  }
}

}  // namespace quantd::cuda
