// An output that is one object, and what it shares with one that is a prefix.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "client/checkpoint/output/output.h"

namespace quantd {

// Files are made on local disk, and then sent.
class OutputInStore : public Output {
 public:
  OutputInStore(std::shared_ptr<const Store> store, Location destination, OutputOptions options);

  // Some are fetched and cast while others are sent. Local disk holds no more.
  int FilesAtOnce(int /*to_fill*/) const override { return 4; }
  absl::StatusOr<std::shared_ptr<const File>> Start(const Entry& entry) const override;

 protected:
  // Refuses a key under an object's, which some stores would lose by making a folder of it.
  absl::Status CheckAbove() const;
  // A process that is killed leaves uploads, which are charged for. `chosen` gets what follows
  // `start` in a key. This needs no permission to succeed.
  void AbortUploads(const std::string& start,
                    const std::function<bool(const std::string&)>& chosen) const;

  const std::shared_ptr<const Store> store_;
  const Location destination_;
  const OutputOptions options_;
  const std::string key_;
};

// One object appears whole by itself, so it needs no workspace, and a rerun starts afresh.
class ObjectOutput final : public OutputInStore {
 public:
  using OutputInStore::OutputInStore;

  absl::Status Check(const Manifest& outline) const override;
  absl::StatusOr<bool> IsPublished(const Manifest& /*manifest*/) const override { return false; }
  absl::Status Begin(const Manifest& manifest) override { return Check(manifest); }
  absl::StatusOr<std::optional<Json>> Finished(const Entry& /*entry*/) const override {
    return results_;
  }
  absl::Status Commit(const Entry& entry, const File& file, const Json& results,
                      const std::function<absl::Status()>& go_on) override;
  absl::StatusOr<bool> Publish(const std::function<absl::Status()>& go_on) override;
  bool Abandon(bool rerun_may_help) override;
  void Discard(const Manifest& /*manifest*/) override {}
  absl::StatusOr<bool> HasPublished(const Manifest& manifest, const Json& stamps) const override;
  bool Clear(const Manifest& manifest) override;

 private:
  // These are set once the file is staged.
  std::optional<Json> results_;
  Upload upload_;
  ObjectInfo expected_;
};

}  // namespace quantd
