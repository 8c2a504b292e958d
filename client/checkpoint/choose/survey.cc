#include "client/checkpoint/choose/survey.h"

#include <algorithm>

#include "absl/strings/strip.h"
#include "base/status_macros.h"
#include "client/checkpoint/choose/layers.h"
#include "client/checkpoint/model/names.h"
#include "client/checkpoint/steps/experts.h"
#include "client/checkpoint/steps/modules.h"

namespace quantd {
namespace {

std::string_view HeadHint(Tie tie) {
  return tie == Tie::kFast ? "; this model's head stays tied to its embedding"
                           : "; name it by its role, which is head";
}

}  // namespace

absl::StatusOr<Survey> Survey::Of(const Model& model, const Architecture& architecture,
                                  const Target& target, const std::set<std::string>& too_lossy,
                                  std::vector<Step> wide) {
  Survey self(model, architecture, target, too_lossy);
  const std::vector<std::string> skip(target.spec.skip().begin(), target.spec.skip().end());
  QD_ASSIGN_OR_RETURN(self.skip_, Patterns::Parse(skip));
  QD_ASSIGN_OR_RETURN(self.selectors_, Selectors::Of(target));
  Faults faults;
  self.weights_.reserve(wide.size() + 1);
  for (Step& step : wide) faults.Add(self.Add(std::move(step), /*tied=*/false));
  if (std::optional<Step> head = self.TiedHead()) faults.Add(self.Add(*std::move(head), true));
  QD_RETURN_IF_ERROR(faults.status());
  self.KeepTieWithNoEmbedding();
  self.ShareExpertsObstacles();
  QD_RETURN_IF_ERROR(self.FindLayers());
  QD_RETURN_IF_ERROR(self.CheckPatterns());
  return self;
}

absl::Status Survey::Add(Step step, bool tied) {
  const ModuleInfo info = InfoOf(architecture_, step.wide_output().tensor);
  Weight& weight = weights_.emplace_back(std::move(step), info);
  weight.tied = tied;
  const TensorEntry& tensor = weight.wide.wide_output().tensor;
  const std::string holder = HolderOf(tensor, info);
  weight.setting = selectors_.Match(holder.empty() ? info.role : Role::kExperts,
                                    absl::StripSuffix(tensor.name, ".weight"), holder);
  weight.obstacle = OwnObstacle(weight);
  return IsExpertStack(tensor, info) ? Split(weight) : absl::OkStatus();
}

// The step that would store it. Absent unless the job has a word to say of the ends.
std::optional<Step> Survey::TiedHead() const {
  const auto role_of = [](const Weight& weight) { return weight.info.role; };
  const auto embedding = std::ranges::find(weights_, Role::kEmbedding, role_of);
  const bool named = std::ranges::any_of(target_.settings, [](const Setting& setting) {
    return IsAnyOf(setting.selector, {NameOf(Role::kEmbedding), NameOf(Role::kHead)});
  });
  const std::string name = absl::StrCat(kUsualHead, ".weight");
  const bool stored = std::ranges::any_of(weights_, [&](const Weight& one) {
    return one.info.role == Role::kHead || one.wide.name == name;
  });
  if ((!named && !target_.size) || architecture_.tie() != Tie::kLoose ||
      embedding == weights_.end() || stored)
    return std::nullopt;
  Step head = embedding->wide;
  head.name = head.wide_output().tensor.name = name;
  return head;
}

// Some sources store a tied pair under the head's name. Untying would leave no embedding.
void Survey::KeepTieWithNoEmbedding() {
  const auto role_of = [](const Weight& weight) { return weight.info.role; };
  if (architecture_.tie() != Tie::kLoose ||
      std::ranges::count(weights_, Role::kEmbedding, role_of) > 0)
    return;
  for (Weight& weight : weights_) {
    if (weight.info.role == Role::kHead && !weight.obstacle) weight.obstacle = Reason::kTied;
  }
}

// An end is quantized by its role's name or by --size, and never by a pattern that covers it.
bool Survey::IsAsked(const Weight& end) const {
  const Setting& setting = target_.SettingAt(end.setting);
  return setting.by_size || (setting.scheme && setting.selector == NameOf(end.info.role));
}

absl::Status Survey::CheckPatterns() {
  // For each setting, something that it matches and that is no layer.
  std::map<size_t, std::string> others;
  for (const std::string& module : architecture_.TiedModules()) {
    skip_.Covers(module);
    const Role role =
        module == kUsualHead && architecture_.tie() == Tie::kFast ? Role::kHead : Role::kOther;
    if (const auto setting = selectors_.Match(role, module, "")) others.emplace(*setting, module);
  }
  // transformers' names for what is never quantized, and is stored under another name or not at
  // all.
  skip_.Excuse("model.rotary_emb");
  for (const Weight& weight : weights_) {
    if (weight.info.kind == Kind::kTower)
      skip_.Excuse(absl::StrCat("model.", PartsOf(weight.wide.name)[0]));
  }
  QD_RETURN_IF_ERROR(skip_.CheckAllUsed());
  QD_RETURN_IF_ERROR(selectors_.CheckAllUsed());
  for (const Weight& weight : weights_) {
    if (weight.setting && !weight.layer) others.emplace(*weight.setting, weight.wide.name);
  }
  for (const auto& [index, name] : others) {
    const Setting& setting = target_.settings[index];
    if (index < target_.of_recipe || !setting.scheme ||
        std::ranges::count(facts_, index, &LayerFacts::setting) > 0)
      continue;
    return Invalid("--set ", target_.spec.settings(static_cast<int>(index - target_.of_recipe)),
                   " can be carried out for no layer; for one, ", name,
                   " is not a linear layer with a weight of its own",
                   name == kUsualHead ? HeadHint(architecture_.tie()) : "");
  }
  return absl::OkStatus();
}

std::optional<Reason> Survey::UsersObstacle(const Step& step) {
  const TensorEntry& tensor = step.wide_output().tensor;
  const bool is_module = tensor.shape.size() == 3 || tensor.name.ends_with(".weight");
  const bool skipped =
      skip_.Covers(is_module ? absl::StripSuffix(step.name, ".weight") : ModuleOf(step.name));
  if (too_lossy_.contains(step.name)) return Reason::kTooLossy;
  return skipped ? std::optional(Reason::kSkipped) : std::nullopt;
}

std::optional<Reason> Survey::OwnObstacle(const Weight& weight) {
  const TensorEntry& tensor = weight.wide.wide_output().tensor;
  const std::optional<Reason> users = UsersObstacle(weight.wide);
  if (tensor.shape.size() < 2) return Reason::kVector;
  if (!WideType(tensor.dtype)) return Reason::kNotFloat;
  const Kind kind = weight.info.kind;
  if (kind == Kind::kTower || kind == Kind::kDraft) return ObstacleOf(kind);
  const bool stack = IsExpertStack(tensor, weight.info);
  if ((!stack && !IsMatrixWeight(tensor)) || tensor.bytes == 0) return Reason::kNotLinear;
  if (stack && ExpertsOf(tensor.name).empty() && skip_.Covers(HolderOf(tensor, weight.info)))
    return Reason::kSkipped;
  if (IsEnd(weight.info.role) && IsAsked(weight))
    return architecture_.tie() == Tie::kFast ? Reason::kTied : users;
  // A gate may yet be quantized with its fused partners.
  const bool overruled = !ObstacleOf(kind) || kind == Kind::kGate;
  return overruled && users ? users : ObstacleOf(kind);
}

// A stack has the obstacle of any of its matrices.
absl::Status Survey::Split(Weight& weight) {
  std::optional<Reason>& obstacle = weight.obstacle;
  const Stacking stacking = architecture_.stacking();
  const auto* copy = weight.wide.As<Copy>();
  if (stacking == Stacking::kInterleaved) return absl::OkStatus();
  const Audience& audience = target_.audience;
  const bool asked =
      weight.setting && target_.SettingAt(weight.setting).scheme && audience.loaders.empty();
  if (!obstacle) {
    if (stacking == Stacking::kUnknown || weight.info.holds.empty() || copy == nullptr) {
      obstacle = Reason::kUnknownStack;
    } else if (!architecture_.splits_by_default() && !audience.engines_only() && !asked) {
      obstacle = Reason::kStackForEngines;
    }
  }
  if (copy == nullptr || (obstacle && !architecture_.splits_from_compressed_tensors()))
    return absl::OkStatus();
  absl::StatusOr<std::vector<Step>> parts =
      SplitExperts(model_, architecture_, copy->from.tensor, weight.info);
  if (!parts.ok()) return obstacle ? absl::OkStatus() : parts.status();
  weight.parts = *std::move(parts);
  for (const Step& part : weight.parts) {
    if (const std::optional<Reason> users = UsersObstacle(part); !obstacle) obstacle = users;
  }
  return absl::OkStatus();
}

// All of a layer's experts are one Layer, from which single experts may be taken out. An expert's
// gate and up go together then, and so do a layer's stacks, which cannot be split in part.
void Survey::ShareExpertsObstacles() {
  const auto group_of = [](const Weight& weight) {
    const TensorEntry& tensor = weight.wide.wide_output().tensor;
    const std::string holder = HolderOf(tensor, weight.info);
    return holder.empty() || tensor.shape.size() == 3 ? holder : FusedSetOf(ModuleOf(tensor.name));
  };
  std::set<std::string> held_back;
  for (const Weight& weight : weights_) {
    if (weight.obstacle) held_back.insert(group_of(weight));
  }
  held_back.erase("");
  for (Weight& weight : weights_) {
    if (!held_back.empty() && !weight.obstacle && held_back.contains(group_of(weight)))
      weight.obstacle = Reason::kFused;
  }
}

// `firsts` has the module that gave each layer its setting.
absl::Status Survey::AddSetting(const Weight& weight, std::map<size_t, std::string>& firsts) {
  std::optional<size_t>& of_layer = facts_[*weight.layer].setting;
  for (const Step& step : weight.Matrices()) {
    const std::string_view module = absl::StripSuffix(step.name, ".weight");
    const std::optional<size_t> setting =
        weight.parts.empty() ? weight.setting
                             : selectors_.Match(Role::kExperts, module,
                                                absl::StripSuffix(weight.wide.name, ".weight"));
    const auto [first, is_new] = firsts.try_emplace(*weight.layer, module);
    if (is_new) of_layer = setting;
    QD_RETURN_IF_ERROR(CheckOneScheme(first->second, target_.SettingAt(of_layer), module,
                                      target_.SettingAt(setting)));
  }
  return absl::OkStatus();
}

absl::Status Survey::FindLayers() {
  std::map<size_t, std::string> firsts;
  LayerList list(architecture_);
  for (Weight& weight : weights_) {
    const Step& wide = weight.wide;
    const std::optional<Scheme> wanted = weight.obstacle ? std::nullopt : std::optional(Scheme{});
    if (weight.parts.empty())
      weight.layer = list.Add(wide.wide_output().tensor, weight.info, wanted);
    for (const Step& part : weight.parts) {
      weight.layer = list.Add(part.wide_output().tensor,
                              {.kind = weight.info.kind, .role = weight.info.role}, wanted);
    }
    if (!weight.layer) continue;
    weight.always_split = !weight.parts.empty() && target_.dialect == &kCompressedTensors &&
                          architecture_.splits_from_compressed_tensors();
    if (!weight.parts.empty() && !weight.always_split)
      list[*weight.layer].stacks.emplace_back(absl::StripSuffix(wide.name, ".weight"));
    LayerFacts own{weight.obstacle};
    if (const QuantizedInput* input = wide.quantized_input()) {
      const Format format = input->cast.kernel.format;
      own.stored = {format,
                    format.is<NvFp4>() && input->input_scale ? Inputs::kStatic : Inputs::kWide};
    }
    if (*weight.layer == facts_.size()) facts_.push_back(own);
    LayerFacts& facts = facts_[*weight.layer];
    if (!own.obstacle || facts.obstacle == Reason::kFused) facts.obstacle = own.obstacle;
    if (own.stored != facts.stored) facts.stored.reset();
    QD_RETURN_IF_ERROR(AddSetting(weight, firsts));
  }
  layers_ = std::move(list).Finish();
  return absl::OkStatus();
}

}  // namespace quantd
