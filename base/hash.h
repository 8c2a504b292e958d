// XXH3, for the checksums of slabs and the fingerprints of jobs.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>

#include "absl/strings/cord.h"

namespace quantd {

// The 64-bit form, with no seed, of the parts one after another.
uint64_t Checksum(std::initializer_list<absl::Cord> parts);

// The 128-bit form, as hex digits.
std::string Digest(std::string_view text);

}  // namespace quantd
