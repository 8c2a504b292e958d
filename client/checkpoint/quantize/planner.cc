#include "client/checkpoint/quantize/planner.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "client/checkpoint/calibration/ranges.h"
#include "client/checkpoint/choose/decision.h"
#include "client/checkpoint/model/types.h"
#include "client/checkpoint/quantize/card.h"
#include "client/checkpoint/quantize/shortfall.h"
#include "client/checkpoint/quantize/steps.h"
#include "client/checkpoint/steps/unquantized.h"

namespace quantd {
namespace {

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
  // Under a promise, the other loaders are only listed.
  for (const Verdict& verdict : plan.verdicts) {
    if (verdict.fails() && draft.target.audience.loaders.empty())
      plan.warnings.push_back(verdict.AsText());
  }
}

}  // namespace

absl::StatusOr<Target> TargetFor(const Model& model, const Target& target) {
  const bool declares = ReadDeclared(model).value_or(Declared{}).kv_cache;
  const bool stores = std::ranges::any_of(
      model.tensors, [](const auto& tensor) { return tensor.first.ends_with(".k_scale"); });
  return declares || (stores && DeclaresQuantization(model)) ? target.CarryingKvScales() : target;
}

absl::StatusOr<Plan> PlanQuantize(const Model& model, const Target& target,
                                  const Evidence& evidence) {
  const Architecture architecture(model);
  QD_ASSIGN_OR_RETURN(Plan plan, PlanWide(model, DType::kBf16));
  QD_ASSIGN_OR_RETURN(
      const std::unique_ptr<Decision> decision,
      Decision::Make(model, architecture, target, evidence.too_lossy, std::move(plan.steps)));
  const Draft& draft = decision->draft();
  const Choices choices = decision->choices();
  plan.adaptations = decision->adaptations();
  QD_RETURN_IF_ERROR(AddSteps(model, architecture, draft, choices, evidence, plan));
  QD_RETURN_IF_ERROR(plan.CheckNames());

  if (draft.dtype != DefaultType(model) && !model.config.is_null()) {
    if (TypeNamed(TypeName(model))) plan.config[kSourceTypeKey] = TypeName(model);
    SetType(plan.config, "bfloat16");
    plan.adaptations.emplace_back(
        "the config's dtype is bfloat16, which transformers and some kernels need for this format");
  }
  if (draft.QuantizesAnEnd() && architecture.tie() == Tie::kLoose) plan.config[kTieKey] = false;
  plan.config[kQuantizationKey] = draft.declared.quantization;
  plan.other_configs = draft.files;
  plan.verdicts = decision->Verdicts();
  plan.shortfall = DescribeShortfall(model, architecture, target, choices);
  QD_ASSIGN_OR_RETURN(plan.model_card, QuantizedCard(model, draft, evidence.statistics, plan));
  WarnOfUnquantized(plan);
  WarnOfLoaders(model, architecture, draft, plan);
  return plan;
}

}  // namespace quantd
