// A folder that keeps the results of each sweep in a file of its own.
#pragma once

#include <filesystem>
#include <vector>

#include "absl/status/statusor.h"
#include "client/bench/results.h"

namespace quantd::bench {

class History {
 public:
  static constexpr size_t kSweepsRead = 30;

  // For the sweep that `runs` make up, of which there is at least one. Makes the folder if need be.
  static absl::StatusOr<History> Open(const std::filesystem::path& folder,
                                      const std::vector<Run>& runs);

  // Where that sweep goes. The same runs get the same name.
  const std::filesystem::path& path() const { return path_; }
  // Those of the last sweeps before it.
  const std::vector<std::filesystem::path>& earlier() const { return earlier_; }

  // Their results. The rows have no JSON, which would take most of the memory.
  absl::StatusOr<Results> Read() const;

 private:
  std::filesystem::path path_;
  std::vector<std::filesystem::path> earlier_;
};

}  // namespace quantd::bench
