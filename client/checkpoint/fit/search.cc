#include "client/checkpoint/fit/search.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/status_macros.h"
#include "client/checkpoint/steps/plan.h"

namespace quantd {

Search::Search(const Drafts& drafts, const Menu& menu, std::vector<Loader> loaders,
               int64_t max_file_bytes)
    : drafts_(drafts),
      menu_(menu),
      loaders_(std::move(loaders)),
      max_file_bytes_(max_file_bytes),
      palettes_{{.keeps = true, .ends = true}, {.keeps = false, .ends = true}, {.keeps = false}} {
  const auto mixes_all = [&](Loader loader) {
    return drafts.chooser().views()[static_cast<size_t>(loader)].mixes;
  };
  for (Palette& mix : palettes_) mix.only_integers = !std::ranges::all_of(loaders_, mixes_all);
  for (size_t candidate = 0; candidate < Candidates().size(); ++candidate) {
    palettes_.push_back({.only = candidate, .ends = true});
    palettes_.push_back({.only = candidate});
    const Draft& draft = menu.throughout(candidate);
    std::vector<size_t> all(draft.layers.size());
    std::iota(all.begin(), all.end(), 0);
    for (const Fault& fault : ObjectionsTo(draft)) {
      for (const size_t layer : fault.cure.empty() ? all : fault.cure)
        bans_.emplace(layer, candidate);
    }
  }
  Solve();
}

std::vector<Fault> Search::ObjectionsTo(const Draft& draft) {
  const Audience& audience = drafts_.target().audience;
  std::vector<Fault> objections;
  for (const Loader loader : kLoaders) {
    const bool must_load = std::ranges::count(loaders_, loader) > 0;
    if (!must_load && (audience.unguarded || !audience.loaders.empty())) continue;
    for (Fault& fault : drafts_.chooser().Judge(draft, loader, audience)) {
      // With no promise, what is untested is avoided where it can be.
      const bool borne =
          audience.loaders.empty() && fault.effect == Effect::kUntested && fault.cure.empty();
      if (fault.effect != Effect::kWrongWeights && (!must_load || borne)) continue;
      if (first_objection_.empty())
        first_objection_ = absl::StrCat(NameOf(loader), ": ", fault.why);
      objections.push_back(std::move(fault));
    }
  }
  return objections;
}

void Search::Solve() {
  const Audience& audience = drafts_.target().audience;
  const bool experts_alike = drafts_.architecture().stacks_quantized_experts() &&
                             !audience.engines_only() && !audience.unguarded;
  families_.clear(), points_.clear();
  for (size_t i = 0; i < palettes_.size(); ++i) {
    // The first of the mixes holds all that the others do.
    if (i > 0 && !palettes_[i].only) continue;
    std::vector<std::vector<Menu::Option>> lists = menu_.Lists(palettes_[i], bans_, experts_alike);
    std::vector<std::vector<Cost>> costs = {{menu_.base()}};
    for (const std::vector<Menu::Option>& list : lists)
      std::ranges::transform(list, std::back_inserter(costs.emplace_back()), &Menu::Option::cost);
    const Family& family =
        families_.emplace(i, Family{std::move(lists), Frontier(costs)}).first->second;
    for (size_t index = 0; const Cost& cost : family.frontier.points())
      points_.push_back({cost, i, index++});
  }
  std::ranges::stable_sort(points_, {}, [](const Point& point) {
    return std::pair(point.cost.bytes, point.cost.error);
  });
  double least = INFINITY;
  std::erase_if(points_, [&](const Point& point) {
    return point.cost.error >= std::exchange(least, std::min(least, point.cost.error));
  });
}

std::vector<Pick> Search::PicksAt(const Point& point) const {
  const Family& family = families_.at(point.palette);
  const std::vector<size_t> choice = family.frontier.ChoiceAt(point.index);
  std::vector<Pick> picks;
  for (size_t i = 0; i < family.lists.size(); ++i)
    std::ranges::copy(family.lists[i][choice[i + 1]].picks, std::back_inserter(picks));
  return picks;
}

absl::StatusOr<std::optional<Search::Found>> Search::Try(Point point) {
  const std::vector<Pick> picks = PicksAt(point);
  Chosen chosen;
  for (const auto& [layer, candidate] : picks)
    chosen.schemes[drafts_.survey().layers()[layer].module] = Candidates()[candidate];
  Draft draft = drafts_.With(std::move(chosen));
  if (const std::vector<Fault> faults = ObjectionsTo(draft); !faults.empty()) {
    const size_t before = bans_.size();
    for (const Pick& pick : picks) {
      if (std::ranges::count(faults[0].cure, pick.first) > 0) bans_.insert(pick);
    }
    if (bans_.size() == before)
      palettes_.erase(palettes_.begin() + static_cast<ptrdiff_t>(point.palette));
    Solve();
    return std::nullopt;
  }
  QD_ASSIGN_OR_RETURN(auto steps, drafts_.StepsOf(draft));
  Plan plan{.is_folder = true, .max_file_bytes = max_file_bytes_};
  for (Drafts::LayersStep& one : steps) plan.steps.push_back(std::move(one.step));
  return Found{std::move(draft), {plan.FileBytes(), point.cost.error}};
}

absl::StatusOr<std::optional<Search::Found>> Search::BestIn(int64_t bytes) {
  // A point's bytes are a little fewer than its files', so several may have to be tried.
  for (int64_t most = bytes;;) {
    const auto past = std::ranges::upper_bound(points_, most, {},
                                               [](const Point& one) { return one.cost.bytes; });
    if (past == points_.begin()) return std::nullopt;
    const Point point = *std::prev(past);
    QD_ASSIGN_OR_RETURN(std::optional<Found> found, Try(point));
    if (found && found->cost.bytes <= bytes) return found;
    most = found ? point.cost.bytes - 1 : bytes;
  }
}

absl::StatusOr<std::optional<Search::Found>> Search::Smallest() {
  while (!points_.empty()) {
    QD_ASSIGN_OR_RETURN(std::optional<Found> found, Try(points_[0]));
    if (found) return found;
  }
  return std::nullopt;
}

double Search::LeastErrorIn(int64_t bytes) const {
  const auto past =
      std::ranges::upper_bound(points_, bytes, {}, [](const Point& one) { return one.cost.bytes; });
  return past == points_.begin() ? INFINITY : std::prev(past)->cost.error;
}

}  // namespace quantd
