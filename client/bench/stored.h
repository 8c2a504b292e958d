// Results as JSON, which docs/sweeps.md describes.
#pragma once

#include <filesystem>
#include <string>

#include "absl/status/statusor.h"
#include "client/bench/results.h"

namespace quantd::bench {

// Takes version 1 too, whose files are one run each, with no time. Of the findings it reads
// those of cards and hosts that are absent, which the rows cannot give again.
absl::StatusOr<Results> ReadResults(const std::filesystem::path& path);

std::string AsJson(const Results& results);

}  // namespace quantd::bench
