// The kernels and shapes that a benchmark can be asked for, also by the names that MSLK, torchao
// and tritonbench give them.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "quantd/v1/quantd.pb.h"

namespace quantd::bench {

struct Selection {
  std::vector<std::string> kernels, shape_sets;
  std::vector<int64_t> rows, columns;
  bool pair = false;
  int groups = 1;
};

struct Case {
  // The alias that was asked for, or else the kernel's full name.
  std::string name;
  v1::BenchmarkCase message;
};

// Every kernel at the first shape, then at the second, and so on.
absl::StatusOr<std::vector<Case>> Select(const Selection& selection);

// The names that Select takes, as text for the user.
std::string Catalog();

}  // namespace quantd::bench
