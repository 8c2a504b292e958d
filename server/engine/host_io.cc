#include "server/engine/host_io.h"

#include <cstring>

#include "base/hash.h"
#include "base/rows.h"
#include "base/status_macros.h"
#include "base/transposed_rows.h"

namespace quantd {
namespace {

absl::StatusOr<File> OpenRange(const Buffer& buffer, const DataRoots& roots) {
  const auto& range = std::get<FileBytes>(buffer.location);
  QD_ASSIGN_OR_RETURN(File file, roots.OpenFile(range.path, buffer.output, range.modified_ns));
  QD_ASSIGN_OR_RETURN(const int64_t size, file.Size());
  if (range.offset > size || buffer.span() > size - range.offset) {
    return Invalid(range.path, ": ", buffer.span(), " bytes from ", range.offset,
                   " lie outside its ", size);
  }
  return file;
}

StoredTranspose TransposeOf(const Buffer& buffer) {
  return {std::get<FileBytes>(buffer.location).offset, buffer.pitch, buffer.stored(),
          buffer.transposed_element};
}

}  // namespace

absl::Status ReadBuffer(const Buffer& buffer, const DataRoots& roots, uint8_t* to) {
  if (const auto* message = std::get_if<MessageBytes>(&buffer.location)) {
    if (message->checksum && *message->checksum != Checksum({message->content}))
      return absl::DataLossError("the request's bytes do not match their checksum");
    CopyFromCord(message->content, buffer.pitch, {to, buffer.extent.row_bytes}, buffer.extent);
    return absl::OkStatus();
  }
  QD_ASSIGN_OR_RETURN(const File file, OpenRange(buffer, roots));
  if (buffer.transposed_element != 0) return ReadTransposedRows(file, TransposeOf(buffer), to);
  return ReadRows(file, std::get<FileBytes>(buffer.location).offset, buffer.pitch, buffer.extent,
                  to);
}

absl::Status WriteBuffer(Buffer& buffer, const DataRoots& roots, const uint8_t* from) {
  if (auto* message = std::get_if<MessageBytes>(&buffer.location)) {
    uint8_t* bytes = nullptr;
    message->content = NewCord(buffer.extent.bytes(), bytes);
    if (!message->content.empty()) std::memcpy(bytes, from, buffer.extent.bytes());
    return absl::OkStatus();
  }
  QD_ASSIGN_OR_RETURN(File file, OpenRange(buffer, roots));
  QD_RETURN_IF_ERROR(buffer.transposed_element != 0
                         ? WriteTransposedRows(file, TransposeOf(buffer), from)
                         : WriteRows(file, std::get<FileBytes>(buffer.location).offset,
                                     buffer.pitch, buffer.extent, from));
  // A network file system may report a failed write only now.
  return file.Close();
}

}  // namespace quantd
