// The models that commands read.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/checkpoint/steps/plan.h"

namespace quantd {

// `source` is a path or an s3:// address. If there is no such path and it has the form of a Hugging
// Face id, `hf download` fetches it, at `revision` if that is not empty.
absl::StatusOr<Model> OpenSource(const std::string& source, const std::string& revision = "");

// The --data-root values that let a private daemon read the plan's inputs.
std::vector<std::string> ReadOnlyRoots(const Plan& plan);

}  // namespace quantd
