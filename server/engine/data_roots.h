// The folders whose files clients may name as buffers.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/file.h"

namespace quantd {

// Thread-safe.
class DataRoots {
 public:
  // Each is "DIR" or "DIR:ro". `secrets` are files and folders that no root opens.
  static absl::StatusOr<DataRoots> Open(const std::vector<std::string>& specs,
                                        const std::vector<std::string>& secrets = {});

  // As Open takes them, with their real paths.
  std::vector<std::string> Specs() const;

  bool empty() const { return roots_.empty(); }

  // Opens an existing regular file beneath a root. The path is walked from the root's descriptor
  // one name at a time, and no link or ".." is followed, so no rename can lead it outside. Where
  // roots nest, the innermost says whether the file may be written.
  absl::StatusOr<File> OpenFile(const std::string& path, bool write) const;
  // The same, but it refuses a file that was not modified last at `modified_ns`, if that is given.
  absl::StatusOr<File> OpenFile(const std::string& path, bool write,
                                std::optional<int64_t> modified_ns) const;

 private:
  struct Root {
    File folder;
    // Ends in a slash.
    std::string prefix;
    bool writable;
  };

  // Longest first.
  std::vector<Root> roots_;
  // Real paths, each with a slash after it.
  std::vector<std::string> secrets_;
};

}  // namespace quantd
