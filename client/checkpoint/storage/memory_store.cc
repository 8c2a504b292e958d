#include "client/checkpoint/storage/memory_store.h"

#include "base/hash.h"
#include "base/status_macros.h"

namespace quantd {

MemoryStore::Object MemoryStore::NewObject(const std::string& key, std::string_view content,
                                           const Tags& tags) {
  return {key, std::string(content), {std::ssize(content), Digest(content), tags}};
}

absl::StatusOr<const MemoryStore::Object*> MemoryStore::Find(const std::string& key) const {
  const auto found = objects_.find(key);
  if (found == objects_.end()) return absl::NotFoundError(AddressOf(key) + ": no such object");
  return &found->second;
}

std::string MemoryStore::AddressOf(std::string_view key) const {
  return absl::StrCat("s3://memory/", key);
}

absl::StatusOr<Listing> MemoryStore::List(const std::string& start) const {
  const MutexLock lock(mutex_);
  Listing listing;
  for (const auto& [key, object] : objects_) {
    if (key.starts_with(start)) listing[key] = {object.info.size, object.info.etag};
  }
  return listing;
}

absl::StatusOr<ObjectInfo> MemoryStore::Head(const std::string& key) const {
  const MutexLock lock(mutex_);
  QD_ASSIGN_OR_RETURN(const Object* object, Find(key));
  return object->info;
}

absl::Status MemoryStore::Read(const std::string& key, const std::string& etag, int64_t offset,
                               int64_t bytes, void* to) const {
  const MutexLock lock(mutex_);
  const absl::StatusOr<const Object*> object = Find(key);
  if (!object.ok() || (*object)->info.etag != etag)
    return absl::AbortedError(AddressOf(key) + " changed while it was read");
  (*object)->content.copy(static_cast<char*>(to), bytes, offset);
  return absl::OkStatus();
}

absl::StatusOr<std::string> MemoryStore::Get(const std::string& key) const {
  const MutexLock lock(mutex_);
  QD_ASSIGN_OR_RETURN(const Object* object, Find(key));
  return object->content;
}

absl::StatusOr<bool> MemoryStore::Put(const std::string& key, std::string_view content,
                                      Condition condition, const Tags& tags) const {
  const MutexLock lock(mutex_);
  if (condition == kIfAbsent && objects_.contains(key)) return false;
  objects_[key] = NewObject(key, content, tags);
  return true;
}

absl::Status MemoryStore::Delete(const std::string& key, const std::string& etag) const {
  const MutexLock lock(mutex_);
  if (const auto object = Find(key); object.ok() && (etag.empty() || (*object)->info.etag == etag))
    objects_.erase(key);
  return absl::OkStatus();
}

absl::StatusOr<Upload> MemoryStore::Stage(const std::string& key, const File& file,
                                          const Tags& tags,
                                          const std::function<absl::Status()>& go_on) const {
  QD_RETURN_IF_ERROR(go_on());
  QD_ASSIGN_OR_RETURN(const std::string content, ReadFile(file, INT64_MAX));
  Upload upload{UniqueSuffix()};
  const MutexLock lock(mutex_);
  uploads_[upload.id] = NewObject(key, content, tags);
  return upload;
}

absl::StatusOr<bool> MemoryStore::IsStaged(const std::string& /*key*/, const Upload& upload) const {
  const MutexLock lock(mutex_);
  return uploads_.contains(upload.id);
}

absl::StatusOr<bool> MemoryStore::Complete(const std::string& key, const Upload& upload,
                                           Condition condition) const {
  const MutexLock lock(mutex_);
  if (!uploads_.contains(upload.id) || (condition == kIfAbsent && objects_.contains(key)))
    return false;
  objects_[key] = std::move(uploads_.extract(upload.id).mapped());
  return true;
}

absl::Status MemoryStore::Abort(const std::string& /*key*/, const std::string& id) const {
  const MutexLock lock(mutex_);
  uploads_.erase(id);
  return absl::OkStatus();
}

absl::StatusOr<std::vector<std::pair<std::string, std::string>>> MemoryStore::ListUploads(
    const std::string& start) const {
  const MutexLock lock(mutex_);
  std::vector<std::pair<std::string, std::string>> found;
  for (const auto& [id, object] : uploads_) {
    if (object.key.starts_with(start)) found.emplace_back(object.key, id);
  }
  return found;
}

}  // namespace quantd
