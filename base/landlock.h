// Has the kernel refuse a process's writes, wherever in it they come from. See landlock(7).
#pragma once

#include <filesystem>
#include <span>

#include "absl/status/status.h"

namespace quantd {

// Fails, and says what is missing, unless LimitWrites can work here.
absl::Status CheckLandlock();

// From now on this thread, and all threads and processes that it starts, can create, write and
// remove files only beneath `folders`. They can also write to what is already at or beneath
// `devices`. Paths that are not there are passed over.
absl::Status LimitWrites(std::span<const std::filesystem::path> folders,
                         std::span<const std::filesystem::path> devices);

}  // namespace quantd
