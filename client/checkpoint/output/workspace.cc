#include "client/checkpoint/output/workspace.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>

#include "base/hash.h"
#include "base/status_macros.h"
#include "base/version.h"
#include "client/checkpoint/model/safetensors.h"

namespace quantd {
namespace {

namespace fs = std::filesystem;

constexpr int kReceiptVersion = 3;

absl::Status Busy() { return absl::AbortedError("another quantctl is writing it"); }

// False only if another process holds the lock. Some file systems have none.
bool Lock(const fs::path& path, int operation, File& file) {
  file = File::Open(path, O_RDWR | O_CREAT | O_NOFOLLOW).value_or(File());
  return flock(file.descriptor(), operation) == 0 || errno != EWOULDBLOCK;
}

// What `folder` holds under names that start with `prefix`.
std::vector<fs::path> Entries(const fs::path& folder, std::string_view prefix = "") {
  std::vector<fs::path> paths;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; entry != end; entry.increment(error)) {
    if (entry->path().filename().native().starts_with(prefix)) paths.push_back(entry->path());
  }
  return paths;
}

fs::path ReceiptPath(const fs::path& folder, const std::string& name) {
  return folder / "receipts" / (name + ".json");
}

// quantd makes none, and one would lead its writes elsewhere.
bool HasLink(const fs::path& folder) {
  std::error_code error;
  if (fs::is_symlink(folder, error)) return true;
  for (fs::recursive_directory_iterator entry(folder, error), end; entry != end;
       entry.increment(error)) {
    // What --overwrite has set aside may have some.
    if (entry.depth() == 0 && entry->path().filename().native().starts_with("old-")) {
      entry.disable_recursion_pending();
    } else if (std::error_code ignored; entry->is_symlink(ignored)) {
      return true;
    }
  }
  return false;
}

std::optional<Receipt> FinishedIn(const fs::path& folder, const std::string& name,
                                  std::string_view fingerprint) {
  const Json json =
      ParseJsonObject(ReadFile(ReceiptPath(folder, name), kMaxHeaderBytes).value_or(""))
          .value_or(Json());
  if (Member(json, "version") != kReceiptVersion || Member(json, "fingerprint") != fingerprint ||
      Member(json, "file") != StampOf(folder / "output" / name))
    return std::nullopt;
  Receipt receipt{std::string(fingerprint), {}, Text(Member(json, "digest"))};
  receipt.results = Member(json, "steps");
  return receipt;
}

int64_t UsedBytesIn(const fs::path& folder) {
  int64_t bytes = 0;
  for (const char* inner : {"output", "started"}) {
    for (const fs::path& path : Entries(folder / inner)) {
      if (struct stat status{}; stat(path.c_str(), &status) == 0) bytes += status.st_blocks * 512;
    }
  }
  return bytes;
}

// Returns whether it had finished files that no other workspace has adopted.
bool RemoveWorkspace(const fs::path& folder) {
  std::error_code ignored;
  const bool lost = std::ranges::any_of(Entries(folder / "receipts"), [&](const fs::path& receipt) {
    return fs::hard_link_count(folder / "output" / receipt.stem(), ignored) == 1;
  });
  fs::remove_all(folder, ignored);
  return lost;
}

}  // namespace

std::string StampOf(const fs::path& path) {
  struct stat status{};
  return stat(path.c_str(), &status) == 0 ? absl::StrCat(status.st_size, "@", ModifiedNs(status))
                                          : "";
}

std::vector<fs::path> Workspace::FoldersOf(std::string_view job) const {
  std::vector<fs::path> folders = Others(false);
  std::erase_if(folders, [&](const fs::path& one) {
    return !one.native().ends_with(absl::StrCat("-", job));
  });
  return folders;
}

bool Workspace::HoldsReplaced(std::string_view job) const {
  return std::ranges::any_of(FoldersOf(job),
                             [](const fs::path& one) { return !Entries(one, "old-").empty(); });
}

void Workspace::RemoveIdle(std::string_view job) const {
  for (const fs::path& folder : FoldersOf(job)) {
    // NFS keeps an open file that is removed, and with it the folder.
    if (File lock; !Lock(folder / "lock", LOCK_EX | LOCK_NB, lock)) continue;
    RemoveWorkspace(folder);
  }
}

absl::Status Workspace::CheckIdle() const {
  for (const fs::path& other : Others(false)) {
    if (File lock; !Lock(other / "lock", LOCK_EX | LOCK_NB, lock)) return Busy();
  }
  return absl::OkStatus();
}

absl::Status Workspace::Open(std::string_view job, bool shared, mode_t mode) {
  const fs::path folder = job_ = absl::StrCat(prefix_.native(), "-", kVersion, "-", job);
  shared_ = shared;
  for (const fs::path& one : Entries(prefix_.parent_path(), prefix_.filename().native() + "-")) {
    if (HasLink(one))
      return Invalid(one.native(), " is or holds a link, which no job made; remove it");
  }
  for (const fs::path& other : Others(shared)) {
    if (File lock; other != folder && !Lock(other / "lock", LOCK_EX | LOCK_NB, lock)) return Busy();
  }
  std::error_code error;
  fs::create_directories(folder.parent_path(), error);
  if (error) return ErrnoStatus(error.value(), folder.parent_path());
  for (const char* name : {"", "output", "receipts", "started", "turns"}) {
    if (mkdir((folder / name).c_str(), *name == '\0' ? mode : 0777) != 0 && errno != EEXIST)
      return ErrnoStatus(errno, folder);
  }
  if (!Lock(folder / "lock", (shared ? LOCK_SH : LOCK_EX) | LOCK_NB, lock_)) return Busy();
  folder_ = folder;
  return absl::OkStatus();
}

std::vector<fs::path> Workspace::Others(bool of_other_jobs) const {
  std::vector<fs::path> folders = Entries(prefix_.parent_path(), prefix_.filename().native() + "-");
  std::erase_if(folders, [&](const fs::path& other) {
    std::error_code ignored;
    return other == folder_ || fs::is_symlink(other, ignored) ||
           (of_other_jobs && other.native().starts_with(job_));
  });
  return folders;
}

int64_t Workspace::UsedBytes() const { return UsedBytesIn(folder_); }

int64_t Workspace::UsedBytesOfAnyJob() const {
  int64_t bytes = 0;
  for (const fs::path& other : Others(false)) bytes += UsedBytesIn(other);
  return bytes;
}

bool Workspace::HasFinishedFiles() const { return !Entries(folder_ / "receipts").empty(); }

bool Workspace::HasRival() const {
  return std::ranges::any_of(
      Others(true), [](const fs::path& other) { return !Entries(other / "receipts").empty(); });
}

fs::path Workspace::StartFile(const std::string& name) const {
  const std::string prefix = Digest(name);
  std::error_code ignored;
  for (const fs::path& earlier : Entries(folder_ / "started", prefix)) fs::remove(earlier, ignored);
  return folder_ / "started" / absl::StrCat(prefix, ".", UniqueSuffix());
}

absl::Status Workspace::Commit(const File& file, const std::string& name) const {
  QD_RETURN_IF_ERROR(file.Sync());
  // One level at a time, so that an output that has been published is not made again.
  fs::path folder = output();
  std::error_code ignored;
  for (const fs::path& part : fs::path(name).parent_path())
    fs::create_directory(folder /= part, ignored);
  const fs::path path = output() / name;
  if (std::rename(file.path().c_str(), path.c_str()) == 0) return absl::OkStatus();
  if (errno != ENOENT) return ErrnoStatus(errno, path);
  return absl::AbortedError(absl::StrCat("another process removed the unfinished ", name));
}

absl::Status Workspace::Commit(const File& file, const std::string& name,
                               const Receipt& receipt) const {
  QD_RETURN_IF_ERROR(Commit(file, name));
  const Json json = {{"version", kReceiptVersion},
                     {"fingerprint", receipt.fingerprint},
                     {"file", StampOf(output() / name)},
                     {"digest", receipt.digest},
                     {"steps", receipt.results}};
  return ReplaceFile(ReceiptPath(folder_, name), json.dump());
}

std::optional<Receipt> Workspace::Finished(const std::string& name,
                                           std::string_view fingerprint) const {
  return FinishedIn(folder_, name, fingerprint);
}

void Workspace::Adopt(const std::string& name, std::string_view fingerprint) const {
  for (const fs::path& other : Others(false)) {
    const std::optional<Receipt> receipt = FinishedIn(other, name, fingerprint);
    if (!receipt || Finished(name, fingerprint)) continue;
    const fs::path theirs = other / "output" / name, started = StartFile(name);
    // With a link, the other job loses nothing if this one is the slip.
    if (link(theirs.c_str(), started.c_str()) != 0 &&
        std::rename(theirs.c_str(), started.c_str()) != 0)
      continue;
    const absl::StatusOr<File> file = File::OpenToRead(started);
    if (file.ok()) Commit(*file, name, *receipt).IgnoreError();
  }
}

void Workspace::RemoveOutputsBut(const std::function<bool(const std::string&)>& wanted) const {
  std::error_code error, ignored;
  for (fs::recursive_directory_iterator entry(output(), error), end; entry != end;
       entry.increment(error)) {
    if (!entry->is_directory(ignored) && !wanted(entry->path().lexically_relative(output())))
      fs::remove(entry->path(), ignored);
  }
}

bool Workspace::RemoveOthers() const {
  bool lost = false;
  for (const fs::path& other : Others(false)) {
    // Another part of this job may be at work in one.
    const bool own = other.native().starts_with(job_);
    if (!own || !shared_) lost |= RemoveWorkspace(other) && !own;
  }
  return lost;
}

bool Workspace::RemoveOtherReleases() const {
  const std::string ours = absl::StrCat(prefix_.native(), "-", kVersion, "-");
  bool lost = false;
  for (const fs::path& other : Others(false)) {
    if (!other.native().starts_with(ours)) lost |= RemoveWorkspace(other);
  }
  return lost;
}

File Workspace::TakeTurn(const std::string& name) const {
  File file;
  Lock(folder_ / "turns" / name, LOCK_EX, file);
  return file;
}

absl::Status Workspace::Claim() {
  const fs::path own = absl::StrCat(job_, "-", UniqueSuffix());
  if (std::rename(folder_.c_str(), own.c_str()) != 0) return ErrnoStatus(errno, folder_);
  folder_ = own;
  return absl::OkStatus();
}

bool Workspace::ClaimedByAnother() const {
  return std::ranges::any_of(Others(false), [&](const fs::path& other) {
    return other.native().starts_with(job_ + "-") && !Entries(other / "receipts").empty();
  });
}

void Workspace::Remove() {
  // NFS keeps an open file that is removed, and with it the folder.
  lock_ = File();
  std::error_code ignored;
  if (!folder_.empty()) fs::remove_all(folder_, ignored);
}

}  // namespace quantd
