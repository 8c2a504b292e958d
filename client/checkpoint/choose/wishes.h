// Which of a target's settings holds for each module.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/checkpoint/choose/patterns.h"
#include "client/checkpoint/choose/target.h"

namespace quantd {

class Wishes {
 public:
  static absl::StatusOr<Wishes> Of(const Target& target);

  // A module may go by a second name, as a matrix does by its stack's. Absent if no setting
  // matches.
  std::optional<Wish> For(Role role, std::string_view module, std::string_view also);
  // A pattern that matches nothing is a slip, which would leave layers in the wrong scheme.
  absl::Status CheckAllUsed(std::vector<std::string>& warnings) const;

 private:
  struct Rule {
    Setting setting;
    std::optional<Role> role;
    SkipList pattern;
    bool excused = false;
  };
  std::vector<Rule> rules_;
};

// The refusal of settings that give two schemes to modules that engines run as one.
absl::Status SplitsFusedSet(std::string_view one, const Wish& its, std::string_view other,
                            const Wish& others);

}  // namespace quantd
