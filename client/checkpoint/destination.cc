#include "client/checkpoint/destination.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>

#include "base/status_macros.h"
#include "client/checkpoint/dialect.h"

namespace quantd {
namespace {

namespace fs = std::filesystem;

bool Within(const fs::path& inner, const fs::path& outer) {
  return std::ranges::mismatch(outer, inner).in1 == outer.end();
}

// The whole folder goes, so it may hold only the kinds of file that the new one will.
absl::Status CheckReplaceable(const fs::path& shown, const fs::path& target, const Model& source) {
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(target)) {
    const fs::path name = entry.path().lexically_relative(target);
    const bool weights = name.extension() == ".safetensors" && name.native().starts_with("model") &&
                         !name.has_parent_path();
    if (entry.is_directory() || weights || name == kIndexName || name == kConfigName ||
        name == kModelOptConfigName || std::ranges::binary_search(source.side_files, name))
      continue;
    return Invalid(shown.native(), " holds ", name.native(),
                   ", which --overwrite would delete; move that, or remove the folder yourself");
  }
  return absl::OkStatus();
}

absl::Status CheckTarget(const fs::path& shown, const fs::path& target, const Model& source,
                         bool is_folder, bool overwrite) {
  if (Within(fs::canonical(source.path), target) ||
      std::ranges::any_of(source.shards,
                          [&](const auto& shard) { return Within(shard->file.path(), target); })) {
    return Invalid(shown.native(), ": the output would replace the source");
  }
  if (!fs::exists(target)) return absl::OkStatus();
  if (is_folder ? !fs::is_directory(target) : !fs::is_regular_file(target))
    return Invalid(shown.native(), " exists, and is not a ", is_folder ? "folder" : "file");
  if (is_folder && fs::equivalent(target, "."))
    return Invalid(shown.native(),
                   " is the current folder, which cannot be replaced; name a new one");
  if (is_folder && fs::is_empty(target)) return absl::OkStatus();
  if (!overwrite) return Invalid(shown.native(), " exists; give --overwrite to replace it");
  return is_folder ? CheckReplaceable(shown, target, source) : absl::OkStatus();
}

absl::Status SyncFolder(const fs::path& path) {
  QD_ASSIGN_OR_RETURN(const File folder, File::Open(path, O_RDONLY | O_DIRECTORY));
  return folder.Sync();
}

}  // namespace

absl::StatusOr<std::unique_ptr<Destination>> Destination::Prepare(const fs::path& path,
                                                                  const Model& source,
                                                                  const Plan& plan,
                                                                  bool overwrite) try {
  fs::path target = fs::weakly_canonical(fs::absolute(path));
  if (!target.has_filename()) target = target.parent_path();
  QD_RETURN_IF_ERROR(CheckTarget(path, target, source, plan.is_folder, overwrite));
  fs::create_directories(target.parent_path());
  const fs::space_info space = fs::space(target.parent_path());
  if (space.capacity > 0 && std::cmp_less(space.available, plan.OutputBytes())) {
    return absl::ResourceExhaustedError(absl::StrCat(path.native(), ": the output needs ",
                                                     plan.OutputBytes(), " bytes, and ",
                                                     space.available, " are free"));
  }
  std::unique_ptr<Destination> destination(new Destination());
  destination->target_ = target;
  destination->is_folder_ = plan.is_folder;
  destination->overwrite_ = overwrite;
  destination->hidden_ = target.parent_path() / (".quantd-partial-" + UniqueSuffix());
  destination->folder_ = destination->hidden_ / "new";
  fs::create_directories(destination->folder_);
  return destination;
} catch (const fs::filesystem_error& error) {
  return ErrnoStatus(error.code().value(), path);
}

absl::Status CheckReportPath(const fs::path& report, const Model& source,
                             const fs::path& destination) {
  // The last name is not resolved: a link there would be replaced, not followed.
  const fs::path path =
      fs::weakly_canonical(fs::absolute(report).parent_path()) / report.filename();
  if (fs::exists(path) &&
      (Within(path, fs::canonical(source.path)) || fs::equivalent(path, source.path)))
    return Invalid("--report ", report.native(), " would replace a file of the source");
  if (Within(path, fs::weakly_canonical(fs::absolute(destination / "x")).parent_path()))
    return Invalid("--report ", report.native(), " must be outside the output");
  return fs::is_directory(path.parent_path()) ? absl::OkStatus() : ErrnoStatus(ENOENT, report);
}

Destination::~Destination() {
  std::error_code ignored;
  fs::remove_all(hidden_, ignored);
}

absl::Status Destination::Publish() {
  QD_RETURN_IF_ERROR(SyncFolder(folder_));
  const fs::path finished = is_folder_ ? folder_ : folder_ / kLoneFile;
  const fs::path old = hidden_ / "old";
  // rename replaces a file or an empty folder, and refuses a folder with anything in it.
  const bool set_aside = is_folder_ && overwrite_ && std::rename(target_.c_str(), old.c_str()) == 0;
  if (!is_folder_ && !overwrite_ && access(target_.c_str(), F_OK) == 0)
    return ErrnoStatus(EEXIST, target_);
  if (std::rename(finished.c_str(), target_.c_str()) == 0) return SyncFolder(target_.parent_path());
  const absl::Status status = ErrnoStatus(errno, target_);
  if (!set_aside || std::rename(old.c_str(), target_.c_str()) == 0) return status;
  hidden_.clear();
  return absl::InternalError(
      absl::StrCat(status.message(), "; what was there is now in ", old.native()));
}

}  // namespace quantd
