// S3 and the stores that speak its protocol, through the AWS SDK and its usual settings.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "base/file.h"
#include "base/thread_pool.h"

namespace Aws::S3 {
class S3Client;
}

namespace quantd {

inline bool IsBucketAddress(std::string_view text) { return text.starts_with("s3://"); }

// The objects under one prefix, by their names there. A missing one is kNotFound, one that has
// changed kAborted, and a refusal kInvalidArgument. Thread-safe.
class Store {
 public:
  struct Object {
    int64_t size = 0;
    std::string etag;
    // The job that Put was told of. A listing does not have it.
    std::string job;
  };

  // `address` is s3://BUCKET or s3://BUCKET/PREFIX.
  static absl::StatusOr<Store> Open(std::string_view address);

  // With no name, the prefix's own, which ends with a slash.
  std::string AddressOf(std::string_view name = "") const;
  // For an address that is one object's: the store that holds it, and its name there.
  std::pair<Store, std::string> Split() const;
  // For work on several objects or ranges at once.
  ThreadPool& pool() const { return *pool_; }

  // Of the names that start with `start`.
  absl::StatusOr<std::map<std::string, Object>> List(std::string_view start = "") const;
  absl::StatusOr<Object> Head(std::string_view name) const;
  // Of a small object.
  absl::StatusOr<std::string> Get(std::string_view name) const;
  absl::Status Read(std::string_view name, const std::string& etag, int64_t offset, int64_t bytes,
                    void* to) const;

  absl::Status Put(std::string_view name, std::string_view content,
                   const std::string& job = "") const;
  // Leaves an object that is there already.
  absl::Status PutIfAbsent(std::string_view name, std::string_view content) const;
  // In parts, between which it asks `go_on`. Returns the object's ETag.
  absl::StatusOr<std::string> Upload(std::string_view name, const File& file,
                                     const std::function<absl::Status()>& go_on) const;
  absl::Status Delete(std::string_view name) const;
  // A process that is killed leaves parts, which are charged for. This needs no permission to
  // succeed.
  void AbortUploads(const std::function<bool(std::string_view name)>& chosen) const;

 private:
  template <class Request>
  Request For(std::string_view name) const;
  absl::StatusOr<std::string> PutWhole(std::string_view name, std::string_view content,
                                       const std::string& job, bool if_absent) const;

  std::shared_ptr<Aws::S3::S3Client> client_;
  std::shared_ptr<ThreadPool> pool_;
  // The prefix is empty, or ends with a slash.
  std::string bucket_, prefix_;
};

}  // namespace quantd
