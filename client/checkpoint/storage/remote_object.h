// Objects as files, read by ranges.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "client/checkpoint/storage/directory.h"
#include "client/checkpoint/storage/store.h"

namespace quantd {

// The objects under the key `folder` as they are now, or with a `name`, the one that has it there.
// Reading one fails once it has changed.
absl::StatusOr<std::shared_ptr<const Directory>> OpenPrefix(
    const std::shared_ptr<const ObjectReader>& reader, const std::string& folder,
    const std::string& name = "");

}  // namespace quantd
