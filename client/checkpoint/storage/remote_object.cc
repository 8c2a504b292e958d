#include "client/checkpoint/storage/remote_object.h"

#include <algorithm>
#include <cstring>

#include "base/status_macros.h"

namespace quantd {
namespace {

constexpr int64_t kBlockBytes = 64 << 10, kRequestBytes = 8 << 20;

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

}  // namespace

std::string RemoteObject::Identity() const { return absl::StrCat(object_.etag, object_.size); }

absl::Status RemoteObject::CheckUnchanged() const {
  const absl::StatusOr<Store::Object> now = store_.Head(name_);
  if (now.ok() ? now->etag == object_.etag : !absl::IsNotFound(now.status())) return now.status();
  return absl::AbortedError(store_.AddressOf(name_) + " changed while it was read");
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
        store_.Read(name_, object_.etag, start, std::ssize(fresh.bytes), fresh.bytes.data()));
    const MutexLock lock(mutex_);
    block = block_ = std::make_shared<Block>(std::move(fresh));
  }
  std::memcpy(to, &block->bytes[offset - block->offset], bytes);
  return absl::OkStatus();
}

absl::Status RemoteObject::Read(int64_t offset, int64_t bytes, void* to) const {
  if (bytes == 0) return absl::OkStatus();
  if (offset + bytes > object_.size)
    return Invalid(store_.AddressOf(name_), ": the object ends before byte ", offset + bytes);
  if (const auto copy = CopyOf({offset, offset + bytes})) return copy->file.Read(offset, bytes, to);
  return bytes < kBlockBytes ? ReadSmall(offset, bytes, to)
                             : store_.Read(name_, object_.etag, offset, bytes, to);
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
      store_.pool().ForUntilError(std::ssize(requests), [&](int64_t i) -> absl::Status {
        QD_RETURN_IF_ERROR(go_on());
        const auto [begin, end] = requests[i];
        const auto bytes = std::make_unique_for_overwrite<char[]>(end - begin);
        QD_RETURN_IF_ERROR(store_.Read(name_, object_.etag, begin, end - begin, bytes.get()));
        return copy->file.Write(begin, end - begin, bytes.get());
      }));
  const MutexLock lock(mutex_);
  copies_.push_back(copy);
  return copy;
}

}  // namespace quantd
