// Chooses the scheme of each layer that leaves the least forecast error in a target's size.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/checkpoint/choose/target.h"
#include "client/checkpoint/fit/error_table.h"
#include "client/checkpoint/fit/solver.h"
#include "client/checkpoint/model/architecture.h"

namespace quantd {

struct Fit {
  struct OfLayer {
    std::string module;
    Role role;
    // As --set takes it.
    std::string scheme;
    Cost cost;
  };

  // For the target.
  std::shared_ptr<const Chosen> chosen;
  // Of weight files: the most that they may take, and what they will.
  int64_t limit = 0, bytes = 0;
  // How many numbers the source's tensors hold.
  int64_t weights = 0;
  // The least forecast error for some sizes, the smallest that can be met first.
  std::vector<Cost> curve;
  // Those that are quantized, or could be.
  std::vector<OfLayer> layers;
  std::vector<std::string> warnings;

  double BitsIn(int64_t some_bytes) const {
    return 8 * static_cast<double>(some_bytes) / static_cast<double>(weights);
  }
};

// With an empty table the choice is a guess, which has the right size and no forecast. A size that
// cannot be met is refused with the smallest that can. `max_file_bytes` is the plan's.
absl::StatusOr<Fit> FitToSize(const Model& model, const Target& target, const ErrorTable& table,
                              int64_t max_file_bytes = 0);

}  // namespace quantd
