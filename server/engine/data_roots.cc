#include "server/engine/data_roots.h"

#include <fcntl.h>

#include <algorithm>
#include <cerrno>

#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/status_macros.h"

namespace quantd {
namespace {

absl::Status Denied(const std::string& path, std::string_view why) {
  return absl::PermissionDeniedError(absl::StrCat(path, ": ", why));
}

absl::StatusOr<File> OpenAt(const File& folder, const std::string& name, int flags,
                            const std::string& path) {
  if (name == "..") return Denied(path, "a file buffer's path may not hold \"..\"");
  const int descriptor = openat(folder.descriptor(), name.c_str(), flags | O_NOFOLLOW | O_CLOEXEC);
  if (descriptor < 0) return ErrnoStatus(errno, path);
  return File(descriptor, path);
}

// Looks before it opens, since opening a device or a pipe can itself have effects.
absl::StatusOr<File> OpenChecked(const File& folder, const std::string& name, int flags,
                                 mode_t kind, const std::string& path) {
  struct stat before{};
  if (fstatat(folder.descriptor(), name.c_str(), &before, AT_SYMLINK_NOFOLLOW) != 0)
    return ErrnoStatus(errno, path);
  if (S_ISLNK(before.st_mode))
    return Denied(path, "a file buffer's path may not hold a symbolic link");
  if ((before.st_mode & S_IFMT) != kind) return Denied(path, "not a regular file");
  QD_ASSIGN_OR_RETURN(File file, OpenAt(folder, name, flags, path));
  QD_ASSIGN_OR_RETURN(const struct stat after, file.Stat());
  if ((after.st_mode & S_IFMT) != kind) return Denied(path, "not a regular file");
  return file;
}

}  // namespace

absl::StatusOr<DataRoots> DataRoots::Open(const std::vector<std::string>& specs,
                                          const std::vector<std::string>& secrets) {
  DataRoots roots;
  for (const std::string& secret : secrets) {
    std::error_code error;
    const std::filesystem::path path = std::filesystem::weakly_canonical(secret, error);
    if (!error) roots.secrets_.push_back(path / "");
  }
  for (std::string_view spec : specs) {
    const bool writable = !absl::ConsumeSuffix(&spec, ":ro");
    std::error_code error;
    const std::filesystem::path path = std::filesystem::canonical(spec, error);
    if (error) return About("--data-root", ErrnoStatus(error.value(), spec));
    QD_ASSIGN_OR_RETURN(File folder, About("--data-root", File::Open(path, O_PATH | O_DIRECTORY)));
    roots.roots_.push_back({std::move(folder), path / "", writable});
  }
  std::ranges::stable_sort(roots.roots_, std::greater(), [](const Root& root) {
    return std::pair(root.prefix.size(), !root.writable);
  });
  return roots;
}

std::vector<std::string> DataRoots::Specs() const {
  std::vector<std::string> specs;
  specs.reserve(roots_.size());
  for (const Root& root : roots_)
    specs.push_back(root.folder.path().native() + (root.writable ? "" : ":ro"));
  return specs;
}

absl::StatusOr<File> DataRoots::OpenFile(const std::string& path, bool write) const {
  const auto root =
      std::ranges::find_if(roots_, [&](const Root& r) { return path.starts_with(r.prefix); });
  if (root == roots_.end() || path.find('\0') != std::string::npos)
    return Denied(path, "not beneath a --data-root");
  if (std::ranges::any_of(secrets_, [whole = path + "/"](const std::string& secret) {
        return whole.starts_with(secret);
      }))
    return Denied(path, "it is the daemon's own");
  if (write && !root->writable) return Denied(path, "its --data-root is read-only");
  const std::vector<std::string> names = absl::StrSplit(path.substr(root->prefix.size()), '/');
  File folder;
  const File* parent = &root->folder;
  for (size_t i = 0; i + 1 < names.size(); ++i) {
    // "a/./b" would reach a read-only root without matching its prefix.
    if (names[i] == ".") return Denied(path, "a file buffer's path may not hold \".\"");
    QD_ASSIGN_OR_RETURN(folder,
                        OpenChecked(*parent, names[i], O_PATH | O_DIRECTORY, S_IFDIR, path));
    parent = &folder;
  }
  return OpenChecked(*parent, names.back(), (write ? O_WRONLY : O_RDONLY) | O_NONBLOCK | O_NOCTTY,
                     S_IFREG, path);
}

absl::StatusOr<File> DataRoots::OpenFile(const std::string& path, bool write,
                                         std::optional<int64_t> modified_ns) const {
  QD_ASSIGN_OR_RETURN(File file, OpenFile(path, write));
  if (!modified_ns) return file;
  QD_ASSIGN_OR_RETURN(const struct stat status, file.Stat());
  if (*modified_ns == ModifiedNs(status)) return file;
  return absl::FailedPreconditionError(
      absl::StrCat(path, ": it has changed, or is not the file that the client sees"));
}

}  // namespace quantd
