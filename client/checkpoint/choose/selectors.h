// Which of a target's settings holds for each module.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/checkpoint/choose/patterns.h"
#include "client/checkpoint/choose/target.h"

namespace quantd {

class Selectors {
 public:
  static absl::StatusOr<Selectors> Of(const Target& target);

  // The index of the last setting that matches. A module may go by a second name, as a matrix does
  // by its stack's.
  std::optional<size_t> Match(Role role, std::string_view module, std::string_view also);
  absl::Status CheckAllUsed() const;

 private:
  struct Selector {
    std::optional<Role> role;
    Patterns pattern;
    // It has matched, or is a recipe's.
    bool excused = false;
  };
  std::vector<Selector> selectors_;
};

}  // namespace quantd
