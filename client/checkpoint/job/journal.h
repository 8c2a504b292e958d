// What each run of a job notes for the next, where the job is started again until it has ended.
//
// An output's own workspace says which files are finished. But it goes as the output is published,
// so a run that is killed just then would leave the next to find its destination taken. And a job
// that is given up must be cleared away with no plan, since planning may be what fails.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "client/checkpoint/job/context.h"
#include "client/checkpoint/job/report.h"
#include "client/checkpoint/output/runner.h"

namespace quantd {

// Each note is on disk before the step that it speaks of.
class Journal {
 public:
  // With an empty path, it notes nothing.
  static absl::StatusOr<Journal> Open(const std::filesystem::path& path);

  absl::Status WillKeepStatistics(const std::string& destination);

  // For writing `output`, which must outlive the result. `report` gives what the job will say once
  // it has published, and `report_file` is its --report.
  std::optional<Milestones> Follow(Output& output, const std::string& destination, bool is_folder,
                                   const std::function<Report(const Written&)>& report,
                                   const std::string& report_file = "");

  // If an earlier run has published, does what that left undone, and gives its report.
  absl::StatusOr<std::optional<Report>> Recover(const JobContext& job) const;
  // Removes what the runs have left at the destination, or warns that it cannot.
  absl::Status Clear(const JobContext& job) const;

 private:
  // The job took up work that was there before it, such as a part's.
  bool IsInherited() const { return Member(notes_, "inherited") == true; }
  absl::Status Note(const Json& more);
  absl::StatusOr<std::unique_ptr<Output>> OpenOutput(const JobContext& job) const;

  std::filesystem::path path_;
  Json notes_ = Json::object();
};

}  // namespace quantd
