#include "client/checkpoint/choose/selectors.h"

#include "base/status_macros.h"

namespace quantd {

absl::StatusOr<Selectors> Selectors::Of(const Target& target) {
  Selectors self;
  for (const Setting& setting : target.settings) {
    Selector selector{.excused = self.selectors_.size() < target.of_recipe};
    for (const Role role : {Role::kAttention, Role::kMlp, Role::kExperts, Role::kSharedExperts,
                            Role::kEmbedding, Role::kHead}) {
      if (NameOf(role) == setting.selector) selector.role = role;
    }
    if (!selector.role) {
      QD_ASSIGN_OR_RETURN(selector.pattern, Patterns::Parse({&setting.selector, 1}, "--set"));
    }
    self.selectors_.push_back(std::move(selector));
  }
  return self;
}

std::optional<size_t> Selectors::Match(Role role, std::string_view module, std::string_view also) {
  std::optional<size_t> last;
  for (size_t i = 0; i < selectors_.size(); ++i) {
    Selector& selector = selectors_[i];
    if (selector.role != role && !selector.pattern.Covers(module) &&
        (also.empty() || !selector.pattern.Covers(also)))
      continue;
    last = i;
    selector.excused = true;
  }
  return last;
}

absl::Status Selectors::CheckAllUsed() const {
  for (const Selector& selector : selectors_) {
    if (const absl::Status used = selector.pattern.CheckAllUsed(); !used.ok())
      return Invalid(used.message(),
                     "; the roles are attention, mlp, experts, shared-experts, embedding and head");
    if (selector.role && !selector.excused)
      return Invalid("--set ", NameOf(*selector.role), " matches no module of this model");
  }
  return absl::OkStatus();
}

}  // namespace quantd
