#include "client/checkpoint/calibration/listing.h"

#include <map>
#include <set>

#include "absl/strings/strip.h"
#include "base/status_macros.h"
#include "client/checkpoint/calibration/ranges.h"
#include "client/checkpoint/choose/layers.h"
#include "client/checkpoint/loaders/kv_cache.h"
#include "client/checkpoint/model/names.h"
#include "client/checkpoint/model/types.h"
#include "client/checkpoint/steps/experts.h"
#include "client/checkpoint/steps/modules.h"
#include "client/checkpoint/steps/unquantized.h"

namespace quantd {
namespace {

Json Stored(const SourceTensor& tensor) {
  return {{"file", tensor.shard->file.path()},
          {"offset", tensor->offset},
          {"bytes", tensor->bytes},
          {"dtype", tensor->dtype},
          {"shape", tensor->shape}};
}

float Multiplier(const Cast& cast, float stored) {
  return cast.options.global_scale_divides ? 1 / stored : stored;
}

Json Piece(const Step& step) {
  const WideOutput& to = step.wide_output();
  Json piece = {{"offset", to.offset},
                {"pitch", to.strides.pitch},
                {"transposed_rows", to.strides.transposed_rows}};
  const QuantizedInput* input = step.quantized_input();
  if (input == nullptr) {
    piece["data"] = Stored(step.As<Copy>()->from.tensor);
    return piece;
  }
  const Cast& cast = input->cast;
  piece.update({{"data", Stored(input->data)},
                {"scale", Stored(input->scale)},
                {"format", cast.kernel.format->name},
                {"shape", {cast.window.rows, cast.window.columns}}});
  if (cast.options.global_scale)
    piece["global_scale"] = Multiplier(cast, *cast.options.global_scale);
  return piece;
}

std::vector<Layer> LayersOf(const Architecture& architecture, const Plan& plan) {
  LayerList layers(architecture);
  std::set<std::string_view> seen;
  for (const Step& step : plan.steps) {
    const TensorEntry& tensor = step.wide_output().tensor;
    if (seen.insert(tensor.name).second)
      layers.Add(tensor, InfoOf(architecture, tensor), std::nullopt);
  }
  return std::move(layers).Finish();
}

// Whether its inputs are of interest. Experts in any other form are never quantized, and nothing
// tells them or their sides apart.
bool IsLinear(const Architecture& architecture, const TensorEntry& tensor, const ModuleInfo& info) {
  if (info.kind == Kind::kStack)
    return !info.holds.empty() && architecture.stacking() != Stacking::kUnknown;
  return (info.kind == Kind::kLinear || info.kind == Kind::kGate) && IsMatrixWeight(tensor);
}

// The cast that a quantized layer's inputs get. Null for none.
absl::StatusOr<Json> Describe(const Activations& activations, const Step& step) {
  if (!activations.format) return Json();
  const QuantizedInput& input = *step.quantized_input();
  Json cast = {
      {"format", activations.format->is<NvFp4>() ? "nvfp4:subnormal" : activations.name()}};
  if (activations.scale == Activations::Scale::kOne) cast["scale"] = 1;
  if (activations.scale != Activations::Scale::kStored) return cast;
  if (!input.input_scale) return Invalid(ModuleOf(step.name), " has no sound input scale");
  cast["scale"] = Multiplier(input.cast, *input.input_scale);
  return cast;
}

}  // namespace

absl::StatusOr<Json> ListWeights(const Model& model, const std::optional<Server>& server) {
  if (Member(model.config, "model_type").is_null())
    return Invalid(model.path.native(),
                   " has no config.json with a model_type, so it cannot be run");
  QD_ASSIGN_OR_RETURN(const Plan plan, PlanUnquantized(model));
  const Declared declared = ReadDeclared(model).value_or(Declared{});
  const Architecture architecture(model);
  const std::vector<Layer> layers = LayersOf(architecture, plan);
  // The sizes of a fused set decide which kernel its layers get.
  std::map<std::string, int64_t, std::less<>> fused_rows;
  if (server) {
    for (const Layer& layer : AsRun(View(server->engine, architecture, layers), layers, 1))
      fused_rows[layer.module] = layer.rows;
  }
  Json tensors = Json::object();
  for (const Step& step : plan.steps) {
    const TensorEntry& tensor = step.wide_output().tensor;
    Json& listed = tensors[tensor.name];
    if (listed.is_null()) {
      const ModuleInfo info = InfoOf(architecture, tensor);
      const std::string_view leaf = LeafOf(absl::StripSuffix(tensor.name, ".weight"));
      listed = {{"dtype", tensor.dtype},
                {"shape", tensor.shape},
                {"linear", IsLinear(architecture, tensor, info)},
                {"role", NameOf(info.role)},
                {"experts", HolderOf(tensor, info)},
                {"inner", IsDownProjection(info.holds.empty() ? leaf : info.holds)}};
    }
    Json& piece = listed["pieces"].emplace_back(Piece(step));
    if (step.quantized_input() == nullptr) continue;
    const Window& window = step.cast()->window;
    const auto fused = fused_rows.find(ModuleOf(step.name));
    const Layer layer{.routed = !Text(listed["experts"]).empty(),
                      .rows = fused == fused_rows.end() ? window.rows : fused->second,
                      .columns = window.columns,
                      .scheme = declared.scheme_of(std::string(ModuleOf(step.name)))};
    const Activations activations = server ? ActivationsOf(*server, *declared.dialect, layer)
                                           : DeclaredActivations(*layer.scheme);
    QD_ASSIGN_OR_RETURN(piece["activations"], Describe(activations, step));
    if (server && RoundsWeightsAgain(*server, layer, DefaultType(model)))
      piece["cast_again"] = true;
  }
  Json caches = Json::object();
  for (const std::string& module : CachingModules(model, layers)) {
    Json& scales = caches[module] = Json::array();
    for (size_t side = 0; side < 2 && declared.kv_cache; ++side)
      scales.push_back(
          ReadScalar(model, absl::StrCat(module, declared.dialect->kv_scales[side])).value_or(1));
  }
  return Json{
      {"folder", std::filesystem::absolute(model.path)}, {"tensors", tensors}, {"caches", caches}};
}

}  // namespace quantd
