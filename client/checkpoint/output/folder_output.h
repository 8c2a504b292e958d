// Where a job's output goes. It appears only when it is complete.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "client/checkpoint/steps/plan.h"
#include "client/checkpoint/output/parts.h"
#include "client/checkpoint/output/target_path.h"
#include "client/checkpoint/output/workspace.h"

namespace quantd {

class Destination {
 public:
  struct Options {
    // Replaces a file or an earlier checkpoint.
    bool overwrite = false;
    std::optional<JobPart> part;
    // Runs with the same name share their finished files.
    std::string job;
  };

  // Refuses, before any work, what TargetPath::Check does, and a path that has no room.
  static absl::StatusOr<std::unique_ptr<Destination>> Prepare(const std::filesystem::path& path,
                                                              const Model& source, const Plan& plan,
                                                              const Options& options);

  // Those checks of the path alone, for a dry run.
  static absl::Status Check(const std::filesystem::path& path, const Model& source,
                            const Plan& plan, bool overwrite);

  // Whether a part of this same job has published the output. There may be no workspace then.
  bool PublishedByAPart() const;
  // The folder, if this is a part, and the parts of some job of release 0.1.0 published it.
  std::optional<std::filesystem::path> PublishedByOldParts() const;
  // Says whether that was this job. If not, it refuses as Prepare would have.
  absl::Status SettleOldParts(bool same_job);

  const Workspace& workspace() const { return workspace_; }
  JobPart part() const { return options_.part.value_or(JobPart{}); }

  // Other jobs' files stay until this one is published, or a part is told to overwrite them. Call
  // this once those that are of use have been adopted.
  void DiscardIfTold();
  // Whether another job's finished files were thrown away.
  bool discarded() const { return discarded_; }

  // Every safetensors file must be finished. For a folder it adds the side files, the index and,
  // last, the config. Returns whether it was this call that published the output.
  absl::StatusOr<bool> Publish(const Plan& plan, const Model& source);

  // After a failure. Returns whether finished files are kept, for a rerun or for the other parts.
  bool Abandon(bool rerun_may_help);

 private:
  Destination() = default;

  absl::Status Open(const Plan& plan);
  absl::Status CheckPath(const Model& source, const Plan& plan) const;
  void DiscardOthers();
  absl::Status Complete(const Plan& plan, const Model& source) const;
  absl::Status PublishClaimed(const Plan& plan, const Model& source);
  absl::Status Replace(bool is_folder) const;
  absl::Status Fill() const;
  std::filesystem::path Hidden(std::string_view ending) const;
  Json Mark(const std::filesystem::path& folder) const;
  Json ReadMark() const;

  TargetPath target_;
  Options options_;
  Workspace workspace_;
  absl::Status refusal_;
  bool discarded_ = false;
};

}  // namespace quantd
