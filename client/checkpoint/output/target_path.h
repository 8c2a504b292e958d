// The paths that a job may write to.
#pragma once

#include <filesystem>
#include <string_view>

#include "absl/status/status.h"
#include "client/checkpoint/model/model.h"

namespace quantd {

// Refuses a URL, which would otherwise be taken for a folder's name.
absl::Status CheckIsPath(std::string_view text);

// Whether a job could have written a file of this name.
bool IsOwnFile(std::string_view name);

// Whether an output of `source` has a file of this kind, which --overwrite may so delete.
bool IsReplaceable(const std::filesystem::path& name, const Model& source);

// Its functions throw as std::filesystem does.
struct TargetPath {
  TargetPath() = default;
  explicit TargetPath(const std::filesystem::path& path);

  // Refuses a path that is taken (an empty folder is not), or that holds the source.
  absl::Status Check(const Model& source, bool is_folder, bool overwrite) const;
  // The folder for the job's hidden files.
  std::filesystem::path Home() const { return in_place ? real : real.parent_path(); }

  // As the user named it, and with no links.
  std::filesystem::path shown, real;
  // A folder that cannot be replaced, as a mount point cannot. The output is built inside it.
  bool in_place = false;
};

// Refuses a path for a report that would harm the source or the output.
absl::Status CheckReportPath(const std::filesystem::path& report, const Model& source,
                             const std::filesystem::path& destination);

}  // namespace quantd
