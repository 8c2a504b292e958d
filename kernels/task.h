// What a back end is asked to run: plain data that host and device code both read.
#pragma once

#include <cstdint>

#include "base/plane.h"
#include "kernels/bits.h"
#include "kernels/format.h"
#include "kernels/scale.h"

namespace quantd {

enum class Op : uint8_t {
  kQuantize,    // values -> rowwise, transposed or both
  kDequantize,  // rowwise -> values
  kAmax,        // values -> result
  kCompare,     // values and the F32 matrix in rowwise.data -> result
  kTraffic,     // reads `values`, writes rowwise.data and computes nothing; see TrafficTask
};

enum class Orientation : uint8_t { kRowwise, kTransposed, kBoth };

// The launch shapes of the traffic-only kernel. A benchmark takes the fastest.
inline constexpr int kTrafficVariants = 4;

// Tasks with equal kernels can share a launch.
struct Kernel {
  Op op = Op::kQuantize;
  Format format;
  DType dtype = DType::kBf16;
  Orientation orientation = Orientation::kRowwise;
  uint8_t traffic_variant = 0;

  friend bool operator==(const Kernel&, const Kernel&) = default;
};

struct QuantizedPlanes {
  Plane data;
  Plane scale;
};

// Lives in device memory, and must be zero before a task's first launch.
struct TaskResult {
  uint32_t amax;       // F32 bits; set by kAmax
  uint32_t nonfinite;  // 1 if kQuantize met a NaN or an infinity
  double signal;       // kCompare: the sum of squares of the values,
  double noise;        // that of the differences,
  uint32_t worst;      // and the F32 bits of the largest difference
};

struct Task {
  int64_t rows = 0;
  int64_t columns = 0;
  Plane values;
  QuantizedPlanes rowwise;
  QuantizedPlanes transposed;
  TaskResult* result = nullptr;
  ScaleContext context;
  // The tensor's amax is not in `context`; an earlier kAmax launch leaves it in `result`.
  bool amax_in_result = false;
  bool swizzled = false;
  bool stochastic = false;
  uint64_t seed = 0;
  // The row-major index of the first element in the whole tensor, and that tensor's columns.
  uint64_t first_index = 0;
  uint64_t index_pitch = 0;
};

// Both sizes are rounded up to 16 bytes, and both buffers must be aligned to that.
inline Task TrafficTask(uint8_t* from, int64_t read_bytes, uint8_t* to, int64_t write_bytes) {
  return {.values = {from, RoundUp<int64_t>(read_bytes, 16)},
          .rowwise = {.data = {to, RoundUp<int64_t>(write_bytes, 16)}}};
}

// The task's scale context, completed by what the amax pass found.
template <class F>
QD_SHARED ScaleContext ContextOf(const Task& task) {
  ScaleContext context = task.context;
  if constexpr (kUsesTensorAmax<F>) {
    if (task.amax_in_result) {
      context.tensor_amax = task.result->amax;
      if (kHasGlobalScale<F>) context.SetGlobal(GlobalScaleFor(context.tensor_amax, context.rule));
    }
  }
  return context;
}

// Swizzled scales come in tiles of 128 rows by 4 columns. A row of their plane is a row of tiles.
inline constexpr int kSwizzleRows = 128, kSwizzleColumns = 4;

QD_SHARED uint32_t WithinSwizzleTile(uint32_t row, uint32_t column) {
  return row % 32 * 16 + row / 32 % 4 * 4 + column % 4;
}

// Where the scale of a region is. `row` and `column` count regions.
template <class F>
QD_SHARED uint8_t* ScaleAddress(const QuantizedPlanes& planes, bool swizzled, uint32_t row,
                                uint32_t column) {
  constexpr int64_t kBytes = sizeof(typename F::Scale::Stored);
  if (F::kFbgemm) return planes.data.At(row, int64_t{column} * kInlineGroupBytes + 16);
  if (kBytes == 1 && swizzled) {
    return planes.scale.At(row / kSwizzleRows,
                           int64_t{column / 4} * 512 + WithinSwizzleTile(row, column));
  }
  return planes.scale.At(row, column * kBytes);
}

// The offset in a row of the codes of chunk number `chunk`.
template <class F>
QD_SHARED int64_t ChunkOffset(uint32_t chunk) {
  return int64_t{chunk} * (kChunk * F::Element::kStoredBits / 8) + (F::kFbgemm ? chunk / 2 : 0);
}

}  // namespace quantd
