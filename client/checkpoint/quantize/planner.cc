#include "client/checkpoint/quantize/planner.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "client/checkpoint/calibration/ranges.h"
#include "client/checkpoint/choose/advisor.h"
#include "client/checkpoint/choose/choices.h"
#include "client/checkpoint/model/types.h"
#include "client/checkpoint/quantize/card.h"
#include "client/checkpoint/quantize/steps.h"
#include "client/checkpoint/steps/unquantized.h"

namespace quantd {
namespace {

absl::Status NothingToQuantize(const Model& model, const Target& target, const Choices& choices) {
  const std::span<const TensorChoice> tensors = choices.tensors();
  const auto routed = [](const TensorChoice& one) {
    return one.layer != nullptr && one.layer->routed;
  };
  if (target.spec.recipe() == "nvfp4-experts" && std::ranges::none_of(tensors, routed))
    return Invalid(model.path.native(),
                   " has no routed experts; for a dense model, give --recipe nvfp4-mixed");
  const auto largest = std::ranges::max_element(tensors, {}, [&](const TensorChoice& one) {
    const std::optional<Reason> reason = ReasonOf(one.outcome);
    return std::tuple(reason != Reason::kSetToKeep && routed(one),
                      reason != Reason::kEmbedding && reason != Reason::kHead,
                      one.wide->InputBytes());
  });
  return Invalid(
      model.path.native(), " has no weight that can be quantized",
      largest == tensors.end()
          ? ""
          : absl::StrCat("; for one, ", largest->wide->name, ": ",
                         TextOf(ReasonOf(largest->outcome).value_or(Reason::kAsStored))));
}

// Quantized layers that are set to `keep` pass through in their own format, unless that costs a
// loader. Within a dialect, so do those that --skip names.
Draft FirstDraft(const Model& model, const Target& target, const Chooser& chooser,
                 const Advisor& advisor) {
  Draft draft = chooser.Choose(target);
  if (!DeclaresQuantization(model)) return draft;
  std::vector<Reason> passing = {Reason::kSetToKeep};
  if (ReadDeclared(model)->dialect == target.dialect) passing.push_back(Reason::kSkipped);
  if (std::ranges::find_first_of(draft.obstacles, passing) == draft.obstacles.end()) return draft;
  Draft with_passes = chooser.Choose(target, passing);
  return advisor.NoWorse(with_passes, draft) ? with_passes : draft;
}

void WarnOfUnquantized(Plan& plan) {
  std::map<std::optional<Reason>, std::pair<int64_t, const Step*>> kept;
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

void WarnOfLoaders(const Model& model, const Architecture& architecture, const Draft& draft,
                   Plan& plan) {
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
    if (verdict.fails() && draft.target.audience.loaders.empty())
      plan.warnings.push_back(verdict.AsText());
  }
}

}  // namespace

absl::StatusOr<Plan> PlanQuantize(const Model& model, const Target& target,
                                  const Evidence& evidence) {
  const Architecture architecture(model);
  QD_ASSIGN_OR_RETURN(Plan plan, PlanWide(model, DType::kBf16));
  if (target.dialect == &kGptOss && architecture.stacking() != Stacking::kInterleaved)
    return Invalid(
        "the mxfp4 dialect is for model_type gpt_oss; for others use compressed-tensors");
  QD_ASSIGN_OR_RETURN(const Survey survey,
                      Survey::Of(model, architecture, target, evidence.too_lossy,
                                 std::move(plan.steps), plan.warnings));
  const Chooser chooser(model, architecture, survey.layers(), survey.facts());
  QD_RETURN_IF_ERROR(chooser.CheckSettings(target));
  const Advisor advisor(chooser, target);
  const Draft first = FirstDraft(model, target, chooser, advisor);
  if (!first.CastsAny()) return NothingToQuantize(model, target, Choices(survey, chooser, first));
  if (target.kv_cache() && CachingModules(model, first.layers).empty())
    return Invalid("--kv-cache: quantd finds no attention with a KV cache in ",
                   model.path.native());
  QD_ASSIGN_OR_RETURN(const Draft draft, advisor.Adapt(first, plan.adaptations));
  QD_RETURN_IF_ERROR(
      AddSteps(model, architecture, draft, Choices(survey, chooser, draft), evidence, plan));
  QD_RETURN_IF_ERROR(plan.CheckNames());

  if (draft.dtype != DefaultType(model) && !model.config.is_null()) {
    if (TypeNamed(TypeName(model))) plan.config[kSourceTypeKey] = TypeName(model);
    SetType(plan.config, "bfloat16");
    plan.adaptations.emplace_back(
        "for transformers, the config's dtype is bfloat16, the type that it restores weights to");
  }
  plan.config[kQuantizationKey] = draft.declared.quantization;
  plan.other_configs = draft.files;
  QD_ASSIGN_OR_RETURN(plan.model_card, CardFor(model, target, evidence.statistics != nullptr));
  plan.verdicts = advisor.Verdicts(draft);
  WarnOfUnquantized(plan);
  WarnOfLoaders(model, architecture, draft, plan);
  return plan;
}

}  // namespace quantd
