#include "client/checkpoint/output/workspace.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>

#include "base/hash.h"
#include "base/status_macros.h"

namespace quantd {
namespace {

namespace fs = std::filesystem;

// False only if another process holds the lock. Some file systems have none.
bool Lock(const fs::path& path, int operation, File& file) {
  file = File::Open(path, O_RDWR | O_CREAT).value_or(File());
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

}  // namespace

fs::path Workspace::Prefix(const fs::path& home, const fs::path& target) {
  return home / (".quantd-" + Digest(target.filename().native()).substr(0, 12));
}

absl::StatusOr<Workspace> Workspace::Open(const fs::path& prefix, std::string_view job,
                                          bool shared) {
  const absl::Status busy = absl::AbortedError("another quantctl is writing it");
  Workspace self;
  self.prefix_ = prefix;
  self.folder_ = self.job_ = absl::StrCat(prefix.native(), "-", job);
  self.shared_ = shared;
  for (const fs::path& other : self.Others(shared)) {
    if (File lock; !Lock(other / "lock", LOCK_EX | LOCK_NB, lock)) return busy;
  }
  for (const char* name : {"output", "receipts", "started", "turns"})
    fs::create_directories(self.folder_ / name);
  if (!Lock(self.folder_ / "lock", (shared ? LOCK_SH : LOCK_EX) | LOCK_NB, self.lock_)) return busy;
  return self;
}

std::vector<fs::path> Workspace::Others(bool of_other_jobs) const {
  std::vector<fs::path> folders = Entries(prefix_.parent_path(), prefix_.filename().native() + "-");
  std::erase_if(folders, [&](const fs::path& other) {
    return other == folder_ || (of_other_jobs && other.native().starts_with(job_));
  });
  return folders;
}

int64_t Workspace::UsedBytes() const {
  std::vector<fs::path> files = Entries(output());
  std::ranges::copy(Entries(folder_ / "started"), std::back_inserter(files));
  // Those of release 0.1.0 are most likely this job's.
  for (const Receipt& leftover : Leftovers()) {
    if (leftover.fingerprint.empty()) files.push_back(leftover.file);
  }
  int64_t bytes = 0;
  for (const fs::path& path : files) {
    if (struct stat status{}; stat(path.c_str(), &status) == 0) bytes += status.st_blocks * 512;
  }
  return bytes;
}

bool Workspace::HasFinishedFiles() const { return !Entries(folder_ / "receipts").empty(); }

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
                               std::string_view fingerprint,
                               const std::vector<StepResult>& results) const {
  QD_RETURN_IF_ERROR(Commit(file, name));
  return Receipt{output() / name, std::string(fingerprint), results}.Write(
      ReceiptPath(folder_, name));
}

std::optional<std::vector<StepResult>> Workspace::Finished(const std::string& name,
                                                           std::string_view fingerprint) const {
  std::optional<Receipt> receipt = Receipt::Read(ReceiptPath(folder_, name), output() / name);
  if (!receipt || receipt->fingerprint != fingerprint) return std::nullopt;
  return std::move(receipt->results);
}

std::vector<Receipt> Workspace::Leftovers(bool of_other_jobs) const {
  std::vector<Receipt> leftovers;
  for (const fs::path& other : Others(of_other_jobs)) {
    for (const fs::path& path : Entries(other / "receipts")) {
      if (std::optional<Receipt> receipt = Receipt::Read(path, other / "output" / path.stem()))
        leftovers.push_back(*std::move(receipt));
    }
  }
  return leftovers;
}

absl::Status Workspace::Adopt(const Receipt& leftover, const std::string& name,
                              std::string_view fingerprint) const {
  const fs::path started = StartFile(name);
  // With a link, the other job loses nothing if this one is the slip.
  if (link(leftover.file.c_str(), started.c_str()) != 0 &&
      std::rename(leftover.file.c_str(), started.c_str()) != 0)
    return ErrnoStatus(errno, leftover.file);
  QD_ASSIGN_OR_RETURN(const File file, File::OpenToRead(started));
  return Commit(file, name, fingerprint, leftover.results);
}

void Workspace::RemoveOthers() const {
  std::error_code ignored;
  for (const fs::path& other : Others(shared_)) fs::remove_all(other, ignored);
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
  return std::ranges::any_of(
      Others(false), [&](const fs::path& other) { return other.native().starts_with(job_ + "-"); });
}

void Workspace::Remove() {
  // NFS keeps an open file that is removed, and with it the folder.
  lock_ = File();
  std::error_code ignored;
  fs::remove_all(folder_, ignored);
}

}  // namespace quantd
