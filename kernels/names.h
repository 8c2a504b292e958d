// The names of formats and types, the same on the command line, on the wire and in metrics.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/format.h"
#include "kernels/task.h"

namespace quantd {

// Reads `format` or `format:rule`. A bare name takes its first rule.
absl::StatusOr<Format> ParseFormat(std::string_view name);

// The name with its rule, if the format has rules.
std::string NameOf(Format format);

// Every format under every rule.
std::vector<Format> AllFormats();

// Every format under its default rule.
std::vector<Format> DefaultFormats();
// Those, and nvfp4:training. Any other rule shares the kernels of its format's first.
std::vector<Format> FormatsWithKernels();

// The formats' bare names, for help and error text.
std::string FormatList();

absl::StatusOr<DType> ParseDType(std::string_view name);
std::string_view NameOf(DType dtype);
std::string_view NameOf(Op op);

}  // namespace quantd
