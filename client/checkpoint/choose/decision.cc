#include "client/checkpoint/choose/decision.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "client/checkpoint/choose/advisor.h"
#include "client/checkpoint/loaders/kv_cache.h"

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

// Empty if no layer has fp8-row in place of fp8-block.
std::string DescribeByRow(const Draft& draft, const Chooser& chooser) {
  int64_t bytes = 0;
  const Layer* example = nullptr;
  for (size_t i = 0; i < draft.layers.size(); ++i) {
    const Layer& layer = draft.layers[i];
    if (!layer.scheme || !chooser.IsByRow(draft, i)) continue;
    bytes += layer.bytes;
    if (example == nullptr) example = &layer;
  }
  if (example == nullptr) return "";
  return absl::StrFormat(
      "%.1f%% of what is quantized gets fp8-row, since no engine runs fp8-block on inputs that are "
      "not a multiple of 128, as those of %s",
      100 * static_cast<double>(bytes) / static_cast<double>(draft.QuantizedBytes()),
      example->module);
}

}  // namespace

Draft FirstDraft(const Model& model, const Target& target, const Chooser& chooser) {
  Draft draft = chooser.Choose(target);
  if (!DeclaresQuantization(model)) return draft;
  std::vector<Reason> passing = {Reason::kSetToKeep};
  if (ReadDeclared(model)->dialect == target.dialect) passing.push_back(Reason::kSkipped);
  if (std::ranges::find_first_of(draft.obstacles, passing) == draft.obstacles.end()) return draft;
  Draft with_passes = chooser.Choose(target, passing);
  return Advisor(chooser, target).NoWorse(with_passes, draft) ? with_passes : draft;
}

absl::StatusOr<std::unique_ptr<Decision>> Decision::Make(const Model& model,
                                                         const Architecture& architecture,
                                                         const Target& target,
                                                         const std::set<std::string>& too_lossy,
                                                         std::vector<Step> wide) {
  if (target.dialect == &kGptOss && architecture.stacking() != Stacking::kInterleaved)
    return Invalid(
        "the mxfp4 dialect is for model_type gpt_oss; for others use compressed-tensors");
  QD_ASSIGN_OR_RETURN(Survey survey,
                      Survey::Of(model, architecture, target, too_lossy, std::move(wide)));
  std::unique_ptr<Decision> self(new Decision(model, architecture, std::move(survey)));
  const Chooser& chooser = self->chooser_;
  QD_RETURN_IF_ERROR(chooser.CheckSettings(target));
  const Advisor advisor(chooser, target);
  self->draft_ = FirstDraft(model, target, chooser);
  if (!self->draft_.CastsAny()) return NothingToQuantize(model, target, self->choices());
  QD_RETURN_IF_ERROR(chooser.CheckSettingsApply(self->draft_));
  if (target.kv_cache() && CachingModules(model, self->draft_.layers).empty())
    return Invalid("--kv-cache: quantd finds no attention with a KV cache in ",
                   model.path.native());
  if (std::string line = DescribeByRow(self->draft_, chooser); !line.empty())
    self->adaptations_.push_back(std::move(line));
  QD_ASSIGN_OR_RETURN(self->draft_, advisor.Adapt(std::move(self->draft_), self->adaptations_));
  return self;
}

std::vector<Verdict> Decision::Verdicts() const {
  const Target again = draft_.target.Again();
  return Advisor(chooser_, again).Verdicts(draft_);
}

}  // namespace quantd
