// A store whose writes can be held up or lost, each in its turn.
#pragma once

#include <atomic>

#include "base/status_macros.h"
#include "client/checkpoint/storage/store.h"

namespace quantd {

class HeldStore final : public Store {
 public:
  // `before` runs ahead of each write, with its number from zero. A failure is the write's.
  HeldStore(std::shared_ptr<const Store> store, std::function<absl::Status(int)> before)
      : store_(std::move(store)), before_(std::move(before)) {}

  std::string AddressOf(std::string_view key) const override { return store_->AddressOf(key); }
  absl::StatusOr<Listing> List(const std::string& start) const override {
    return store_->List(start);
  }
  absl::StatusOr<ObjectInfo> Head(const std::string& key) const override {
    return store_->Head(key);
  }
  absl::Status Read(const std::string& key, const std::string& etag, int64_t offset, int64_t bytes,
                    void* to) const override {
    return store_->Read(key, etag, offset, bytes, to);
  }
  absl::StatusOr<std::string> Get(const std::string& key) const override {
    return store_->Get(key);
  }
  absl::StatusOr<bool> IsStaged(const std::string& key, const Upload& upload) const override {
    return store_->IsStaged(key, upload);
  }
  absl::StatusOr<std::vector<std::pair<std::string, std::string>>> ListUploads(
      const std::string& start) const override {
    return store_->ListUploads(start);
  }

  absl::StatusOr<bool> Put(const std::string& key, std::string_view content, Condition condition,
                           const Tags& tags) const override {
    QD_RETURN_IF_ERROR(before_(writes_++));
    return store_->Put(key, content, condition, tags);
  }
  absl::Status Delete(const std::string& key, const std::string& etag) const override {
    QD_RETURN_IF_ERROR(before_(writes_++));
    return store_->Delete(key, etag);
  }
  absl::StatusOr<Upload> Stage(const std::string& key, const File& file, const Tags& tags,
                               const std::function<absl::Status()>& go_on) const override {
    QD_RETURN_IF_ERROR(before_(writes_++));
    return store_->Stage(key, file, tags, go_on);
  }
  absl::StatusOr<bool> Complete(const std::string& key, const Upload& upload,
                                Condition condition) const override {
    QD_RETURN_IF_ERROR(before_(writes_++));
    return store_->Complete(key, upload, condition);
  }
  absl::Status Abort(const std::string& key, const std::string& id) const override {
    QD_RETURN_IF_ERROR(before_(writes_++));
    return store_->Abort(key, id);
  }

 private:
  const std::shared_ptr<const Store> store_;
  const std::function<absl::Status(int)> before_;
  mutable std::atomic<int> writes_ = 0;
};

}  // namespace quantd
