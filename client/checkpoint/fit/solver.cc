#include "client/checkpoint/fit/solver.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <tuple>

namespace quantd {
namespace {

int64_t RangeOf(std::span<const Cost> costs) {
  const auto [least, most] = std::ranges::minmax(costs, {}, &Cost::bytes);
  return most.bytes - least.bytes;
}

}  // namespace

Frontier::Frontier(std::span<const std::vector<Cost>> lists) : order_(lists.size()) {
  // The steps grow with the range, and would soon be too coarse for a small list.
  std::iota(order_.begin(), order_.end(), 0);
  std::ranges::stable_sort(order_, {}, [&](size_t list) { return RangeOf(lists[list]); });
  for (const size_t list : order_) Add(lists[list]);
}

void Frontier::Add(std::span<const Cost> options) {
  const int64_t least = points_[0].bytes + std::ranges::min(options, {}, &Cost::bytes).bytes;
  const int64_t step = (RangeOf(points_) + RangeOf(options)) / kSteps + 1;
  struct Best {
    Cost cost{.error = INFINITY};
    Link link{};
  };
  // The first is for the fewest bytes alone.
  std::vector<Best> bests(kSteps + 1);
  for (size_t option = 0; option < options.size(); ++option) {
    for (size_t before = 0; before < points_.size(); ++before) {
      const Cost cost{points_[before].bytes + options[option].bytes,
                      points_[before].error + options[option].error};
      Best& best = bests[(cost.bytes - least + step - 1) / step];
      if (std::tie(cost.error, cost.bytes) < std::tie(best.cost.error, best.cost.bytes))
        best = {cost, {static_cast<uint16_t>(before), static_cast<uint16_t>(option)}};
    }
  }
  points_.clear();
  std::vector<Link>& links = links_.emplace_back();
  for (const Best& best : bests) {
    if (!points_.empty() && best.cost.error >= points_.back().error) continue;
    points_.push_back(best.cost);
    links.push_back(best.link);
  }
}

std::vector<size_t> Frontier::ChoiceAt(size_t point) const {
  std::vector<size_t> choice(order_.size());
  for (size_t i = order_.size(); i-- > 0;) {
    choice[order_[i]] = links_[i][point].option;
    point = links_[i][point].before;
  }
  return choice;
}

}  // namespace quantd
