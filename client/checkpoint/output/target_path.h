// A destination on disk: whether it may be replaced, and how that is done.
#pragma once

#include <filesystem>
#include <string_view>

#include "absl/status/status.h"
#include "client/checkpoint/output/output.h"

namespace quantd {

class TargetPath {
 public:
  TargetPath(Location destination, bool in_place);

  const Location& destination() const { return destination_; }
  const std::string& shown() const { return destination_.shown(); }
  const std::filesystem::path& real() const { return destination_.path(); }
  // A path for one of the job's hidden files.
  std::filesystem::path Hidden(std::string_view ending) const;
  // Lets in nobody whom the destination shuts out.
  mode_t ModeForWorkspace() const;

  // Refuses a path that is taken (an empty folder is not), or that cannot be written.
  absl::Status Check(const Manifest& manifest, const OutputOptions& options) const;
  absl::Status CheckRoom(int64_t bytes) const;
  // Whether some run has begun to fill the folder in place, and has not finished.
  bool IsFilling() const;

  // Moves the manifest's files there, from a folder that holds just those. They get no wider a mode
  // than what they replace had.
  absl::Status Receive(const std::filesystem::path& finished, const Manifest& manifest,
                       const OutputOptions& options) const;

 private:
  std::filesystem::path Home() const { return in_place_ ? real() : real().parent_path(); }
  std::optional<std::string> FindStranger(
      const std::function<bool(const std::string&)>& expected) const;
  absl::Status CheckExisting(const Manifest& manifest, const OutputOptions& options) const;
  absl::Status ReplaceFolder(const std::filesystem::path& finished, bool overwrite) const;
  absl::Status Fill(const std::filesystem::path& finished, const Manifest& manifest) const;

  const Location destination_;
  // A folder that cannot be replaced, as a mount point cannot. The output is built inside it.
  bool in_place_ = false;
};

}  // namespace quantd
