// Which of a model's tensors could be quantized, and the layers that they make.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/checkpoint/choose/chooser.h"
#include "client/checkpoint/choose/selectors.h"

namespace quantd {

class Survey {
 public:
  // One of the source's tensors.
  struct Weight {
    // Writes it unquantized.
    Step wide;
    ModuleInfo info;
    // Why it cannot itself be cast.
    std::optional<Reason> obstacle;
    // The matrices of a stack that can be split, and whether it is split even if left unquantized.
    std::vector<Step> parts;
    bool always_split = false;
    // Indexes of its layer, and of the target's setting that matches it.
    std::optional<size_t> layer, setting;
    // A head that is the source's embedding, and is written only once the two are parted.
    bool tied = false;

    std::span<const Step> Matrices() const {
      return parts.empty() ? std::span(&wide, 1) : std::span(parts);
    }
  };

  // `wide` are the steps that write the model unquantized. The other arguments must outlive it.
  static absl::StatusOr<Survey> Of(const Model& model, const Architecture& architecture,
                                   const Target& target, const std::set<std::string>& too_lossy,
                                   std::vector<Step> wide);

  const std::vector<Weight>& weights() const { return weights_; }
  const std::vector<Layer>& layers() const { return layers_; }
  // For each of those layers.
  const std::vector<LayerFacts>& facts() const { return facts_; }

 private:
  Survey(const Model& model, const Architecture& architecture, const Target& target,
         const std::set<std::string>& too_lossy)
      : model_(model), architecture_(architecture), target_(target), too_lossy_(too_lossy) {}

  absl::Status Add(Step step, bool tied);
  std::optional<Step> TiedHead() const;
  bool IsAsked(const Weight& end) const;
  std::optional<Reason> UsersObstacle(const Step& step);
  std::optional<Reason> OwnObstacle(const Weight& weight);
  absl::Status Split(Weight& weight);
  void KeepTieWithNoEmbedding();
  void ShareExpertsObstacles();
  absl::Status FindLayers();
  absl::Status CheckPatterns();
  absl::Status AddSetting(const Weight& weight, std::map<size_t, std::string>& firsts);

  const Model& model_;
  const Architecture& architecture_;
  const Target& target_;
  const std::set<std::string>& too_lossy_;
  Patterns skip_;
  Selectors selectors_;
  std::vector<Weight> weights_;
  std::vector<Layer> layers_;
  std::vector<LayerFacts> facts_;
};

}  // namespace quantd
