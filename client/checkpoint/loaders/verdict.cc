#include "client/checkpoint/loaders/verdict.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "client/checkpoint/loaders/rules.h"

namespace quantd {
namespace {

std::string_view WordFor(Effect effect) {
  if (effect > Effect::kUntested) return "fails";
  return effect == Effect::kLoads ? "loads" : "untested";
}

// Gathers the generations that have the same text, in the order in which the texts come.
class ByText {
 public:
  void Add(std::string_view text, Generation gpu) {
    auto found = std::ranges::find(groups_, text, &Group::first);
    if (found == groups_.end()) found = groups_.insert(found, {std::string(text), {}});
    found->second.push_back(gpu);
  }
  const auto& groups() const { return groups_; }

 private:
  using Group = std::pair<std::string, std::vector<Generation>>;
  std::vector<Group> groups_;
};

// One layer of each kind that has the same kernels, by what a verdict calls them.
std::map<std::string, const Layer*> KindsOf(std::span<const Layer> layers) {
  std::map<std::string, const Layer*> kinds;
  for (const Layer& layer : layers) {
    if (layer.scheme) kinds.emplace(absl::StrCat(layer.scheme->name(), " ", KindOf(layer)), &layer);
  }
  return kinds;
}

}  // namespace

void Trial::Add(Effect effect, std::string_view rule, std::string why,
                std::span<const size_t> cure) {
  // A fault with no cure must not hide behind one that has.
  const auto [place, is_new] =
      places_.try_emplace({std::string(rule), cure.empty(), gpu}, faults_.size());
  if (is_new) faults_.push_back({effect, std::move(why), {}, gpu});
  std::ranges::copy(cure, std::back_inserter(faults_[place->second].cure));
}

std::vector<size_t> Trial::Quantized(std::span<const size_t> members) const {
  std::vector<size_t> quantized;
  std::ranges::copy_if(members, std::back_inserter(quantized),
                       [&](size_t member) { return layers[member].scheme.has_value(); });
  return quantized;
}

std::vector<Fault> Judge(const Subject& subject, const View& view) {
  Trial trial(subject, view);
  if (subject.declared != nullptr) {
    for (const auto rule : {CheckQuirks, CheckDeclarations, CheckShares, CheckRecord}) rule(trial);
  }
  if (!view.untested.empty()) trial.Add(Effect::kUntested, "architecture", view.untested);
  for (const Generation gpu :
       subject.gpus.empty() ? std::span(&kUsualGeneration, 1) : subject.gpus) {
    if (subject.declared == nullptr || view.loader == Loader::kTransformers) break;
    trial.gpu = gpu;
    if (gpu == Generation::kAmd) {
      trial.Add(Effect::kUntested, "gpu", "its kernels have not been tried");
    } else {
      CheckKernels(trial);
      CheckRecordOnGpu(trial);
    }
  }
  std::vector<Fault> faults = std::move(trial).faults();
  // An untested architecture explains any other doubt.
  std::ranges::stable_sort(faults, std::greater(), [&](const Fault& fault) {
    return std::pair(fault.effect, fault.why == view.untested);
  });
  return faults;
}

// An error that is also foreseen is no safeguard: the loader may not get as far as that.
bool IsSilent(std::span<const Fault> faults) {
  return !faults.empty() && faults[0].effect == Effect::kWrongWeights;
}

Verdict Verdict::Of(const Subject& subject, const View& view) {
  Verdict verdict{view.loader};
  if (const std::vector<Fault> faults = Judge(subject, view); !faults.empty()) {
    const Fault& worst = faults[0];
    verdict.effect = worst.effect;
    verdict.why = worst.gpu ? absl::StrCat("on ", NameOf(*worst.gpu), " ", worst.why) : worst.why;
    verdict.silent = IsSilent(faults);
  }
  if (subject.declared == nullptr || view.loader == Loader::kTransformers) return verdict;
  const std::vector<Layer> run = AsRun(view, subject.layers, subject.ranks);
  const std::map<std::string, const Layer*> kinds = KindsOf(run);
  for (const auto& [kind, layer] : kinds)
    verdict.declared[kind] = DeclaredActivations(layer->scheme.value());
  Subject all = subject;
  if (all.gpus.empty()) all.gpus = kGenerations;
  const std::vector<Fault> faults = Judge(all, view);
  for (const Generation gpu : all.gpus) {
    OnGpu& on = verdict.gpus.emplace_back(gpu);
    const auto fault = std::ranges::find_if(
        faults, [&](const Fault& one) { return one.gpu.value_or(gpu) == gpu; });
    if (fault != faults.end()) {
      on.effect = fault->effect, on.why = fault->why;
      continue;
    }
    for (const auto& [kind, layer] : kinds)
      on.activations[kind] = ActivationsOf({view.loader, gpu}, *subject.declared->dialect, *layer);
  }
  return verdict;
}

std::string_view Verdict::Word() const { return WordFor(effect); }

std::vector<Generation> Verdict::LoadsOn() const {
  std::vector<Generation> loads;
  for (const OnGpu& on : gpus) {
    if (on.effect == Effect::kLoads) loads.push_back(on.gpu);
  }
  return loads;
}

std::string Verdict::AsText() const {
  std::string text = absl::StrCat(NameOf(loader), " ", VersionOf(loader), ": ", Word());
  if (!why.empty()) absl::StrAppend(&text, ": ", why);
  if (const std::vector<Generation> loads = LoadsOn(); !loads.empty())
    absl::StrAppend(&text, why.empty() ? " on " : "; it loads on ", NamesOf(loads));
  return instead.empty() ? text : absl::StrCat(text, "; ", instead);
}

std::vector<std::string> Verdict::Details() const {
  std::vector<std::string> lines;
  ByText failures;
  for (const OnGpu& on : gpus) {
    if (!on.why.empty()) failures.Add(on.why, on.gpu);
  }
  for (const auto& [cause, where] : failures.groups()) {
    if (!why.ends_with(cause) || (why != cause && where.size() > 1))
      lines.push_back(absl::StrCat("on ", NamesOf(where), " ", cause));
  }
  for (const auto& [kind, asked] : declared) {
    ByText others;
    for (const OnGpu& on : gpus) {
      if (on.effect == Effect::kLoads && on.activations.at(kind) != asked)
        others.Add(on.activations.at(kind).name(), on.gpu);
    }
    for (const auto& [name, where] : others.groups())
      lines.push_back(
          absl::StrCat("on ", NamesOf(where), " it gives ", kind, " ", name, " activations"));
  }
  return lines;
}

Config AsJson(std::span<const Verdict> verdicts) {
  Config json = Config::object();
  for (const Verdict& verdict : verdicts) {
    Config& row = json[NameOf(verdict.loader)] = {{"verdict", verdict.Word()},
                                                  {"version", VersionOf(verdict.loader)}};
    if (!verdict.why.empty()) row["why"] = verdict.why;
    if (!verdict.instead.empty()) row["instead"] = verdict.instead;
    for (const Verdict::OnGpu& on : verdict.gpus) {
      Config& there = row["gpus"][NameOf(on.gpu)] = {{"verdict", WordFor(on.effect)}};
      if (!on.why.empty()) there["why"] = on.why;
      for (const auto& [kind, activations] : on.activations)
        there["activations"][kind] = activations.name();
    }
  }
  return json;
}

}  // namespace quantd
