// Places that a user names, and the one rule for whether a command's outputs would harm its inputs.
#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace quantd {

// A path or an s3:// address, which need not exist. Every spelling of one place has the same
// `bucket` and `path`, and only those are used to reach it.
class Location {
 public:
  static absl::StatusOr<Location> Parse(std::string_view text);
  // Refuses an s3:// address too.
  static absl::StatusOr<Location> ParsePath(std::string_view text);

  // As the user wrote it.
  const std::string& shown() const { return shown_; }
  // Empty for a path.
  const std::string& bucket() const { return bucket_; }
  // On disk it is absolute, with no link. In a bucket it is a key. Neither has a ".", a "..", a
  // doubled slash or a last one.
  const std::filesystem::path& path() const { return path_; }

  // Whether it is `outer` or under it, by any name: a hard link and a bind mount count.
  bool IsWithin(const Location& outer) const;
  // Whether replacing `outer` would remove it, or a link by which it was reached.
  bool DependsOn(const Location& outer) const;

 private:
  std::string shown_, bucket_;
  std::filesystem::path path_;
  std::vector<std::filesystem::path> links_;
};

// Something that a command reads or writes.
struct NamedLocation {
  // For messages, as "the source" or "--report".
  std::string role;
  std::string text;
  // Whether a new output may lie under it.
  bool is_folder = false;
};

// Refuses an output that is an input, holds one or lies under a file that is one, and outputs that
// overlap each other. Entries with no text are passed over.
absl::Status CheckApart(std::span<const NamedLocation> inputs,
                        std::span<const NamedLocation> outputs);

}  // namespace quantd
