// Files by descriptor, with errors that name the file.
#pragma once

#include <sys/stat.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace quantd {

// The status for `errno`, as "`path`: reason". A path that is missing, forbidden or of the wrong
// kind is the caller's mistake, and is kInvalidArgument.
absl::Status ErrnoStatus(int error, const std::filesystem::path& path);

// Bytes that are somewhere else than in a file system. Thread-safe.
class Remote {
 public:
  virtual ~Remote() = default;

  virtual int64_t size() const = 0;
  // Differs once the bytes do.
  virtual std::string Identity() const = 0;
  virtual absl::Status Read(int64_t offset, int64_t bytes, void* to) const = 0;
  // Fails if the bytes are no longer those of Identity.
  virtual absl::Status CheckUnchanged() const = 0;

  struct Range {
    int64_t begin, end;
  };
  // Keeps a copy of the ranges at hand for as long as the result lives. It asks `go_on` often.
  virtual absl::StatusOr<std::shared_ptr<void>> Hold(
      std::vector<Range> ranges, const std::function<absl::Status()>& go_on) const = 0;
};

// Reads and writes are thread-safe.
class File {
 public:
  File() = default;
  File(int descriptor, std::filesystem::path path)
      : descriptor_(descriptor), path_(std::move(path)) {}
  File(File&& other) noexcept { *this = std::move(other); }
  File& operator=(File&& other) noexcept;
  ~File();

  // `flags` are those of open(2).
  static absl::StatusOr<File> Open(const std::filesystem::path& path, int flags);
  // Refuses anything but a regular file, and does not wait on a pipe.
  static absl::StatusOr<File> OpenToRead(const std::filesystem::path& path);
  // Fails if the file exists. The umask narrows `mode`.
  static absl::StatusOr<File> Create(const std::filesystem::path& path, mode_t mode = 0666);

  // Can only be read, and has no descriptor. Errors call it `name`.
  static File OpenRemote(std::filesystem::path name, std::shared_ptr<const Remote> remote);
  // These have no name, and so leave nothing behind. The first is under $TMPDIR.
  static absl::StatusOr<File> CreateTemporary();
  static absl::StatusOr<File> CreateInMemory(std::string_view content = "");

  // Null for an ordinary file.
  const Remote* remote() const { return remote_.get(); }
  int descriptor() const { return descriptor_; }
  const std::filesystem::path& path() const { return path_; }

  // Where the open file is, with no link.
  absl::StatusOr<std::filesystem::path> RealPath() const;
  // The very same file again, whatever has become of its name. Errors call it `name`.
  absl::StatusOr<File> Reopen(int flags, const std::filesystem::path& name) const;

  absl::StatusOr<struct stat> Stat() const;
  absl::StatusOr<int64_t> Size() const;
  // These move every byte or fail.
  absl::Status Read(int64_t offset, int64_t bytes, void* to) const;
  absl::Status Write(int64_t offset, int64_t bytes, const void* from) const;
  absl::Status Resize(int64_t bytes) const;
  absl::Status Sync() const;
  absl::Status Close();

 private:
  int descriptor_ = -1;
  std::filesystem::path path_;
  std::shared_ptr<const Remote> remote_;
};

// A new folder under $TMPDIR, which goes with this object.
class TemporaryFolder {
 public:
  static absl::StatusOr<std::unique_ptr<TemporaryFolder>> Create();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder();

  // With no symbolic link in it.
  const std::filesystem::path& path() const { return path_; }

 private:
  explicit TemporaryFolder(std::filesystem::path path) : path_(std::move(path)) {}

  const std::filesystem::path path_;
};

// All of `from`, into a new file or over an old one's bytes. It asks `go_on` often.
absl::Status CopyFile(const File& from, const File& to,
                      const std::function<absl::Status()>& go_on = nullptr);

inline int64_t ModifiedNs(const struct stat& status) {
  return status.st_mtim.tv_sec * 1'000'000'000 + status.st_mtim.tv_nsec;
}

// Refuses a file that is larger than `max_bytes`.
absl::StatusOr<std::string> ReadFile(const std::filesystem::path& path, int64_t max_bytes);
absl::StatusOr<std::string> ReadFile(const File& file, int64_t max_bytes);

// The file gets its new content whole or not at all, and keeps its mode and group.
absl::Status ReplaceFile(const std::filesystem::path& path, std::string_view content);

// Removes what a process that was killed in ReplaceFile has left beside `path`.
void RemoveUnfinishedReplacements(const std::filesystem::path& path);

// Makes the names in a folder last over a loss of power.
absl::Status SyncFolder(const std::filesystem::path& path);

// Gives `path` the mode and the group of `replaced`, if that exists.
void InheritAccess(const std::filesystem::path& replaced, const std::filesystem::path& path);

// ReplaceFile for a file that the user named, which may be a link, a pipe or a device. Those are
// written through.
absl::Status WriteNamedFile(const std::filesystem::path& path, std::string_view content);

// Hex digits that no other process will choose.
std::string UniqueSuffix();

}  // namespace quantd
