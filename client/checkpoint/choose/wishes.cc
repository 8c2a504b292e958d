#include "client/checkpoint/choose/wishes.h"

#include "base/status_macros.h"

namespace quantd {

absl::StatusOr<Wishes> Wishes::Of(const Target& target) {
  Wishes self;
  for (const Setting& setting : target.settings) {
    Rule rule{.setting = setting, .excused = self.rules_.size() < target.of_recipe};
    for (const Role role : {Role::kAttention, Role::kMlp, Role::kExperts, Role::kSharedExperts}) {
      if (NameOf(role) == setting.selector) rule.role = role;
    }
    if (!rule.role) {
      QD_ASSIGN_OR_RETURN(rule.pattern, SkipList::Parse({&setting.selector, 1}, "--set"));
    }
    self.rules_.push_back(std::move(rule));
  }
  return self;
}

std::optional<Wish> Wishes::For(Role role, std::string_view module, std::string_view also) {
  std::optional<Wish> wish;
  for (Rule& rule : rules_) {
    if (rule.role != role && !rule.pattern.Covers(module) &&
        (also.empty() || !rule.pattern.Covers(also)))
      continue;
    wish = rule.setting.wish;
    rule.excused = true;
  }
  return wish;
}

absl::Status Wishes::CheckAllUsed(std::vector<std::string>& warnings) const {
  std::vector<std::string> unused;
  for (const Rule& rule : rules_) {
    rule.pattern.WarnOfUnused(unused);
    if (rule.role && !rule.excused)
      warnings.push_back(absl::StrCat("--set ", rule.setting.selector, " matches no module"));
  }
  if (unused.empty()) return absl::OkStatus();
  return Invalid(unused[0], "; the roles are attention, mlp, experts and shared-experts");
}

absl::Status SplitsFusedSet(std::string_view one, const Wish& its, std::string_view other,
                            const Wish& others) {
  return Invalid("the settings give ", one, " ", its.Text(), " and ", other, " ", others.Text(),
                 ", but engines run them as one; give them one scheme");
}

}  // namespace quantd
