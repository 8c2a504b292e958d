// The drafts of one target with a size, for any choice of schemes.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "client/checkpoint/calibration/statistics.h"
#include "client/checkpoint/choose/survey.h"

namespace quantd {

class Drafts {
 public:
  struct LayersStep {
    Step step;
    // Absent if it is of none.
    std::optional<size_t> layer;
  };

  // The model must outlive it.
  static absl::StatusOr<std::unique_ptr<Drafts>> Of(const Model& model, const Target& target);

  const Target& target() const { return target_; }
  const Architecture& architecture() const { return architecture_; }
  const Survey& survey() const { return *survey_; }
  const Chooser& chooser() const { return *chooser_; }
  // Whether --size has the say over it.
  bool IsFree(size_t layer) const;

  Draft With(Chosen chosen) const;
  Draft Throughout(const Scheme& scheme) const;
  // They cannot be written, since no weight is read for them. `statistics` may be null.
  absl::StatusOr<std::vector<LayersStep>> StepsOf(const Draft& draft,
                                                  const Statistics* statistics = nullptr) const;

 private:
  Drafts(const Model& model, Target target)
      : model_(model), architecture_(model), target_(std::move(target)) {}

  const Model& model_;
  const Architecture architecture_;
  const Target target_;
  const std::set<std::string> too_lossy_;
  std::unique_ptr<const Survey> survey_;
  std::unique_ptr<const Chooser> chooser_;
};

}  // namespace quantd
