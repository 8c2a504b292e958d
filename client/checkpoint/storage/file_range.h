// A range of a file as a stream, for a request's body that need not be held in memory.
#pragma once

#include <iostream>
#include <vector>

#include "base/file.h"

namespace quantd {

// For reading and seeking. `file` must outlive it.
class FileRange final : private std::streambuf, public std::iostream {
 public:
  FileRange(const File& file, int64_t offset, int64_t bytes)
      : std::iostream(this), file_(file), offset_(offset), bytes_(bytes) {}

  // A read that fails looks like the stream's end, so this must be asked afterwards.
  const absl::Status& status() const { return status_; }

 private:
  int underflow() override;
  std::streampos seekoff(std::streamoff by, seekdir from, openmode which) override;
  std::streampos seekpos(std::streampos to, openmode which) override;

  const File& file_;
  const int64_t offset_, bytes_;
  // Within the range, the end of what the buffer holds.
  int64_t next_ = 0;
  std::vector<char> buffer_ = std::vector<char>(256 << 10);
  absl::Status status_;
};

}  // namespace quantd
