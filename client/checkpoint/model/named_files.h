// The files that a model's own configs and code name, and that a loader will so look for.
#pragma once

#include <filesystem>
#include <set>

#include "client/checkpoint/storage/directory.h"

namespace quantd {

// The folders of a sentence-transformers model's parts, and that of further chat templates.
std::set<std::filesystem::path> FoldersOfParts(const Directory& directory);

// Whether a config names a class of this Python file, or a file beside it imports it as a model's
// own code must, by a relative name.
bool IsNamedCode(const Directory& directory, const std::filesystem::path& name);

}  // namespace quantd
