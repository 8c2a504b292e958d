#include "client/checkpoint/quantize/planner.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "client/checkpoint/choose/advisor.h"
#include "client/checkpoint/quantize/card.h"
#include "client/checkpoint/steps/cast_file.h"
#include "client/checkpoint/choose/survey.h"
#include "client/checkpoint/steps/experts.h"
#include "client/checkpoint/steps/modules.h"
#include "client/checkpoint/quantize/steps.h"
#include "client/checkpoint/calibration/ranges.h"

namespace quantd {
namespace {

// Where a config keeps the model's own type, once `dtype` has been changed for a loader.
constexpr std::string_view kSourceTypeKey = "quantd_source_dtype";

void SetType(Config& config, const Config& name) {
  if (!config.contains("torch_dtype")) config["dtype"] = name;
  const auto set = [&](Config& part, const auto& again) -> void {
    for (const auto& [key, value] : part.items()) {
      if (key == "dtype" || key == "torch_dtype") value = name;
      if (value.is_object() && key.ends_with("_config") && key != kQuantizationKey)
        again(value, again);
    }
  };
  set(config, set);
}

// A plan that writes the model unquantized.
absl::StatusOr<Plan> PlanWide(const Model& model, DType dtype) {
  if (model.IsAdapter()) {
    return Invalid(model.path.native(),
                   " is an adapter, and not a model; merge it into its base model first");
  }
  Plan plan{.is_folder = true, .config = model.config, .weights = true};
  for (const auto& [name, why] : model.left_out)
    plan.warnings.push_back(absl::StrCat(name, " is not copied: ", why));
  if (!DeclaresQuantization(model)) {
    for (const auto& [name, tensor] : model.tensors) {
      if (IsCastFile(model) || tensor->dtype.starts_with("F8") ||
          name.ends_with(".weight_packed") || name.ends_with("_proj_blocks")) {
        return Invalid(model.path.native(),
                       " is quantized already, and has no config that says how");
      }
      plan.steps.push_back(Step::Copying(tensor));
    }
    return plan;
  }
  QD_ASSIGN_OR_RETURN(const Declared declared, ReadDeclared(model));
  QD_ASSIGN_OR_RETURN(plan.steps, RestoringSteps(model, declared, dtype));
  if (plan.config.is_null()) plan.config = Config::object();
  plan.config.erase(kQuantizationKey);
  if (Member(plan.config, "text_config").is_object())
    plan.config["text_config"].erase(kQuantizationKey);
  return plan;
}

absl::Status NothingToQuantize(const Model& model, const Target& target,
                               const std::vector<Choice>& choices) {
  const auto largest = std::ranges::max_element(choices, {}, [](const Choice& choice) {
    const bool usual = choice.reason == Reason::kEmbedding || choice.reason == Reason::kHead;
    return std::tuple(
        choice.reason != Reason::kSetToKeep && choice.layer != nullptr && choice.layer->routed,
        !usual, choice.wide->InputBytes());
  });
  if (target.flags.recipe == "nvfp4-experts" &&
      std::ranges::none_of(
          choices, [](const Choice& one) { return one.layer != nullptr && one.layer->routed; }))
    return Invalid(model.path.native(),
                   " has no routed experts; for a dense model, give --recipe nvfp4-mixed");
  return Invalid(model.path.native(), " has no weight that can be quantized",
                 largest == choices.end() ? ""
                                          : absl::StrCat("; for one, ", largest->wide->name, ": ",
                                                         TextOf(largest->reason)));
}

// Layers that are set to keep stay in their own format, unless that costs a loader. Within a
// dialect, so do those that --skip names.
Draft FirstDraft(const Model& model, const Request& request, const Drafter& drafter,
                 const Advisor& advisor) {
  Draft draft = drafter.For(request.target, request.audience);
  if (!DeclaresQuantization(model)) return draft;
  std::vector<Reason> leave = {Reason::kSetToKeep};
  if (ReadDeclared(model)->dialect == request.target.dialect) leave.push_back(Reason::kSkipped);
  if (std::ranges::find_first_of(draft.reasons, leave) == draft.reasons.end()) return draft;
  Draft leaving = drafter.For(request.target, request.audience, leave);
  return advisor.NoWorse(leaving, draft) ? leaving : draft;
}

void WarnOfKept(Plan& plan) {
  std::map<Reason, std::pair<int64_t, const Step*>> kept;
  const Step* restored = nullptr;
  for (const Step& step : plan.steps) {
    const bool puzzling = step.reason == Reason::kUnknownStack || step.reason == Reason::kNotLinear;
    auto& [bytes, largest] = kept[puzzling ? Reason::kNotLinear : step.reason];
    bytes += step.InputBytes();
    if (largest == nullptr || step.InputBytes() > largest->InputBytes()) largest = &step;
    if ((step.reason == Reason::kSkipped || step.reason == Reason::kSetToKeep) &&
        step.As<Dequantize>() != nullptr)
      restored = &step;
  }
  if (const auto [bytes, largest] = kept[Reason::kNotLinear]; bytes > plan.InputBytes() / 10) {
    plan.warnings.push_back(absl::StrFormat(
        "%.0f%% of the bytes are kept because we do not understand them, such as %s",
        100 * static_cast<double>(bytes) / static_cast<double>(plan.InputBytes()), largest->name));
  }
  if (kept.contains(Reason::kOwnDialectOnly)) {
    plan.warnings.emplace_back(
        "the experts stay unquantized: loaders take gpt-oss's only as "
        "--format mxfp4 --dialect mxfp4");
  }
  if (kept.contains(Reason::kStackForEngines)) {
    plan.warnings.emplace_back(
        "the experts stay unquantized, since transformers takes this model's in no other way; to "
        "quantize them, give --for vllm or --for sglang");
  }
  if (restored != nullptr) {
    plan.warnings.push_back(absl::StrCat(
        restored->reason == Reason::kSkipped ? "--skip names" : "the settings keep",
        " quantized layers, such as ", restored->name,
        ", which cannot stay as they were in this checkpoint: they grow back to BF16, noise and "
        "all"));
  }
}

void WarnOfLoaders(const Model& model, const Architecture& architecture, const Request& request,
                   const Draft& draft, Plan& plan) {
  if (model.config.is_null()) {
    plan.warnings.emplace_back(
        "the source has no config.json, so the output's holds only quantization_config");
  } else if (!architecture.known()) {
    plan.warnings.push_back(absl::StrCat("model_type \"", architecture.model_type(),
                                         "\" is not one that quantd knows, so it is untested; "
                                         "check the plan with --dry-run"));
  }
  if (std::ranges::any_of(draft.layers, [](const Layer& layer) {
        return layer.scheme && layer.scheme->format->element_bits == 8 &&
               layer.scheme->inputs == Inputs::kWide;
      })) {
    plan.warnings.emplace_back(
        "some layers' inputs do not split into whole groups, so the config leaves activations "
        "unquantized");
  }
  // Under a promise, the other loaders are only listed.
  for (const Verdict& verdict : plan.verdicts) {
    if (verdict.fails() && request.audience.loaders.empty())
      plan.warnings.push_back(verdict.AsText());
  }
}

std::vector<Verdict> JudgeWide(const Model& model, const Architecture& architecture,
                               std::span<const std::string> unstacked) {
  std::vector<Verdict> verdicts;
  for (const View& view : ViewsOf(architecture, {}))
    verdicts.push_back(Verdict::Of(view.loader, Judge({model, architecture}, view)));
  if (!unstacked.empty()) {
    verdicts.back() = {Loader::kTransformers, Effect::kWrongWeights,
                       unstacked[0] + " cannot be stacked again, so it will not load them"};
  }
  return verdicts;
}

}  // namespace

absl::StatusOr<Plan> PlanQuantize(const Model& model, const Request& request) {
  const Architecture architecture(model);
  QD_ASSIGN_OR_RETURN(Plan plan, PlanWide(model, DType::kBf16));
  if (request.target.dialect == &kGptOss && architecture.stacking() != Stacking::kInterleaved)
    return Invalid(
        "the mxfp4 dialect is for model_type gpt_oss; for others use compressed-tensors");
  QD_ASSIGN_OR_RETURN(const Chooser chooser, Chooser::Survey(model, architecture, request,
                                                             std::move(plan.steps), plan.warnings));
  const Drafter drafter = chooser.MakeDrafter();
  QD_RETURN_IF_ERROR(drafter.CheckSettings(request.target));
  const Advisor advisor(drafter, request);
  const Draft first = FirstDraft(model, request, drafter, advisor);
  if (std::ranges::count(first.reasons, Reason::kNone) == 0)
    return NothingToQuantize(model, request.target, chooser.Choices(drafter, first));
  if (request.target.kv_cache() && CachingModules(model, first.layers).empty())
    return Invalid("--kv-cache: quantd finds no attention with a KV cache in ",
                   model.path.native());
  QD_ASSIGN_OR_RETURN(const Draft draft, advisor.Adapt(first, plan.adaptations));
  QD_RETURN_IF_ERROR(AddOutputs(model, architecture, draft, chooser.Choices(drafter, draft),
                                request.statistics, plan));
  QD_RETURN_IF_ERROR(plan.CheckNames());

  if (draft.dtype != DefaultType(model) && !model.config.is_null()) {
    if (TypeNamed(TypeName(model))) plan.config[kSourceTypeKey] = TypeName(model);
    SetType(plan.config, "bfloat16");
    plan.adaptations.emplace_back(
        "for transformers, the config's dtype is bfloat16, the type that it restores weights to");
  }
  plan.config[kQuantizationKey] = draft.declared.quantization;
  plan.other_configs = draft.files;
  QD_ASSIGN_OR_RETURN(plan.model_card, CardFor(model, request));
  plan.verdicts = advisor.Verdicts(draft);
  WarnOfKept(plan);
  WarnOfLoaders(model, architecture, request, draft, plan);
  return plan;
}

absl::StatusOr<Plan> PlanUnquantized(const Model& model) {
  return DeclaresQuantization(model) ? PlanDequantize(model, std::nullopt)
                                     : PlanWide(model, DType::kBf16);
}

absl::StatusOr<Plan> PlanDequantize(const Model& model, std::optional<DType> dtype) {
  if (IsCastFile(model)) return PlanUncast(model, dtype);
  if (!model.is_folder)
    return Invalid(model.path.native(),
                   " is not a file that `quantctl cast` wrote; for a model, name its folder");
  QD_RETURN_IF_ERROR(ReadDeclared(model).status());
  const Config& source_type = Member(model.config, kSourceTypeKey);
  const std::optional<DType> had = TypeNamed(source_type.is_null() ? TypeName(model) : source_type);
  QD_ASSIGN_OR_RETURN(Plan plan, PlanWide(model, dtype.value_or(had.value_or(DType::kBf16))));
  if (!source_type.is_null()) {
    plan.config.erase(kSourceTypeKey);
    SetType(plan.config, source_type);
  }
  const Architecture architecture(model);
  plan.verdicts = JudgeWide(model, architecture, RestackExperts(architecture, plan));
  if (plan.verdicts.back().fails()) plan.warnings.push_back(plan.verdicts.back().AsText());
  QD_RETURN_IF_ERROR(plan.CheckNames());
  return plan;
}

}  // namespace quantd
