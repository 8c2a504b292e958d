#include "client/checkpoint/choose/survey.h"

#include <set>

#include "absl/strings/strip.h"
#include "base/status_macros.h"
#include "client/checkpoint/model/names.h"
#include "client/checkpoint/steps/experts.h"
#include "client/checkpoint/steps/modules.h"

namespace quantd {

absl::StatusOr<Chooser> Chooser::Survey(const Model& model, const Architecture& architecture,
                                        const Request& request, std::vector<Step> wide,
                                        std::vector<std::string>& warnings) {
  QD_ASSIGN_OR_RETURN(SkipList skip, SkipList::Parse(request.skip));
  QD_ASSIGN_OR_RETURN(Wishes wishes, Wishes::Of(request.target));
  Chooser self(model, architecture, request);
  Faults faults;
  self.weights_.reserve(wide.size());
  for (Step& step : wide) {
    const ModuleInfo info = InfoOf(architecture, step.wide_output().tensor);
    Weight& weight = self.weights_.emplace_back(std::move(step), info);
    weight.wide.reason = self.OwnReason(weight, skip);
    const TensorEntry& tensor = weight.wide.wide_output().tensor;
    const std::string holder = HolderOf(tensor, info);
    weight.wish = wishes.For(holder.empty() ? info.role : Role::kExperts,
                             absl::StripSuffix(tensor.name, ".weight"), holder);
    if (IsExpertStack(tensor, info)) faults.Add(self.Split(weight, skip));
  }
  QD_RETURN_IF_ERROR(faults.status());
  skip.WarnOfUnused(warnings);
  self.KeepFusedExperts();
  QD_RETURN_IF_ERROR(self.FindLayers(wishes));
  QD_RETURN_IF_ERROR(wishes.CheckAllUsed(warnings));
  return self;
}

Reason Chooser::UsersReason(const Step& step, SkipList& skip) const {
  const TensorEntry& tensor = step.wide_output().tensor;
  const bool is_module = tensor.shape.size() == 3 || tensor.name.ends_with(".weight");
  const bool skipped =
      skip.Covers(is_module ? absl::StripSuffix(step.name, ".weight") : ModuleOf(step.name));
  if (request_.too_lossy.contains(step.name)) return Reason::kTooLossy;
  return skipped ? Reason::kSkipped : Reason::kNone;
}

Reason Chooser::OwnReason(const Weight& weight, SkipList& skip) const {
  const TensorEntry& tensor = weight.wide.wide_output().tensor;
  const Reason users = UsersReason(weight.wide, skip);
  if (tensor.shape.size() < 2) return Reason::kVector;
  if (!WideType(tensor.dtype)) return Reason::kNotFloat;
  const Kind kind = weight.info.kind;
  if (kind == Kind::kTower || kind == Kind::kDraft) return ReasonFor(kind);
  const bool stack = IsExpertStack(tensor, weight.info);
  if ((!stack && !IsMatrixWeight(tensor)) || tensor.bytes == 0) return Reason::kNotLinear;
  if (stack && ExpertsOf(tensor.name).empty() && skip.Covers(HolderOf(tensor, weight.info)))
    return Reason::kSkipped;
  // A gate may yet be quantized with its fused partners.
  const bool overruled = ReasonFor(kind) == Reason::kNone || kind == Kind::kGate;
  return overruled && users != Reason::kNone ? users : ReasonFor(kind);
}

// A stack is kept if any of its matrices is.
absl::Status Chooser::Split(Weight& weight, SkipList& skip) const {
  Reason& reason = weight.wide.reason;
  const Stacking stacking = architecture_.stacking();
  const auto* copy = weight.wide.As<Copy>();
  if (stacking == Stacking::kInterleaved) return absl::OkStatus();
  const Audience& audience = request_.audience;
  const bool asked = weight.wish && weight.wish->scheme && audience.loaders.empty();
  if (reason == Reason::kNone) {
    if (stacking == Stacking::kUnknown || weight.info.holds.empty() || copy == nullptr) {
      reason = Reason::kUnknownStack;
    } else if (!architecture_.splits_by_default() && !audience.engines_only() && !asked) {
      reason = Reason::kStackForEngines;
    }
  }
  if (copy == nullptr ||
      (reason != Reason::kNone && !architecture_.splits_from_compressed_tensors()))
    return absl::OkStatus();
  absl::StatusOr<std::vector<Step>> parts =
      SplitExperts(model_, architecture_, copy->from.tensor, weight.info);
  if (!parts.ok()) return reason == Reason::kNone ? parts.status() : absl::OkStatus();
  weight.parts = *std::move(parts);
  for (const Step& part : weight.parts) {
    if (const Reason users = UsersReason(part, skip); reason == Reason::kNone) reason = users;
  }
  return absl::OkStatus();
}

// An expert's gate and up go together, and so do a layer's stacks, which cannot be split in part.
void Chooser::KeepFusedExperts() {
  const auto set_of = [](const Weight& weight) {
    const TensorEntry& tensor = weight.wide.wide_output().tensor;
    const std::string holder = HolderOf(tensor, weight.info);
    return holder.empty() || tensor.shape.size() == 3 ? holder : FusedSetOf(ModuleOf(tensor.name));
  };
  std::set<std::string> kept;
  for (const Weight& weight : weights_) {
    if (weight.wide.reason != Reason::kNone) kept.insert(set_of(weight));
  }
  kept.erase("");
  for (Weight& weight : weights_) {
    if (!kept.empty() && weight.wide.reason == Reason::kNone && kept.contains(set_of(weight)))
      weight.wide.reason = Reason::kFused;
  }
}

// `firsts` has the module that gave each layer its wish.
absl::Status Chooser::AddWish(const Weight& weight, Wishes& wishes,
                              std::map<size_t, std::string>& firsts) {
  std::optional<Wish>& of_layer = given_[*weight.layer].wish;
  const Wish& usual = request_.target.usual;
  for (const Step& step :
       weight.parts.empty() ? std::span(&weight.wide, 1) : std::span(weight.parts)) {
    const std::string_view module = absl::StripSuffix(step.name, ".weight");
    const std::optional<Wish> wish =
        weight.parts.empty()
            ? weight.wish
            : wishes.For(Role::kExperts, module, absl::StripSuffix(weight.wide.name, ".weight"));
    const auto [first, is_new] = firsts.try_emplace(*weight.layer, module);
    if (is_new) of_layer = wish;
    if (of_layer.value_or(usual) != wish.value_or(usual))
      return SplitsFusedSet(first->second, of_layer.value_or(usual), module, wish.value_or(usual));
  }
  return absl::OkStatus();
}

absl::Status Chooser::FindLayers(Wishes& wishes) {
  std::map<size_t, std::string> firsts;
  LayerList list(architecture_);
  for (Weight& weight : weights_) {
    const Step& wide = weight.wide;
    const std::optional<Scheme> wanted =
        wide.reason == Reason::kNone ? std::optional(Scheme{}) : std::nullopt;
    if (weight.parts.empty())
      weight.layer = list.Add(wide.wide_output().tensor, weight.info, wanted);
    for (const Step& part : weight.parts) {
      weight.layer = list.Add(part.wide_output().tensor,
                              {.kind = weight.info.kind, .role = weight.info.role}, wanted);
    }
    if (!weight.layer) continue;
    if (!weight.parts.empty() && !SplitsKept(weight))
      list[*weight.layer].stacks.emplace_back(absl::StripSuffix(wide.name, ".weight"));
    const QuantizedInput* input = wide.quantized_input();
    Given own{wide.reason};
    if (input != nullptr) {
      const Format format = input->cast.kernel.format;
      own.stored = {format,
                    format.is<NvFp4>() && input->input_scale ? Inputs::kStatic : Inputs::kWide};
    }
    if (*weight.layer == given_.size()) given_.push_back(own);
    Given& given = given_[*weight.layer];
    if (own.reason == Reason::kNone || given.reason == Reason::kFused) given.reason = own.reason;
    if (own.stored != given.stored) given.stored.reset();
    QD_RETURN_IF_ERROR(AddWish(weight, wishes, firsts));
  }
  layers_ = std::move(list).Finish();
  return absl::OkStatus();
}

bool Chooser::SplitsKept(const Weight& weight) const {
  return !weight.parts.empty() && architecture_.splits_from_compressed_tensors() &&
         request_.target.dialect == &kCompressedTensors;
}

void Chooser::AddKept(const Weight& weight, const Layer& layer, Reason reason,
                      std::vector<Choice>& choices) const {
  for (const Step& step : SplitsKept(weight) ? std::span(weight.parts) : std::span(&weight.wide, 1))
    choices.push_back({&step, &layer, reason});
}

std::vector<Choice> Chooser::Choices(const Drafter& drafter, const Draft& draft) const {
  std::vector<Choice> choices;
  choices.reserve(weights_.size());
  for (const Weight& weight : weights_) {
    const Step& wide = weight.wide;
    if (!weight.layer) {
      choices.push_back({&wide, nullptr, wide.reason});
      continue;
    }
    const Layer& layer = draft.layers[*weight.layer];
    const Reason of_layer = draft.reasons[*weight.layer];
    const Reason reason =
        wide.reason == Reason::kNone || wide.reason == Reason::kGate ? of_layer : wide.reason;
    if (reason != Reason::kNone && (!layer.scheme || of_layer == Reason::kNone)) {
      AddKept(weight, layer, reason, choices);
      continue;
    }
    for (const Step& step : weight.parts.empty() ? std::span(&wide, 1) : std::span(weight.parts)) {
      std::string set = drafter.fused_set(*weight.layer);
      // One FP8 scale for a layer's experts is right however a reader merges them.
      if (layer.routed)
        set = layer.scheme->format.is<Fp8Tensor>() ? layer.module : FusedSetOf(ModuleOf(step.name));
      choices.push_back({&step, &layer, reason, true, std::move(set)});
    }
  }
  return choices;
}

}  // namespace quantd
