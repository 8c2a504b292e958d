// Models on the Hugging Face Hub.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "client/checkpoint/storage/directory.h"

namespace quantd {

// Whether a source that is no local path is to be looked for on the Hub.
bool LooksLikeHubId(const std::string& source);

struct HubModel {
  std::string id;
  // Empty for the main branch.
  std::string revision;

  struct Snapshot {
    std::string commit;
    std::shared_ptr<const Directory> files;
  };
  // Its files where they are, to be read by ranges. A repository or a revision that is missing,
  // private or gated is kInvalidArgument, and a Hub that cannot be reached kUnavailable.
  absl::StatusOr<Snapshot> Open() const;

  // Refuses an `hf` command that is missing or too old.
  absl::Status CheckFetcher(const std::function<bool()>& stop) const;
  // Has `hf download` fetch all but the files that match `excluded`, and returns their folder in
  // Hugging Face's cache.
  absl::StatusOr<std::filesystem::path> Download(std::span<const std::string> excluded,
                                                 const std::function<bool()>& stop) const;
  // That folder, if it is there already.
  absl::StatusOr<std::filesystem::path> FindInCache(std::span<const std::string> excluded,
                                                    const std::function<bool()>& stop) const;
};

}  // namespace quantd
