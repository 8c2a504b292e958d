// Writes a plan's files, several at a time, and publishes the output when they are all there.
#pragma once

#include <atomic>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "client/checkpoint/output/folder_output.h"
#include "client/checkpoint/output/pipeline.h"

namespace quantd {

struct Outcome {
  // For each step. Absent if its file is another part's, and not finished yet.
  std::vector<std::optional<StepResult>> results;
  // Files that this run wrote, and those of its own that an earlier run had finished.
  int64_t written_files = 0, resumed_files = 0;
  // Whether the destination is there now, and whether this run put it there.
  bool complete = false, published = false;
  // Whether the daemons opened the files themselves.
  bool shared_input = false, shared_output = false;
};

class Runner {
 public:
  // Finds which of its part's files are still to write.
  Runner(const Plan& plan, const Model& source, Destination& destination);

  // The bytes that `progress` will be told of.
  int64_t WorkLeft() const;
  absl::StatusOr<Outcome> Run(const Client& client, const Client::Progress& progress);

 private:
  // Takes the file's results from its receipt, if it has one.
  bool Collect(size_t file);
  void AdoptLeftovers();
  absl::StatusOr<bool> Holds(const std::filesystem::path& path, size_t file,
                             const Pipeline& pipeline) const;
  absl::StatusOr<bool> AdoptOldFile(size_t file, const Pipeline& pipeline);
  absl::StatusOr<bool> WasPublishedByOldParts(const Pipeline& pipeline);
  absl::Status WriteFile(size_t file, const Pipeline& pipeline, const Client& client);

  const Plan& plan_;
  const Model& source_;
  Destination& destination_;
  const std::vector<std::string> fingerprints_;
  const std::vector<std::span<const Step>> files_;
  // Largest first.
  std::vector<size_t> waiting_;
  // Finished files that release 0.1.0 left.
  std::vector<Receipt> old_files_;
  std::atomic<int64_t> adopted_ = 0;
  Outcome outcome_;
};

}  // namespace quantd
