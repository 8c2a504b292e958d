#include "client/checkpoint/selection.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"
#include "client/checkpoint/architecture.h"
#include "client/checkpoint/experts.h"
#include "client/checkpoint/modules.h"
#include "re2/re2.h"

namespace quantd {
namespace {

bool InStack(std::string_view module) {
  return module.find_first_of("0123456789") != std::string_view::npos;
}

// Empty if the name has one part.
std::string_view WithoutFirstPart(std::string_view module) {
  return module.substr(std::min(module.find('.'), module.size() - 1) + 1);
}

}  // namespace

Selection SelectionOf(const std::vector<Step>& steps) {
  Selection selection;
  std::set<std::string_view> quantized_endings;
  bool all_in_stacks = true;
  // A tied head has no tensor of its own, and is a linear layer all the same.
  std::set<std::string> kept = {"lm_head"};
  for (const Step& step : steps) {
    const std::string_view module = ModuleOf(step.name);
    if (!step.Quantizes()) {
      if (IsMatrixWeight(step.outputs[kValues])) kept.emplace(module);
      if (IsExpertStack(step.outputs[kValues])) kept.emplace(Architecture::Experts(module));
      continue;
    }
    selection.whole_groups &=
        step.cast->window.columns % std::max(step.cast->kernel.format->region_columns, 1) == 0;
    all_in_stacks &= InStack(module);
    for (std::string_view ending = module; !ending.empty(); ending = WithoutFirstPart(ending))
      quantized_endings.insert(ending);
  }

  // Heads have many names, but none has a layer's number in it.
  std::set<std::string> patterns;
  if (all_in_stacks) patterns.insert("[^0-9]*$");
  for (const std::string& module : kept) {
    if (const std::string_view tower = Architecture::Tower(module); !tower.empty()) {
      patterns.insert(absl::StrCat(R"((.*\.)?)", tower, R"((\.|$))"));
    } else if (!all_in_stacks || InStack(module)) {
      // A loader adds or removes the base model's prefix to suit the class that was asked for.
      const std::string_view shorter = WithoutFirstPart(module);
      const std::string_view ending =
          shorter.empty() || quantized_endings.contains(shorter) ? module : shorter;
      if (!quantized_endings.contains(ending))
        patterns.insert(absl::StrCat(R"((.*\.)?)", RE2::QuoteMeta(ending),
                                     module.ends_with(".experts") ? R"((\.|$))" : "$"));
    }
  }
  selection.kept.assign(kept.begin(), kept.end());
  selection.kept_patterns.assign(patterns.begin(), patterns.end());
  return selection;
}

}  // namespace quantd
