#include "client/checkpoint/storage/remote_object.h"

#include <algorithm>
#include <cstring>
#include <list>

#include "absl/strings/strip.h"
#include "base/mutex.h"
#include "base/status_macros.h"

namespace quantd {
namespace {

constexpr int64_t kBlockBytes = 64 << 10, kRequestBytes = 8 << 20;
// Of a safetensors file. Reading its header must not bring any weights along.
constexpr int64_t kHeaderOffset = 8;

// A gap of less than a block costs less to read than to skip.
std::vector<Remote::Range> Merged(std::vector<Remote::Range> ranges) {
  std::ranges::sort(ranges, {}, &Remote::Range::begin);
  std::vector<Remote::Range> merged;
  for (const Remote::Range& range : ranges) {
    if (merged.empty() || range.begin > merged.back().end + kBlockBytes) merged.push_back(range);
    merged.back().end = std::max(merged.back().end, range.end);
  }
  return merged;
}

class RemoteObject final : public Remote {
 public:
  RemoteObject(std::shared_ptr<const ObjectReader> store, std::string key, ObjectInfo object)
      : store_(std::move(store)), key_(std::move(key)), object_(std::move(object)) {}

  int64_t size() const override { return object_.size; }
  std::string Identity() const override { return absl::StrCat(object_.etag, object_.size); }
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

  const std::shared_ptr<const ObjectReader> store_;
  const std::string key_;
  const ObjectInfo object_;
  mutable Mutex mutex_;
  mutable std::list<std::weak_ptr<const Copy>> copies_ ABSL_GUARDED_BY(mutex_);
  // The last that was read. A file's scalars lie together, and a plan reads each.
  mutable std::shared_ptr<const Block> block_ ABSL_GUARDED_BY(mutex_);
};

absl::Status RemoteObject::CheckUnchanged() const {
  const absl::StatusOr<ObjectInfo> now = store_->Head(key_);
  if (now.ok() ? now->etag == object_.etag : !absl::IsNotFound(now.status())) return now.status();
  return absl::AbortedError(store_->AddressOf(key_) + " changed while it was read");
}

std::shared_ptr<const RemoteObject::Copy> RemoteObject::CopyOf(Range range) const {
  const MutexLock lock(mutex_);
  std::erase_if(copies_, [](const auto& copy) { return copy.expired(); });
  for (const std::weak_ptr<const Copy>& weak : copies_) {
    std::shared_ptr<const Copy> copy = weak.lock();
    if (copy == nullptr) continue;
    const auto held = std::ranges::lower_bound(copy->ranges, range.end, {}, &Range::end);
    if (held != copy->ranges.end() && held->begin <= range.begin) return copy;
  }
  return nullptr;
}

absl::Status RemoteObject::ReadSmall(int64_t offset, int64_t bytes, void* to) const {
  std::shared_ptr<const Block> block;
  {
    const MutexLock lock(mutex_);
    block = block_;
  }
  if (block == nullptr || offset < block->offset ||
      offset + bytes > block->offset + std::ssize(block->bytes)) {
    const int64_t start = std::max<int64_t>(offset - kBlockBytes, 0);
    Block fresh{start, std::string(std::min(offset + kBlockBytes, object_.size) - start, '\0')};
    QD_RETURN_IF_ERROR(
        store_->Read(key_, object_.etag, start, std::ssize(fresh.bytes), fresh.bytes.data()));
    const MutexLock lock(mutex_);
    block = block_ = std::make_shared<Block>(std::move(fresh));
  }
  std::memcpy(to, &block->bytes[offset - block->offset], bytes);
  return absl::OkStatus();
}

absl::Status RemoteObject::Read(int64_t offset, int64_t bytes, void* to) const {
  if (bytes == 0) return absl::OkStatus();
  if (offset + bytes > object_.size)
    return Invalid(store_->AddressOf(key_), ": the object ends before byte ", offset + bytes);
  if (const auto copy = CopyOf({offset, offset + bytes})) return copy->file.Read(offset, bytes, to);
  return bytes < kBlockBytes && offset > kHeaderOffset
             ? ReadSmall(offset, bytes, to)
             : store_->Read(key_, object_.etag, offset, bytes, to);
}

absl::StatusOr<std::shared_ptr<void>> RemoteObject::Hold(
    std::vector<Range> ranges, const std::function<absl::Status()>& go_on) const {
  const auto copy = std::make_shared<Copy>();
  QD_ASSIGN_OR_RETURN(copy->file, File::CreateTemporary());
  copy->ranges = Merged(std::move(ranges));
  std::vector<Range> requests;
  for (const auto& [begin, end] : copy->ranges) {
    for (int64_t at = begin; at < end; at += kRequestBytes)
      requests.push_back({at, std::min(at + kRequestBytes, end)});
  }
  QD_RETURN_IF_ERROR(
      store_->pool().ForUntilError(std::ssize(requests), [&](int64_t i) -> absl::Status {
        QD_RETURN_IF_ERROR(go_on());
        const auto [begin, end] = requests[i];
        const auto bytes = std::make_unique_for_overwrite<char[]>(end - begin);
        QD_RETURN_IF_ERROR(store_->Read(key_, object_.etag, begin, end - begin, bytes.get()));
        return copy->file.Write(begin, end - begin, bytes.get());
      }));
  const MutexLock lock(mutex_);
  copies_.push_back(copy);
  return copy;
}

}  // namespace

absl::StatusOr<std::shared_ptr<const Directory>> OpenPrefix(
    const std::shared_ptr<const ObjectReader>& reader, const std::string& folder,
    const std::string& name) {
  const std::string start = folder.empty() ? "" : folder + "/";
  QD_ASSIGN_OR_RETURN(const Listing objects, reader->List(start + name));
  std::map<std::string, std::shared_ptr<const Remote>> files;
  for (const auto& [key, object] : objects) {
    const std::filesystem::path relative = key.substr(start.size());
    if (!name.empty() && relative.native() != name) continue;
    if (relative.is_absolute() || relative.lexically_normal().native() != relative.native() ||
        *relative.begin() == ".." || relative == ".")
      return Invalid(reader->AddressOf(key), " has a name that no file can have");
    files[relative] = std::make_shared<RemoteObject>(reader, key, object);
  }
  const std::string address(absl::StripSuffix(reader->AddressOf(start), "/"));
  if (files.empty())
    return Invalid(address, name.empty() ? "" : "/", name, ": there is no such object or prefix");
  return Directory::Of(address, std::move(files));
}

}  // namespace quantd
