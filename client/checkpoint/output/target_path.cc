#include "client/checkpoint/output/target_path.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>

#include "base/hash.h"
#include "base/status_macros.h"

namespace quantd {
namespace {

namespace fs = std::filesystem;

// A rename across mounts is refused before its source is looked for. A bind mount has its parent's
// device, so stat would not tell.
bool IsMountPoint(const fs::path& folder) {
  const std::string absent = ".quantd-" + UniqueSuffix();
  return std::rename((folder.parent_path() / absent).c_str(), (folder / absent).c_str()) != 0 &&
         errno == EXDEV;
}

fs::path NearestExisting(fs::path path) {
  for (std::error_code ignored; !fs::exists(path, ignored) && path.has_relative_path();)
    path = path.parent_path();
  return path;
}

std::vector<std::string> NamesOf(const Manifest& manifest) {
  std::vector<std::string> names;
  for (const auto* entries : {&manifest.weights, &manifest.others}) {
    for (const Manifest::Entry& entry : *entries) names.push_back(entry.name);
  }
  return names;
}

bool HasBareCard(const fs::path& folder, const std::string& name) {
  std::error_code error;
  const auto bytes = static_cast<int64_t>(fs::file_size(folder / name, error));
  return !error && IsBareCard(name, bytes, [&]() -> absl::StatusOr<std::string> {
    QD_ASSIGN_OR_RETURN(const File file, File::Open(folder / name, O_RDONLY));
    return ReadFile(file, bytes);
  });
}

void NarrowMode(const fs::path& replaced, const fs::path& path) {
  struct stat was{}, is{};
  if (stat(replaced.c_str(), &was) == 0 && stat(path.c_str(), &is) == 0)
    std::ignore = chmod(path.c_str(), is.st_mode & (was.st_mode | 0600) & 07777);
}

}  // namespace

TargetPath::TargetPath(Location destination, bool in_place) : destination_(std::move(destination)) {
  std::error_code ignored;
  in_place_ = fs::is_directory(real(), ignored) &&
              (in_place || IsMountPoint(real()) || access(real().parent_path().c_str(), W_OK) != 0);
}

fs::path TargetPath::Hidden(std::string_view ending) const {
  // A mount point has another name on each host.
  const std::string name = in_place_ ? "." : real().filename().native();
  return Home() / absl::StrCat(".quantd-", Digest(name).substr(0, 12), ending);
}

mode_t TargetPath::ModeForWorkspace() const {
  struct stat status{};
  if (stat(real().c_str(), &status) != 0) return 0777;
  return 0700 | ((status.st_mode & 0050) != 0 ? 0070 : 0) |
         ((status.st_mode & 0005) != 0 ? 0007 : 0);
}

// The first name in the folder that is not `expected`, where a subfolder's ends with a slash. A
// job's hidden files are no part of it, nor is what a fresh file system has.
std::optional<std::string> TargetPath::FindStranger(
    const std::function<bool(const std::string&)>& expected) const {
  for (auto entry = fs::recursive_directory_iterator(real()); entry != fs::end(entry); ++entry) {
    const std::string name = entry->path().lexically_relative(real());
    if (in_place_ && (name.starts_with(".quantd-") || name == "lost+found")) {
      entry.disable_recursion_pending();
    } else if (!expected(entry->is_directory() && !entry->is_symlink() ? name + "/" : name)) {
      return name;
    }
  }
  return std::nullopt;
}

absl::Status TargetPath::CheckExisting(const Manifest& manifest,
                                       const OutputOptions& options) const {
  const bool is_folder = options.is_folder;
  if (is_folder ? !fs::is_directory(real()) : !fs::is_regular_file(real()))
    return Invalid(shown(), " exists, and is not a ", is_folder ? "folder" : "file");
  if (!is_folder) return options.overwrite ? absl::OkStatus() : Occupied(destination_, options);
  if (!in_place_ && fs::equivalent(real(), "."))
    return Invalid(shown(), " is the current folder, which cannot be replaced; name a new one");
  if (!FindStranger([](const std::string& /*name*/) { return false; })) return absl::OkStatus();
  // A job that was cut off while it filled the folder may go on.
  if (!options.overwrite && !IsFilling()) return Occupied(destination_, options);
  if (manifest.others.empty()) return absl::OkStatus();
  // The whole folder goes, so it may hold only the kinds of file that the new one will.
  const std::optional<std::string> stranger = FindStranger([&](const std::string& name) {
    return name.ends_with('/') || manifest.Replaces(name) || HasBareCard(real(), name);
  });
  return stranger ? WouldDelete(destination_, *stranger) : absl::OkStatus();
}

absl::Status TargetPath::Check(const Manifest& manifest, const OutputOptions& options) const try {
  if (fs::exists(real())) QD_RETURN_IF_ERROR(CheckExisting(manifest, options));
  const fs::path above = NearestExisting(Home());
  if (!fs::is_directory(above)) return ErrnoStatus(ENOTDIR, shown());
  return access(above.c_str(), W_OK) == 0 ? absl::OkStatus() : ErrnoStatus(errno, shown());
} catch (const fs::filesystem_error& error) {
  return ErrnoStatus(error.code().value(), shown());
}

bool TargetPath::IsFilling() const {
  std::error_code ignored;
  return fs::exists(Hidden(".filling"), ignored);
}

absl::Status TargetPath::CheckRoom(int64_t bytes) const {
  std::error_code error;
  const fs::space_info space = fs::space(NearestExisting(Home()), error);
  if (error || space.capacity == 0 || std::cmp_greater_equal(space.available, bytes))
    return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrCat(shown(), ": the output needs ", bytes, " more bytes, and ", space.available,
                   " are free; any unfinished jobs' files are in ", Hidden("-*").native()));
}

absl::Status TargetPath::Receive(const fs::path& finished, const Manifest& manifest,
                                 const OutputOptions& options) const {
  QD_RETURN_IF_ERROR(SyncFolder(finished));
  if (options.is_folder) {
    for (const std::string& name : NamesOf(manifest)) NarrowMode(real() / name, finished / name);
    return in_place_ ? Fill(finished, manifest) : ReplaceFolder(finished, options.overwrite);
  }
  const fs::path file = finished / manifest.weights[0].name;
  InheritAccess(real(), file);
  // Unlike a rename, a link never replaces a file. Some file systems have none.
  if (options.overwrite || link(file.c_str(), real().c_str()) != 0) {
    if (!options.overwrite && errno == EEXIST) return Occupied(destination_, options);
    if (std::rename(file.c_str(), real().c_str()) != 0) return ErrnoStatus(errno, shown());
  }
  return SyncFolder(real().parent_path());
}

absl::Status TargetPath::ReplaceFolder(const fs::path& finished, bool overwrite) const {
  InheritAccess(real(), finished);
  const fs::path old = finished.parent_path() / ("old-" + UniqueSuffix());
  // rename replaces an empty folder, and refuses one with anything in it.
  const bool set_aside = overwrite && std::rename(real().c_str(), old.c_str()) == 0;
  if (std::rename(finished.c_str(), real().c_str()) == 0) return SyncFolder(real().parent_path());
  absl::Status status = ErrnoStatus(errno, shown());
  if (!set_aside || std::rename(old.c_str(), real().c_str()) == 0) return status;
  return absl::InternalError(
      absl::StrCat(status.message(), "; what was there is now in ", old.native()));
}

// No loader takes a folder that has no config, so that goes first and comes last.
absl::Status TargetPath::Fill(const fs::path& finished, const Manifest& manifest) const try {
  QD_RETURN_IF_ERROR(ReplaceFile(Hidden(".filling"), ""));
  fs::remove(real() / kConfigName);
  for (const fs::directory_entry& entry : fs::directory_iterator(real())) {
    const std::string name = entry.path().filename();
    if (IsOwnFile(name) || HasBareCard(real(), name)) fs::remove(entry);
  }
  for (const std::string& name : NamesOf(manifest)) {
    fs::create_directories((real() / name).parent_path());
    fs::remove(real() / name);
    // With a link, a rerun still finds the file finished.
    if (link((finished / name).c_str(), (real() / name).c_str()) != 0)
      fs::rename(finished / name, real() / name);
  }
  QD_RETURN_IF_ERROR(SyncFolder(real()));
  fs::remove(Hidden(".filling"));
  return absl::OkStatus();
} catch (const fs::filesystem_error& error) {
  return ErrnoStatus(error.code().value(), error.path1());
}

}  // namespace quantd
