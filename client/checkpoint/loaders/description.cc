#include "client/checkpoint/loaders/description.h"

#include <algorithm>
#include <set>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "client/checkpoint/dialects/name_list.h"
#include "client/checkpoint/model/names.h"
#include "re2/re2.h"

namespace quantd {
namespace {

using Aliases = std::set<std::string>;

// Where an engine's record is silent, it probably fuses the layer as most do.
void AddLikelyNames(const std::string& module, Aliases& aliases) {
  const Fusion* fusion = FusionOf(module);
  if (fusion == nullptr) return;
  for (const std::string_view name : fusion->names)
    aliases.insert(absl::StrCat(module.substr(0, module.size() - LeafOf(module).size()), name));
}

// What the loaders call each layer.
std::vector<Aliases> AliasesOf(const Architecture& architecture, std::span<const Layer> layers,
                               std::span<const View> views) {
  std::vector<Aliases> aliases(layers.size());
  for (const View& view : views) {
    for (const Built& built : view.built) {
      if (!built.name) continue;
      for (const size_t member : built.members) {
        aliases[member].insert(*built.name);
        aliases[member].insert(built.parts.begin(), built.parts.end());
      }
    }
    if (view.loader == Loader::kTransformers) continue;
    for (const size_t layer : view.unseen) AddLikelyNames(layers[layer].module, aliases[layer]);
  }
  for (size_t i = 0; i < layers.size(); ++i) {
    const Layer& layer = layers[i];
    for (const std::string& name : architecture.LoadedNames(layer.module)) aliases[i].insert(name);
    if (layer.routed && !architecture.known() && layer.module.ends_with("block_sparse_moe.experts"))
      aliases[i].insert(absl::StrReplaceAll(layer.module, {{"block_sparse_moe", "mlp"}}));
  }
  return aliases;
}

// Builds the list for one group of layers, so that it covers none of the others.
class Lister {
 public:
  explicit Lister(const Architecture& architecture) : architecture_(architecture) {}

  // Some loaders match any run of parts.
  void Avoid(std::string_view name) {
    all_numbered_ &= IsNumbered(name);
    avoided_.emplace(name);
    for (std::string_view ending = name; !ending.empty(); ending = WithoutFirstPart(ending)) {
      avoided_patterns_.insert(PatternOf(ending));
      for (size_t end = 0; end != std::string_view::npos;) {
        end = ending.find('.', end + 1);
        avoided_.emplace(ending.substr(0, end));
      }
    }
  }

  // These follow every call of Avoid. `under` is for a module that holds others.
  void AddStored(const std::string& name, bool under) {
    stored_.insert(name);
    AddPattern(name, under);
  }
  void AddAlias(const std::string& name, bool under) {
    if (avoided_.contains(name)) return;
    // Some loaders find an empty entry in every name.
    if (!name.empty()) aliases_.insert(name);
    AddPattern(name, under);
  }
  // Of a class that the checkpoint may be loaded as.
  void AddHead(const std::string& name) {
    if (!avoided_.contains(name)) AddPattern(name, false);
  }
  // Heads have many names, but none has a layer's number in it.
  void AddAllUnnumbered() {
    if (all_numbered_) patterns_.insert("[^0-9]*$");
  }

  void AddPattern(const std::string& name, bool under) {
    const std::string_view tower = architecture_.TowerOf(name);
    if (!tower.empty() && absl::StrContains(name, tower) && !avoided_.contains(tower)) {
      patterns_.insert(absl::StrCat(kAnyFirstParts, RE2::QuoteMeta(tower), kAndUnder));
      return;
    }
    const std::string_view ending = OwnEnding(name), end = under ? kAndUnder : "$";
    if (avoided_.contains(ending)) {
      patterns_.insert(absl::StrCat(RE2::QuoteMeta(name), end));
      return;
    }
    const std::string pattern = PatternOf(ending);
    // One expression can stand for every number, unless this is one expert of several.
    const bool all = !avoided_patterns_.contains(pattern) &&
                     (ExpertsOf(name).empty() || ExpertsOf(name) == name);
    patterns_.insert(
        absl::StrCat(kAnyFirstParts,
                     all ? absl::StrReplaceAll(RE2::QuoteMeta(pattern), {{R"(\#)", R"(\d+)"}})
                         : RE2::QuoteMeta(ending),
                     end));
  }

  Names Finish() const {
    Names names{{stored_.begin(), stored_.end()}, {}, {patterns_.begin(), patterns_.end()}, {}};
    std::ranges::set_difference(aliases_, stored_, std::back_inserter(names.aliases));
    return names;
  }

 private:
  // Loaders add, remove and reorder the parts before a stack of layers, to suit the class that was
  // asked for. So a module is best known from the stack's name on, unless another ends so too.
  std::string_view OwnEnding(std::string_view name) const {
    const size_t key_parts = PartsOf(architecture_.KeyOf(name)).size();
    std::string_view ending = name;
    for (std::vector<std::string_view> parts = PartsOf(name);
         parts.size() > 1 && !IsNumber(parts[1]) && !avoided_.contains(WithoutFirstPart(ending)) &&
         (IsNumbered(WithoutFirstPart(ending)) || parts.size() > key_parts);
         parts.erase(parts.begin()))
      ending = WithoutFirstPart(ending);
    return ending;
  }

  const Architecture& architecture_;
  absl::flat_hash_set<std::string> avoided_, avoided_patterns_;
  bool all_numbered_ = true;
  std::set<std::string> stored_, aliases_, patterns_;
};

class LayerNames {
 public:
  LayerNames(const Architecture& architecture, std::span<const Layer> layers,
             std::span<const View> views)
      : architecture_(architecture),
        layers_(layers),
        views_(views),
        aliases_(AliasesOf(architecture, layers, views)) {}

  // An absent scheme stands for the layers that are kept.
  Names NamesOf(const std::optional<Scheme>& scheme) const {
    Lister lister(architecture_);
    for (size_t i = 0; i < layers_.size(); ++i) {
      if (!layers_[i].scheme || layers_[i].scheme == scheme) continue;
      lister.Avoid(layers_[i].module);
      for (const std::string& alias : aliases_[i]) lister.Avoid(alias);
    }
    for (size_t i = 0; i < layers_.size(); ++i) {
      const Layer& layer = layers_[i];
      if (layer.scheme != scheme) continue;
      lister.AddStored(layer.module, layer.routed);
      for (const std::string& alias : aliases_[i]) lister.AddAlias(alias, layer.routed);
      for (const std::string& stack : layer.stacks) {
        if (ExpertsOf(stack).empty()) lister.AddStored(stack, false);
      }
    }
    if (!scheme) AddWhatIsNoLayer(lister);
    Names names = lister.Finish();
    std::ranges::set_difference(SpelledOut(scheme), names.stored,
                                std::back_inserter(names.spelled_out));
    // No engine takes an end for a "Linear", and vLLM asks about most embeddings with no name.
    for (const Layer& layer : layers_) {
      if (!scheme || layer.scheme != scheme || !IsEnd(layer.info.role)) continue;
      names.spelled_out.push_back(layer.module);
      if (layer.info.role == Role::kEmbedding) names.spelled_out.emplace_back("Embedding");
    }
    return names;
  }

 private:
  // Such a loader asks about a layer's experts by the first one's projections.
  Aliases SpelledOut(const std::optional<Scheme>& scheme) const {
    Aliases names;
    const auto has_it = [&](size_t member) { return layers_[member].scheme == scheme; };
    for (const View& view : views_) {
      if (!view.needs_names) continue;
      for (const Built& built : view.built) {
        if (!built.name || built.members.empty() || !std::ranges::all_of(built.members, has_it))
          continue;
        if (built.split == Split::kExperts) {
          for (const char* part : {"gate", "up", "down"})
            names.insert(absl::StrCat(*built.name, ".0.", part, "_proj"));
        } else if (built.by_this_name_only) {
          names.insert(*built.name);
        }
      }
    }
    return names;
  }

  // Single experts, and tied heads, which have no tensor and are linear layers all the same.
  void AddWhatIsNoLayer(Lister& lister) const {
    for (const Layer& layer : layers_) {
      for (const std::string& part : layer.odd_parts) lister.AddStored(part, false);
    }
    if (std::ranges::none_of(
            layers_, [](const Layer& layer) { return layer.scheme && layer.module == kUsualHead; }))
      lister.AddStored(kUsualHead, false);
    for (const View& view : views_) {
      for (const Built& built : view.built) {
        if (built.members.empty() && built.name) lister.AddAlias(*built.name, false);
      }
    }
    for (const std::string& head : architecture_.Heads()) lister.AddHead(head);
    if (!architecture_.known()) lister.AddAllUnnumbered();
  }

  const Architecture& architecture_;
  std::span<const Layer> layers_;
  std::span<const View> views_;
  const std::vector<Aliases> aliases_;
};

}  // namespace

bool QuantizesAnEncoder(const Model& model, std::span<const Layer> layers) {
  return Member(model.config, "is_encoder_decoder") == true &&
         std::ranges::any_of(layers, [](const Layer& layer) {
           return layer.scheme && std::ranges::count(PartsOf(layer.module), "encoder") > 0;
         });
}

bool CanBeRestoredOnLoad(std::span<const Layer> layers) {
  std::set<uint8_t> formats;
  for (const Layer& layer : layers) {
    if (layer.scheme) formats.insert(layer.scheme->format.index);
  }
  return formats.size() == 1;
}

Description DescriptionOf(const Architecture& architecture, std::span<const Layer> layers,
                          std::span<const View> views, const Scheme& usual) {
  const LayerNames names(architecture, layers, views);
  Description description{usual,
                          {},
                          names.NamesOf(std::nullopt),
                          names.NamesOf(usual),
                          std::ranges::any_of(views, &View::needs_names)};
  // transformers takes the first group that speaks of experts for that of the routed ones.
  for (const bool routed : {true, false}) {
    for (const Layer& layer : layers) {
      if (layer.routed == routed && layer.scheme && *layer.scheme != usual &&
          std::ranges::count(description.others, *layer.scheme, &std::pair<Scheme, Names>::first) ==
              0)
        description.others.emplace_back(*layer.scheme, names.NamesOf(layer.scheme));
    }
  }
  return description;
}

}  // namespace quantd
