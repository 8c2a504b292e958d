#include "client/checkpoint/output/folder_output.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstdio>
#include <thread>

#include "base/status_macros.h"
#include "client/checkpoint/dialects/dialect.h"
#include "client/checkpoint/output/output_file.h"

namespace quantd {
namespace {

namespace fs = std::filesystem;

constexpr int kMarkVersion = 2;
// How long a part waits for another that has begun to publish.
constexpr std::chrono::seconds kPublishing(30);

absl::Status SyncFolder(const fs::path& path) {
  QD_ASSIGN_OR_RETURN(const File folder, File::Open(path, O_RDONLY | O_DIRECTORY));
  return folder.Sync();
}

// Whether there are finished files that are known to be another job's.
bool HasRival(const Workspace& workspace) {
  return std::ranges::any_of(workspace.Leftovers(/*of_other_jobs=*/true),
                             [](const Receipt& other) { return !other.fingerprint.empty(); });
}

absl::Status CheckRoom(const fs::path& shown, const Workspace& workspace, const Plan& plan) {
  const int64_t needed = plan.OutputBytes() - workspace.UsedBytes();
  const fs::space_info space = fs::space(workspace.folder());
  if (space.capacity == 0 || std::cmp_greater_equal(space.available, needed))
    return absl::OkStatus();
  const std::vector<Receipt> leftovers = workspace.Leftovers();
  return absl::ResourceExhaustedError(absl::StrCat(
      shown.native(), ": the output needs ", needed, " bytes, and ", space.available, " are free",
      leftovers.empty() ? ""
                        : absl::StrCat("; another job's finished files are in ",
                                       leftovers[0].file.parent_path().parent_path().native())));
}

// Gives the copy ordinary permissions, where a cache's files may be read-only.
absl::Status AddCopy(const Workspace& workspace, const std::string& name, const Model& model) {
  QD_ASSIGN_OR_RETURN(const File source, model.open(model.path / name));
  QD_ASSIGN_OR_RETURN(const File copy, File::Create(workspace.StartFile(name)));
  QD_RETURN_IF_ERROR(CopyFile(source, copy));
  return workspace.Commit(copy, name);
}

absl::Status AddText(const Workspace& workspace, std::string_view name, std::string_view text) {
  QD_ASSIGN_OR_RETURN(const File file, File::Create(workspace.StartFile(std::string(name))));
  QD_RETURN_IF_ERROR(file.Write(0, std::ssize(text), text.data()));
  return workspace.Commit(file, std::string(name));
}

}  // namespace

absl::StatusOr<std::unique_ptr<Destination>> Destination::Prepare(const fs::path& path,
                                                                  const Model& source,
                                                                  const Plan& plan,
                                                                  const Options& options) try {
  std::unique_ptr<Destination> self(new Destination());
  self->options_ = options;
  self->target_ = TargetPath(path);
  self->refusal_ = self->CheckPath(source, plan);
  if (self->PublishedByAPart()) return self;
  if (!self->PublishedByOldParts()) QD_RETURN_IF_ERROR(self->refusal_);
  QD_RETURN_IF_ERROR(self->Open(plan));
  return self;
} catch (const fs::filesystem_error& error) {
  return ErrnoStatus(error.code().value(), path);
}

absl::Status Destination::Open(const Plan& plan) {
  const std::string& shown = target_.shown.native();
  QD_ASSIGN_OR_RETURN(workspace_, About(shown, Workspace::Open(Hidden(""), options_.job,
                                                               options_.part.has_value())));
  absl::Status status =
      PublishedByOldParts() ? absl::OkStatus() : CheckRoom(shown, workspace_, plan);
  // Parts that disagree would each wait for files that never come.
  if (options_.part && !options_.overwrite && !workspace_.HasFinishedFiles() &&
      HasRival(workspace_)) {
    workspace_.Remove();
    return Invalid(shown,
                   " has unfinished parts of a job with another source or other options; give "
                   "--overwrite to discard them");
  }
  if (!status.ok()) Abandon(true);
  return status;
}

absl::Status Destination::Check(const fs::path& path, const Model& source, const Plan& plan,
                                bool overwrite) try {
  return TargetPath(path).Check(source, plan.is_folder, overwrite);
} catch (const fs::filesystem_error& error) {
  return ErrnoStatus(error.code().value(), path);
}

// A job that was cut off while it filled the folder may go on.
absl::Status Destination::CheckPath(const Model& source, const Plan& plan) const try {
  return target_.Check(source, plan.is_folder,
                       options_.overwrite || fs::exists(Hidden(".filling")));
} catch (const fs::filesystem_error& error) {
  return ErrnoStatus(error.code().value(), target_.shown);
}

fs::path Destination::Hidden(std::string_view ending) const {
  // A mount point has another name on each host.
  return absl::StrCat(
      Workspace::Prefix(target_.Home(), target_.in_place ? "." : target_.real).native(), ending);
}

// Ties this job to one writing of a folder's weights, so that it is void once they change.
Json Destination::Mark(const fs::path& folder) const {
  Json files = Json::object();
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; entry != end; entry.increment(error)) {
    const std::string name = entry->path().filename();
    if (IsOwnFile(name)) files[name] = Stamp(entry->path());
  }
  return {{"version", kMarkVersion}, {"job", options_.job}, {"files", files}};
}

Json Destination::ReadMark() const {
  if (!options_.part) return {};
  return ParseJsonObject(ReadFile(Hidden(".done"), kMaxHeaderBytes).value_or("")).value_or(Json());
}

bool Destination::PublishedByAPart() const {
  const Json mark = ReadMark();
  return !mark.is_null() && mark == Mark(target_.real);
}

std::optional<fs::path> Destination::PublishedByOldParts() const {
  const Json mark = ReadMark();
  if (Member(mark, "version") != 1 || Member(mark, "files") != Mark(target_.real).at("files"))
    return std::nullopt;
  return target_.real;
}

absl::Status Destination::SettleOldParts(bool same_job) {
  return same_job ? ReplaceFile(Hidden(".done"), Dump(Mark(target_.real))) : refusal_;
}

void Destination::DiscardIfTold() {
  if (options_.part && options_.overwrite && HasRival(workspace_)) DiscardOthers();
}

void Destination::DiscardOthers() {
  // One that has been adopted has a second link.
  std::error_code ignored;
  for (const Receipt& other : workspace_.Leftovers(/*of_other_jobs=*/true))
    discarded_ |= fs::hard_link_count(other.file, ignored) == 1;
  workspace_.RemoveOthers();
}

absl::Status Destination::Complete(const Plan& plan, const Model& source) const {
  const OtherFiles others(plan, source);
  for (const std::string& name : others.copies)
    QD_RETURN_IF_ERROR(AddCopy(workspace_, name, source));
  for (const auto& [name, text] : others.texts) QD_RETURN_IF_ERROR(AddText(workspace_, name, text));
  return absl::OkStatus();
}

absl::Status Destination::Replace(bool is_folder) const {
  const fs::path& target = target_.real;
  const fs::path finished =
      is_folder ? workspace_.output() : workspace_.output() / OutputName(0, 1);
  if (struct stat was{}; stat(target.c_str(), &was) == 0) {
    // Only a member of the group may give it.
    std::ignore = chown(finished.c_str(), static_cast<uid_t>(-1), was.st_gid);
    std::ignore = chmod(finished.c_str(), was.st_mode & 07777);
  }
  const fs::path old = workspace_.folder() / "old";
  // rename replaces a file or an empty folder, and refuses a folder with anything in it.
  const bool set_aside =
      is_folder && options_.overwrite && std::rename(target.c_str(), old.c_str()) == 0;
  if (std::rename(finished.c_str(), target.c_str()) == 0) return SyncFolder(target.parent_path());
  absl::Status status = ErrnoStatus(errno, target);
  if (!set_aside || std::rename(old.c_str(), target.c_str()) == 0) return status;
  return absl::InternalError(
      absl::StrCat(status.message(), "; what was there is now in ", old.native()));
}

// No loader takes a folder that has no config, so that goes first and comes last.
absl::Status Destination::Fill() const try {
  const fs::path &target = target_.real, output = workspace_.output();
  QD_RETURN_IF_ERROR(ReplaceFile(Hidden(".filling"), ""));
  fs::remove(target / kConfigName);
  for (const fs::directory_entry& entry : fs::directory_iterator(target)) {
    if (IsOwnFile(entry.path().filename().native())) fs::remove(entry);
  }
  std::vector<fs::path> names;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(output)) {
    if (!entry.is_directory()) names.push_back(entry.path().lexically_relative(output));
  }
  std::ranges::stable_partition(names, [](const fs::path& name) { return name != kConfigName; });
  for (const fs::path& name : names) {
    fs::create_directories((target / name).parent_path());
    fs::remove(target / name);
    // With a link, a rerun still finds the file finished.
    if (link((output / name).c_str(), (target / name).c_str()) != 0)
      fs::rename(output / name, target / name);
  }
  QD_RETURN_IF_ERROR(SyncFolder(target));
  fs::remove(Hidden(".filling"));
  return absl::OkStatus();
} catch (const fs::filesystem_error& error) {
  return ErrnoStatus(error.code().value(), error.path1());
}

absl::Status Destination::PublishClaimed(const Plan& plan, const Model& source) {
  // A late part may have made the folder anew, and empty, since the files were seen.
  for (size_t i = 0, count = plan.Files().size(); i < count; ++i) {
    if (Stamp(workspace_.output() / OutputName(i, count)).empty())
      return absl::AbortedError("a finished file was changed or removed before the job ended");
  }
  if (plan.is_folder) QD_RETURN_IF_ERROR(Complete(plan, source));
  QD_RETURN_IF_ERROR(SyncFolder(workspace_.output()));
  // Files may have been put there since the job began.
  QD_RETURN_IF_ERROR(CheckPath(source, plan));
  if (options_.part)
    QD_RETURN_IF_ERROR(ReplaceFile(Hidden(".done"), Dump(Mark(workspace_.output()))));
  return target_.in_place ? Fill() : Replace(plan.is_folder);
}

absl::StatusOr<bool> Destination::Publish(const Plan& plan, const Model& source) {
  File turn = workspace_.TakeTurn("output");
  const bool first = !PublishedByAPart();
  if (first) {
    if (options_.part) QD_RETURN_IF_ERROR(workspace_.Claim());
    QD_RETURN_IF_ERROR(PublishClaimed(plan, source));
    DiscardOthers();
  }
  turn = File();
  workspace_.Remove();
  return first;
}

bool Destination::Abandon(bool rerun_may_help) {
  const auto deadline = std::chrono::steady_clock::now() + kPublishing;
  while (options_.part && !workspace_.HasFinishedFiles() && workspace_.ClaimedByAnother() &&
         !PublishedByAPart() && std::chrono::steady_clock::now() < deadline)
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  const bool finished = workspace_.HasFinishedFiles();
  const bool in_use = options_.part && !PublishedByOldParts();
  if (!PublishedByAPart() && (in_use || (rerun_may_help && finished))) return finished;
  workspace_.Remove();
  return false;
}

}  // namespace quantd
