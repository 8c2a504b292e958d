#include "kernels/cast.h"

#include <algorithm>

namespace quantd {
namespace {

// How a part's size follows from the window's.
enum class Sizing : uint8_t {
  kValues,
  kCodes,
  kScales,
  kWide,
  kGradient,
  kWordOfRow,
  kWordOfExpert,
  // The experts share these.
  kWeight,
  kFactors,
  kAmaxes,
  kSeed,
};

struct PartInfo {
  std::string_view name;
  Sizing sizing;
  // Whether a quantize writes it.
  bool output;
  bool transposed;
  bool (*used)(const Cast&);
};

bool Casts(const Cast& cast, Orientation way) {
  return cast.kernel.op != Op::kAmax &&
         (cast.kernel.orientation == way || cast.kernel.orientation == Orientation::kBoth);
}
bool Rowwise(const Cast& cast) { return Casts(cast, Orientation::kRowwise); }
bool Transposed(const Cast& cast) { return Casts(cast, Orientation::kTransposed); }
bool Adds(const Cast& cast) { return InfoOf(cast.kernel.fused).adds; }

constexpr PerPart<PartInfo> kPartInfo = {{
    {"values", Sizing::kValues, false, false, [](const Cast&) { return true; }},
    {"data", Sizing::kCodes, true, false, Rowwise},
    {"scale", Sizing::kScales, true, false,
     [](const Cast& cast) { return Rowwise(cast) && !cast.kernel.format->inline_scales; }},
    {"transposed_data", Sizing::kCodes, true, true, Transposed},
    {"transposed_scale", Sizing::kScales, true, true, Transposed},
    {"residual", Sizing::kWide, false, false, Adds},
    {"weight", Sizing::kWeight, false, false,
     [](const Cast& cast) { return InfoOf(cast.kernel.fused).normalizes; }},
    {"sum", Sizing::kWide, true, false,
     [](const Cast& cast) { return Rowwise(cast) && Adds(cast); }},
    {"wide", Sizing::kWide, true, false,
     [](const Cast& cast) { return Rowwise(cast) && cast.options.wide_output; }},
    {"global_scale", Sizing::kWordOfExpert, false, false,
     [](const Cast& cast) { return cast.options.global_scale_in_memory; }},
    {"row_counts", Sizing::kWordOfExpert, false, false,
     [](const Cast& cast) { return cast.options.experts > 0; }},
    {"gradient", Sizing::kGradient, false, false,
     [](const Cast& cast) { return InfoOf(cast.kernel.fused).gradient_runs > 0; }},
    {"amax", Sizing::kAmaxes, false, false,
     [](const Cast& cast) { return cast.options.amax_in_memory; }},
    {"seed", Sizing::kSeed, false, false,
     [](const Cast& cast) { return cast.options.seed_in_memory; }},
    {"statistics", Sizing::kFactors, false, false,
     [](const Cast& cast) { return cast.kernel.calibrated; }},
    {"row_weights", Sizing::kWordOfRow, false, false,
     [](const Cast& cast) { return cast.options.row_weights; }},
}};

int64_t Regions(int64_t elements, int64_t side) {
  return side == kWhole ? 1 : CeilDiv(elements, side);
}

Extent MeasureScales(const Cast& cast, int64_t rows, int64_t columns) {
  const FormatInfo& format = cast.kernel.format.info();
  const ScaleLayout layout = cast.options.scale_layout;
  const int64_t down = Regions(rows, format.region_rows);
  const int64_t across = Regions(columns, format.region_columns);
  int64_t row_bytes = RoundUp<int64_t>(down, kColumnRows) * 4;
  if (layout == ScaleLayout::kPlain) row_bytes = across * format.scale_bytes;
  if (layout == ScaleLayout::kSwizzled)
    row_bytes = RoundUp<int64_t>(across, kSwizzleColumns) * kSwizzleRows;
  return {ScaleRows(layout, down, across), row_bytes};
}

// The size of a part for a matrix of `rows` by `columns`. For an aligned origin it is also the
// position, but for a side that one region spans.
Extent Measure(const Cast& cast, Part part, int64_t rows, int64_t columns) {
  const FormatInfo& format = cast.kernel.format.info();
  if (kPartInfo[part].transposed) std::swap(rows, columns);
  const int64_t row_bytes = columns * SizeOf(cast.kernel.dtype);
  const FusedInfo& op = InfoOf(cast.kernel.fused);
  switch (kPartInfo[part].sizing) {
    case Sizing::kValues:
      return {rows, row_bytes / op.result_runs * op.value_runs};
    case Sizing::kGradient:
      return {rows, row_bytes / op.result_runs * op.gradient_runs};
    case Sizing::kCodes:
      return {rows, format.inline_scales
                        ? Regions(columns, format.region_columns) * kInlineGroupBytes
                        : columns * format.element_bits / 8};
    case Sizing::kScales:
      return MeasureScales(cast, rows, columns);
    case Sizing::kWide:
      return {rows, row_bytes};
    case Sizing::kWordOfRow:
      return {rows, std::min<int64_t>(columns, 1) * 4};
    case Sizing::kWeight:
      return {1, cast.options.fused.f32_weight ? columns * SizeOf(DType::kF32) : row_bytes};
    case Sizing::kAmaxes:
      return {1, cast.kernel.hadamard ? 8 : 4};
    case Sizing::kSeed:
      return {1, 8};
    case Sizing::kFactors:
      return {1, columns * int64_t{sizeof(ColumnFactors)}};
    case Sizing::kWordOfExpert:
      break;
  }
  return {1, 4};
}

}  // namespace

std::string_view NameOf(Part part) { return kPartInfo[part].name; }

bool Cast::Uses(Part part) const { return kPartInfo[part].used(*this); }

bool Cast::Writes(Part part) const {
  if (kernel.op == Op::kAmax) return Uses(part) && part == kAmax;
  return Uses(part) && (kernel.op == Op::kDequantize ? part == kValues : kPartInfo[part].output);
}

Extent Cast::ExtentOf(Part part) const {
  if (!Uses(part)) return {};
  Extent extent = Measure(*this, part, window.rows, window.columns);
  if (kPartInfo[part].sizing < Sizing::kWeight)
    extent.rows *= std::max<int64_t>(options.experts, 1);
  return extent;
}

Extent Cast::OriginOf(Part part) const {
  if (kPartInfo[part].sizing >= Sizing::kWordOfExpert) return {};
  Extent origin = Measure(*this, part, window.row, window.column);
  const bool scales = kPartInfo[part].sizing == Sizing::kScales;
  if (scales && kernel.format->region_rows == kWhole) origin.rows = 0;
  if (scales && kernel.format->region_columns == kWhole) origin.row_bytes = 0;
  return origin;
}

int64_t Cast::Bytes() const {
  int64_t bytes = 0;
  for (const Part part : kParts) bytes += ExtentOf(part).bytes();
  return bytes;
}

int64_t Cast::DenseBytes() const {
  int64_t bytes = 0;
  for (const Part part : kParts) bytes += RoundUp<int64_t>(ExtentOf(part).bytes(), 256);
  return bytes;
}

PerPart<Plane> Cast::DensePlanes(uint8_t* base) const {
  PerPart<Plane> planes;
  for (const bool outputs : {false, true}) {
    for (const Part part : kParts) {
      if (!Uses(part) || kPartInfo[part].output != outputs) continue;
      planes[part] = {base, ExtentOf(part).row_bytes};
      base += RoundUp<int64_t>(ExtentOf(part).bytes(), 256);
    }
  }
  return planes;
}

PerPart<Plane> Cast::PlanesWithin(const PerPart<Plane>& whole) const {
  PerPart<Plane> planes;
  for (const Part part : kParts) {
    if (!Uses(part)) continue;
    const Extent origin = OriginOf(part);
    planes[part] = {whole[part].At(origin.rows, origin.row_bytes), whole[part].pitch};
  }
  return planes;
}

Cast::Alignment Cast::WindowAlignment() const {
  const FormatInfo& format = kernel.format.info();
  const int64_t cut = kernel.fused == FusedOp::kNone && !kernel.calibrated ? 1 : 0;
  if (kernel.op == Op::kAmax) return {kernel.hadamard ? kChunk : 1, cut};
  if (format.region_rows == kWhole) return {1, cut};
  if (format.region_columns == kWhole) return {1, kernel.op == Op::kQuantize ? 0 : 1};
  const ScaleLayout layout = options.scale_layout;
  int64_t down = layout == ScaleLayout::kSwizzled ? kSwizzleRows : kColumnRows;
  if (layout == ScaleLayout::kPlain) down = format.region_rows;
  if (kernel.op == Op::kQuantize) down = std::max<int64_t>(down, format.block_rows);
  const bool fours = layout == ScaleLayout::kSwizzled || layout == ScaleLayout::kPackedE8m0;
  const int64_t across = cut * format.region_columns * (fours ? 4 : 1);
  if (kernel.orientation == Orientation::kRowwise) return {down, across};
  if (kernel.orientation == Orientation::kTransposed) return {across, down};
  return {std::max(down, across), std::max(down, across)};
}

bool Cast::NeedsAmaxPass() const {
  return kernel.op == Op::kQuantize && kernel.format->uses_tensor_amax && !options.amax &&
         !options.amax_in_memory && !options.global_scale && !options.global_scale_in_memory;
}

Task Cast::MakeTask(const PerPart<Plane>& planes, TaskResult* result) const {
  Task task{
      .rows = window.rows,
      .columns = window.columns,
      .values = planes[kValues],
      .rowwise = {planes[kData], planes[kScale]},
      .transposed = {planes[kTransposedData], planes[kTransposedScale]},
      .residual = planes[kResidual],
      .weight = planes[kWeight],
      .sum = planes[kSum],
      .wide = planes[kWide],
      .global_scale = planes[kGlobalScale],
      .row_counts = planes[kRowCounts],
      .gradient = planes[kGradient],
      .amax = planes[kAmax],
      .seed_in_memory = planes[kSeed],
      .statistics = planes[kStatistics],
      .row_weights = planes[kRowWeights],
      .experts = std::max<int64_t>(options.experts, 1),
      .result = result,
      .fused = options.fused,
      .context = {.rule = kernel.format.rule,
                  .rounding = options.scale_rounding,
                  .global_divides = options.global_scale_divides},
      .transposed_amax = MagnitudeBits(options.transposed_amax.value_or(0)),
      .hadamard = kernel.hadamard,
      .layout = options.scale_layout,
      .stochastic = options.stochastic_seed || options.seed_in_memory,
      .seed = options.stochastic_seed.value_or(0),
      .first_index = static_cast<uint64_t>(window.row * window.total_columns + window.column),
      .index_pitch = static_cast<uint64_t>(window.total_columns),
  };
  // Kernels tell by a null plane what the cast lacks.
  for (const Part part : kParts) {
    if (!Uses(part)) *PlanesOf(task)[part] = {};
  }
  if (task.layout == ScaleLayout::kPackedE8m0) task.context.rounding = ScaleRounding::kPowerOfTwo;
  if (options.normal_scales) task.context.least_code = TwoLevelScale::kLeastNormalCode;
  if (options.amax_cap) task.context.amax_cap = *options.amax_cap;
  if (NeedsAmaxPass() || (kernel.op == Op::kAmax && !Uses(kAmax)))
    task.amax.bytes = reinterpret_cast<uint8_t*>(result);
  task.context.tensor_amax = MagnitudeBits(options.amax.value_or(0));
  const auto set_global = [&]<class Scale>(Scale) {
    options.global_scale ? Scale::SetGlobal(*options.global_scale, task.context)
                         : Scale::SetAmax(task.context.tensor_amax, task.context);
  };
  kernel.format.rule == Rule::kTraining ? set_global(TrainingScale{}) : set_global(TwoLevelScale{});
  return task;
}

float Cast::GlobalScale(const TaskResult& result, bool transposed) const {
  if (options.global_scale) return *options.global_scale;
  const bool own = transposed && kernel.hadamard;
  const std::optional<float> given = own ? options.transposed_amax : options.amax;
  const uint32_t found = own ? result.transposed_amax : result.amax;
  return GlobalScaleFor(given ? MagnitudeBits(*given) : found, kernel.format.rule);
}

std::vector<Window> SliceWindow(const Window& whole, Cast::Alignment step, int64_t max_elements) {
  if (whole.rows * whole.columns <= max_elements) return {whole};
  // The largest multiple of `multiple` within `limit`, then evened out over the pieces.
  const auto piece = [](int64_t total, int64_t limit, int64_t multiple) {
    const int64_t pieces = CeilDiv(total, std::max(limit / multiple * multiple, multiple));
    return RoundUp(CeilDiv(total, pieces), multiple);
  };
  const int64_t rows = piece(whole.rows, max_elements / whole.columns, step.rows);
  const int64_t columns =
      step.columns == 0 || rows * whole.columns <= max_elements
          ? whole.columns
          : piece(whole.columns, max_elements / std::min(rows, whole.rows), step.columns);
  std::vector<Window> windows;
  for (int64_t row = 0; row < whole.rows; row += rows) {
    for (int64_t column = 0; column < whole.columns; column += columns) {
      windows.push_back({whole.total_rows, whole.total_columns, whole.row + row,
                         whole.column + column, std::min(rows, whole.rows - row),
                         std::min(columns, whole.columns - column)});
    }
  }
  return windows;
}

}  // namespace quantd
