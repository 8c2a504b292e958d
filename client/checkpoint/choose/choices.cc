#include "client/checkpoint/choose/choices.h"

#include <algorithm>

#include "client/checkpoint/model/names.h"

namespace quantd {
namespace {

std::string_view KeyOf(const TensorChoice& choice) {
  return choice.scale_set.empty() ? choice.wide->name : choice.scale_set;
}

// Whether the source's codes are those of `format`, under one scale. MXFP4's are NVFP4's too.
bool HasItsCodes(std::span<const TensorChoice* const> set, Format format) {
  const QuantizedInput* first = set[0]->wide->quantized_input();
  return std::ranges::all_of(set, [&](const TensorChoice* member) {
    const QuantizedInput* input = member->wide->quantized_input();
    if (input == nullptr) return false;
    const Format stored = input->cast.kernel.format;
    return stored.index == first->cast.kernel.format.index &&
           input->cast.options.global_scale == first->cast.options.global_scale &&
           (stored.index == format.index || (stored.is<MxFp4>() && format.is<NvFp4>()));
  });
}

}  // namespace

Choices::Choices(const Survey& survey, const Chooser& chooser, const Draft& draft) {
  tensors_.reserve(survey.weights().size());
  for (const Survey::Weight& weight : survey.weights()) Add(weight, chooser, draft);
  for (const TensorChoice& choice : tensors_) {
    if (SchemeOf(choice.outcome)) scale_sets_[KeyOf(choice)].push_back(&choice);
  }
  // What is in its scheme already passes through, and what has scales that disagree cannot.
  for (const auto& [name, set] : scale_sets_) {
    const bool passes = HasItsCodes(set, SchemeOf(set[0]->outcome)->format);
    for (const TensorChoice* member : set) {
      Outcome& outcome = tensors_[member - tensors_.data()].outcome;
      const Scheme scheme = *SchemeOf(outcome);
      outcome = passes ? Outcome(ToPass{scheme, ReasonOf(outcome)}) : Outcome(ToCast{scheme});
    }
  }
}

void Choices::Add(const Survey::Weight& weight, const Chooser& chooser, const Draft& draft) {
  if (weight.tied && !draft.QuantizesAnEnd()) return;
  if (!weight.layer) {
    tensors_.push_back(
        {&weight.wide, nullptr, ToLeave{weight.obstacle.value_or(Reason::kNotLinear)}});
    return;
  }
  const Layer& layer = draft.layers[*weight.layer];
  Outcome outcome = chooser.OutcomeOf(draft, *weight.layer);
  // One expert may have an obstacle that its layer has not. A gate's is for its set to overrule.
  if (weight.obstacle && weight.obstacle != Reason::kGate) {
    outcome = std::holds_alternative<ToPass>(outcome)
                  ? Outcome(ToPass{*layer.scheme, weight.obstacle})
                  : Outcome(ToLeave{*weight.obstacle});
  }
  const bool quantized = SchemeOf(outcome).has_value();
  for (const Step& step :
       quantized || weight.always_split ? weight.Matrices() : std::span(&weight.wide, 1)) {
    std::string set = quantized ? chooser.SetOf(*weight.layer).name : "";
    // One FP8 scale for a layer's experts is right however a reader merges them.
    if (quantized && layer.routed)
      set = layer.scheme->format.is<Fp8Tensor>() ? layer.module : FusedSetOf(ModuleOf(step.name));
    tensors_.push_back({&step, &layer, outcome, std::move(set)});
  }
}

std::span<const TensorChoice* const> Choices::ScaleSetOf(const TensorChoice& choice) const {
  return scale_sets_.at(KeyOf(choice));
}

}  // namespace quantd
