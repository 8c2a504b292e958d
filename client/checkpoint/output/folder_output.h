// An output on disk: a folder, or one file. It is built in a Workspace, and renamed into place.
#pragma once

#include <memory>

#include "client/checkpoint/output/output.h"

namespace quantd {

std::unique_ptr<Output> NewFolderOutput(const Location& destination, const OutputOptions& options);

}  // namespace quantd
