// What has changed between two sweeps, for each kernel and GPU model.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/json.h"
#include "client/bench/results.h"

namespace quantd::bench {

struct Changes {
  struct Shape {
    int64_t rows = 0, columns = 0;
    // The cards that both sweeps measured. With none, the model's medians are compared.
    size_t cards = 0;
    double old_bytes_per_second = 0, new_bytes_per_second = 0;
    // New over old, and the difference that noise could make.
    double speed = 1, noise = 0;
  };

  struct Kernel {
    // The versions are the new sweep's. Cards that now have different ones are compared apart, or
    // those that were upgraded first would be lost in the median.
    std::string model, driver, quantd_version, name;
    // Those that both sweeps have.
    std::vector<Shape> shapes;
    // The geometric mean of theirs.
    double speed = 1;
    // same, faster, slower, mixed, inconclusive, only old or only new.
    std::string verdict;
  };

  // Each sweep's times and versions.
  Config before, after;
  std::vector<Kernel> kernels;
  // The devices that the old sweep measured and the new one did not: gone, failed or busy.
  std::vector<std::string> left_out;

  // An error if they have nothing in common.
  static absl::StatusOr<Changes> Between(const Results& before, const Results& after);

  std::string AsTable() const;
  std::string AsJson() const;
};

}  // namespace quantd::bench
