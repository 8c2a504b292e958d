// Matrices of bytes. Device code includes this too.
#pragma once

#include <cstdint>
#include <cstring>

namespace quantd {

// A matrix of bytes in memory, with any alignment.
struct Plane {
  uint8_t* bytes = nullptr;
  int64_t pitch = 0;

  constexpr uint8_t* At(int64_t row, int64_t offset) const { return bytes + row * pitch + offset; }
};

// A size or a position in a matrix of bytes.
struct Extent {
  int64_t rows = 0;
  int64_t row_bytes = 0;

  int64_t bytes() const { return rows * row_bytes; }
};

// Copies between two planes in host memory.
inline void CopyRows(Plane to, Plane from, Extent extent) {
  if (to.pitch == extent.row_bytes && from.pitch == extent.row_bytes) extent = {1, extent.bytes()};
  for (int64_t row = 0; row < extent.rows && extent.row_bytes > 0; ++row) {
    std::memcpy(to.At(row, 0), from.At(row, 0), extent.row_bytes);
  }
}

}  // namespace quantd
