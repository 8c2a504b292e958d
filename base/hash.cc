#include "base/hash.h"

#include <algorithm>
#include <vector>

#include "absl/strings/str_format.h"
#include "base/status_macros.h"

#define XXH_STATIC_LINKING_ONLY
#include "xxhash.h"

namespace quantd {
namespace {

std::string Hex(XXH128_hash_t hash) {
  return absl::StrFormat("%016x%016x", hash.high64, hash.low64);
}

}  // namespace

uint64_t Checksum(std::initializer_list<absl::Cord> parts) {
  XXH3_state_t state{};
  XXH3_64bits_reset(&state);
  for (const absl::Cord& part : parts) {
    for (const std::string_view piece : part.Chunks())
      XXH3_64bits_update(&state, piece.data(), piece.size());
  }
  return XXH3_64bits_digest(&state);
}

std::string Digest(std::string_view text) { return Hex(XXH3_128bits(text.data(), text.size())); }

absl::StatusOr<std::string> Digest(const File& file) {
  QD_ASSIGN_OR_RETURN(const int64_t size, file.Size());
  return Digest(file, 0, size);
}

absl::StatusOr<std::string> Digest(const File& file, int64_t offset, int64_t size) {
  XXH3_state_t state{};
  XXH3_128bits_reset(&state);
  // A local piece stays in the processor's cache, and a remote one is worth a request.
  std::vector<char> piece(std::min<int64_t>(size, file.remote() == nullptr ? 256 << 10 : 16 << 20));
  for (int64_t done = 0; done < size; done += std::ssize(piece)) {
    const int64_t bytes = std::min(std::ssize(piece), size - done);
    QD_RETURN_IF_ERROR(file.Read(offset + done, bytes, piece.data()));
    XXH3_128bits_update(&state, piece.data(), bytes);
  }
  return Hex(XXH3_128bits_digest(&state));
}

absl::StatusOr<std::string> SampledDigest(const File& file, int64_t piece_bytes) {
  constexpr int64_t kPieces = 256;
  QD_ASSIGN_OR_RETURN(const int64_t size, file.Size());
  XXH3_state_t state{};
  XXH3_128bits_reset_withSeed(&state, size);
  std::vector<char> piece(std::min(size, piece_bytes));
  const int64_t last = size - std::ssize(piece), pitch = std::max(last / kPieces, piece_bytes);
  for (int64_t i = 0, offset = -1; offset < last; ++i) {
    offset = i == kPieces ? last : std::min(i * pitch, last);
    QD_RETURN_IF_ERROR(file.Read(offset, std::ssize(piece), piece.data()));
    XXH3_128bits_update(&state, piece.data(), piece.size());
  }
  return Hex(XXH3_128bits_digest(&state));
}

}  // namespace quantd
