// Opens a model that is in a bucket. A temporary folder has its small files, and a sparse stand-in
// for each of the others, so that it is found and checked as a local one is.
#pragma once

#include <string_view>

#include "absl/status/statusor.h"
#include "client/checkpoint/model/model.h"

namespace quantd {

// `address` is a prefix, or one .safetensors object. The folder lasts as long as the model.
absl::StatusOr<Model> OpenInBucket(std::string_view address);

// Fills in the stand-ins, for a program that reads the folder itself. A local model has none.
absl::Status Download(const Model& model);

// `text`, with the address of each such folder in place of its path.
std::string WithAddresses(std::string_view text);

}  // namespace quantd
