#include <algorithm>
#include <map>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "client/checkpoint/dialects/modelopt.h"
#include "client/checkpoint/dialects/name_list.h"
#include "client/checkpoint/loaders/rules.h"
#include "client/checkpoint/model/names.h"

namespace quantd {
namespace {

const Config& EntriesOf(const Trial& trial) {
  const Config& quantization = trial.declared->quantization;
  if (trial.In(kCompressedTensors)) return Member(quantization, "ignore");
  if (trial.In(kModelOpt)) return ModelOptExclusions(quantization);
  const Config& ignored = Member(quantization, "ignored_layers");
  return ignored.empty() || trial.Is(Loader::kTransformers)
             ? Member(quantization, "modules_to_not_convert")
             : ignored;
}

// The engines' should_ignore_layer, is_layer_skipped and is_layer_excluded, and transformers'
// should_convert_module.
NameList ListOf(const Trial& trial) {
  Config entries = EntriesOf(trial);
  const bool sglang = trial.Is(Loader::kSglang);
  if (trial.In(kCompressedTensors))
    return {entries, sglang ? Match::kLastParts : Match::kWhole, Wildcards::kExpressions};
  if (trial.Is(Loader::kTransformers)) return {entries, Match::kFirstOrLastText, Wildcards::kGlobs};
  if (trial.In(kModelOpt) && !sglang) return {entries, Match::kAnyText, Wildcards::kGlobs};
  if (!sglang) return {entries, Match::kWhole, Wildcards::kNone};
  entries = Config::array();
  for (const Config& entry : EntriesOf(trial)) {
    const std::string text = Text(entry);
    if (!trial.In(kModelOpt)) {
      entries.push_back(absl::StripPrefix(text, "model."));
    } else if (ExcludesEveryLayerInSglang(text)) {
      entries.push_back(absl::StrCat("*", LeafOf(text), "*"));
    } else {
      entries.insert(entries.end(), {text, "language_model." + text});
      if (!absl::StrContains(text, '.'))
        entries.insert(entries.end(), {text + ".*", "*." + text, "*." + text + ".*"});
    }
  }
  return {entries, trial.In(kModelOpt) ? Match::kWhole : Match::kAnyParts,
          trial.In(kModelOpt) ? Wildcards::kGlobs : Wildcards::kNone};
}

// Which layers a loader takes a config to keep.
class Reading {
 public:
  explicit Reading(const Trial& trial) : trial_(trial), list_(ListOf(trial)) {
    for (const Config& entry : EntriesOf(trial)) listed_experts_.emplace(ExpertsOf(Text(entry)));
  }

  bool understood() const { return list_.understood(); }

  bool Keeps(const Built& built) const {
    const bool routed = !built.members.empty() && trial_.layers[built.members[0]].routed;
    const auto has = [&](const std::string& name) { return routed ? HasExperts(name) : Has(name); };
    if (has(built.name.value_or("")) ||
        (!built.parts.empty() && std::ranges::all_of(built.parts, has)))
      return true;
    return !built.members.empty() && std::ranges::all_of(built.members, [&](size_t member) {
      const std::string& module = trial_.layers[member].module;
      return !trial_.declared->targets(routed ? module + ".0.down_proj" : module) ||
             (!built.by_this_name_only && has(module));
    });
  }

  // The engines raise unless it keeps all the parts or none.
  bool KeepsAPart(const Built& built) const {
    return std::ranges::any_of(built.parts, [&](const std::string& name) { return Has(name); });
  }

 private:
  bool Has(const std::string& name) const { return list_.Has(name); }

  bool HasExperts(const std::string& name) const {
    if (trial_.In(kCompressedTensors)) return Has(name + ".0.down_proj") || Has(name + ".0.w2");
    return Has(name) || (!trial_.Is(Loader::kTransformers) && listed_experts_.contains(name));
  }

  const Trial& trial_;
  const NameList list_;
  std::set<std::string> listed_experts_;
};

// A layer that the loader builds with no regard to the config.
void CheckWide(Trial& trial, std::span<const size_t> quantized) {
  for (const size_t& member : quantized) {
    const Layer& layer = trial.layers[member];
    // The record tells of these apart.
    if (layer.info.kind == Kind::kHead || layer.info.kind == Kind::kEmbedding ||
        (layer.info.float8_at_least && !trial.Is(Loader::kTransformers)))
      continue;
    trial.Add(Effect::kWrongWeights, "wide",
              absl::StrCat("it builds ", layer.module, " unquantized, whatever the config says"),
              {&member, 1});
  }
}

}  // namespace

void CheckDeclarations(Trial& trial) {
  // That dialect's loaders quantize experts, and look nothing else up.
  if (trial.In(kGptOss) || (trial.In(kModelOpt) && trial.Is(Loader::kTransformers))) return;
  const Reading reading(trial);
  if (!reading.understood())
    return trial.Add(Effect::kUntested, "syntax", "quantd cannot read an expression in `ignore`");
  // A loader may give many layers one name. They can only be kept together.
  std::map<std::string_view, std::vector<size_t>> namesakes;
  for (const Built& built : trial.view.built) {
    if (built.name)
      std::ranges::copy(trial.Quantized(built.members), std::back_inserter(namesakes[*built.name]));
  }
  for (const Built& built : trial.view.built) {
    const std::vector<size_t> quantized = trial.Quantized(built.members);
    if (!built.name) {
      CheckWide(trial, quantized);
      continue;
    }
    if (built.only_an_alias) continue;
    const std::string& first =
        built.members.empty() ? *built.name : trial.layers[built.members[0]].module;
    const auto alike = [&](size_t member) {
      const Layer &one = trial.layers[member], &other = trial.layers[built.members[0]];
      return one.scheme == other.scheme &&
             (one.global_scale == other.global_scale || built.split == Split::kExperts);
    };
    if (!std::ranges::all_of(built.members, alike)) {
      trial.Add(Effect::kWrongWeights, "fused",
                absl::StrCat("it runs ", first,
                             " in one matrix with a layer of another format or global scale"),
                quantized);
    } else if (quantized.empty() && !reading.Keeps(built)) {
      trial.Add(Effect::kWrongWeights, "undeclared",
                absl::StrCat("it takes ", first, ", which it calls \"", *built.name,
                             "\", to be quantized, and that is kept"),
                namesakes[*built.name]);
    } else if (!quantized.empty() && (reading.Keeps(built) || reading.KeepsAPart(built))) {
      trial.Add(Effect::kWrongWeights, "listed",
                absl::StrCat("it takes ", first, ", which it calls \"", *built.name,
                             "\", to be kept, and that is quantized"),
                quantized);
    }
  }
}

}  // namespace quantd
