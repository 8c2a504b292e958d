#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"
#include "client/checkpoint/loaders/rules.h"

namespace quantd {
namespace {

bool Lists(const Json& list, std::string_view text) {
  return std::any_of(list.begin(), list.end(), [&](const Json& one) { return one == text; });
}

bool HasW4a4BesideAnother(const Trial& trial) {
  const auto has = [&](bool w4a4) {
    return std::ranges::any_of(trial.layers, [&](const Layer& layer) {
      return layer.scheme && layer.scheme->w4a4() == w4a4;
    });
  };
  return has(true) && has(false);
}

// What the checkpoint as a whole has, as a fault's "in" names it.
std::vector<std::string_view> FeaturesOf(const Trial& trial) {
  std::vector<std::string_view> features;
  if (HasW4a4BesideAnother(trial)) features.emplace_back("mixed");
  if (trial.declared->kv_cache) features.emplace_back("kv-cache");
  return features;
}

// A fault holds for some of "SCHEME DIALECT" and "FEATURE DIALECT". It needs one of the layers in
// "keep" to be quantized, or one in "once_kept" not to be, or else holds whichever are. Some need
// several ranks.
void CheckFault(Trial& trial, const Json& fault) {
  if (fault.contains("with_ranks") && trial.ranks == 1) return;
  const Effect effect = fault.at("effect") == "wrong" ? Effect::kWrongWeights : Effect::kRaises;
  const std::string what =
      absl::StrCat(effect == Effect::kRaises ? "it raises" : "it loads WRONG weights with no error",
                   fault.contains("with_ranks") ? " on several ranks" : "");
  const std::string evidence = Text(fault.at("evidence"));
  const auto kept = std::ranges::find_if(trial.layers, [&](const Layer& layer) {
    return !layer.scheme && layer.info.kind != Kind::kDraft &&
           Lists(Member(fault, "once_kept"), layer.key);
  });
  if (fault.contains("once_kept") && kept == trial.layers.end()) return;
  const auto listed = [&](std::string_view what) {
    return Lists(fault.at("in"), absl::StrCat(what, " ", trial.declared->dialect->name));
  };
  const std::vector<std::string_view> features = FeaturesOf(trial);
  const auto feature = std::ranges::find_if(features, listed);
  for (size_t i = 0; i < trial.layers.size(); ++i) {
    const Layer& layer = trial.layers[i];
    if (!layer.scheme || IsEnd(layer.info.role)) continue;
    // The integer schemes name and store their tensors alike, and are tried by one of them.
    const bool own = listed(layer.scheme->format->integer ? "int4-32" : layer.scheme->name());
    if (!own && feature == features.end()) continue;
    std::string format(layer.scheme->name());
    if (!own) format += *feature == "mixed" ? " with another scheme" : " with KV scales";
    if (fault.contains("once_kept")) {
      trial.Add(effect, evidence,
                absl::StrCat(what, " if ", kept->module, " is kept (", evidence, ")"));
    } else if (!fault.contains("keep")) {
      trial.Add(effect, evidence,
                absl::StrCat(what, " for this model in ", format, " (", evidence, ")"));
    } else if (Lists(fault.at("keep"), layer.key)) {
      trial.Add(effect, evidence,
                absl::StrCat(what, " if ", layer.module, " is in ", format, " (", evidence, ")"),
                {&i, 1});
    }
  }
}

// `index` is that of a quantized embedding or head.
void CheckEnd(Trial& trial, size_t index) {
  const Layer& layer = trial.layers[index];
  const std::string_view role = NameOf(layer.info.role);
  Json seen = Member(*trial.view.ends, role);
  // It has no method for a quantized embedding, and most of its models skip what they cannot place.
  if (seen.is_null() && trial.Is(Loader::kSglang) && layer.info.role == Role::kEmbedding)
    seen = "wrong";
  const std::span cure(&index, 1);
  if (seen.is_null() || !layer.scheme.value().format->integer) {
    trial.Add(Effect::kUntested, role,
              absl::StrCat("this model has not been tried in it with its ", role, " in ",
                           layer.scheme.value().name()),
              cure);
  } else if (seen != "loads") {
    trial.Add(seen == "wrong" ? Effect::kWrongWeights : Effect::kRaises, role,
              absl::StrCat(seen == "wrong" ? "it loads WRONG weights with no error" : "it raises",
                           " if this model's ", role, " is quantized"),
              cure);
  }
}

void CheckCoverage(Trial& trial) {
  const auto untried = [&](std::string_view what) {
    trial.Add(Effect::kUntested, what,
              absl::StrCat("this model has not been tried in it with ", what));
  };
  const std::set<size_t> unseen(trial.view.unseen.begin(), trial.view.unseen.end());
  const bool recipe = HasW4a4BesideAnother(trial);
  std::set<std::string_view> schemes;
  bool only_integers = true;
  for (size_t i = 0; i < trial.layers.size(); ++i) {
    const Layer& layer = trial.layers[i];
    if (!layer.scheme) continue;
    const Scheme& scheme = *layer.scheme;
    schemes.insert(scheme.name());
    only_integers &= scheme.format->integer;
    const Kind kind = layer.info.kind;
    if (IsEnd(layer.info.role)) {
      CheckEnd(trial, i);
    } else if (unseen.contains(i) ||
               (kind != Kind::kLinear && kind != Kind::kGate && !layer.routed)) {
      trial.Add(Effect::kUntested, "unseen",
                absl::StrCat("no layer like ", layer.module, " has been tried in it, quantized"));
    }
    if ((scheme.w4a4() || scheme.format->integer) && !trial.view.recipes) untried(scheme.name());
    if (trial.declared->dialect->store(scheme.format)->read_only ||
        (trial.In(kModelOpt) && scheme.format->fp8() && (!recipe || layer.routed))) {
      untried(absl::StrCat(scheme.name(), layer.routed ? " experts" : "", " in this dialect"));
    } else if (scheme.inputs == Inputs::kStatic && !scheme.w4a4() && !trial.In(kModelOpt)) {
      untried("stored scales of FP8 activations");
    }
  }
  if (trial.declared->kv_cache && !trial.view.recipes) untried("KV scales");
  // `mixes` is learnt with NVFP4, which transformers gets wrong in experts.
  const bool mixes = trial.view.mixes || (trial.Is(Loader::kTransformers) && only_integers);
  if (schemes.size() > 1 && !recipe && (!mixes || !trial.In(kCompressedTensors)))
    trial.Add(Effect::kUntested, "mixed", "mixed formats are not known to load in it");
}

}  // namespace

void CheckRecord(Trial& trial) {
  for (const Json& fault : *trial.view.faults) CheckFault(trial, fault);
  CheckCoverage(trial);
}

void CheckRecordOnGpu(Trial& trial) {
  for (const Json& fault : *trial.view.kernel_faults) {
    if (Lists(fault.at("on"), NameOf(trial.gpu.value()))) CheckFault(trial, fault);
  }
}

}  // namespace quantd
