// Which model a file of statistics belongs to. docs/calibration.md has the rules.
#pragma once

#include <functional>
#include <set>
#include <string>

#include "absl/status/statusor.h"
#include "client/checkpoint/model/model.h"

namespace quantd {

using GoOnOrStop = std::function<absl::Status()>;

// The config, and a hash of every tensor. It reads the whole model.
absl::StatusOr<Json> IdentityOf(const Model& model, const GoOnOrStop& go_on);

// `about` is the metadata of a file of statistics. The first of these reads next to nothing, and
// the second reads the tensors in `names`. A file is the model's once both have passed, with every
// name.
absl::Status CheckOutline(const Json& about, const Model& model);
absl::Status CheckWeights(const Json& about, const Model& model, const std::set<std::string>& names,
                          const GoOnOrStop& go_on);

}  // namespace quantd
