// The hidden folder beside a destination, in which a job's output is built and from which a rerun
// resumes. docs/checkpoints.md has its layout. Parts of a job on many hosts share it, and every
// step is a rename, so that none depends on the file system's locks.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "base/file.h"
#include "client/checkpoint/output/receipt.h"

namespace quantd {

// Thread-safe, but for Claim and Remove.
class Workspace {
 public:
  // What the names of `target`'s hidden files start with, if they are in the folder `home`.
  static std::filesystem::path Prefix(const std::filesystem::path& home,
                                      const std::filesystem::path& target);

  // Refuses while another job runs for the same target. With `shared`, other parts of this job may
  // use the folder at the same time.
  static absl::StatusOr<Workspace> Open(const std::filesystem::path& prefix, std::string_view job,
                                        bool shared);

  const std::filesystem::path& folder() const { return folder_; }
  // Becomes the destination.
  std::filesystem::path output() const { return folder_ / "output"; }
  // The room that earlier runs have taken already.
  int64_t UsedBytes() const;
  bool HasFinishedFiles() const;

  // A fresh path at which to write the file `name`. Earlier tries at it are removed.
  std::filesystem::path StartFile(const std::string& name) const;
  // Flushes `file` and moves it into the output, as `name`.
  absl::Status Commit(const File& file, const std::string& name) const;
  // The same, with a receipt that Finished reads.
  absl::Status Commit(const File& file, const std::string& name, std::string_view fingerprint,
                      const std::vector<StepResult>& results) const;
  // Nothing, unless the file is in the output as steps of this fingerprint left it.
  std::optional<std::vector<StepResult>> Finished(const std::string& name,
                                                  std::string_view fingerprint) const;

  // The finished files in every other folder for the same target. With `of_other_jobs`, less those
  // that a run of this job was about to publish.
  std::vector<Receipt> Leftovers(bool of_other_jobs = false) const;
  // Takes one of them into the output, as `name`.
  absl::Status Adopt(const Receipt& leftover, const std::string& name,
                     std::string_view fingerprint) const;
  void RemoveOthers() const;

  // Waits until no other process is at work on `name`, and holds that turn while the file is open.
  File TakeTurn(const std::string& name) const;
  // Renames the folder, so that no other process can change or publish it. Of those that share it,
  // one succeeds.
  absl::Status Claim();
  bool ClaimedByAnother() const;
  void Remove();

 private:
  // Another part may be publishing from one of this job's.
  std::vector<std::filesystem::path> Others(bool of_other_jobs) const;

  std::filesystem::path prefix_, folder_;
  // What the names of this job's folders start with.
  std::string job_;
  bool shared_ = false;
  File lock_;
};

}  // namespace quantd
