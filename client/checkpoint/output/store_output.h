// Writes a plan's files to a bucket. A store cannot rename, so they go to their own names, and the
// index and the config come last. What a rerun or another part needs is in the bucket too.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "client/checkpoint/storage/s3_store.h"
#include "client/checkpoint/output/runner.h"

namespace quantd {

class BucketJob {
 public:
  // Refuses a prefix that holds anything but this job's work, and writes nothing.
  static absl::StatusOr<BucketJob> Prepare(std::string_view address, const Model& source,
                                           bool is_folder, const Destination::Options& options);

  // Whether this is a part, and its job's output is there already.
  bool published() const { return published_; }

  // Takes the prefix, and finds which of its part's files are still to write. Returns the bytes
  // that `progress` will be told of.
  absl::StatusOr<int64_t> Start(const Plan& plan);
  absl::StatusOr<Outcome> Run(const Client& client, const Client::Progress& progress);

 private:
  using Objects = std::map<std::string, Store::Object>;

  BucketJob(Store store, const Model& source, Destination::Options options)
      : store_(std::move(store)), source_(&source), options_(std::move(options)) {}

  absl::Status CheckPrefix();
  // The job that has the prefix. Empty if none has.
  absl::StatusOr<std::string> Owner() const;
  absl::Status CheckOwner() const;
  absl::StatusOr<bool> IsPublished() const;
  absl::Status Claim();
  // Takes the results of every finished file, and says which they are.
  absl::StatusOr<std::vector<char>> Collect();
  absl::Status WriteFile(size_t file, const Pipeline& pipeline, const Client::Progress& progress);
  absl::Status WriteAll(const Client& client, const Client::Progress& progress);
  absl::Status Finish(const Client::Progress& progress);
  absl::Status Publish(const Client::Progress& progress);
  absl::Status RemoveState() const;
  void Keep(size_t file, const std::vector<StepResult>& results);

  Store store_;
  const Model* source_;
  Destination::Options options_;
  // The name of the output, if that is one file and no folder.
  std::string lone_;
  bool published_ = false;

  const Plan* plan_ = nullptr;
  std::vector<std::string> fingerprints_;
  std::vector<std::span<const Step>> files_;
  std::vector<size_t> waiting_;
  Outcome outcome_;
};

}  // namespace quantd
