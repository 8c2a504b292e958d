// Moves matrices of bytes between memory, files and cords.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "absl/strings/cord.h"
#include "base/file.h"
#include "base/plane.h"

namespace quantd {

// In these two the rows in memory have no gaps, and those in the file are `pitch` apart.
absl::Status ReadRows(const File& file, int64_t offset, int64_t pitch, Extent extent, uint8_t* to);
absl::Status WriteRows(const File& file, int64_t offset, int64_t pitch, Extent extent,
                       const uint8_t* from);

// The cord's rows are `pitch` apart, and it must hold them all.
void CopyFromCord(const absl::Cord& from, int64_t pitch, Plane to, Extent extent);

// A cord of one piece, whose `bytes` the caller fills before anything reads it.
absl::Cord NewCord(int64_t size, uint8_t*& bytes);

// Makes malloc keep the buffers of large messages. By default each is mapped and unmapped, and the
// page faults cost more than the copy.
void KeepLargeAllocations();

}  // namespace quantd
