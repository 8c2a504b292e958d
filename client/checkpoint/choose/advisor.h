// Adapts a draft to its loaders, and finds what to do where that cannot be done.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/checkpoint/choose/chooser.h"

namespace quantd {

class Advisor {
 public:
  Advisor(const Chooser& chooser, const Target& target) : chooser_(chooser), target_(target) {}

  // The draft to carry out. It is refused if it cannot keep the promise of --for, or with no --for,
  // if a loader would take wrong weights from it. `adaptations` gets a line for each change.
  absl::StatusOr<Draft> Adapt(Draft draft, std::vector<std::string>& adaptations) const;
  // Whether each loader that matters takes `draft` if it takes `other`.
  bool NoWorse(const Draft& draft, const Draft& other) const;

  std::vector<Verdict> Verdicts(const Draft& draft) const;
  // The nearest command that all of `loaders` take, as a sentence.
  std::string Instead(const std::vector<Loader>& loaders) const;

 private:
  Draft AdaptUnasked(Draft draft, std::vector<std::string>& adaptations) const;
  absl::Status RefuseSilentFaults(const Draft& draft) const;
  absl::Status RefusePromise(const Draft& draft) const;
  // Whether the same job would keep a promise to this audience.
  bool Suits(const Audience& audience) const;
  std::optional<std::string> Nearest(const Audience& audience) const;

  const Chooser& chooser_;
  const Target& target_;
};

}  // namespace quantd
