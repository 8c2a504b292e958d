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

  // The draft to carry out. It is refused if it cannot keep the promise of --for. `adaptations`
  // gets a line for each change.
  absl::StatusOr<Draft> Adapt(Draft draft, std::vector<std::string>& adaptations) const;
  // Whether each loader that matters takes `draft` if it takes `other`.
  bool NoWorse(const Draft& draft, const Draft& other) const;

  std::vector<Verdict> Verdicts(const Draft& draft) const;
  // The nearest command that all of `loaders` take, as a sentence.
  std::string Instead(const std::vector<Loader>& loaders) const;

 private:
  // Leaves layers unquantized until the audience takes the draft, if `least` bytes stay quantized.
  std::optional<Draft> Cure(Draft draft, const Audience& audience, int64_t least,
                            std::vector<std::string>& adaptations) const;
  std::optional<std::string> Nearest(const Audience& audience) const;

  const Chooser& chooser_;
  const Target& target_;
};

}  // namespace quantd
