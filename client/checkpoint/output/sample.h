// Tells whether a file that release 0.1.0 wrote is what a plan would write. Its receipt cannot:
// that holds a hash of the whole plan as that release made it.
#pragma once

#include <filesystem>
#include <span>

#include "absl/status/statusor.h"
#include "client/checkpoint/output/pipeline.h"

namespace quantd {

// Whether the file starts with `header`.
bool HasHeader(const std::filesystem::path& path, std::string_view header);

// `path` has the header of `steps`. This casts the first rows of each tensor again, into `scratch`,
// and compares. It takes all the rows if the source has been touched since the file was written.
absl::StatusOr<bool> MatchesSample(const std::filesystem::path& path, const Plan& plan,
                                   std::span<const Step> steps, const Pipeline& pipeline,
                                   const std::filesystem::path& scratch);

}  // namespace quantd
