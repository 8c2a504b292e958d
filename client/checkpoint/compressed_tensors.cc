#include "client/checkpoint/compressed_tensors.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <set>

#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "base/status_macros.h"

namespace quantd::compressed_tensors {
namespace {

struct Scheme {
  Format format;
  std::string_view container, strategy;
  // Empty if the activations' scales would need calibration data.
  std::string_view activation_strategy;

  bool packed() const { return format->element_bits == 4; }
  std::string data_suffix() const { return packed() ? ".weight_packed" : ".weight"; }
  std::string data_type() const { return packed() ? "U8" : "F8_E4M3"; }
  // For scales of one byte.
  std::string scale_type() const { return format->has_global_scale ? "F8_E4M3" : "U8"; }
};

constexpr std::array<Scheme, 6> kSchemes = {{
    {FormatOf<Fp8Tensor>(), "float-quantized", "tensor", "token"},
    {FormatOf<Fp8Row>(), "float-quantized", "channel", "token"},
    {FormatOf<Fp8Block>(), "float-quantized", "block", "group"},
    {FormatOf<MxFp8>(), "mxfp8-quantized", "group", "group"},
    {FormatOf<MxFp4>(), "mxfp4-pack-quantized", "group", ""},
    {FormatOf<NvFp4>(), "nvfp4-pack-quantized", "tensor_group", ""},
}};

const Scheme* SchemeOf(Format format) {
  const auto* found = std::ranges::find(kSchemes, format.index,
                                        [](const Scheme& scheme) { return scheme.format.index; });
  return found == kSchemes.end() ? nullptr : found;
}

Shape ScaleShape(const Cast& cast) {
  const Extent extent = cast.ExtentOf(kScale);
  if (cast.kernel.format.is<Fp8Tensor>()) return {1};
  return {extent.rows, extent.row_bytes / cast.kernel.format->scale_bytes};
}

// Loaders reject keys that they do not know, and older ones know `scale_dtype` only for MX.
Config Arguments(const Scheme& scheme, std::string_view strategy, bool dynamic) {
  const FormatInfo& format = scheme.format.info();
  Config arguments = {{"num_bits", format.element_bits},
                      {"type", "float"},
                      {"symmetric", true},
                      {"dynamic", dynamic},
                      {"strategy", strategy}};
  if (strategy.ends_with("group")) arguments["group_size"] = format.region_columns;
  if (strategy == "block")
    arguments["block_structure"] = {format.region_rows, format.region_columns};
  if (!format.float_scales() && !format.has_global_scale) arguments["scale_dtype"] = "torch.uint8";
  return arguments;
}

bool Describes(const Config& weights, const Scheme& scheme) {
  const Config expected = Arguments(scheme, scheme.strategy, false);
  return std::ranges::all_of(
             std::array{"num_bits", "type", "strategy", "group_size", "block_structure"},
             [&](const char* key) {
               return !expected.contains(key) || Member(weights, key) == expected[key];
             }) &&
         Member(weights, "symmetric") != false;
}

absl::Status Expect(const SourceTensor& tensor, const std::string& name, const std::string& dtype,
                    const Shape& shape) {
  if (!tensor) return Invalid("tensor ", name, " is missing");
  const bool type_fits =
      dtype.empty() ? WideType(tensor->dtype).has_value() : tensor->dtype == dtype;
  if (type_fits && (tensor->shape == shape || (shape == Shape{1} && tensor->shape.empty())))
    return absl::OkStatus();
  return Invalid("tensor ", name, " is ", tensor->dtype, " ", ShapeText(tensor->shape),
                 ", and the config calls for ", dtype.empty() ? "floats" : dtype, " ",
                 ShapeText(shape));
}

absl::StatusOr<Step> DequantizeModule(const Model& model, const std::string& module,
                                      const Scheme& scheme, DType dtype) {
  Step step{.name = module + ".weight"};
  const SourceTensor data = step.inputs[kData] = model.Find(module + scheme.data_suffix());
  if (data->shape.size() != 2 || data->dtype != scheme.data_type()) {
    return Invalid("tensor ", data->name, " is ", data->dtype, " ", ShapeText(data->shape),
                   ", not a matrix of ", scheme.data_type());
  }
  const Shape shape = {data->shape[0], data->shape[1] * (scheme.packed() ? 2 : 1)};
  Cast cast{{Op::kDequantize, scheme.format, dtype}, Window::Whole(shape[0], shape[1])};
  if (scheme.format->has_global_scale) {
    const SourceTensor global = model.Find(module + ".weight_global_scale");
    QD_RETURN_IF_ERROR(Expect(global, module + ".weight_global_scale", "", {1}));
    QD_ASSIGN_OR_RETURN(const std::vector<float> value, global.ReadFloats());
    if (!std::isfinite(value[0]) || value[0] <= 0)
      return Invalid("tensor ", global->name, " is ", value[0]);
    cast.options = {.global_scale = value[0], .global_scale_divides = true};
  }
  QD_RETURN_IF_ERROR(About("tensor " + data->name, cast.Check()));
  step.inputs[kScale] = model.Find(module + ".weight_scale");
  QD_RETURN_IF_ERROR(Expect(step.inputs[kScale], module + ".weight_scale",
                            scheme.format->float_scales() ? "" : scheme.scale_type(),
                            ScaleShape(cast)));
  if (model.Find(module + ".weight_g_idx"))
    return Invalid("module ", module, " has reordered groups, which quantd does not read");
  step.cast = cast;
  step.outputs[kValues] = Entry(step.name, ContainerType(dtype), shape);
  return step;
}

bool EndsWithAny(std::string_view name, std::initializer_list<std::string_view> suffixes) {
  return std::ranges::any_of(suffixes,
                             [&](std::string_view suffix) { return name.ends_with(suffix); });
}

}  // namespace

absl::Status CheckFormat(Format format) {
  if (SchemeOf(format) != nullptr) return absl::OkStatus();
  return Invalid("no loader reads a checkpoint in ", format->name, "; choose ",
                 absl::StrJoin(kSchemes, ", ",
                               [](std::string* out, const Scheme& scheme) {
                                 out->append(scheme.format->name);
                               }),
                 ", or use `quantctl cast`");
}

Step Quantize(const SourceTensor& weight, Format format) {
  const Scheme& scheme = *SchemeOf(format);
  const std::string module(absl::StripSuffix(weight->name, ".weight"));
  Cast cast{{Op::kQuantize, format, WideType(weight->dtype).value_or(DType::kF32)},
            Window::Whole(weight->shape[0], weight->shape[1])};
  // Loaders hold FP8 scales in the weight's type, so the elements are divided by what they will
  // see.
  if (format->float_scales() && cast.kernel.dtype == DType::kBf16)
    cast.options.scale_rounding = ScaleRounding::kBf16;
  if (format->float_scales() && cast.kernel.dtype == DType::kF16)
    cast.options.scale_rounding = ScaleRounding::kF16;
  Step step{.name = weight->name, .cast = cast, .inputs = {weight}, .global_scale_divides = true};
  step.outputs[kData] = Entry(module + scheme.data_suffix(), scheme.data_type(),
                              {weight->shape[0], cast.ExtentOf(kData).row_bytes});
  step.outputs[kScale] =
      Entry(module + ".weight_scale", format->float_scales() ? weight->dtype : scheme.scale_type(),
            ScaleShape(cast));
  if (format->has_global_scale)
    step.global_scale = Entry(module + ".weight_global_scale", "F32", {1});
  return step;
}

Config MakeConfig(Format format, const std::vector<std::string>& ignore, bool activations) {
  const Scheme& scheme = *SchemeOf(format);
  const Config group = {
      {"targets", {"Linear"}},
      {"format", scheme.container},
      {"weights", Arguments(scheme, scheme.strategy, false)},
      {"input_activations", activations && !scheme.activation_strategy.empty()
                                ? Arguments(scheme, scheme.activation_strategy, true)
                                : Config()},
      {"output_activations", nullptr},
  };
  return {{"quant_method", "compressed-tensors"},
          {"format", scheme.container},
          {"quantization_status", "compressed"},
          {"config_groups", {{"group_0", group}}},
          {"ignore", ignore},
          {"kv_cache_scheme", nullptr}};
}

absl::StatusOr<Format> ReadConfig(const Config& config) {
  const std::string method = Text(Member(config, "quant_method"));
  if (method != "compressed-tensors")
    return Invalid("quant_method is \"", method, "\", and quantd reads only compressed-tensors");
  for (const char* key : {"transform_config", "sparsity_config"}) {
    if (!Member(config, key).empty() && Member(Member(config, key), "format") != "dense")
      return Invalid("it has a ", key, ", which quantd does not undo");
  }
  const Scheme* found = nullptr;
  for (const Config& group : Member(config, "config_groups")) {
    const Config& weights = Member(group, "weights");
    const auto* scheme =
        std::ranges::find_if(kSchemes, [&](const Scheme& s) { return Describes(weights, s); });
    if (scheme == kSchemes.end())
      return Invalid("quantd does not read weights quantized as ", weights.dump(-1, ' ', true));
    if (found != nullptr && found != scheme)
      return Invalid("it mixes formats, which quantd does not read");
    found = scheme;
  }
  if (found == nullptr) return Invalid("it has no config_groups");
  return found->format;
}

absl::StatusOr<std::vector<Step>> Dequantize(const Model& model, Format format, DType dtype) {
  const Scheme& scheme = *SchemeOf(format);
  std::vector<Step> steps;
  Faults faults;
  for (const auto& [name, tensor] : model.tensors) {
    const std::string module = name.substr(0, name.rfind('.'));
    const SourceTensor data = model.Find(module + scheme.data_suffix());
    const bool quantized = data && (scheme.packed() || data->dtype == scheme.data_type());
    if (quantized && tensor.entry == data.entry) {
      absl::StatusOr<Step> step = DequantizeModule(model, module, scheme, dtype);
      faults.Add(step.status());
      if (step.ok()) steps.push_back(*std::move(step));
    } else if (EndsWithAny(name, {".weight_scale", ".weight_global_scale", ".weight_zero_point",
                                  ".weight_shape"})) {
      if (!quantized) faults.Add(Invalid("tensor ", name, " has no quantized weight beside it"));
    } else if (tensor->dtype.starts_with("F8") || name.ends_with("_packed")) {
      faults.Add(
          Invalid("tensor ", name, " is quantized in a way that the config does not describe"));
    } else if (!EndsWithAny(name, {".input_scale", ".input_global_scale", ".input_zero_point",
                                   ".k_scale", ".v_scale"})) {
      steps.push_back(Step::Copy(tensor, "not quantized"));
    }
  }
  QD_RETURN_IF_ERROR(faults.status());
  return steps;
}

}  // namespace quantd::compressed_tensors
