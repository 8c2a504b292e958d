#include "base/rows.h"

#include <malloc.h>

#include <algorithm>
#include <cstring>

#include "base/status_macros.h"

namespace quantd {
namespace {

// As one long row, if there are no gaps.
Extent Joined(Extent extent, int64_t pitch) {
  return pitch == extent.row_bytes || extent.row_bytes == 0 ? Extent{1, extent.bytes()} : extent;
}

}  // namespace

absl::Status ReadRows(const File& file, int64_t offset, int64_t pitch, Extent extent, uint8_t* to) {
  extent = Joined(extent, pitch);
  for (int64_t row = 0; row < extent.rows; ++row) {
    QD_RETURN_IF_ERROR(
        file.Read(offset + row * pitch, extent.row_bytes, to + row * extent.row_bytes));
  }
  return absl::OkStatus();
}

absl::Status WriteRows(const File& file, int64_t offset, int64_t pitch, Extent extent,
                       const uint8_t* from) {
  extent = Joined(extent, pitch);
  for (int64_t row = 0; row < extent.rows; ++row) {
    QD_RETURN_IF_ERROR(
        file.Write(offset + row * pitch, extent.row_bytes, from + row * extent.row_bytes));
  }
  return absl::OkStatus();
}

void CopyFromCord(const absl::Cord& from, int64_t pitch, Plane to, Extent extent) {
  if (extent.bytes() == 0) return;
  if (to.pitch == pitch) extent = Joined(extent, pitch);
  absl::Cord::CharIterator place = from.char_begin();
  for (int64_t row = 0; row < extent.rows; ++row) {
    if (row > 0) absl::Cord::Advance(&place, pitch - extent.row_bytes);
    for (int64_t done = 0; done < extent.row_bytes;) {
      const std::string_view piece =
          absl::Cord::ChunkRemaining(place).substr(0, extent.row_bytes - done);
      std::memcpy(to.At(row, done), piece.data(), piece.size());
      absl::Cord::Advance(&place, piece.size());
      done += std::ssize(piece);
    }
  }
}

absl::Cord NewCord(int64_t size, uint8_t*& bytes) {
  if (size == 0) return {};
  auto owner = std::make_unique_for_overwrite<uint8_t[]>(size);
  bytes = owner.get();
  return absl::MakeCordFromExternal(
      {reinterpret_cast<const char*>(bytes), static_cast<size_t>(size)},
      [owner = std::move(owner)] {});
}

void KeepLargeAllocations() {
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 64 << 20);
  // Each arena keeps its own, and by default there are eight for each core.
  mallopt(M_ARENA_MAX, 16);
}

}  // namespace quantd
