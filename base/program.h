// What the two programs' main functions share.
#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <string_view>

#include "absl/status/status.h"

namespace quantd {

// Runs `body` and returns the exit code: 0 when done, 2 for wrong input or usage, where a retry
// cannot help, and 1 for anything else. A failure goes to stderr, each line after `name`.
//
// Under `bazel run`, it first moves to the folder that the user ran Bazel from.
int RunProgram(std::string_view name, const std::function<absl::Status()>& body);

// Refuses an empty argument and a flag with nothing after its "=", as an unset variable leaves
// them. The flag would be off in silence, or take the next argument for its value.
absl::Status RefuseEmptyArguments(int argc, char** argv);

// A variable of the environment, or `otherwise` if it is empty or not set.
std::string Variable(const char* name, const std::string& otherwise = "");

// The other of the two programs: beside this one in a package, at `built` in Bazel's output, or
// else by its bare name, for the PATH.
std::string SiblingProgram(const std::filesystem::path& built);

// Raises the limit on open files as far as it goes.
void AllowManyFiles();

// Under a limit on memory, makes threads cheap. Fails, or throws for RunProgram to explain, if
// there is too little memory or there can be too few threads. Call it before gRPC starts, which
// waits for ever for a thread that it could not have.
absl::Status FitResourceLimits();

}  // namespace quantd
