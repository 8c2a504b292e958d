// A bucket in memory, for tests.
#pragma once

#include <functional>
#include <map>
#include <string>

#include "base/mutex.h"
#include "client/checkpoint/storage/store.h"

namespace quantd {

class MemoryStore final : public Store {
 public:
  std::string AddressOf(std::string_view key) const override;
  absl::StatusOr<Listing> List(const std::string& start) const override;
  absl::StatusOr<ObjectInfo> Head(const std::string& key) const override;
  absl::Status Read(const std::string& key, const std::string& etag, int64_t offset, int64_t bytes,
                    void* to) const override;
  absl::StatusOr<std::string> Get(const std::string& key) const override;
  absl::StatusOr<bool> Put(const std::string& key, std::string_view content, Condition condition,
                           const Tags& tags) const override;
  absl::Status Delete(const std::string& key, const std::string& etag) const override;
  absl::StatusOr<Upload> Stage(const std::string& key, const File& file, const Tags& tags,
                               const std::function<absl::Status()>& go_on) const override;
  absl::StatusOr<bool> IsStaged(const std::string& key, const Upload& upload) const override;
  absl::StatusOr<bool> Complete(const std::string& key, const Upload& upload,
                                Condition condition) const override;
  absl::Status Abort(const std::string& key, const std::string& id) const override;
  absl::StatusOr<std::vector<std::pair<std::string, std::string>>> ListUploads(
      const std::string& start) const override;

 private:
  struct Object {
    std::string key, content;
    ObjectInfo info;
  };

  static Object NewObject(const std::string& key, std::string_view content, const Tags& tags);
  absl::StatusOr<const Object*> Find(const std::string& key) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  mutable Mutex mutex_;
  // By key, and by id.
  mutable std::map<std::string, Object> objects_ ABSL_GUARDED_BY(mutex_);
  mutable std::map<std::string, Object> uploads_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace quantd
