// Tells what quantd has written into a model's folder from what is the user's own.
#pragma once

#include <filesystem>

#include "client/checkpoint/model/model.h"

namespace quantd {

// Whether it is a file of statistics, a cast file or a report.
bool IsLoneOutput(const Directory& directory, const std::filesystem::path& name);

enum class Twin : uint8_t {
  kNone,
  // The same model again, as a trainer saves it.
  kOriginal,
  // A job's output, which may be unfinished.
  kOutput,
};

// What a subfolder of the model's holds.
Twin TwinIn(const Model& model, const std::filesystem::path& folder);

// Whether there is a file or a checkpoint of this name in the model's folder that no job wrote.
bool IsUsersOwn(const Model& model, const std::filesystem::path& name);

}  // namespace quantd
