#include "client/bench/statistics.h"

#include <algorithm>
#include <cmath>

namespace quantd::bench {

double Quantile(std::vector<double> values, double share) {
  std::ranges::sort(values);
  const double place = share * static_cast<double>(values.size() - 1);
  const auto below = static_cast<size_t>(place);
  return std::lerp(values[below], values[std::min(below + 1, values.size() - 1)],
                   place - static_cast<double>(below));
}

double MedianWithout(const std::vector<double>& sorted, std::vector<double> left_out) {
  std::ranges::sort(left_out);
  const auto nth = [&](size_t place) {
    for (const double value : left_out) place += value <= sorted[place] ? 1 : 0;
    return sorted[place];
  };
  const size_t count = sorted.size() - left_out.size();
  return std::lerp(nth((count - 1) / 2), nth(count / 2), 0.5);
}

double Deviation(std::vector<double> values) {
  if (values.size() < 5) return 0;
  const double middle = Median(values);
  for (double& value : values) value = std::abs(value - middle);
  return 1.4826 * Median(std::move(values));
}

}  // namespace quantd::bench
