#include "client/checkpoint/steps/cast_file.h"

#include <set>

#include "base/status_macros.h"
#include "kernels/names.h"

namespace quantd {
namespace {

constexpr int kVersion = 1;

std::string PartName(const std::string& tensor, Part part) {
  return absl::StrCat(tensor, "/", NameOf(part));
}

TensorEntry PartEntry(const std::string& tensor, const Shape& shape, const Cast& cast, Part part) {
  const Extent extent = cast.ExtentOf(part);
  const FormatInfo& format = cast.kernel.format.info();
  if (part == kData) {
    Shape data = shape.empty() ? Shape{1} : shape;
    data.back() = extent.row_bytes;
    return Entry(PartName(tensor, part), "U8", data);
  }
  if (part == kTransposedData)
    return Entry(PartName(tensor, part), "U8", {extent.rows, extent.row_bytes});
  const bool flat =
      cast.options.scale_layout != ScaleLayout::kPlain || format.region_rows == kWhole;
  return Entry(PartName(tensor, part), format.float_scales() ? "F32" : "U8",
               flat ? Shape{extent.bytes() / format.scale_bytes}
                    : Shape{extent.rows, extent.row_bytes / format.scale_bytes});
}

absl::StatusOr<Step> CastStep(const SourceTensor& tensor, Cast cast) {
  QD_ASSIGN_OR_RETURN(cast.window, Window::OfShape(tensor->shape));
  QD_RETURN_IF_ERROR(cast.Check());
  const std::string& name = tensor->name;
  Quantize quantize{WideInput{tensor}, cast};
  for (const Part part : kParts) {
    if (cast.Writes(part)) quantize.to[part] = PartEntry(name, tensor->shape, cast, part);
  }
  if (cast.kernel.format->has_global_scale)
    quantize.global_scale = Entry(name + "/global_scale", "F32", {1});
  return Step{name, quantize};
}

absl::StatusOr<Step> UncastStep(const Model& model, const std::string& name, const Json& record,
                                Cast cast, std::optional<DType> dtype) {
  Shape shape;
  for (const Json& size : Member(record, "shape")) shape.push_back(Count(size));
  QD_ASSIGN_OR_RETURN(cast.window, Window::OfShape(shape));
  QD_ASSIGN_OR_RETURN(cast.kernel.dtype,
                      dtype ? *dtype : ParseDType(Text(Member(record, "dtype"))));
  if (cast.kernel.format->has_global_scale) {
    const SourceTensor global = model.Find(name + "/global_scale");
    if (!global || global->shape != Shape{1}) return Invalid("its global_scale is missing");
    QD_ASSIGN_OR_RETURN(const std::vector<float> value, global.ReadFloats());
    cast.options.global_scale = value[0];
  }
  QD_RETURN_IF_ERROR(cast.Check());
  QuantizedInput input{cast};
  for (const Part part : {kData, kScale}) {
    if (!cast.Uses(part)) continue;
    const TensorEntry expected = PartEntry(name, shape, cast, part);
    const SourceTensor found = (part == kData ? input.data : input.scale) =
        model.Find(expected.name);
    if (!found) return Invalid("its row-wise ", NameOf(part), " is missing");
    if (found->dtype != expected.dtype || found->shape != expected.shape)
      return Invalid("its ", NameOf(part), " is not ", expected.dtype, " ",
                     ShapeText(expected.shape));
  }
  return Step{name, Dequantize{input, {Entry(name, ContainerType(cast.kernel.dtype), shape)}}};
}

}  // namespace

bool IsCastFile(const Model& model) {
  return model.shards.size() == 1 && model.shards[0]->header.metadata.contains(kCastKey);
}

absl::StatusOr<Plan> PlanCast(const Model& model, Format format, Orientation orientation,
                              const CastOptions& options) {
  if (IsCastFile(model))
    return Invalid(model.path.native(),
                   " is a cast file already; run `quantctl dequantize` on it first");
  QD_RETURN_IF_ERROR(Cast{{Op::kQuantize, format, DType::kBf16, orientation}, {}, options}.Check());
  Plan plan;
  Json records = Json::object();
  Faults faults;
  for (const auto& [name, tensor] : model.tensors) {
    const std::optional<DType> dtype = WideType(tensor->dtype);
    if (!dtype) {
      plan.steps.push_back(Step::Copying(tensor, Reason::kNotFloat));
      continue;
    }
    absl::StatusOr<Step> step =
        CastStep(tensor, {{Op::kQuantize, format, *dtype, orientation}, {}, options});
    faults.Add(About("tensor " + name, step.status()));
    if (step.ok()) plan.steps.push_back(*std::move(step));
    records[name] = {{"dtype", NameOf(*dtype)}, {"shape", tensor->shape}};
  }
  QD_RETURN_IF_ERROR(faults.status());
  QD_RETURN_IF_ERROR(plan.CheckNames());
  for (const auto& [key, value] : model.shards[0]->header.metadata) plan.metadata[key] = value;
  plan.metadata[kCastKey] = Json{
      {"version", kVersion},
      {"format", NameOf(format)},
      {"scale_layout", NameOf(options.scale_layout)},
      {"tensors", records}}.dump();
  return plan;
}

absl::StatusOr<Plan> PlanUncast(const Model& model, std::optional<DType> dtype) {
  Plan plan{.metadata = model.shards[0]->header.metadata};
  const std::string& path = model.path.native();
  QD_ASSIGN_OR_RETURN(const Json about, About(absl::StrCat(path, ": ", kCastKey),
                                              ParseJsonObject(plan.metadata[kCastKey])));
  plan.metadata.erase(kCastKey);
  if (Count(Member(about, "version")) != kVersion) {
    return Invalid(path, " is a cast file of version ", Member(about, "version").dump(),
                   ", and this quantctl reads version ", kVersion);
  }
  Cast cast{{.op = Op::kDequantize}};
  if (Member(about, "scale_layout") == "swizzled")
    cast.options.scale_layout = ScaleLayout::kSwizzled;
  QD_ASSIGN_OR_RETURN(cast.kernel.format, About(path, ParseFormat(Text(Member(about, "format")))));
  Faults faults;
  std::set<std::string> parts;
  for (const auto& [name, record] : Member(about, "tensors").items()) {
    absl::StatusOr<Step> step = UncastStep(model, name, record, cast, dtype);
    faults.Add(About(absl::StrCat(path, ": tensor ", name), step.status()));
    if (step.ok()) plan.steps.push_back(*std::move(step));
    for (const Part part : {kData, kScale, kTransposedData, kTransposedScale})
      parts.insert(PartName(name, part));
    parts.insert(name + "/global_scale");
  }
  QD_RETURN_IF_ERROR(faults.status());
  for (const auto& [name, tensor] : model.tensors) {
    if (!parts.contains(name)) plan.steps.push_back(Step::Copying(tensor, Reason::kNotQuantized));
  }
  QD_RETURN_IF_ERROR(plan.CheckNames());
  return plan;
}

}  // namespace quantd
