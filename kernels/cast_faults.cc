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
  const int64_t most_rows = kMaxCastElements / padded / std::max<int64_t>(cast.options.experts, 1) /
                            (cast.kernel.fused == FusedOp::kSiluMul ? 2 : 1);
  if (RoundUp(std::max<int64_t>(window.rows, 1), row_step) > most_rows) {
    return Say(window.rows, "x", window.columns, " is over the limit of ", kMaxCastElements,
               " elements in one item; send it as several windows");
  }
  if (cast.Uses(kTransposedData) && window.columns > kMaxTransposedColumns) {
    return Say(window.columns, " columns are over the limit of ", kMaxTransposedColumns,
               " for transposed output in one item; send it as several windows");
  }
  if (IsNorm(cast.kernel.fused) && window.columns > kMaxNormColumns)
    return Say("a norm takes up to ", kMaxNormColumns, " columns, not ", window.columns);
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
  if (options.amax && !format.uses_tensor_amax) return Say(format.name, " takes no amax");
  if (options.amax && *options.amax < 0) return Say("amax is negative");
  if (options.amax && options.global_scale) return Say("give amax or global_scale, not both");
  const float least = MinGlobalScale(cast.kernel.format.rule);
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
      (!format.has_global_scale || cast.kernel.format.rule == Rule::kSubnormal))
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
  if (cast.options.global_scale_in_memory && (cast.options.global_scale || cast.options.amax))
    return "a global scale in memory takes the place of amax and global_scale";
  if (cast.kernel.op == Op::kQuantize) return CheckQuantizeOptions(cast);
  if (format.has_global_scale && !given) {
    return Say(format.name, " cannot be dequantized without its global scale");
  }
  return "";
}

std::string CheckFused(const Cast& cast) {
  const Kernel& kernel = cast.kernel;
  const FusedOptions& options = cast.options.fused;
  if (kernel.fused == FusedOp::kNone)
    return cast.options.wide_output ? "only a fused cast has a wide output" : "";
  const std::string_view op = NameOf(kernel.fused);
  if (kernel.op == Op::kDequantize) return Say(op, " comes before a quantize, not a dequantize");
  if (kernel.dtype != DType::kBf16) return Say(op, " takes BF16 alone");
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
  if (!kernel.calibrated) return "";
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
  if (cast.kernel.op != Op::kQuantize || cast.kernel.orientation != Orientation::kRowwise ||
      !cast.window.whole())
    return "row counts are for a row-wise quantize of a whole tensor";
  if (cast.kernel.format->region_rows != 1 || cast.kernel.format->inline_scales)
    return Say(cast.kernel.format->name, " takes no row counts");
  return cast.NeedsAmaxPass() ? "with row counts, nvfp4 needs its global scale" : "";
}

}  // namespace

std::string Cast::Fault() const {
  for (const auto check : {CheckOptions, CheckFused, CheckCalibrated, CheckExperts, CheckShape}) {
    if (std::string fault = check(*this); !fault.empty()) return fault;
  }
  return "";
}

}  // namespace quantd
