// What makes a cast impossible. The in-process library links this, and so it calls no Abseil.
#include <algorithm>
#include <cmath>
#include <sstream>

#include "kernels/cast.h"

namespace quantd {
namespace {

// Columns become the rows of transposed output, which the kernels count in 32 bits, by whole tiles.
constexpr int64_t kMaxTransposedColumns = (int64_t{1} << 32) - 128;
constexpr int64_t kMaxCalibratedColumns = 1 << 17;
constexpr int64_t kMaxNormColumns = int64_t{kMaxSegments} * kSegmentChunks * kChunk;

template <class... Parts>
std::string Say(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return std::move(text).str();
}

std::string CheckAxis(std::string_view axis, int64_t total, int64_t start, int64_t count,
                      int64_t step) {
  if (start < 0 || count < 0 || start > total || count > total - start) {
    return Say("the window's ", count, " ", axis, " from ", start, " lie outside the tensor's ",
               total);
  }
  if (step == 0) return count == total ? "" : Say("this format needs whole rows");
  if (start % step != 0 || (count % step != 0 && start + count != total)) {
    return Say("the window's ", axis, " must start and end on a multiple of ", step);
  }
  return "";
}

std::string CheckShape(const Cast& cast) {
  const Window& window = cast.window;
  if (window.total_rows < 0 || window.total_columns < 0 ||
      window.total_rows > kMaxTensorElements / std::max<int64_t>(window.total_columns, 1) ||
      window.total_columns > kMaxTensorElements) {
    return Say("the shape is negative or too large");
  }
  const Cast::Alignment step = cast.WindowAlignment();
  for (std::string fault :
       {CheckAxis("rows", window.total_rows, window.row, window.rows, step.rows),
        CheckAxis("columns", window.total_columns, window.column, window.columns, step.columns)}) {
    if (!fault.empty()) return fault;
  }
  const int64_t padded = RoundUp<int64_t>(std::max<int64_t>(window.columns, 1), 128);
  const int64_t row_step = cast.options.scale_layout == ScaleLayout::kPlain ? 1 : kSwizzleRows;
  const FusedInfo& op = InfoOf(cast.kernel.fused);
  const int64_t most_rows = kMaxCastElements / padded / std::max<int64_t>(cast.options.experts, 1) /
                            CeilDiv(op.value_runs, op.result_runs);
  if (RoundUp(std::max<int64_t>(window.rows, 1), row_step) > most_rows) {
    return Say(window.rows, "x", window.columns, " is over the limit of ", kMaxCastElements,
               " elements in one item; send it as several windows");
  }
  const bool tiled =
      cast.Uses(kTransposedData) || (cast.Writes(kData) && cast.kernel.format->block_rows > 1);
  if (tiled && window.columns > kMaxTransposedColumns) {
    return Say(window.columns, " columns are over the limit of ", kMaxTransposedColumns,
               " for transposed output or square blocks in one item; send it as several windows");
  }
  if (op.normalizes && window.columns > kMaxNormColumns)
    return Say("a norm takes up to ", kMaxNormColumns, " columns, not ", window.columns);
  if (op.result_runs > 1 && window.columns % (int64_t{op.result_runs} * kChunk) != 0) {
    return Say(op.name, " takes a multiple of ", op.result_runs * kChunk, " columns, not ",
               window.columns);
  }
  if (cast.kernel.hadamard && window.total_rows % kChunk != 0)
    return Say("hadamard takes a multiple of ", kChunk, " rows, not ", window.total_rows);
  const FormatInfo& format = cast.kernel.format.info();
  if (cast.kernel.op == Op::kAmax || format.ragged) return "";
  if (cast.Uses(kData) && window.total_columns % format.region_columns != 0) {
    return Say(window.total_columns, " columns are not a multiple of the ", format.name, " block, ",
               format.region_columns);
  }
  if (cast.Uses(kTransposedData) && window.total_rows % format.region_columns != 0) {
    return Say(window.total_rows, " rows are not a multiple of the ", format.name, " block, ",
               format.region_columns, ", as transposed output needs");
  }
  return "";
}

std::string CheckQuantizeOptions(const Cast& cast) {
  const FormatInfo& format = cast.kernel.format.info();
  const CastOptions& options = cast.options;
  const bool has_amax = options.amax || options.amax_in_memory;
  if (has_amax && !format.uses_tensor_amax) return Say(format.name, " takes no amax");
  if (options.amax.value_or(0) < 0 || options.transposed_amax.value_or(0) < 0)
    return "amax is negative";
  if (has_amax && options.global_scale) return "give amax or global_scale, not both";
  if ((options.amax && options.amax_in_memory) ||
      (options.stochastic_seed && options.seed_in_memory))
    return "give an amax or a seed as a number or in memory, not both";
  const Rule rule = cast.kernel.format.rule;
  const float least = MinGlobalScale(rule);
  if (options.global_scale &&
      !(std::isfinite(*options.global_scale) && *options.global_scale >= least)) {
    return Say("global_scale must be finite and at least 2^", std::ilogb(least), ", not ",
               *options.global_scale);
  }
  const bool rounds = options.scale_rounding != ScaleRounding::kNone;
  if ((options.amax_cap && !format.fp8()) || (rounds && !format.float_scales()))
    return Say("amax_cap and scale_rounding are for the fp8 formats, not ", format.name);
  if (rounds && options.scale_rounding != ScaleRounding::kPowerOfTwo &&
      options.scale_layout == ScaleLayout::kPackedE8m0)
    return "packed-ue8m0 scales are rounded to powers of two, and in no other way";
  if (options.normal_scales &&
      (!format.has_global_scale || (rule != Rule::kAmax && rule != Rule::kSearch)))
    return "normal_scales is for nvfp4, under the rules amax and search";
  if (options.amax_cap && !(*options.amax_cap > 0)) return Say("amax_cap must be positive");
  if (cast.NeedsAmaxPass() && !cast.window.whole()) {
    return Say("a window of a tensor needs the whole tensor's amax for ", format.name);
  }
  return "";
}

std::string CheckOptions(const Cast& cast) {
  if (cast.kernel.op == Op::kAmax) return "";
  const FormatInfo& format = cast.kernel.format.info();
  if (!format.Has(cast.options.scale_layout))
    return Say(format.name, " has no ", NameOf(cast.options.scale_layout), " scale layout");
  if (cast.kernel.orientation != Orientation::kRowwise && !format.transposes) {
    return Say(format.name, " has no transposed output");
  }
  const bool given = cast.options.global_scale || cast.options.global_scale_in_memory;
  if (given && !format.has_global_scale) return Say(format.name, " has no global scale");
  if (cast.options.global_scale_in_memory &&
      (cast.options.global_scale || cast.options.amax || cast.options.amax_in_memory))
    return "a global scale in memory takes the place of amax and global_scale";
  if (cast.kernel.op == Op::kQuantize) return CheckQuantizeOptions(cast);
  if (cast.options.amax_in_memory || cast.options.seed_in_memory)
    return "a dequantize takes no amax and no seed";
  if (format.has_global_scale && !given) {
    return Say(format.name, " cannot be dequantized without its global scale");
  }
  return "";
}

std::string CheckHadamard(const Cast& cast) {
  const Kernel& kernel = cast.kernel;
  const CastOptions& options = cast.options;
  if (!kernel.hadamard) return options.transposed_amax ? "transposed_amax is for hadamard" : "";
  if (kernel.fused != FusedOp::kNone) return "hadamard takes no fused op";
  if (kernel.op == Op::kAmax) return "";
  if (kernel.op != Op::kQuantize || kernel.format != FormatOf<NvFp4Training>() ||
      kernel.orientation == Orientation::kRowwise)
    return "hadamard is for a quantize to nvfp4:training, with the orientation transposed or both";
  if (options.global_scale || options.global_scale_in_memory ||
      options.amax.has_value() != options.transposed_amax.has_value())
    return "with hadamard each copy has its own global scale, so give both amaxes or neither";
  return "";
}

std::string CheckFused(const Cast& cast) {
  const Kernel& kernel = cast.kernel;
  const FusedOptions& options = cast.options.fused;
  if (kernel.fused == FusedOp::kNone)
    return cast.options.wide_output ? "only a fused cast has a wide output" : "";
  const std::string_view op = NameOf(kernel.fused);
  if (kernel.op == Op::kDequantize) return Say(op, " comes before a quantize, not a dequantize");
  if (kernel.dtype == DType::kF32) return Say(op, " takes BF16 or F16, not F32");
  if (kernel.orientation != Orientation::kRowwise) return Say(op, " has no transposed output");
  if (kernel.op == Op::kQuantize && !kernel.format->fuses) {
    return Say(op, " is fused into fp8-row, fp8-group, mxfp8, mxfp4 and nvfp4, not ",
               kernel.format->name);
  }
  if (!(options.limit > 0)) return "limit must be positive";
  if (!std::isfinite(options.alpha) || !std::isfinite(options.beta))
    return "alpha and beta must be finite";
  return options.epsilon >= 0 && std::isfinite(options.epsilon)
             ? ""
             : "eps must be finite, and not negative";
}

std::string CheckCalibrated(const Cast& cast) {
  const Kernel& kernel = cast.kernel;
  if (!kernel.calibrated) return cast.options.row_weights ? "row_weights needs statistics" : "";
  if (kernel.format.rule == Rule::kTraining) return "the training rule takes no statistics";
  if (kernel.op != Op::kQuantize || kernel.orientation != Orientation::kRowwise ||
      kernel.fused != FusedOp::kNone || cast.options.scale_layout != ScaleLayout::kPlain ||
      cast.options.stochastic_seed || cast.options.experts != 0) {
    return "statistics are for a row-wise quantize with plain scales, no fused op and no "
           "stochastic rounding";
  }
  return cast.window.total_columns > kMaxCalibratedColumns
             ? Say("statistics take up to ", kMaxCalibratedColumns, " columns")
             : "";
}

std::string CheckExperts(const Cast& cast) {
  if (cast.options.experts == 0) return "";
  if (cast.options.experts < 0 || cast.options.experts > 65535)
    return "there may be from 1 to 65535 experts";
  if (cast.kernel.op == Op::kAmax || cast.kernel.orientation != Orientation::kRowwise ||
      !cast.window.whole())
    return "row counts are for a row-wise cast of a whole tensor";
  const FormatInfo& format = cast.kernel.format.info();
  if (format.region_rows == kWhole || format.block_rows > 1 || format.inline_scales)
    return Say(format.name, " takes no row counts");
  return cast.NeedsAmaxPass() ? "with row counts, nvfp4 needs its global scale" : "";
}

}  // namespace

std::string Cast::Fault() const {
  for (const auto check :
       {CheckOptions, CheckHadamard, CheckFused, CheckCalibrated, CheckExperts, CheckShape}) {
    if (std::string fault = check(*this); !fault.empty()) return fault;
  }
  return "";
}

}  // namespace quantd
