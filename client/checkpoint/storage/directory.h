// The files under one path or address, for reading.
#pragma once

#include <sys/types.h>

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/file.h"
#include "base/reach.h"

namespace quantd {

// Names are relative to it. Thread-safe.
class Directory {
 public:
  struct Entry {
    enum Kind : uint8_t { kFile, kFolder, kBrokenLink, kOther };

    std::filesystem::path name;
    // These two are of what a link leads to.
    Kind kind = kFile;
    mode_t mode = 0777;
    // Empty unless it is a link: its real path, relative to the directory's own.
    std::filesystem::path target;
  };

  // It lists and opens nothing that is out of `reach`.
  static std::shared_ptr<const Directory> OnDisk(std::filesystem::path path, Reach reach);
  // Of files that are elsewhere, by their names. `address` is what messages call it.
  static std::shared_ptr<const Directory> Of(
      std::string address, std::map<std::string, std::shared_ptr<const Remote>> files);

  virtual ~Directory() = default;

  // As the user knows it.
  const std::filesystem::path& path() const { return path_; }

  // What `folder` holds, in the order of the names.
  virtual absl::StatusOr<std::vector<Entry>> List(const std::filesystem::path& folder) const = 0;
  // A broken link counts.
  virtual bool Has(const std::filesystem::path& name) const = 0;
  virtual absl::StatusOr<File> Open(const std::filesystem::path& name) const = 0;

 protected:
  explicit Directory(std::filesystem::path path) : path_(std::move(path)) {}

 private:
  const std::filesystem::path path_;
};

}  // namespace quantd
