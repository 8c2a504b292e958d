#include "server/rpc/wire.h"

#include <limits>
#include <utility>

#include "absl/strings/escaping.h"
#include "base/hash.h"
#include "base/status_macros.h"
#include "base/version.h"
#include "kernels/names.h"
#include "server/benchmark/input.h"
#include "utf8_validity.h"

namespace quantd {
namespace {

absl::StatusOr<DType> DecodeType(v1::DataType dtype) {
  if (dtype == v1::DATA_TYPE_BF16) return DType::kBf16;
  if (dtype == v1::DATA_TYPE_F16) return DType::kF16;
  if (dtype == v1::DATA_TYPE_F32) return DType::kF32;
  return Invalid("dtype must be BF16, F16 or F32");
}

// What quantize items and benchmark cases have in common.
template <class Message>
absl::Status DecodeTarget(const Message& message, Cast& cast) {
  QD_ASSIGN_OR_RETURN(cast.kernel.format, ParseFormat(message.format()));
  if (!v1::ScaleLayout_IsValid(message.scale_layout()))
    return Invalid("this daemon does not know scale layout ", message.scale_layout());
  static_assert(kScaleLayouts.size() == v1::SCALE_LAYOUT_PACKED_UE8M0);
  cast.options.scale_layout = kScaleLayouts[std::max<int>(message.scale_layout(), 1) - 1];
  if constexpr (requires { message.orientation(); }) {
    if (!v1::Orientation_IsValid(message.orientation()))
      return Invalid("this daemon does not know orientation ", message.orientation());
    if (message.orientation() == v1::ORIENTATION_TRANSPOSED)
      cast.kernel.orientation = Orientation::kTransposed;
    if (message.orientation() == v1::ORIENTATION_BOTH) cast.kernel.orientation = Orientation::kBoth;
  }
  return absl::OkStatus();
}

absl::StatusOr<Window> DecodeWindow(const v1::Tensor& tensor, const Limits& limits) {
  QD_RETURN_IF_ERROR(CheckKnown(tensor, tensor.window(), tensor.plain(), tensor.quantized()));
  if (tensor.shape_size() > limits.max_rank)
    return Invalid(tensor.shape_size(), " axes are over the limit of ", limits.max_rank,
                   " (--max-rank)");
  QD_ASSIGN_OR_RETURN(const Window whole, Window::OfShape(tensor.shape()));
  if (!tensor.has_window()) return whole;
  const v1::Window& part = tensor.window();
  return Window{whole.rows, whole.columns, part.row(), part.column(), part.rows(), part.columns()};
}

absl::Status DecodeRegion(const v1::RegionRange& range, const DecodeContext& context, Item& item,
                          Buffer& buffer) {
  if (context.regions == nullptr)
    return absl::PermissionDeniedError("regions are served on Unix sockets only");
  QD_ASSIGN_OR_RETURN(Region region, context.regions->Find(range.region()));
  const auto size = static_cast<uint64_t>(region.mapping.size);
  if (range.offset() > size || range.length() > size - range.offset()) {
    return Invalid(range.length(), " bytes from ", range.offset(), " lie outside the region's ",
                   size);
  }
  if (std::cmp_greater(buffer.span(), range.length()))
    return Invalid("needs ", buffer.span(), " bytes, and its range has ", range.length());
  if (item.device.value_or(region.device) != region.device)
    return Invalid("its region is on another device than the rest of the item");
  item.device = region.device;
  buffer.location = RegionBytes{std::move(region.mapping), static_cast<int64_t>(range.offset())};
  return absl::OkStatus();
}

absl::Status DecodeLocation(const v1::Buffer& message, const DecodeContext& context, Item& item,
                            Buffer& buffer) {
  if (message.has_region()) return DecodeRegion(message.region(), context, item, buffer);
  if (message.has_file()) {
    QD_RETURN_IF_ERROR(context.files);
    const v1::FileRange& file = message.file();
    if (!std::in_range<int64_t>(file.offset()))
      return Invalid("offset ", file.offset(), " lies outside any file");
    buffer.location =
        FileBytes{file.path(), static_cast<int64_t>(file.offset()),
                  file.has_modified_ns() ? std::optional(file.modified_ns()) : std::nullopt};
    return absl::OkStatus();
  }
  if (buffer.output && (message.has_content() || message.row_pitch() != 0))
    return Invalid("an output that comes back in the response takes no content and no row_pitch");
  // The last row may or may not be followed by its gap.
  const int64_t size = static_cast<int64_t>(message.content().size());
  if (!buffer.output && (size < buffer.span() || size > buffer.extent.rows * buffer.pitch))
    return Invalid("has ", size, " bytes, and the shape needs ", buffer.span());
  buffer.location = MessageBytes{
      message.content(), message.has_checksum() ? std::optional(message.checksum()) : std::nullopt};
  return absl::OkStatus();
}

// `cast` has passed its check. `output` is whether the part is written.
absl::Status DecodeBuffer(const v1::Buffer& message, const Cast& cast, Part part, bool output,
                          const DecodeContext& context, Item& item, Buffer& buffer) {
  QD_RETURN_IF_ERROR(CheckKnown(message, message.region(), message.file()));
  if (!cast.Uses(part)) {
    const bool given = message.has_region() || message.has_file() || !message.content().empty();
    return given ? Invalid(NameOf(part), ": this cast has no such buffer") : absl::OkStatus();
  }
  buffer = {.extent = cast.ExtentOf(part), .output = output};
  if (message.file().transposed()) {
    if (part != kValues || cast.kernel.fused != FusedOp::kNone)
      return Invalid(NameOf(part), ": only plain values with no fused op can be stored transposed");
    buffer.transposed_element = SizeOf(cast.kernel.dtype);
  }
  const Extent stored = buffer.stored();
  buffer.pitch = message.row_pitch() == 0 ? stored.row_bytes : message.row_pitch();
  if (buffer.pitch < stored.row_bytes ||
      buffer.pitch > std::numeric_limits<int64_t>::max() / 2 / (stored.rows + 1)) {
    return Invalid(NameOf(part), ": a row_pitch of ", buffer.pitch, " does not suit ", stored.rows,
                   " rows of ", stored.row_bytes, " bytes");
  }
  return About(NameOf(part), DecodeLocation(message, context, item, buffer));
}

absl::StatusOr<Cast> DecodeQuantized(const v1::Tensor& input, DType dtype,
                                     const DecodeContext& context, Item& item, Buffer& data,
                                     Buffer& scale) {
  const v1::QuantizedTensor& message = input.quantized();
  Cast cast{{.op = Op::kDequantize, .dtype = dtype}};
  QD_ASSIGN_OR_RETURN(cast.window, DecodeWindow(input, context.limits));
  QD_RETURN_IF_ERROR(DecodeTarget(message, cast));
  if (message.has_global_scale()) cast.options.global_scale = message.global_scale();
  cast.options.global_scale_divides = message.global_scale_divides();
  QD_RETURN_IF_ERROR(cast.Check());
  QD_RETURN_IF_ERROR(DecodeBuffer(message.data(), cast, kData, false, context, item, data));
  QD_RETURN_IF_ERROR(DecodeBuffer(message.scale(), cast, kScale, false, context, item, scale));
  return cast;
}

absl::Status DecodeFusedOp(const v1::Tensor& input, Cast& cast) {
  const v1::SiluMulBackward& backward = input.silu_mul_backward();
  QD_RETURN_IF_ERROR(CheckKnown(input.silu_mul(), input.rms_norm(), backward, backward.forward()));
  FusedOptions& options = cast.options.fused;
  if (input.has_silu_mul() || input.has_silu_mul_backward()) {
    const v1::SiluMul& op = input.has_silu_mul() ? input.silu_mul() : backward.forward();
    cast.kernel.fused = input.has_silu_mul() ? FusedOp::kSiluMul : FusedOp::kSiluMulBackward;
    if (op.has_limit()) options.limit = op.limit();
    if (op.has_alpha()) options.alpha = op.alpha();
    options.beta = op.beta();
  }
  if (const v1::RmsNorm& op = input.rms_norm(); input.has_rms_norm()) {
    cast.kernel.fused = op.has_residual() ? FusedOp::kAddRmsNorm : FusedOp::kRmsNorm;
    options.epsilon = op.epsilon();
    options.weight_plus_one = op.weight_plus_one();
    options.f32_weight = op.f32_weight();
  }
  return cast.kernel.fused != FusedOp::kNone && input.has_quantized()
             ? Invalid("a fused op takes plain values")
             : absl::OkStatus();
}

// Completes and checks `item.cast`, whose values `input` gives.
absl::Status DecodeValues(const v1::Tensor& input, const DecodeContext& context, Item& item) {
  QD_ASSIGN_OR_RETURN(item.cast.window, DecodeWindow(input, context.limits));
  QD_RETURN_IF_ERROR(DecodeFusedOp(input, item.cast));
  if (input.has_quantized()) {
    QD_ASSIGN_OR_RETURN(item.source, DecodeQuantized(input, DType::kBf16, context, item,
                                                     item.source_data, item.source_scale));
    item.buffers[kValues].extent = item.source->ExtentOf(kValues);
    return item.cast.Check();
  }
  if (!input.has_plain()) return Invalid("the item has no input");
  QD_ASSIGN_OR_RETURN(item.cast.kernel.dtype, DecodeType(input.plain().dtype()));
  QD_RETURN_IF_ERROR(item.cast.Check());
  for (const auto& [part, buffer] : {std::pair(kValues, &input.plain().values()),
                                     {kResidual, &input.rms_norm().residual()},
                                     {kWeight, &input.rms_norm().weight()},
                                     {kGradient, &input.silu_mul_backward().gradient()}}) {
    QD_RETURN_IF_ERROR(
        DecodeBuffer(*buffer, item.cast, part, false, context, item, item.buffers[part]));
  }
  return absl::OkStatus();
}

absl::Status DecodeStatistics(const v1::InputStatistics& message, Item& item) {
  QD_RETURN_IF_ERROR(CheckKnown(message));
  const Cast& cast = item.cast;
  const FormatInfo& format = cast.kernel.format.info();
  if (!format.calibrates() && item.measure == Measure::kNothing)
    return Invalid(format.name, " takes statistics only to measure its error");
  const auto columns = static_cast<size_t>(cast.window.columns);
  if (message.mean_squares().size() != columns * sizeof(float) ||
      message.low_rank().size() % sizeof(uint16_t) != 0 ||
      message.low_rank().size() > columns * kMaxRank * sizeof(uint16_t)) {
    return Invalid("statistics: mean_squares must have an F32, and low_rank up to ", kMaxRank,
                   " BF16, for each of the ", columns, " columns");
  }
  const Extent extent = cast.ExtentOf(kStatistics);
  item.buffers[kStatistics] = {
      StatisticsBytes{message.mean_squares(), message.low_rank(),
                      message.has_checksum() ? std::optional(message.checksum()) : std::nullopt,
                      std::max(format.region_columns, 1)},
      extent, extent.row_bytes};
  return absl::OkStatus();
}

absl::Cord TakeContent(Item& item, Part part) {
  auto* message = std::get_if<MessageBytes>(&item.buffers[part].location);
  return message == nullptr ? absl::Cord() : std::move(message->content);
}

template <class Result>
void EncodeSums(const Item& item, Result& result) {
  if (item.measure == Measure::kNothing) return;
  v1::ErrorSums& sums = *result.mutable_error_sums();
  sums.set_signal(item.result.signal);
  sums.set_noise(item.result.noise);
  sums.set_worst(FloatFrom(item.result.worst));
}

}  // namespace

absl::Status UnknownField(const google::protobuf::UnknownFieldSet& unknown, std::string_view type) {
  return absl::UnimplementedError(absl::StrCat("this daemon, quantd ", kVersion, ", lacks field ",
                                               unknown.field(0).number(), " of ", type,
                                               "; it is older than the client"));
}

absl::Status Decode(const v1::QuantizeItem& message, const DecodeContext& context, Item& item) {
  // First, since an item that is refused takes its set with it.
  item.amax_set = message.amax_set();
  QD_RETURN_IF_ERROR(CheckKnown(message));
  item.want_checksum = message.want_checksum();
  CastOptions& options = item.cast.options;
  QD_RETURN_IF_ERROR(DecodeTarget(message, item.cast));
  if (message.has_amax()) options.amax = message.amax();
  if (message.has_global_scale()) options.global_scale = message.global_scale();
  item.cast.kernel.hadamard = message.hadamard();
  if (message.has_transposed_amax()) options.transposed_amax = message.transposed_amax();
  if (item.amax_set != 0) {
    if (!item.cast.NeedsAmaxPass() || message.hadamard() ||
        message.input().fused_op_case() != v1::Tensor::FUSED_OP_NOT_SET)
      return Invalid(
          "amax_set is for fp8-tensor and nvfp4, with no amax, global_scale, hadamard or fused op");
    // Until the set's is known.
    options.amax = 0;
  }
  if (message.has_amax_cap()) options.amax_cap = message.amax_cap();
  if (message.has_stochastic_seed()) options.stochastic_seed = message.stochastic_seed();
  if (!v1::ScaleRounding_IsValid(message.scale_rounding()))
    return Invalid("this daemon does not know scale rounding ", message.scale_rounding());
  static_assert(static_cast<int>(ScaleRounding::kF16) == v1::SCALE_ROUNDING_F16);
  options.scale_rounding = static_cast<ScaleRounding>(message.scale_rounding());
  options.normal_scales = message.normal_scales();
  options.wide_output = message.want_wide();
  item.cast.kernel.calibrated = message.has_statistics();
  options.row_weights = message.has_row_weights();
  QD_RETURN_IF_ERROR(DecodeValues(message.input(), context, item));
  if (message.measure_error() &&
      (!item.cast.Uses(kData) || item.cast.kernel.fused != FusedOp::kNone))
    return Invalid("measure_error needs row-wise output, and no fused op");
  if (message.measure_error()) item.measure = Measure::kAfterCast;
  if (message.has_statistics()) QD_RETURN_IF_ERROR(DecodeStatistics(message.statistics(), item));
  QD_RETURN_IF_ERROR(DecodeBuffer(message.row_weights(), item.cast, kRowWeights, false, context,
                                  item, item.buffers[kRowWeights]));

  for (const auto& [part, output] : {std::pair(kData, &message.data()),
                                     {kScale, &message.scale()},
                                     {kTransposedData, &message.transposed_data()},
                                     {kTransposedScale, &message.transposed_scale()},
                                     {kSum, &message.sum()},
                                     {kWide, &message.wide()}}) {
    Buffer& buffer = item.buffers[part];
    QD_RETURN_IF_ERROR(DecodeBuffer(*output, item.cast, part, true, context, item, buffer));
    if (message.discard_output() && buffer.is<MessageBytes>()) buffer.location = Scratch{};
  }
  return absl::OkStatus();
}

absl::Status Decode(const v1::DequantizeItem& message, const DecodeContext& context, Item& item) {
  QD_RETURN_IF_ERROR(CheckKnown(message));
  item.want_checksum = message.want_checksum();
  if (!message.input().has_quantized()) return Invalid("the item has no quantized input");
  QD_RETURN_IF_ERROR(DecodeFusedOp(message.input(), item.cast));
  QD_ASSIGN_OR_RETURN(const DType dtype, DecodeType(message.dtype()));
  QD_ASSIGN_OR_RETURN(item.cast, DecodeQuantized(message.input(), dtype, context, item,
                                                 item.buffers[kData], item.buffers[kScale]));
  if (message.measure_error()) item.measure = Measure::kInsteadOfCast;
  return DecodeBuffer(message.values(), item.cast, kValues, !message.measure_error(), context, item,
                      item.buffers[kValues]);
}

absl::Status Decode(const v1::AmaxItem& message, const DecodeContext& context, Item& item) {
  QD_RETURN_IF_ERROR(CheckKnown(message));
  item.cast.kernel.op = Op::kAmax;
  item.cast.kernel.hadamard = message.hadamard();
  return DecodeValues(message.input(), context, item);
}

absl::StatusOr<std::vector<Cast>> Decode(const v1::BenchmarkCase& message, const Limits& limits) {
  QD_RETURN_IF_ERROR(CheckKnown(message));
  const int64_t groups = std::max(message.groups(), 1);
  if (groups > limits.max_items)
    return Invalid(groups, " groups are over the limit of ", limits.max_items, " (--max-items)");
  if (message.rows() < groups || message.columns() < 1)
    return Invalid("a benchmark needs a column, and a row for each group");
  Cast cast;
  QD_ASSIGN_OR_RETURN(cast.kernel.dtype, DecodeType(message.dtype()));
  const bool copy = message.operation() == v1::OPERATION_COPY;
  if (!v1::FusedOp_IsValid(message.fused_op()))
    return Invalid("this daemon does not know fused op ", message.fused_op());
  static_assert(kFusedOps.size() == v1::FusedOp_MAX);
  cast.kernel.hadamard = message.hadamard();
  if (!copy) cast.kernel.fused = static_cast<FusedOp>(message.fused_op());
  if (message.operation() == v1::OPERATION_QUANTIZE) {
    QD_RETURN_IF_ERROR(DecodeTarget(message, cast));
    if (message.amax_given()) cast.options.amax = kBenchmarkAmax;
    if (message.hadamard()) cast.options.transposed_amax = cast.options.amax;
    if (message.stochastic()) cast.options.stochastic_seed = 0;
  } else if (message.operation() == v1::OPERATION_DEQUANTIZE) {
    cast.kernel.op = Op::kDequantize;
    QD_RETURN_IF_ERROR(DecodeTarget(message, cast));
    if (cast.kernel.orientation != Orientation::kRowwise)
      return Invalid("dequantize is row-wise only");
    if (cast.kernel.format->has_global_scale)
      cast.options.global_scale = GlobalScaleFor(BitsOf(kBenchmarkAmax), cast.kernel.format.rule);
  } else if (!copy) {
    return Invalid("operation must be QUANTIZE, DEQUANTIZE or COPY");
  }
  std::vector<Cast> casts(groups, cast);
  for (int64_t i = 0; i < groups; ++i) {
    casts[i].window = Window::Whole(message.rows() / groups + (i < message.rows() % groups ? 1 : 0),
                                    message.columns());
    QD_RETURN_IF_ERROR(casts[i].Check());
    if (copy) casts[i].kernel.op = Op::kTraffic;
  }
  return casts;
}

void Encode(Item& item, v1::QuantizeResult& result) {
  result.set_format(NameOf(item.cast.kernel.format));
  result.set_data(TakeContent(item, kData));
  result.set_scale(TakeContent(item, kScale));
  result.set_transposed_data(TakeContent(item, kTransposedData));
  result.set_transposed_scale(TakeContent(item, kTransposedScale));
  result.set_sum(TakeContent(item, kSum));
  result.set_wide(TakeContent(item, kWide));
  if (item.cast.kernel.format->has_global_scale) {
    result.set_global_scale(item.cast.GlobalScale(item.result));
    if (item.cast.Uses(kTransposedData))
      result.set_transposed_global_scale(item.cast.GlobalScale(item.result, /*transposed=*/true));
  }
  if (item.want_checksum)
    result.set_checksum(Checksum({result.data(), result.scale(), result.transposed_data(),
                                  result.transposed_scale(), result.sum(), result.wide()}));
  if (item.amax_set != 0) result.set_amax(FloatFrom(item.result.amax));
  result.set_nonfinite(item.result.nonfinite != 0);
  EncodeSums(item, result);
}

void Encode(Item& item, v1::DequantizeResult& result) {
  result.set_values(TakeContent(item, kValues));
  if (item.want_checksum) result.set_checksum(Checksum({result.values()}));
  EncodeSums(item, result);
}

void Encode(Item& item, v1::AmaxResult& result) {
  result.set_amax(FloatFrom(item.result.amax));
  if (item.cast.kernel.hadamard) result.set_transposed_amax(FloatFrom(item.result.transposed_amax));
}

void Encode(const BenchmarkResult& result, v1::BenchmarkResponse& response) {
  response.mutable_seconds()->Assign(result.seconds.begin(), result.seconds.end());
  response.mutable_traffic_seconds()->Assign(result.traffic_seconds.begin(),
                                             result.traffic_seconds.end());
  response.set_bytes(result.bytes);
  response.set_mean_squared_error(result.mse);
  response.set_launches_per_sample(result.launches_per_sample);
  response.set_footprint_bytes(result.footprint);
  response.mutable_throttle_reasons()->Assign(result.state.throttle_reasons.begin(),
                                              result.state.throttle_reasons.end());
  response.set_other_processes(result.state.other_processes);
  const Readings& read = result.state.readings;
  v1::Readings& readings = *response.mutable_readings();
#define QD_COPY(field) \
  if (read.field) readings.set_##field(*read.field)
  QD_COPY(sm_clock_mhz);
  QD_COPY(max_sm_clock_mhz);
  QD_COPY(memory_clock_mhz);
  QD_COPY(max_memory_clock_mhz);
  QD_COPY(power_limit_watts);
  QD_COPY(default_power_limit_watts);
  QD_COPY(temperature_celsius);
  QD_COPY(corrected_ecc_errors);
  QD_COPY(uncorrected_ecc_errors);
  QD_COPY(link_width);
  QD_COPY(max_link_width);
#undef QD_COPY
}

void Encode(const absl::Status& status, v1::ItemError& error) {
  error.set_code(static_cast<int>(status.code()));
  // A path in the text need not be UTF-8, and a string field that is not would spoil the response.
  const std::string_view text = status.message().substr(0, 4096);
  error.set_message(utf8_range::IsStructurallyValid(text) ? std::string(text)
                                                          : absl::CHexEscape(text));
}

}  // namespace quantd
