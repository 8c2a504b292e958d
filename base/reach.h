// What a job on a daemon's host may read and write. The daemon checks a spec against it, and the
// job's own process checks each file as it opens it. Python's _model/confinement.py does the same
// for the worker.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "base/file.h"
#include "base/json.h"
#include "base/location.h"

namespace quantd {

// A refusal is kInvalidArgument, and says nothing of what lies beyond. Cheap to copy, and
// thread-safe.
class Reach {
 public:
  struct Rules {
    // Each is a folder's real path or an s3:// prefix, with ":ro" after it if it is only to be
    // read. Where they nest, the innermost counts, and of two that are the same, the read-only one.
    std::vector<std::string> places;
    // Files and folders that are out of reach even within a place.
    std::vector<std::string> secrets;
    // Where models from the Hub are fetched to. Empty if the Hub is out of reach.
    std::string hub_cache;
  };

  // Reaches everything, as a user's own job does.
  Reach() = default;
  static absl::StatusOr<Reach> Of(const Rules& rules);

  // Null unless it is limited.
  Json AsJson() const;
  // The result is always limited.
  static absl::StatusOr<Reach> FromJson(const Json& json);

  bool is_limited() const { return limits_ != nullptr; }

  // These take a path or an s3:// address. The first takes a Hugging Face id too.
  absl::Status CheckInput(std::string_view text) const;
  absl::Status CheckRead(std::string_view text) const;
  absl::Status CheckWrite(std::string_view text) const;
  // Whether the folder that holds `output` may be written.
  bool MayWriteBeside(const Location& output) const;
  // Refuses to run the code in a model's folder.
  absl::Status CheckOwnCode() const;

  // File::OpenToRead. It checks the file that it has found, so no rename can lead it outside.
  absl::StatusOr<File> OpenToRead(const std::filesystem::path& path) const;

  // For the files of a model that has come from the Hub, and no others.
  Reach WithHubCache() const;
  std::vector<std::filesystem::path> WritableFolders() const;

 private:
  struct Place {
    Location location;
    bool writable;
  };
  struct Limits {
    // The longest first.
    std::vector<Place> places;
    std::vector<Location> secrets;
    std::string hub_cache;
  };

  const Place* PlaceOf(const Location& location) const;
  absl::StatusOr<Location> Find(std::string_view text) const;
  absl::Status Check(const Location& location, std::string_view shown) const;

  std::shared_ptr<const Limits> limits_;
};

}  // namespace quantd
