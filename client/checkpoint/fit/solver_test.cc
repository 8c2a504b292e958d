#include "client/checkpoint/fit/solver.h"

#include <algorithm>
#include <cmath>
#include <random>

#include "gtest/gtest.h"

namespace quantd {
namespace {

using Lists = std::vector<std::vector<Cost>>;

// Layers of unlike sizes and weights, in which each further bit leaves about a quarter.
Lists Layers(int count, int64_t most_bytes, unsigned seed) {
  std::mt19937 random(seed);
  std::uniform_real_distribution<double> unit;
  Lists lists(count);
  for (std::vector<Cost>& list : lists) {
    const auto size = 1 + static_cast<int64_t>(unit(random) * static_cast<double>(most_bytes));
    const double weight = std::exp(6 * unit(random));
    for (const int bits : {8, 3, 4, 5, 6})
      list.push_back({(bits - 16) * size, weight * std::pow(4, -bits) * (0.5 + unit(random))});
  }
  return lists;
}

std::vector<Cost> EveryChoice(const Lists& lists) {
  std::vector<Cost> all = {{}};
  for (const std::vector<Cost>& list : lists) {
    std::vector<Cost> more;
    for (const Cost& before : all) {
      for (const Cost& option : list)
        more.push_back({before.bytes + option.bytes, before.error + option.error});
    }
    all = std::move(more);
  }
  return all;
}

double LeastErrorIn(const Frontier& frontier, int64_t bytes) {
  const auto past = std::ranges::upper_bound(frontier.points(), bytes, {}, &Cost::bytes);
  return past == frontier.points().begin() ? INFINITY : std::prev(past)->error;
}

TEST(Frontier, IsBeatenByNoChoiceWhereEachByteHasAStep) {
  for (unsigned seed = 0; seed < 20; ++seed) {
    const Lists lists = Layers(6, 400, seed);
    const Frontier frontier(lists);
    for (const Cost& any : EveryChoice(lists))
      ASSERT_LE(LeastErrorIn(frontier, any.bytes), any.error * (1 + 1e-12)) << seed;
  }
}

TEST(Frontier, IsBeatenByNoChoiceThatIsAFewStepsSmaller) {
  const Lists lists = Layers(7, 1'000'000'000, 1);
  const Frontier frontier(lists);
  const int64_t range = frontier.points().back().bytes - frontier.points().front().bytes;
  for (const Cost& any : EveryChoice(lists)) {
    ASSERT_LE(LeastErrorIn(frontier, any.bytes + 7 * range / Frontier::kSteps),
              any.error * (1 + 1e-12));
  }
}

TEST(Frontier, FallsFromTheFewestBytesAndGivesEachPointsChoice) {
  const Lists lists = Layers(300, 100'000'000, 2);
  const Frontier frontier(lists);
  const std::span<const Cost> points = frontier.points();
  int64_t fewest = 0;
  for (const std::vector<Cost>& list : lists) fewest += list[1].bytes;
  EXPECT_EQ(points[0].bytes, fewest);
  for (size_t i = 1; i < points.size(); ++i) {
    ASSERT_GT(points[i].bytes, points[i - 1].bytes);
    ASSERT_LT(points[i].error, points[i - 1].error);
    Cost sum;
    for (size_t list = 0; const size_t option : frontier.ChoiceAt(i))
      sum.bytes += lists[list][option].bytes, sum.error += lists[list++][option].error;
    ASSERT_EQ(sum.bytes, points[i].bytes);
    ASSERT_NEAR(sum.error, points[i].error, 1e-9 * sum.error);
  }
}

TEST(Frontier, SpendsNothingOnNoGain) {
  const Frontier frontier(Lists{{{9, 0}, {5, 0}, {7, 0}}});
  ASSERT_EQ(frontier.points().size(), 1);
  EXPECT_EQ(frontier.ChoiceAt(0), std::vector<size_t>{1});
  EXPECT_EQ(Frontier({}).points().size(), 1);
}

}  // namespace
}  // namespace quantd
