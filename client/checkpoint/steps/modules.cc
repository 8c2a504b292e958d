#include "client/checkpoint/steps/modules.h"

#include <algorithm>
#include <cmath>

#include "base/status_macros.h"
#include "client/checkpoint/model/names.h"

namespace quantd {
namespace {

constexpr int64_t kStackBlockBytes = 16;
// Mistral's name for an input scale.
constexpr std::string_view kActivationScale = ".activation_scale";

Shape ScaleShape(const Cast& cast) {
  const Extent extent = cast.ExtentOf(kScale);
  if (cast.kernel.format.is<Fp8Tensor>()) return {1};
  return {extent.rows, extent.row_bytes / cast.kernel.format->scale_bytes};
}

Shape StoredScaleShape(const Cast& cast, const Storage& storage) {
  return storage.scale_shape == nullptr ? ScaleShape(cast) : storage.scale_shape(ScaleShape(cast));
}

int64_t DataItemBytes(const Storage& storage) { return storage.data_type == "I32" ? 4 : 1; }

TensorEntry DataEntry(const std::string& module, const Cast& cast, const Storage& storage) {
  return Entry(module + storage.data, storage.data_type,
               {cast.window.rows, cast.ExtentOf(kData).row_bytes / DataItemBytes(storage)});
}

TensorEntry GlobalScaleEntry(const std::string& module, const Storage& storage) {
  if (!storage.format->has_global_scale) return {};
  return Entry(module + storage.global_scale, "F32", storage.scalar_shape);
}

std::vector<Constant> ShapeConstants(const TensorEntry& weight, const Storage& storage) {
  if (storage.shape.empty()) return {};
  return {{Entry(absl::StrCat(ModuleOf(weight.name), storage.shape), "I64", {2}),
           {reinterpret_cast<const char*>(weight.shape.data()), 2 * sizeof(int64_t)}}};
}

// An empty `dtype` takes any that ReadFloats does.
absl::StatusOr<SourceTensor> Expect(const Model& model, const std::string& name,
                                    const std::string& dtype, const Shape& shape) {
  const SourceTensor tensor = model.Find(name);
  if (!tensor) return Invalid("tensor ", name, " is missing");
  const bool powers = tensor->dtype == "F8_E8M0";
  const bool type_fits = dtype.empty() ? WideType(tensor->dtype) || powers
                                       : tensor->dtype == dtype || (dtype == "U8" && powers);
  const auto scalar = [](const Shape& one) { return one.empty() || one == Shape{1}; };
  if (type_fits && (tensor->shape == shape || (scalar(shape) && scalar(tensor->shape))))
    return tensor;
  return Invalid("tensor ", name, " is ", tensor->dtype, " ", ShapeText(tensor->shape),
                 ", and the config calls for ", dtype.empty() ? "floats" : dtype, " ",
                 ShapeText(shape));
}

std::string ScaleName(const Model& model, const std::string& module, const Storage& storage) {
  for (const std::string& other : storage.other_scales) {
    if (!model.Find(module + storage.scale) && model.Find(module + other)) return module + other;
  }
  return module + storage.scale;
}

absl::StatusOr<Step> DequantizeStep(const Model& model, const std::string& module,
                                    const Storage& storage, DType dtype) {
  QuantizedInput input;
  const SourceTensor data = input.data = model.Find(module + storage.data);
  if (data->shape.size() != 2)
    return Invalid("tensor ", data->name, " is ", ShapeText(data->shape), ", not a matrix");
  const Shape shape = {data->shape[0],
                       data->shape[1] * DataItemBytes(storage) * 8 / storage.format->element_bits};
  Cast& cast =
      input.cast = {{Op::kDequantize, storage.format, dtype}, Window::Whole(shape[0], shape[1])};
  if (storage.format->has_global_scale) {
    QD_ASSIGN_OR_RETURN(const SourceTensor global,
                        Expect(model, module + storage.global_scale, "", {1}));
    input.global_scale = global;
    QD_ASSIGN_OR_RETURN(const std::vector<float> value, global.ReadFloats());
    if (!std::isfinite(value[0]) || value[0] <= 0)
      return Invalid("tensor ", global->name, " is ", value[0]);
    cast.options = {.global_scale = value[0], .global_scale_divides = storage.global_scale_divides};
  }
  QD_RETURN_IF_ERROR(About("tensor " + data->name, cast.Check()));
  if (cast.ExtentOf(kData).bytes() != data->bytes)
    return Invalid("tensor ", data->name, " does not hold whole rows of ", storage.format->name);
  QD_ASSIGN_OR_RETURN(input.scale, Expect(model, ScaleName(model, module, storage),
                                          storage.format->float_scales() ? "" : storage.scale_type,
                                          StoredScaleShape(cast, storage)));
  for (const std::string& ending : {storage.input_scale, std::string(kActivationScale)}) {
    if (!input.input_scale) input.input_scale = ReadScalar(model, module + ending);
  }
  for (const char* extra : {".weight_g_idx", ".pre_quant_scale"}) {
    if (model.Find(module + extra))
      return Invalid("tensor ", module, extra,
                     " changes the weight's meaning in a way that quantd does not undo");
  }
  const std::string name = module + ".weight";
  return Step{name, Dequantize{input, {Entry(name, ContainerType(dtype), shape)}}};
}

absl::StatusOr<Step> DequantizeStack(const Model& model, const std::string& name,
                                     const Storage& storage, DType dtype) {
  QuantizedInput input;
  const SourceTensor data = input.data = model.Find(name + storage.data);
  const Shape& shape = data->shape;
  if (shape.size() != 4 || shape[3] != kStackBlockBytes || data->bytes == 0)
    return Invalid("tensor ", data->name, " is ", ShapeText(shape), ", not [E,N,K/32,16]");
  const int64_t columns = shape[2] * storage.format->region_columns;
  input.cast = {{Op::kDequantize, storage.format, dtype},
                Window::Whole(shape[0] * shape[1], columns)};
  QD_RETURN_IF_ERROR(About("tensor " + data->name, input.cast.Check()));
  QD_ASSIGN_OR_RETURN(input.scale, Expect(model, name + storage.scale, storage.scale_type,
                                          {shape[0], shape[1], shape[2]}));
  const TensorEntry stack = Entry(name, ContainerType(dtype), {shape[0], columns, shape[1]});
  return Step{name, Dequantize{input, {stack, {.transposed_rows = shape[1]}}}};
}

// Reads what `wide` reads.
Quantize QuantizeInPlaceOf(const Step& wide, Format format, const Window& window) {
  const DType dtype = WideType(wide.wide_output().tensor.dtype).value_or(DType::kF32);
  Quantize quantize{.cast = {{Op::kQuantize, format, dtype}, window}};
  if (const auto* copy = wide.As<Copy>()) {
    quantize.from = copy->from;
  } else {
    quantize.from = *wide.quantized_input();
  }
  return quantize;
}

Step QuantizeStack(const Step& wide, const Storage& storage) {
  const Shape& shape = wide.wide_output().tensor.shape;
  Quantize quantize =
      QuantizeInPlaceOf(wide, storage.format, Window::Whole(shape[0] * shape[2], shape[1]));
  if (auto* input = std::get_if<WideInput>(&quantize.from))
    input->strides.transposed_rows = shape[2];
  const int64_t blocks = shape[1] / storage.format->region_columns;
  quantize.to[kData] = Entry(wide.name + storage.data, storage.data_type,
                             {shape[0], shape[2], blocks, kStackBlockBytes});
  quantize.to[kScale] =
      Entry(wide.name + storage.scale, storage.scale_type, {shape[0], shape[2], blocks});
  return {wide.name, quantize};
}

bool EndsWithAny(std::string_view name, std::initializer_list<std::string_view> suffixes) {
  return std::ranges::any_of(
      suffixes, [&](std::string_view suffix) { return !suffix.empty() && name.ends_with(suffix); });
}

}  // namespace

Step QuantizeStep(const Step& wide, const Storage& storage, std::string fused_set) {
  if (storage.stacks) return QuantizeStack(wide, storage);
  const TensorEntry& weight = wide.wide_output().tensor;
  const std::string module(ModuleOf(weight.name));
  std::string scale_type = storage.scale_type.empty() ? weight.dtype : storage.scale_type;
  Quantize quantize =
      QuantizeInPlaceOf(wide, storage.format, Window::Whole(weight.shape[0], weight.shape[1]));
  Cast& cast = quantize.cast;
  // The elements are divided by the scale that the loader will see.
  if (scale_type == "BF16") cast.options.scale_rounding = ScaleRounding::kBf16;
  if (scale_type == "F16") cast.options.scale_rounding = ScaleRounding::kF16;
  // DeepGEMM would cast the weights again under such scales, and so double their noise.
  if (storage.format.is<Fp8Block>()) {
    cast.options.scale_rounding = ScaleRounding::kPowerOfTwo;
    // It lacks the smallest of them.
    if (scale_type == "F16") scale_type = "F32";
  }
  cast.options.normal_scales =
      storage.format.is<NvFp4>() && storage.format.rule != Rule::kSubnormal;
  quantize.to[kData] = DataEntry(module, cast, storage);
  quantize.to[kScale] = Entry(module + storage.scale, scale_type, StoredScaleShape(cast, storage));
  quantize.global_scale = GlobalScaleEntry(module, storage);
  quantize.global_scale_divides = storage.global_scale_divides;
  quantize.fused_set = std::move(fused_set);
  return {weight.name, std::move(quantize), std::nullopt, ShapeConstants(weight, storage)};
}

Step PassStep(const Step& wide, const Storage& storage, std::vector<SourceTensor> set_scales) {
  Pass pass{.from = *wide.quantized_input(), .format = storage.format};
  const TensorEntry& weight = wide.wide_output().tensor;
  if (storage.stacks) {
    pass.data = Entry(pass.from.data->name, storage.data_type, pass.from.data->shape);
    pass.scale = Entry(pass.from.scale->name, storage.scale_type, pass.from.scale->shape);
    return {weight.name, std::move(pass), Reason::kAsStored};
  }
  const std::string module(ModuleOf(weight.name));
  const Cast cast{{Op::kDequantize, storage.format}, pass.from.cast.window};
  std::string scale_type = storage.scale_type;
  if (scale_type.empty())
    scale_type = WideType(pass.from.scale->dtype) ? pass.from.scale->dtype : "F32";
  pass.data = DataEntry(module, cast, storage);
  pass.scale = Entry(module + storage.scale, scale_type, StoredScaleShape(cast, storage));
  pass.global_scale = GlobalScaleEntry(module, storage);
  pass.global_scale_divides = storage.global_scale_divides;
  const auto reason = pass.converts() ? std::nullopt : std::optional(Reason::kAsStored);
  if (pass.converts()) pass.set_scales = std::move(set_scales);
  return {weight.name, std::move(pass), reason, ShapeConstants(weight, storage)};
}

std::optional<float> ReadScalar(const Model& model, std::string_view name) {
  const SourceTensor tensor = model.Find(name);
  if (!tensor || tensor->bytes > 4) return std::nullopt;
  const std::vector<float> values = tensor.ReadFloats().value_or(std::vector<float>());
  if (values.size() != 1 || !std::isfinite(values[0]) || values[0] <= 0) return std::nullopt;
  return values[0];
}

absl::StatusOr<std::vector<Step>> RestoringSteps(const Model& model, const Declared& declared,
                                                 DType dtype) {
  std::vector<Step> steps;
  Faults faults;
  for (const auto& [name, tensor] : model.tensors) {
    const Storage storage = declared.StorageOf(std::string(ModuleOf(name)));
    // What the names of a quantized weight's tensors start with.
    const std::string module = name.substr(0, name.rfind(storage.stacks ? '_' : '.'));
    const SourceTensor data = model.Find(module + storage.data);
    const bool quantized = data && data->dtype == storage.data_type;
    if (quantized && tensor.entry == data.entry) {
      absl::StatusOr<Step> step =
          (storage.stacks ? DequantizeStack : DequantizeStep)(model, module, storage, dtype);
      faults.Add(step.status());
      if (step.ok()) steps.push_back(*std::move(step));
    } else if (quantized && name == ScaleName(model, module, storage)) {
      continue;
    } else if (EndsWithAny(name, {storage.scale, storage.global_scale, ".weight_zero_point",
                                  ".weight_shape"})) {
      if (!quantized) faults.Add(Invalid("tensor ", name, " has no quantized weight beside it"));
    } else if (tensor->dtype.starts_with("F8") ||
               EndsWithAny(name, {"_packed", "_proj_blocks", ".blocks", "weight_scale",
                                  "weight_scale_2", "_scale_inv"})) {
      faults.Add(
          Invalid("tensor ", name, " is quantized in a way that the config does not describe"));
    } else if (!EndsWithAny(name, {".input_scale", ".input_global_scale", ".input_zero_point",
                                   kActivationScale, ".k_scale", ".v_scale", ".k_zero_point",
                                   ".v_zero_point"})) {
      steps.push_back(Step::Copying(tensor, Reason::kNotQuantized));
    }
  }
  QD_RETURN_IF_ERROR(faults.status());
  return steps;
}

}  // namespace quantd
