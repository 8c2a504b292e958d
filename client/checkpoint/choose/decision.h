// The whole choice for one target: the survey of a model, and a draft that is fit to carry out.
#pragma once

#include <memory>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/checkpoint/choose/choices.h"

namespace quantd {

// The draft before it is adapted. Quantized layers that are set to `keep` pass through in their own
// format, unless that costs a loader. Within a dialect, so do those that --skip names.
Draft FirstDraft(const Model& model, const Target& target, const Chooser& chooser);

class Decision {
 public:
  // The arguments are those of Survey::Of.
  static absl::StatusOr<std::unique_ptr<Decision>> Make(const Model& model,
                                                        const Architecture& architecture,
                                                        const Target& target,
                                                        const std::set<std::string>& too_lossy,
                                                        std::vector<Step> wide);

  const Draft& draft() const { return draft_; }
  Choices choices() const { return {survey_, chooser_, draft_}; }
  // A line for each change that was made for a loader's sake.
  const std::vector<std::string>& adaptations() const { return adaptations_; }
  std::vector<Verdict> Verdicts() const;

 private:
  Decision(const Model& model, const Architecture& architecture, Survey survey)
      : survey_(std::move(survey)),
        chooser_(model, architecture, survey_.layers(), survey_.facts()) {}

  const Survey survey_;
  const Chooser chooser_;
  Draft draft_;
  std::vector<std::string> adaptations_;
};

}  // namespace quantd
