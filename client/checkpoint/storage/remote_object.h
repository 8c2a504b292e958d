// An object in a store, read by ranges.
#pragma once

#include <list>
#include <memory>
#include <string>

#include "base/mutex.h"
#include "client/checkpoint/storage/s3_store.h"

namespace quantd {

class RemoteObject : public Remote {
 public:
  RemoteObject(Store store, std::string name, Store::Object object)
      : store_(std::move(store)), name_(std::move(name)), object_(std::move(object)) {}

  std::string Identity() const override;
  absl::Status Read(int64_t offset, int64_t bytes, void* to) const override;
  absl::Status CheckUnchanged() const override;
  absl::StatusOr<std::shared_ptr<void>> Hold(
      std::vector<Range> ranges, const std::function<absl::Status()>& go_on) const override;

 private:
  // Ranges of the object, at their own offsets in a sparse file.
  struct Copy {
    File file;
    std::vector<Range> ranges;
  };
  struct Block {
    int64_t offset;
    std::string bytes;
  };

  std::shared_ptr<const Copy> CopyOf(Range range) const;
  absl::Status ReadSmall(int64_t offset, int64_t bytes, void* to) const;

  const Store store_;
  const std::string name_;
  const Store::Object object_;
  mutable Mutex mutex_;
  mutable std::list<std::weak_ptr<const Copy>> copies_ ABSL_GUARDED_BY(mutex_);
  // The last that was read. A file's scalars lie together, and a plan reads each.
  mutable std::shared_ptr<const Block> block_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace quantd
