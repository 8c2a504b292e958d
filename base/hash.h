// XXH3, for the checksums of slabs and the fingerprints of jobs.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "base/file.h"

namespace quantd {

// The 64-bit form, with no seed, of the parts one after another.
uint64_t Checksum(std::initializer_list<absl::Cord> parts);

// The 128-bit form, as hex digits.
std::string Digest(std::string_view text);
// The same, of a file's content.
absl::StatusOr<std::string> Digest(const File& file);
absl::StatusOr<std::string> Digest(const File& file, int64_t offset, int64_t size);
template <class Number>
std::string DigestOf(const std::vector<Number>& numbers) {
  return Digest({reinterpret_cast<const char*>(numbers.data()), numbers.size() * sizeof(Number)});
}

// Of a file's size, of 256 pieces that are evenly spread from its start, and of one at its end.
// That is all of a file of up to 256 pieces.
absl::StatusOr<std::string> SampledDigest(const File& file, int64_t piece_bytes = 4096);

}  // namespace quantd
