#include "client/checkpoint/choose/chooser.h"

#include <algorithm>
#include <set>

#include "base/status_macros.h"
#include "client/checkpoint/choose/layers.h"
#include "client/checkpoint/loaders/description.h"
#include "client/checkpoint/model/types.h"

namespace quantd {
namespace {

// Activations are declared for a format as a whole.
Inputs InputsFor(const Draft& draft, Format format) {
  Inputs inputs = draft.target.dialect->store(format)->usual_inputs;
  if (draft.target.dialect != &kCompressedTensors) return inputs;
  for (const Layer& layer : draft.layers) {
    if (!layer.scheme || layer.scheme->format.index != format.index) continue;
    // The engines' kernels for experts scale both sides alike.
    if (layer.routed && format.is<Fp8Tensor>()) inputs = Inputs::kDynamicByTensor;
  }
  return inputs;
}

// That which the config gives to every linear layer that it does not name.
Scheme UsualScheme(const Draft& draft) {
  std::optional<Scheme> usual;
  const std::optional<Scheme>& asked = draft.target.usual.scheme;
  // transformers finds the experts' scheme among many only if the config names them.
  std::set<std::string_view> of_experts;
  for (const Layer& layer : draft.layers) {
    if (layer.routed && layer.scheme) of_experts.insert(layer.scheme->name());
  }
  if (!draft.target.size && !draft.QuantizesAnEnd()) of_experts.clear();
  int best = -1;
  for (const Layer& layer : draft.layers) {
    if (!layer.scheme) continue;
    const int fit = (of_experts.contains(layer.scheme->name()) ? 0 : 3) +
                    (asked && asked->name() == layer.scheme->name()
                         ? 2
                         : static_cast<int>(layer.info.role == Role::kAttention));
    if (fit > best) best = fit, usual = layer.scheme;
  }
  const Format format = draft.target.Leading();
  return usual.value_or(
      Scheme{format, draft.target.dialect->store(format).value_or(Storage{}).usual_inputs});
}

}  // namespace

std::optional<Reason> ObstacleOf(Kind kind) {
  switch (kind) {
    case Kind::kLinear:
    case Kind::kStack:
      return std::nullopt;
    case Kind::kGate:
      return Reason::kGate;
    case Kind::kRouter:
      return Reason::kRouter;
    case Kind::kHead:
      return Reason::kHead;
    case Kind::kTied:
      return Reason::kTied;
    case Kind::kEmbedding:
      return Reason::kEmbedding;
    case Kind::kNorm:
      return Reason::kNorm;
    case Kind::kTower:
      return Reason::kTower;
    case Kind::kDraft:
      return Reason::kDraft;
    case Kind::kConv1d:
      return Reason::kConv1d;
    case Kind::kOther:
      break;
  }
  return Reason::kNotLinear;
}

int64_t Draft::QuantizedBytes() const {
  int64_t bytes = 0;
  for (const Layer& layer : layers) bytes += layer.scheme ? layer.bytes : 0;
  return bytes;
}

bool Draft::QuantizesAnEnd() const {
  return std::ranges::any_of(
      layers, [](const Layer& layer) { return layer.scheme && IsEnd(layer.info.role); });
}

bool Draft::CastsAny() const {
  return std::ranges::any_of(
      outcomes, [](const Outcome& outcome) { return std::holds_alternative<ToCast>(outcome); });
}

Chooser::Chooser(const Model& model, const Architecture& architecture, std::vector<Layer> layers,
                 std::vector<LayerFacts> facts)
    : model_(model),
      architecture_(architecture),
      layers_(std::move(layers)),
      facts_(std::move(facts)),
      views_(ViewsOf(architecture, layers_)) {
  std::map<std::string, size_t> named;
  for (size_t layer = 0; std::string& name : FusedSets(layers_, views_)) {
    const size_t index =
        name.empty() ? sets_.size() : named.try_emplace(name, sets_.size()).first->second;
    if (index == sets_.size()) sets_.push_back({std::move(name), {}, facts_[layer].stored});
    if (sets_[index].stored != facts_[layer].stored) sets_[index].stored.reset();
    sets_[index].layers.push_back(layer++);
    set_of_.push_back(index);
  }
  // A gate that is fused with linear layers must not hold them all back.
  const auto linear = [&](size_t layer) { return layers_[layer].info.kind == Kind::kLinear; };
  for (size_t layer = 0; layer < layers_.size(); ++layer) {
    if (facts_[layer].obstacle == Reason::kGate && std::ranges::any_of(SetOf(layer).layers, linear))
      facts_[layer].obstacle.reset();
  }
}

absl::Status Chooser::CheckSettings(const Target& target) const {
  for (const FusedSet& set : sets_) {
    std::optional<size_t> first;
    for (const size_t layer : set.layers) {
      if (facts_[layer].obstacle) continue;
      if (!first) first = layer;
      QD_RETURN_IF_ERROR(
          CheckOneScheme(layers_[*first].module, target.SettingAt(facts_[*first].setting),
                         layers_[layer].module, target.SettingAt(facts_[layer].setting)));
    }
  }
  return absl::OkStatus();
}

std::optional<Scheme> Chooser::SchemeFor(size_t layer, const Target& target) const {
  const Setting& setting = target.SettingAt(facts_[layer].setting);
  if (setting.by_size && target.chosen) {
    const auto chosen = target.chosen->schemes.find(layers_[layer].module);
    if (chosen != target.chosen->schemes.end()) return chosen->second;
  }
  if (!setting.any_fp8) return setting.scheme;
  // Of that dialect's FP8, both engines take only this.
  if (target.dialect == &kModelOpt) return Scheme{FormatOf<Fp8Tensor>()};
  const std::optional<Scheme>& stored = SetOf(layer).stored;
  return Scheme{stored && !stored->format->packed() ? stored->format : FormatOf<Fp8Row>()};
}

std::optional<Reason> Chooser::ObstacleTo(size_t layer, const Dialect& dialect,
                                          Format format) const {
  const Layer& own = layers_[layer];
  const bool interleaved =
      !own.stacks.empty() && architecture_.stacking() == Stacking::kInterleaved;
  if ((&dialect == &kGptOss) != interleaved)
    return interleaved ? Reason::kOwnDialectOnly : Reason::kNotExperts;
  if (IsEnd(own.info.role) && !format->integer) return Reason::kIntegersOnly;
  // Blocks may end in a part of one, but no engine's activations do.
  if ((!format->ragged || format.is<Fp8Block>()) && !own.SplitsIntoGroups(format)) {
    if (format->region_columns == 128) return Reason::kColumns128;
    if (format->region_columns == 64) return Reason::kColumns64;
    return format->region_columns == 16 ? Reason::kColumns16 : Reason::kColumns32;
  }
  if (own.info.float8_at_least && !format->fp8()) return Reason::kForLoader;
  return std::nullopt;
}

bool Chooser::MayCastByRow(const Target& target) const {
  const std::vector<Loader>& named = target.audience.loaders;
  return target.dialect == &kCompressedTensors &&
         std::ranges::all_of(views_, [&](const View& view) {
           return view.mixes || !view.untested.empty() ||
                  (!named.empty() && std::ranges::count(named, view.loader) == 0);
         });
}

bool Chooser::CanPass(const FusedSet& set, const Dialect& dialect) const {
  return set.stored &&
         !dialect.store(set.stored->format).value_or(Storage{.read_only = true}).read_only &&
         std::ranges::none_of(set.layers, [&](size_t layer) {
           return ObstacleTo(layer, dialect, set.stored->format).has_value();
         });
}

// One member's obstacle holds for the whole set.
Outcome Chooser::Decide(size_t index, const Draft& draft, std::span<const Reason> passing) const {
  const FusedSet& set = sets_[index];
  std::optional<Reason> first;
  for (const size_t layer : set.layers) {
    const std::optional<Reason> obstacle = draft.obstacles[layer];
    if (std::ranges::count(passing, obstacle) > 0 && CanPass(set, *draft.target.dialect))
      return ToPass{*set.stored, obstacle};
    if (!first) first = obstacle;
  }
  if (first) return ToLeave{*first};
  if (draft.by_row[index]) return ToCast{Scheme{FormatOf<Fp8Row>()}};
  return ToCast{*SchemeFor(set.layers[0], draft.target)};
}

Draft Chooser::Choose(const Target& target, std::span<const Reason> passing) const {
  Draft draft{.target = target, .by_row = std::vector<bool>(sets_.size()), .layers = layers_};
  for (size_t layer = 0; layer < layers_.size(); ++layer) {
    const std::optional<Scheme> scheme = SchemeFor(layer, target);
    std::optional<Reason>& obstacle = draft.obstacles.emplace_back(facts_[layer].obstacle);
    draft.layers[layer].global_scale.reset();
    if (obstacle) continue;
    const Reason if_none =
        target.SettingAt(facts_[layer].setting).by_size ? Reason::kBySize : Reason::kSetToKeep;
    obstacle = scheme ? ObstacleTo(layer, *target.dialect, scheme->format) : if_none;
    if (obstacle != Reason::kColumns128 || !scheme->format.is<Fp8Block>()) continue;
    if (MayCastByRow(target)) obstacle.reset(), draft.by_row[set_of_[layer]] = true;
    // DeepSeek's dialect holds a part of a block, for those who have a loader of their own.
    if (target.audience.unguarded && target.dialect == &kDeepSeekFp8) obstacle.reset();
  }
  for (size_t set = 0; set < sets_.size(); ++set)
    draft.outcomes.push_back(Decide(set, draft, passing));
  Describe(draft);
  return draft;
}

std::optional<Draft> Chooser::ByRow(Draft draft, std::span<const size_t> layers) const {
  bool changed = false;
  for (const size_t layer : layers) {
    const size_t set = set_of_[layer];
    const auto* cast = std::get_if<ToCast>(&draft.outcomes[set]);
    if (cast == nullptr || !cast->scheme.format.is<Fp8Block>()) continue;
    draft.by_row[set] = changed = true;
    draft.outcomes[set] = Decide(set, draft, {});
  }
  if (!changed || !MayCastByRow(draft.target)) return std::nullopt;
  Describe(draft);
  return draft;
}

Draft Chooser::Without(Draft draft, std::span<const size_t> layers) const {
  for (const size_t layer : layers) {
    if (std::holds_alternative<ToCast>(draft.outcomes[set_of_[layer]]))
      draft.obstacles[layer] = Reason::kForLoader;
  }
  for (const size_t layer : layers)
    draft.outcomes[set_of_[layer]] = Decide(set_of_[layer], draft, {});
  Describe(draft);
  return draft;
}

Outcome Chooser::OutcomeOf(const Draft& draft, size_t layer) const {
  const Outcome& outcome = draft.outcomes[set_of_[layer]];
  const Reason reason = draft.obstacles[layer].value_or(Reason::kFused);
  if (std::holds_alternative<ToLeave>(outcome)) return ToLeave{reason};
  const Scheme& scheme = *draft.layers[layer].scheme;
  if (std::holds_alternative<ToPass>(outcome)) return ToPass{scheme, reason};
  return ToCast{scheme};
}

absl::Status Chooser::CheckSettingsApply(const Draft& draft) const {
  const Target& target = draft.target;
  // For each setting, a layer that it matches, and whether that has its scheme.
  std::map<size_t, std::pair<size_t, bool>> examples;
  for (size_t layer = 0; layer < layers_.size(); ++layer) {
    const std::optional<size_t> index = facts_[layer].setting;
    if (!index || *index < target.of_recipe || *index >= target.settings.size()) continue;
    // --min-sqnr is meant to overrule it.
    if (facts_[layer].obstacle == Reason::kTooLossy) examples[*index].second = true;
    const std::optional<Scheme>&asked = target.settings[*index].scheme,
          &has = draft.layers[layer].scheme;
    const bool applies = !asked || (has && has->name() == asked->name());
    const auto [example, is_new] = examples.try_emplace(*index, layer, applies);
    example->second.second |= applies;
  }
  for (const auto& [index, example] : examples) {
    if (example.second) continue;
    const std::optional<Reason> reason = ReasonOf(OutcomeOf(draft, example.first));
    const Role role = layers_[example.first].info.role;
    return Invalid(
        "--set ", target.spec.settings(static_cast<int>(index - target.of_recipe)),
        " can be carried out for no layer; for one, ", layers_[example.first].module, ": ",
        reason ? TextOf(*reason) : "its shape does not fit the blocks, so give it fp8-row",
        IsEnd(role) && reason == ObstacleOf(layers_[example.first].info.kind)
            ? absl::StrCat("; name it by its role, which is ", NameOf(role))
            : "");
  }
  return absl::OkStatus();
}

// Gives the layers their sets' schemes, with the activations that the config can declare, and
// writes that config.
void Chooser::Describe(Draft& draft) const {
  for (size_t i = 0; i < layers_.size(); ++i) {
    Layer& layer = draft.layers[i];
    layer.scheme = SchemeOf(draft.outcomes[set_of_[i]]);
    if (!layer.scheme) layer.odd_parts.clear();
  }
  std::map<uint8_t, Inputs> inputs;
  for (Layer& layer : draft.layers) {
    if (!layer.scheme || layer.scheme->w4a4()) continue;
    const Format format = layer.scheme->format;
    if (!inputs.contains(format.index)) inputs[format.index] = InputsFor(draft, format);
    layer.scheme->inputs = inputs[format.index];
  }
  Description description = DescriptionOf(architecture_, draft.layers, views_, UsualScheme(draft));
  description.kv_cache = draft.target.kv_cache();
  description.restore_on_load =
      QuantizesAnEncoder(model_, draft.layers) && CanBeRestoredOnLoad(draft.layers);
  // transformers restores these formats to BF16, and some of the engines' kernels take no other.
  const bool needs_bf16 = std::ranges::any_of(draft.layers, [](const Layer& layer) {
    return layer.scheme && !layer.scheme->format->float_scales();
  });
  draft.dtype = needs_bf16 ? DType::kBf16 : DefaultType(model_);
  const Dialect& dialect = *draft.target.dialect;
  draft.declared = dialect.read(dialect.describe(description, draft.files)).value();
}

Subject Chooser::SubjectOf(const Draft& draft, const Audience& audience) const {
  return {model_,      architecture_,  draft.layers, &draft.declared,
          draft.dtype, audience.ranks, audience.gpus};
}

std::vector<Fault> Chooser::Judge(const Draft& draft, Loader loader,
                                  const Audience& audience) const {
  return quantd::Judge(SubjectOf(draft, audience), views_[static_cast<size_t>(loader)]);
}

Verdict Chooser::VerdictOf(const Draft& draft, Loader loader, const Audience& audience) const {
  return Verdict::Of(SubjectOf(draft, audience), views_[static_cast<size_t>(loader)]);
}

}  // namespace quantd
