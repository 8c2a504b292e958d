#include "base/hash.h"

#include "absl/strings/str_format.h"

#define XXH_STATIC_LINKING_ONLY
#include "xxhash.h"

namespace quantd {

uint64_t Checksum(std::initializer_list<absl::Cord> parts) {
  XXH3_state_t state{};
  XXH3_64bits_reset(&state);
  for (const absl::Cord& part : parts) {
    for (const std::string_view piece : part.Chunks())
      XXH3_64bits_update(&state, piece.data(), piece.size());
  }
  return XXH3_64bits_digest(&state);
}

std::string Digest(std::string_view text) {
  const XXH128_hash_t hash = XXH3_128bits(text.data(), text.size());
  return absl::StrFormat("%016x%016x", hash.high64, hash.low64);
}

}  // namespace quantd
