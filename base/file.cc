#include "base/file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <fstream>
#include <random>
#include <system_error>

#include "absl/strings/str_format.h"
#include "base/status_macros.h"

namespace quantd {
namespace {

absl::StatusOr<std::filesystem::path> TemporaryPath() {
  std::error_code error;
  std::filesystem::path folder = std::filesystem::temp_directory_path(error);
  if (!error) folder = std::filesystem::canonical(folder, error);
  if (error) return ErrnoStatus(error.value(), "TMPDIR");
  return folder / ("quantd-" + UniqueSuffix());
}

std::string LinkTo(const File& file) { return absl::StrCat("/proc/self/fd/", file.descriptor()); }

}  // namespace

absl::Status ErrnoStatus(int error, const std::filesystem::path& path) {
  const bool callers = error == ENOENT || error == EACCES || error == ENOTDIR || error == EISDIR ||
                       error == EEXIST || error == ELOOP || error == ENAMETOOLONG ||
                       error == EROFS || error == EPERM;
  return {callers ? absl::StatusCode::kInvalidArgument : absl::StatusCode::kInternal,
          absl::StrCat(path.native(), ": ", std::generic_category().message(error))};
}

File& File::operator=(File&& other) noexcept {
  std::swap(descriptor_, other.descriptor_);
  std::swap(path_, other.path_);
  std::swap(remote_, other.remote_);
  return *this;
}

File::~File() {
  if (descriptor_ >= 0) close(descriptor_);
}

absl::StatusOr<File> File::Open(const std::filesystem::path& path, int flags) {
  const int descriptor = open(path.c_str(), flags | O_CLOEXEC, 0666);
  if (descriptor < 0) return ErrnoStatus(errno, path);
  return File(descriptor, path);
}

absl::StatusOr<File> File::OpenToRead(const std::filesystem::path& path) {
  QD_ASSIGN_OR_RETURN(File file, Open(path, O_RDONLY | O_NONBLOCK));
  QD_ASSIGN_OR_RETURN(const struct stat status, file.Stat());
  if (!S_ISREG(status.st_mode)) return Invalid(path.native(), ": not a regular file");
  return file;
}

absl::StatusOr<File> File::Create(const std::filesystem::path& path, mode_t mode) {
  const int descriptor = open(path.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, mode);
  if (descriptor < 0) return ErrnoStatus(errno, path);
  return File(descriptor, path);
}

File File::OpenRemote(std::filesystem::path name, std::shared_ptr<const Remote> remote) {
  File file(-1, std::move(name));
  file.remote_ = std::move(remote);
  return file;
}

absl::StatusOr<File> File::CreateTemporary() {
  QD_ASSIGN_OR_RETURN(const std::filesystem::path path, TemporaryPath());
  QD_ASSIGN_OR_RETURN(File file, Create(path, 0600));
  unlink(file.path().c_str());
  return file;
}

absl::StatusOr<File> File::CreateInMemory(std::string_view content) {
  File file(memfd_create("quantd", MFD_CLOEXEC), "a file in memory");
  if (file.descriptor() < 0) return ErrnoStatus(errno, file.path());
  QD_RETURN_IF_ERROR(file.Write(0, std::ssize(content), content.data()));
  return file;
}

absl::StatusOr<std::filesystem::path> File::RealPath() const {
  std::error_code error;
  std::filesystem::path real = std::filesystem::read_symlink(LinkTo(*this), error);
  if (error) return ErrnoStatus(error.value(), path_);
  return real;
}

absl::StatusOr<File> File::Reopen(int flags, const std::filesystem::path& name) const {
  const int descriptor = open(LinkTo(*this).c_str(), flags | O_CLOEXEC);
  if (descriptor < 0) return ErrnoStatus(errno, name);
  return File(descriptor, name);
}

absl::StatusOr<int64_t> File::Size() const {
  if (remote_) return remote_->size();
  QD_ASSIGN_OR_RETURN(const struct stat status, Stat());
  return status.st_size;
}

absl::StatusOr<struct stat> File::Stat() const {
  struct stat status{};
  if (fstat(descriptor_, &status) != 0) return ErrnoStatus(errno, path_);
  return status;
}

absl::Status File::Read(int64_t offset, int64_t bytes, void* to) const {
  if (remote_) return remote_->Read(offset, bytes, to);
  for (int64_t done = 0; done < bytes;) {
    const ssize_t count =
        pread(descriptor_, static_cast<char*>(to) + done, bytes - done, offset + done);
    if (count == 0) return Invalid(path_.native(), ": the file ends before byte ", offset + bytes);
    if (count < 0 && errno != EINTR) return ErrnoStatus(errno, path_);
    if (count > 0) done += count;
  }
  return absl::OkStatus();
}

absl::Status File::Write(int64_t offset, int64_t bytes, const void* from) const {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t count =
        pwrite(descriptor_, static_cast<const char*>(from) + done, bytes - done, offset + done);
    if (count < 0 && errno != EINTR) return ErrnoStatus(errno, path_);
    if (count > 0) done += count;
  }
  return absl::OkStatus();
}

absl::Status File::Resize(int64_t bytes) const {
  return ftruncate(descriptor_, bytes) == 0 ? absl::OkStatus() : ErrnoStatus(errno, path_);
}

absl::Status File::Sync() const {
  // Some file systems cannot sync a folder, and say so with EINVAL.
  return fsync(descriptor_) == 0 || errno == EINVAL ? absl::OkStatus() : ErrnoStatus(errno, path_);
}

absl::Status File::Close() {
  return close(std::exchange(descriptor_, -1)) == 0 ? absl::OkStatus() : ErrnoStatus(errno, path_);
}

absl::StatusOr<std::unique_ptr<TemporaryFolder>> TemporaryFolder::Create() {
  QD_ASSIGN_OR_RETURN(const std::filesystem::path path, TemporaryPath());
  if (mkdir(path.c_str(), 0700) != 0) return ErrnoStatus(errno, path);
  return std::unique_ptr<TemporaryFolder>(new TemporaryFolder(path));
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

absl::Status CopyFile(const File& from, const File& to,
                      const std::function<absl::Status()>& go_on) {
  QD_ASSIGN_OR_RETURN(const int64_t size, from.Size());
  std::vector<char> buffer(std::min<int64_t>(size, 8 << 20));
  for (int64_t done = 0; done < size; done += std::ssize(buffer)) {
    const int64_t bytes = std::min(std::ssize(buffer), size - done);
    if (go_on) QD_RETURN_IF_ERROR(go_on());
    QD_RETURN_IF_ERROR(from.Read(done, bytes, buffer.data()));
    QD_RETURN_IF_ERROR(to.Write(done, bytes, buffer.data()));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> ReadFile(const std::filesystem::path& path, int64_t max_bytes) {
  QD_ASSIGN_OR_RETURN(const File file, File::OpenToRead(path));
  return ReadFile(file, max_bytes);
}

absl::StatusOr<std::string> ReadFile(const File& file, int64_t max_bytes) {
  QD_ASSIGN_OR_RETURN(const int64_t size, file.Size());
  if (size > max_bytes)
    return Invalid(file.path().native(), ": ", size, " bytes is over the limit of ", max_bytes);
  std::string content(size, '\0');
  QD_RETURN_IF_ERROR(file.Read(0, size, content.data()));
  return content;
}

void InheritAccess(const std::filesystem::path& replaced, const std::filesystem::path& path) {
  struct stat was{};
  if (stat(replaced.c_str(), &was) != 0) return;
  // Only a member of the group may give it.
  std::ignore = chown(path.c_str(), static_cast<uid_t>(-1), was.st_gid);
  std::ignore = chmod(path.c_str(), was.st_mode & 07777);
}

absl::Status ReplaceFile(const std::filesystem::path& path, std::string_view content) {
  const std::string temporary = absl::StrCat(path.native(), ".", UniqueSuffix(), ".tmp");
  const int descriptor = open(temporary.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (descriptor < 0) return ErrnoStatus(errno, path);
  const File file(descriptor, path);
  InheritAccess(path, temporary);
  absl::Status status = file.Write(0, std::ssize(content), content.data());
  status.Update(file.Sync());
  if (status.ok() && std::rename(temporary.c_str(), path.c_str()) != 0)
    status = ErrnoStatus(errno, path);
  if (!status.ok()) unlink(temporary.c_str());
  return status;
}

void RemoveUnfinishedReplacements(const std::filesystem::path& path) {
  const std::string start = path.filename().native() + ".";
  const size_t size = start.size() + UniqueSuffix().size() + 4;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(path.parent_path(), error), end; entry != end;
       entry.increment(error)) {
    const std::string name = entry->path().filename();
    if (name.size() == size && name.starts_with(start) && name.ends_with(".tmp"))
      unlink(entry->path().c_str());
  }
}

absl::Status SyncFolder(const std::filesystem::path& path) {
  QD_ASSIGN_OR_RETURN(const File folder, File::Open(path, O_RDONLY | O_DIRECTORY));
  return folder.Sync();
}

absl::Status WriteNamedFile(const std::filesystem::path& path, std::string_view content) {
  if (struct stat status{}; lstat(path.c_str(), &status) != 0 || S_ISREG(status.st_mode))
    return ReplaceFile(path, content);
  std::ofstream stream(path);
  return stream << content << std::flush ? absl::OkStatus() : ErrnoStatus(errno, path);
}

std::string UniqueSuffix() {
  std::random_device random;
  return absl::StrFormat("%08x%08x", random(), random());
}

}  // namespace quantd
