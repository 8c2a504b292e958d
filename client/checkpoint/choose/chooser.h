// Chooses an outcome for each fused set. A draft of those is cheap to make and to judge, so a job
// tries several before it plans any step.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "client/checkpoint/choose/outcome.h"
#include "client/checkpoint/choose/target.h"
#include "client/checkpoint/loaders/verdict.h"

namespace quantd {

// What holds for a layer in every draft.
struct LayerFacts {
  // Why it cannot be cast to any scheme.
  std::optional<Reason> obstacle;
  // The scheme that the source has it in, if all of it could stay so.
  std::optional<Scheme> stored;
  // For Target::SettingAt.
  std::optional<size_t> setting;
};

// Why no module of this kind is cast.
std::optional<Reason> ObstacleOf(Kind kind);

struct FusedSet {
  // Empty for a layer alone.
  std::string name;
  std::vector<size_t> layers;
  // The scheme that the source has them all in.
  std::optional<Scheme> stored;
};

struct Draft {
  Target target;
  // For each layer, why it cannot itself be cast. For each set, what follows from that.
  std::vector<std::optional<Reason>> obstacles;
  std::vector<Outcome> outcomes;
  // For each set, whether it has fp8-row in place of an fp8-block that does not fit it.
  std::vector<bool> by_row;

  // The rest is how loaders will see those outcomes.
  std::vector<Layer> layers;
  Declared declared;
  // Files that the dialect adds.
  std::map<std::string, Config> files;
  // What the config must give.
  DType dtype = DType::kBf16;

  bool CastsAny() const;
  bool QuantizesAnEnd() const;
  // Of the layers that have a scheme, unquantized.
  int64_t QuantizedBytes() const;
};

class Chooser {
 public:
  // The layers' schemes are ignored.
  Chooser(const Model& model, const Architecture& architecture, std::vector<Layer> layers,
          std::vector<LayerFacts> facts);

  const std::vector<View>& views() const { return views_; }
  const FusedSet& SetOf(size_t layer) const { return sets_[set_of_[layer]]; }

  // Refuses settings that would split a fused set.
  absl::Status CheckSettings(const Target& target) const;
  // A set with an obstacle that is among `passing` stays in the source's scheme, if it can.
  Draft Choose(const Target& target, std::span<const Reason> passing = {}) const;
  // The same, but with fp8-row for those of these layers' sets that have fp8-block. Absent if none
  // has, or a loader is not known to take the mix.
  std::optional<Draft> ByRow(Draft draft, std::span<const size_t> layers) const;
  // The same, but with these layers' sets left unquantized for a loader's sake.
  Draft Without(Draft draft, std::span<const size_t> layers) const;

  bool IsByRow(const Draft& draft, size_t layer) const { return draft.by_row[set_of_[layer]]; }
  // That of its set, with the reason that is its own.
  Outcome OutcomeOf(const Draft& draft, size_t layer) const;
  // Refuses a draft in which one of the user's settings gives its scheme to no layer.
  absl::Status CheckSettingsApply(const Draft& draft) const;

  // These use the audience's ranks and GPUs.
  std::vector<Fault> Judge(const Draft& draft, Loader loader, const Audience& audience) const;
  Verdict VerdictOf(const Draft& draft, Loader loader, const Audience& audience) const;

 private:
  std::optional<Scheme> SchemeFor(size_t layer, const Target& target) const;
  std::optional<Reason> ObstacleTo(size_t layer, const Dialect& dialect, Format format) const;
  bool MayCastByRow(const Target& target) const;
  bool CanPass(const FusedSet& set, const Dialect& dialect) const;
  Outcome Decide(size_t index, const Draft& draft, std::span<const Reason> passing) const;
  void Describe(Draft& draft) const;
  Subject SubjectOf(const Draft& draft, const Audience& audience) const;

  const Model& model_;
  const Architecture& architecture_;
  const std::vector<Layer> layers_;
  std::vector<LayerFacts> facts_;
  const std::vector<View> views_;
  std::vector<FusedSet> sets_;
  // For each layer, the index of its set.
  std::vector<size_t> set_of_;
};

}  // namespace quantd
