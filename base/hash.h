// XXH3, for the checksums of slabs and the fingerprints of jobs.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/strings/cord.h"

namespace quantd {

// The 64-bit form, with no seed.
uint64_t Checksum(const absl::Cord& bytes);

// The 128-bit form, as hex digits.
std::string Digest(std::string_view text);

}  // namespace quantd
