#pragma once

#include <filesystem>
#include <string>

#include "absl/status/statusor.h"

namespace quantd {

// `source` itself if that path exists. Otherwise, if it has the form of a Hugging Face id, the
// folder that `hf download` fetches it to.
absl::StatusOr<std::filesystem::path> ResolveSource(const std::string& source);

}  // namespace quantd
