#include "client/checkpoint/output/copy.h"

#include <algorithm>

#include "base/source_fault.h"
#include "client/transposed.h"

namespace quantd {
namespace {

constexpr int64_t kCopyBytes = 1 << 20;

// Told of each piece as it has been read.
using Check = std::function<absl::Status(const uint8_t* values, int64_t bytes)>;

absl::Status CopyPlainly(const InFile& from, const InFile& to, int64_t size, const Check& check) {
  const int64_t pieces = CeilDiv(size, kCopyBytes);
  // Writers of one file take turns, so more threads than these only wait.
  return ThreadPool(pieces > 16 ? 3 : 1).ForUntilError(pieces, [&](int64_t piece) -> absl::Status {
    const int64_t offset = piece * kCopyBytes;
    const int64_t bytes = std::min(kCopyBytes, size - offset);
    thread_local std::vector<uint8_t> buffer(kCopyBytes);
    QD_RETURN_IF_ERROR(from.file->Read(from.offset + offset, bytes, buffer.data()));
    QD_RETURN_IF_ERROR(check(buffer.data(), bytes));
    return to.file->Write(to.offset + offset, bytes, buffer.data());
  });
}

// An expert's matrix, out of a stack or into one.
absl::Status CopyTransposing(const Copy& copy, const InFile& from, const InFile& to,
                             const Check& check) {
  const TensorEntry& matrix = *copy.from.tensor.entry;
  const Strides &in = copy.from.strides, &out = copy.to.strides;
  Cast cast{{.dtype = WideType(matrix.dtype).value_or(DType::kF32)}};
  for (const Window& window :
       SliceWindow(Window::Whole(matrix.shape[0], matrix.shape[1]), {1, 0}, 4 * kCopyBytes)) {
    cast.window = window;
    const Extent extent = cast.ExtentOf(kValues);
    const int64_t offset = window.row * extent.row_bytes;
    std::vector<uint8_t> rows(extent.bytes());
    QD_RETURN_IF_ERROR(in.transposed_rows != 0
                           ? ReadTransposed({from, in.pitch, in.transposed_rows}, cast, rows.data())
                           : from.file->Read(from.offset + offset, extent.bytes(), rows.data()));
    QD_RETURN_IF_ERROR(check(rows.data(), extent.bytes()));
    QD_RETURN_IF_ERROR(
        out.transposed_rows != 0
            ? WriteTransposed({to, out.pitch, out.transposed_rows}, cast, rows.data())
            : to.file->Write(to.offset + offset, extent.bytes(), rows.data()));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CopyTensor(const Copy& copy, const OutputFile& output, bool refuse_nan,
                        const Client::Progress& progress) {
  const SourceTensor& tensor = copy.from.tensor;
  const std::optional<DType> dtype = WideType(tensor->dtype);
  const Check check = [&](const uint8_t* values, int64_t bytes) {
    // A buffer such as a mask may hold infinities, but nothing in a sound model holds a NaN.
    if (refuse_nan && dtype && AmaxBits(*dtype, values, bytes / SizeOf(*dtype)) > kInfinityBits)
      return SourceFault("tensor ", tensor->name, " holds a NaN");
    return progress(bytes);
  };
  const InFile from{&tensor.shard->file, tensor->offset};
  InFile to = output.Find(copy.to.tensor);
  to.offset += copy.to.offset;
  return copy.from.strides.transposed_rows == 0 && copy.to.strides.transposed_rows == 0
             ? CopyPlainly(from, to, tensor->bytes, check)
             : CopyTransposing(copy, from, to, check);
}

}  // namespace quantd
