// Text for people to read.
#pragma once

#include <string>
#include <string_view>

#include "absl/status/status.h"

namespace quantd {

// Safe for a terminal: each control character, a newline too, becomes an escape. So does a byte
// that is not UTF-8.
std::string Printable(std::string_view text);

// As "1.25 GB", in powers of ten.
std::string FormatBytes(double bytes);

// A message is printed as one line, unless it has been through this.
absl::Status InLines(absl::Status status);
bool IsInLines(const absl::Status& status);

}  // namespace quantd
