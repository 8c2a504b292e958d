#include "client/transposed.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "base/rows.h"
#include "base/status_macros.h"

namespace quantd {
namespace {

template <int kSize>
void TransposeAs(uint8_t* to, const uint8_t* from, int64_t rows, int64_t columns) {
  // A band's cache lines stay in the first cache while each is used up.
  constexpr int64_t kBand = 8;
  for (int64_t top = 0; top < rows; top += kBand) {
    const int64_t bottom = std::min(top + kBand, rows);
    for (int64_t column = 0; column < columns; ++column) {
      for (int64_t row = top; row < bottom; ++row)
        std::memcpy(to + (column * rows + row) * kSize, from + (row * columns + column) * kSize,
                    kSize);
    }
  }
}

// `from` has `rows` rows.
void Transpose(DType dtype, uint8_t* to, const uint8_t* from, int64_t rows, int64_t columns) {
  (SizeOf(dtype) == 4 ? TransposeAs<4> : TransposeAs<2>)(to, from, rows, columns);
}

// The rows of a window that lie in one stored matrix.
struct Run {
  int64_t rows, memory_offset, file_offset, pitch;
  Extent stored;
};

std::vector<Run> RunsOf(const Place& place, const Cast& cast) {
  const Window& window = cast.window;
  const int64_t size = SizeOf(cast.kernel.dtype);
  const int64_t pitch = place.pitch == 0 ? place.transposed_rows * size : place.pitch;
  std::vector<Run> runs;
  for (int64_t done = 0; done < window.rows; done += runs.back().rows) {
    const auto [matrix, row] = std::div(window.row + done, place.transposed_rows);
    const int64_t rows = std::min(window.rows - done, place.transposed_rows - row);
    const int64_t offset = (matrix * window.total_columns + window.column) * pitch + row * size;
    runs.push_back({rows,
                    done * window.columns * size,
                    std::get<InFile>(place.where).offset + offset,
                    pitch,
                    {window.columns, rows * size}});
  }
  return runs;
}

}  // namespace

absl::Status ReadTransposed(const Place& place, const Cast& cast, uint8_t* to) {
  for (const Run& run : RunsOf(place, cast)) {
    std::vector<uint8_t> stored(run.stored.bytes());
    QD_RETURN_IF_ERROR(ReadRows(*std::get<InFile>(place.where).file, run.file_offset, run.pitch,
                                run.stored, stored.data()));
    Transpose(cast.kernel.dtype, to + run.memory_offset, stored.data(), run.stored.rows, run.rows);
  }
  return absl::OkStatus();
}

absl::Status WriteTransposed(const Place& place, const Cast& cast, const uint8_t* from) {
  for (const Run& run : RunsOf(place, cast)) {
    std::vector<uint8_t> stored(run.stored.bytes());
    Transpose(cast.kernel.dtype, stored.data(), from + run.memory_offset, run.rows,
              run.stored.rows);
    QD_RETURN_IF_ERROR(WriteRows(*std::get<InFile>(place.where).file, run.file_offset, run.pitch,
                                 run.stored, stored.data()));
  }
  return absl::OkStatus();
}

}  // namespace quantd
