#include "client/checkpoint/fit/drafts.h"

#include "base/status_macros.h"
#include "client/checkpoint/choose/decision.h"
#include "client/checkpoint/quantize/steps.h"
#include "client/checkpoint/steps/unquantized.h"

namespace quantd {

absl::StatusOr<std::unique_ptr<Drafts>> Drafts::Of(const Model& model, const Target& target) {
  std::unique_ptr<Drafts> self(new Drafts(model, target));
  QD_ASSIGN_OR_RETURN(Plan wide, PlanWide(model, DType::kBf16));
  QD_ASSIGN_OR_RETURN(Survey survey, Survey::Of(model, self->architecture_, self->target_,
                                                self->too_lossy_, std::move(wide.steps)));
  self->chooser_ =
      std::make_unique<Chooser>(model, self->architecture_, survey.layers(), survey.facts());
  self->survey_ = std::make_unique<Survey>(std::move(survey));
  QD_RETURN_IF_ERROR(self->chooser_->CheckSettings(target));
  return self;
}

bool Drafts::IsFree(size_t layer) const {
  return target_.SettingAt(survey_->facts()[layer].setting).by_size;
}

Draft Drafts::With(Chosen chosen) const {
  Target target = target_;
  target.chosen = std::make_shared<Chosen>(std::move(chosen));
  return FirstDraft(model_, target, *chooser_);
}

Draft Drafts::Throughout(const Scheme& scheme) const {
  Chosen chosen;
  for (const Layer& layer : survey_->layers()) chosen.schemes[layer.module] = scheme;
  return With(std::move(chosen));
}

absl::StatusOr<std::vector<Drafts::LayersStep>> Drafts::StepsOf(
    const Draft& draft, const Statistics* statistics) const {
  const Choices choices(*survey_, *chooser_, draft);
  Plan plan;
  QD_RETURN_IF_ERROR(AddSteps(model_, architecture_, draft, choices,
                              {.statistics = statistics, .headers_only = true}, plan));
  std::vector<LayersStep> steps;
  for (const TensorChoice& choice : choices.tensors()) {
    LayersStep& one = steps.emplace_back(std::move(plan.steps[steps.size()]));
    if (choice.layer != nullptr) one.layer = choice.layer - draft.layers.data();
  }
  return steps;
}

}  // namespace quantd
