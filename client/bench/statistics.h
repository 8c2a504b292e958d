// Statistics that a few stray values do not move.
#pragma once

#include <vector>

namespace quantd::bench {

// `values` must not be empty.
double Quantile(std::vector<double> values, double share);
inline double Median(std::vector<double> values) { return Quantile(std::move(values), 0.5); }

// The median of `sorted` without the values of `left_out`, which are among them and are not all.
double MedianWithout(const std::vector<double>& sorted, std::vector<double> left_out);

// The standard deviation, estimated from the median absolute deviation. Zero for fewer than five
// values, which are too few to tell.
double Deviation(std::vector<double> values);

}  // namespace quantd::bench
