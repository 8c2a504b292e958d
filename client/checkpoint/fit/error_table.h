// What each layer adds to the KL divergence in each scheme. docs/size.md has the method and the
// file.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/checkpoint/calibration/statistics.h"
#include "client/checkpoint/dialects/dialect.h"

namespace quantd {

// The schemes that --size chooses among.
const std::vector<Scheme>& Candidates();

struct ErrorTable {
  // By a layer's module, and then by a format's name. It lacks the layers that no gradient reached.
  std::map<std::string, std::map<std::string, double, std::less<>>> layers;

  // The one that the file of these statistics holds. It is empty if there is none.
  static absl::StatusOr<ErrorTable> In(const Statistics& statistics);
  // A copy of their file, with this table. It has no name.
  absl::StatusOr<File> FileWith(const Statistics& statistics) const;

  bool empty() const { return layers.empty(); }
};

}  // namespace quantd
