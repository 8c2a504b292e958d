// Objects by key: what a job needs of a bucket.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "base/file.h"
#include "base/thread_pool.h"

namespace quantd {

// An object's own metadata.
using Tags = std::map<std::string, std::string>;

struct ObjectInfo {
  int64_t size = 0;
  std::string etag;
  // A listing does not have them.
  Tags tags;
};

// By key.
using Listing = std::map<std::string, ObjectInfo>;

// A missing object is kNotFound, one that has changed kAborted, and a refusal kInvalidArgument.
// Thread-safe.
class ObjectReader {
 public:
  virtual ~ObjectReader() = default;

  // For messages.
  virtual std::string AddressOf(std::string_view key) const = 0;
  // Every object whose key starts with `start`.
  virtual absl::StatusOr<Listing> List(const std::string& start) const = 0;
  virtual absl::StatusOr<ObjectInfo> Head(const std::string& key) const = 0;
  // Fails unless the object still has `etag`.
  virtual absl::Status Read(const std::string& key, const std::string& etag, int64_t offset,
                            int64_t bytes, void* to) const = 0;

  // For work on several objects or ranges at once.
  ThreadPool& pool() const { return pool_; }

 protected:
  static constexpr int kRequestsAtOnce = 16;

 private:
  mutable ThreadPool pool_{kRequestsAtOnce};
};

// An object's bytes, which the store holds and no reader sees until the upload is completed.
struct Upload {
  std::string id;
  // The ETag of each.
  std::vector<std::string> parts;
};

class Store : public ObjectReader {
 public:
  enum Condition : uint8_t { kAlways, kIfAbsent };

  // Of a small object.
  virtual absl::StatusOr<std::string> Get(const std::string& key) const = 0;
  // Returns false if the condition does not hold. That may be because an earlier try of this very
  // call succeeded, and its answer was lost.
  virtual absl::StatusOr<bool> Put(const std::string& key, std::string_view content,
                                   Condition condition, const Tags& tags = {}) const = 0;
  // With an `etag`, an object that has another is left. Neither that nor a missing one is a
  // failure.
  virtual absl::Status Delete(const std::string& key, const std::string& etag = "") const = 0;

  // Sends the file, and asks `go_on` as it does.
  virtual absl::StatusOr<Upload> Stage(const std::string& key, const File& file, const Tags& tags,
                                       const std::function<absl::Status()>& go_on) const = 0;
  // False once it has been completed or aborted.
  virtual absl::StatusOr<bool> IsStaged(const std::string& key, const Upload& upload) const = 0;
  // Makes the object appear, whole. Returns false if the condition does not hold, or the upload is
  // no longer staged.
  virtual absl::StatusOr<bool> Complete(const std::string& key, const Upload& upload,
                                        Condition condition) const = 0;
  // After this, nobody can complete it. One that is not staged is no failure.
  virtual absl::Status Abort(const std::string& key, const std::string& id) const = 0;
  // The key and the id of every upload whose key starts with `start`.
  virtual absl::StatusOr<std::vector<std::pair<std::string, std::string>>> ListUploads(
      const std::string& start) const = 0;
};

// Opens the bucket of this name.
using StoreOpener = std::function<absl::StatusOr<std::shared_ptr<const Store>>(const std::string&)>;

}  // namespace quantd
