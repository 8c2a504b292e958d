// Runs a model's own code, in the Python package's worker.
#pragma once

#include <filesystem>

#include "absl/status/statusor.h"
#include "client/cli/commands.h"

namespace quantd {

// Writes the statistics whole or not at all, and returns what the worker says of them.
absl::StatusOr<Json> Calibrate(const CommonFlags& common, const RunFlags& flags, const Model& model,
                               const std::filesystem::path& statistics);

// How far the predictions of `model` are from those of `original`.
absl::StatusOr<Json> Evaluate(const CommonFlags& common, const RunFlags& flags, const Model& model,
                              const Model& original);

}  // namespace quantd
