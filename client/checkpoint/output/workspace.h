// The hidden folder beside a destination, in which a job's output is built and from which a rerun
// resumes. docs/storage.md has its layout. Parts of a job on many hosts share it, and every step is
// a rename, so that none depends on the file system's locks.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "base/file.h"
#include "base/json.h"

namespace quantd {

// What a workspace records of a finished file.
struct Receipt {
  std::string fingerprint;
  Json results;
  // Of its content. It may be empty.
  std::string digest;
};

// A file's size and time, which tell whether it has been changed or replaced. Empty if it is not
// there.
std::string StampOf(const std::filesystem::path& path);

// Thread-safe, but for Open, Claim and Remove.
class Workspace {
 public:
  // `prefix` is what the paths of all the workspaces for one destination start with.
  explicit Workspace(std::filesystem::path prefix) : prefix_(std::move(prefix)) {}

  // The room that earlier runs have taken already. This one needs no Open.
  int64_t UsedBytesOfAnyJob() const;

  // Refuses while any job runs for the destination. This one needs no Open either.
  absl::Status CheckIdle() const;

  // Nor do these three, which are for any release's workspace for `job`.
  std::vector<std::filesystem::path> FoldersOf(std::string_view job) const;
  // Whether it holds a destination that was set aside.
  bool HoldsReplaced(std::string_view job) const;
  // Unless a run is at work there.
  void RemoveIdle(std::string_view job) const;

  // Refuses while another job runs for the same destination. With `shared`, other parts of this job
  // may use the folder at the same time.
  absl::Status Open(std::string_view job, bool shared, mode_t mode);

  const std::filesystem::path& folder() const { return folder_; }
  // Becomes the destination.
  std::filesystem::path output() const { return folder_ / "output"; }
  int64_t UsedBytes() const;
  bool HasFinishedFiles() const;
  // Whether another job has any.
  bool HasRival() const;

  // A fresh path at which to write the file `name`. Earlier tries at it are removed.
  std::filesystem::path StartFile(const std::string& name) const;
  // Flushes `file` and moves it into the output, as `name`.
  absl::Status Commit(const File& file, const std::string& name) const;
  absl::Status Commit(const File& file, const std::string& name, const Receipt& receipt) const;
  // Nothing, unless the file is in the output as steps of this fingerprint left it.
  std::optional<Receipt> Finished(const std::string& name, std::string_view fingerprint) const;
  // Takes such a file from another workspace, if it lacks one and can.
  void Adopt(const std::string& name, std::string_view fingerprint) const;
  // An earlier run may have copied side files that the source no longer has.
  void RemoveOutputsBut(const std::function<bool(const std::string&)>& wanted) const;

  // These return whether finished files were lost.
  bool RemoveOthers() const;
  bool RemoveOtherReleases() const;

  // Waits until no other process is at work on `name`, and holds that turn while the file is open.
  File TakeTurn(const std::string& name) const;
  // Renames the folder, so that no other process can change or publish it. Of those that share it,
  // one succeeds.
  absl::Status Claim();
  // Whether another process has done so, and has not yet cleared up.
  bool ClaimedByAnother() const;
  void Remove();

 private:
  // The other workspaces for this destination. With `of_other_jobs`, less those from which a part
  // of this job may be publishing.
  std::vector<std::filesystem::path> Others(bool of_other_jobs) const;

  const std::filesystem::path prefix_;
  std::filesystem::path folder_;
  // What the paths of this job's folders start with.
  std::string job_;
  bool shared_ = false;
  File lock_;
};

}  // namespace quantd
