// What a back end is asked to run: plain data that host and device code both read.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "base/plane.h"
#include "kernels/bits.h"
#include "kernels/format.h"
#include "kernels/fused.h"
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
  // For kQuantize and kAmax: the op whose result takes the place of the values.
  FusedOp fused = FusedOp::kNone;
  // For kQuantize and kCompare: the values are a layer's weights, and the task has statistics of
  // that layer's inputs. A format that does not calibrate uses them only to measure its error.
  bool calibrated = false;
  // For kQuantize: the transposed copy is cast after a Hadamard transform. For kAmax: that copy's
  // amax is found too.
  bool hadamard = false;

  friend bool operator==(const Kernel&, const Kernel&) = default;
};

// The most directions that statistics may have.
inline constexpr int kMaxRank = 64;

// What a calibrated kernel reads for one column. docs/calibration.md has the letters.
struct alignas(16) ColumnFactors {
  // a, v and u.
  float target[kMaxRank], feedback[kMaxRank], direction[kMaxRank];
  // c, and d before it is damped.
  float weight, diagonal;
};

struct QuantizedPlanes {
  Plane data;
  Plane scale;
};

// Lives in device memory, and must be zero before a task's first launch.
struct TaskResult {
  // The first two are laid out as Task::amax has them.
  uint32_t amax;             // F32 bits; set by kAmax,
  uint32_t transposed_amax;  // and with Kernel::hadamard this too
  uint32_t nonfinite;        // 1 if kQuantize met a NaN or an infinity
  uint32_t worst;            // kCompare: the F32 bits of the largest difference,
  double signal;             // the sum of squares of the values,
  double noise;              // and that of the differences
};

struct Task {
  int64_t rows = 0;
  int64_t columns = 0;
  Plane values;
  QuantizedPlanes rowwise;
  QuantizedPlanes transposed;
  // A fused op's other inputs, its values plus the residual, and if wanted its result as BF16.
  Plane residual, weight, sum, wide;
  // If they are not null: nvfp4's global scale, and each expert's count of rows.
  Plane global_scale, row_counts;
  // The gradient of the result of the op whose backward pass is fused.
  Plane gradient;
  // If it is not null, the tensor's amax is here and not in `context`, and after it the transposed
  // copy's if that has its own. kAmax raises them. A negative one counts as a NaN.
  Plane amax;
  // If it is not null, it holds the seed.
  Plane seed_in_memory;
  // A ColumnFactors for each column, with no gaps.
  Plane statistics;
  // If it is not null, an F32 for each row, by which a calibrated kCompare multiplies its squares.
  Plane row_weights;
  // With `row_counts`, `rows` is the most that one expert has, and the planes hold this many.
  int64_t experts = 1;
  // May be null, if the task has no amax pass and nobody asks about NaNs.
  TaskResult* result = nullptr;
  FusedOptions fused;
  ScaleContext context;
  // That of the transposed copy after its transform, if it is not in memory.
  uint32_t transposed_amax = 0;
  bool hadamard = false;
  ScaleLayout layout = ScaleLayout::kPlain;
  bool stochastic = false;
  uint64_t seed = 0;
  // The row-major index of the first element in the whole tensor, and that tensor's columns.
  uint64_t first_index = 0;
  uint64_t index_pitch = 0;

  QD_SHARED bool swizzled() const { return layout == ScaleLayout::kSwizzled; }
  QD_SHARED uint32_t* amaxes() const { return reinterpret_cast<uint32_t*>(amax.bytes); }
  QD_SHARED uint64_t Seed() const {
    return seed_in_memory.bytes == nullptr
               ? seed
               : *reinterpret_cast<const uint64_t*>(seed_in_memory.bytes);
  }
  QD_SHARED double RowWeight(int64_t row) const {
    float weight = 1;
    if (row_weights.bytes != nullptr) memcpy(&weight, row_weights.At(row, 0), sizeof(weight));
    return weight;
  }
  // Narrows the task to one expert's rows. An expert has `scale_rows` rows of the plane of scales.
  QD_SHARED void TakeExpert(int64_t expert, int64_t scale_rows) {
    const auto skip = [expert](Plane& plane, int64_t each) {
      if (plane.bytes != nullptr) plane.bytes = plane.At(expert * each, 0);
    };
    skip(values, rows), skip(rowwise.data, rows), skip(rowwise.scale, scale_rows);
    skip(residual, rows), skip(sum, rows), skip(wide, rows), skip(gradient, rows);
    skip(global_scale, 1), skip(row_counts, 1);
    first_index += expert * rows * index_pitch;
    rows = Min<int64_t>(Max(*reinterpret_cast<const int32_t*>(row_counts.bytes), 0), rows);
  }
};

// Every plane of a task, in the order of a cast's parts.
inline auto PlanesOf(Task& task) {
  return std::array{&task.values,
                    &task.rowwise.data,
                    &task.rowwise.scale,
                    &task.transposed.data,
                    &task.transposed.scale,
                    &task.residual,
                    &task.weight,
                    &task.sum,
                    &task.wide,
                    &task.global_scale,
                    &task.row_counts,
                    &task.gradient,
                    &task.amax,
                    &task.seed_in_memory,
                    &task.statistics,
                    &task.row_weights};
}

// Both sizes are rounded up to 16 bytes, and both buffers must be aligned to that.
inline Task TrafficTask(uint8_t* from, int64_t read_bytes, uint8_t* to, int64_t write_bytes) {
  return {.values = {from, RoundUp<int64_t>(read_bytes, 16)},
          .rowwise = {.data = {to, RoundUp<int64_t>(write_bytes, 16)}}};
}

// The scale context of one of the task's outputs, completed by what is in device memory.
template <class F>
QD_SHARED ScaleContext ContextOf(const Task& task, bool transposed = false) {
  ScaleContext context = task.context;
  if constexpr (kHasGlobalScale<F>) {
    const bool own = kTrains<F> && transposed && task.hadamard;
    if (task.global_scale.bytes != nullptr) {
      // Nobody has checked this one, so a bad one gives NaN scales.
      const float g = *reinterpret_cast<const float*>(task.global_scale.bytes);
      F::Scale::SetGlobal(g >= MinGlobalScale(context.rule) ? g : FloatFrom(kQuietNanBits),
                          context);
    } else if (task.amax.bytes != nullptr) {
      F::Scale::SetAmax(task.amaxes()[own ? 1 : 0], context);
    } else if (own) {
      F::Scale::SetAmax(task.transposed_amax, context);
    }
  } else if constexpr (kUsesTensorAmax<F>) {
    if (task.amax.bytes != nullptr) context.tensor_amax = *task.amaxes();
  }
  return context;
}

// Writes the global scale that an nvfp4 task uses, and then the transposed copy's if it has its
// own.
QD_SHARED void WriteGlobalScales(const Task& task, float* to) {
  const bool trains = task.context.rule == Rule::kTraining;
  to[0] = trains ? ContextOf<NvFp4Training>(task).global : ContextOf<NvFp4>(task).global;
  if (task.hadamard) to[1] = ContextOf<NvFp4Training>(task, /*transposed=*/true).global;
}

// Swizzled scales come in tiles of 128 rows by 4 columns. A row of their plane is a row of tiles.
inline constexpr int kSwizzleRows = 128, kSwizzleColumns = 4;

QD_SHARED uint32_t WithinSwizzleTile(uint32_t row, uint32_t column) {
  return row % 32 * 16 + row / 32 % 4 * 4 + column % 4;
}

// The layouts that hold scales by column have a word for each row, and rows in multiples of this.
inline constexpr int kColumnRows = 4;

// The rows of the plane that holds `down` by `across` scales.
QD_SHARED int64_t ScaleRows(ScaleLayout layout, int64_t down, int64_t across) {
  if (layout == ScaleLayout::kColumnMajor) return across;
  if (layout == ScaleLayout::kPackedE8m0) return CeilDiv<int64_t>(across, 4);
  return layout == ScaleLayout::kSwizzled ? CeilDiv<int64_t>(down, kSwizzleRows) : down;
}

// The same for one expert of a task.
inline int64_t ExpertScaleRows(const Kernel& kernel, const Task& task) {
  const int64_t side = kernel.format->region_columns;
  return ScaleRows(task.layout, CeilDiv<int64_t>(task.rows, kernel.format->region_rows),
                   side == kWhole ? 1 : CeilDiv(task.columns, side));
}

// Where the scale of a region is. `row` and `column` count regions. Offsets are of type Index.
template <class F, class Index = int64_t>
QD_SHARED uint8_t* ScaleAddress(const QuantizedPlanes& planes, ScaleLayout layout, uint32_t row,
                                uint32_t column) {
  if (F::kFbgemm) return planes.data.At(row, int64_t{column} * kInlineGroupBytes + 16);
  const auto at = [&](Index line, Index offset) {
    return planes.scale.bytes + (line * static_cast<Index>(planes.scale.pitch) + offset);
  };
  constexpr auto kHas = [](ScaleLayout one) { return FormatOf<F>()->Has(one); };
  if constexpr (kHas(ScaleLayout::kSwizzled)) {
    if (layout == ScaleLayout::kSwizzled)
      return at(row / kSwizzleRows, Index{column / 4} * 512 + WithinSwizzleTile(row, column));
  }
  if constexpr (kHas(ScaleLayout::kColumnMajor)) {
    if (layout == ScaleLayout::kColumnMajor) return at(column, Index{row} * 4);
  }
  if constexpr (kHas(ScaleLayout::kPackedE8m0)) {
    if (layout == ScaleLayout::kPackedE8m0) return at(column / 4, Index{row} * 4 + column % 4);
  }
  return at(row, Index{column} * Index{sizeof(typename F::Scale::Stored)});
}

// Whether the layout stores F's F32 scales, which are then powers of two, as one byte each.
template <class F>
QD_SHARED bool NarrowsScales(ScaleLayout layout) {
  return std::is_same_v<F, Fp8Group> && layout == ScaleLayout::kPackedE8m0;
}
QD_SHARED uint8_t NarrowScale(float scale) { return static_cast<uint8_t>(BitsOf(scale) >> 23); }
QD_SHARED float WidenScale(uint8_t code) { return MxFp8::Scale::Value(code, {}); }

// The scales that a layout has room for beyond a matrix's own, and which are zero: the columns
// beside the matrix, and then the rows beneath it.
struct ScalePadding {
  int64_t rows, columns, extra_columns, beside, total;

  QD_SHARED ScalePadding(ScaleLayout layout, int64_t rows, int64_t columns)
      : rows(rows), columns(columns) {
    const bool plain = layout == ScaleLayout::kPlain;
    const int64_t step = layout == ScaleLayout::kSwizzled ? kSwizzleRows : kColumnRows;
    extra_columns = plain || layout == ScaleLayout::kColumnMajor ? 0 : -columns & 3;
    beside = rows * extra_columns;
    total = plain ? 0 : beside + (-rows & (step - 1)) * (columns + extra_columns);
  }
};

// The offset in a row of the codes of chunk number `chunk`.
template <class F>
QD_SHARED int64_t ChunkOffset(uint32_t chunk) {
  return int64_t{chunk} * (kChunk * F::Element::kStoredBits / 8) + (F::kFbgemm ? chunk / 2 : 0);
}

}  // namespace quantd
