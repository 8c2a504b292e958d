// Where a job's output goes. It is built under a hidden name beside its own, and appears only when
// it is complete.
#pragma once

#include <filesystem>
#include <memory>

#include "absl/status/statusor.h"
#include "client/checkpoint/plan.h"

namespace quantd {

class Destination {
 public:
  // Refuses, before any work, a path that is taken (an empty folder is not), that holds the
  // source, or that has no room. `overwrite` replaces a file or an earlier checkpoint.
  static absl::StatusOr<std::unique_ptr<Destination>> Prepare(const std::filesystem::path& path,
                                                              const Model& source, const Plan& plan,
                                                              bool overwrite);
  Destination(const Destination&) = delete;
  Destination& operator=(const Destination&) = delete;
  // Removes whatever was not published.
  ~Destination();

  // The real path of the folder to write in.
  const std::filesystem::path& folder() const { return folder_; }
  // The name, in that folder, of an output that is one file.
  static constexpr std::string_view kLoneFile = "model.safetensors";

  absl::Status Publish();

 private:
  Destination() = default;

  std::filesystem::path target_, hidden_, folder_;
  bool is_folder_ = false, overwrite_ = false;
};

// Refuses a path for a report that would harm the source or the output.
absl::Status CheckReportPath(const std::filesystem::path& report, const Model& source,
                             const std::filesystem::path& destination);

}  // namespace quantd
