// What an unfinished job has under `.quantd/` in its prefix: a claim that says whose the prefix is,
// and a receipt for each staged upload. docs/storage.md has the layout.
//
// A receipt is written before its job checks the claim, and a job that has taken the claim aborts
// the uploads of all other receipts before it publishes. So a job that has lost the claim cannot
// complete an upload afterwards, however long its request was held up.
#pragma once

#include <memory>
#include <optional>
#include <set>
#include <string>

#include "absl/status/statusor.h"
#include "base/json.h"
#include "client/checkpoint/output/manifest.h"
#include "client/checkpoint/storage/store.h"

namespace quantd {

// Thread-safe.
class StoreWorkspace {
 public:
  using Entry = Manifest::Entry;
  // Every object that a job writes has its entry's fingerprint as this tag.
  static constexpr char kFileTag[] = "quantd-file";

  // Under the prefix.
  static constexpr char kStatistics[] = ".quantd/statistics.safetensors";

  struct Claim {
    // Empty if another release of quantd made it.
    std::string job;
    // The prefix's files are such a release's unfinished ones, and need no --overwrite.
    bool scratch = false;
    // As it was read.
    std::string text;
  };

  struct Staged {
    Upload upload;
    int64_t bytes = 0;
    Json results;
  };

  // `prefix` is empty, or ends with a slash.
  StoreWorkspace(const Store& store, std::string prefix)
      : store_(store), prefix_(std::move(prefix)) {}

  // By their names in the prefix, all but the workspace's own.
  absl::StatusOr<Listing> ListVisible() const;

  absl::StatusOr<std::optional<Claim>> ReadClaim() const;
  // kIfAbsent leaves another's claim, which CheckClaim then finds.
  absl::Status WriteClaim(const Claim& claim, Store::Condition condition) const;
  absl::Status CheckClaim(const std::string& job) const;

  // Sends the file, and leaves a receipt unless another run has left one that holds.
  absl::Status Stage(const Entry& entry, const File& file, const Json& results,
                     const std::function<absl::Status()>& go_on) const;
  // Absent unless the receipt's upload is staged, or has been completed and is still there.
  absl::StatusOr<std::optional<Staged>> Finished(const Entry& entry) const;
  // Whether the entry's object is there, as a job wrote it. A negative size stands for any.
  absl::StatusOr<bool> Holds(const Entry& entry, int64_t bytes = -1) const;
  absl::StatusOr<bool> HasFinishedFiles(const Manifest& manifest) const;

  enum Whose : uint8_t { kOwn, kOthers, kAll };
  // Aborts uploads, and removes their receipts. Returns how many those were. kAll removes the
  // statistics too.
  absl::StatusOr<int64_t> RemoveReceipts(const Manifest& manifest, Whose whose) const;
  absl::Status RemoveClaim() const;

 private:
  std::string ReceiptKey(const Entry& entry) const;
  absl::StatusOr<Json> ReadJson(const std::string& key) const;

  const Store& store_;
  const std::string prefix_;
};

}  // namespace quantd
