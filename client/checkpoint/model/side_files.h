// The one place that decides which files beside a model's weights belong to the model.
#pragma once

#include <filesystem>

#include "absl/status/status.h"
#include "client/checkpoint/model/model.h"

namespace quantd {

// Fills in the model's `side_files`, `config_mode` and `left_out`. A file that would be copied, and
// is a link that leads nowhere, is an error.
absl::Status FindSideFiles(Model& model);

// Whether it is a file of statistics or a cast file.
bool IsLoneOutput(const Directory& directory, const std::filesystem::path& name);

}  // namespace quantd
