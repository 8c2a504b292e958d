#include "client/checkpoint/output/store_object_output.h"

#include <algorithm>

#include "base/status_macros.h"
#include "client/checkpoint/output/store_workspace.h"

namespace quantd {

OutputInStore::OutputInStore(std::shared_ptr<const Store> store, Location destination,
                             OutputOptions options)
    : store_(std::move(store)),
      destination_(std::move(destination)),
      options_(std::move(options)),
      key_(destination_.path()) {}

absl::StatusOr<std::shared_ptr<const File>> OutputInStore::Start(const Entry& /*entry*/) const {
  QD_ASSIGN_OR_RETURN(File file, File::CreateTemporary());
  return std::make_shared<const File>(std::move(file));
}

absl::Status OutputInStore::CheckAbove() const {
  for (auto key = destination_.path().parent_path(); !key.empty(); key = key.parent_path()) {
    const absl::StatusOr<ObjectInfo> object = store_->Head(key);
    // A job need not be allowed to read outside its own prefix.
    if (absl::IsUnavailable(object.status())) return object.status();
    if (object.ok() && object->size > 0)
      return Invalid(destination_.shown(), ": ", store_->AddressOf(key.native()),
                     " is not a folder");
  }
  return absl::OkStatus();
}

void OutputInStore::AbortUploads(const std::string& start,
                                 const std::function<bool(const std::string&)>& chosen) const {
  const auto uploads = store_->ListUploads(start);
  if (!uploads.ok()) return;
  for (const auto& [key, id] : *uploads) {
    if (key.starts_with(start) && chosen(key.substr(start.size())))
      store_->Abort(key, id).IgnoreError();
  }
}

absl::Status ObjectOutput::Check(const Manifest& /*outline*/) const {
  if (key_.empty()) return Invalid(destination_.shown(), ": one file needs a name");
  QD_RETURN_IF_ERROR(CheckAbove());
  QD_ASSIGN_OR_RETURN(const Listing near, store_->List(key_));
  if (std::ranges::any_of(near, [&](const auto& one) { return one.first.starts_with(key_ + "/"); }))
    return Invalid(destination_.shown(), " exists, and is not a file");
  return near.contains(key_) && !options_.overwrite ? Occupied(destination_, options_)
                                                    : absl::OkStatus();
}

absl::Status ObjectOutput::Commit(const Entry& entry, const File& file, const Json& results,
                                  const std::function<absl::Status()>& go_on) {
  expected_.tags = {{StoreWorkspace::kFileTag, entry.fingerprint}};
  QD_ASSIGN_OR_RETURN(expected_.size, file.Size());
  QD_ASSIGN_OR_RETURN(upload_, store_->Stage(key_, file, expected_.tags, go_on));
  results_.emplace(results);
  return absl::OkStatus();
}

absl::StatusOr<bool> ObjectOutput::Publish(const std::function<absl::Status()>& go_on) {
  QD_RETURN_IF_ERROR(go_on());
  // Some stores pass over a condition.
  QD_RETURN_IF_ERROR(Check({}));
  QD_RETURN_IF_ERROR(
      store_->Complete(key_, upload_, options_.overwrite ? Store::kAlways : Store::kIfAbsent)
          .status());
  const absl::StatusOr<ObjectInfo> there = store_->Head(key_);
  if (absl::IsNotFound(there.status())) return LostAFinishedFile();
  QD_RETURN_IF_ERROR(there.status());
  if (there->size != expected_.size || !std::ranges::includes(there->tags, expected_.tags))
    return options_.overwrite ? LostAFinishedFile() : Occupied(destination_, options_);
  AbortUploads(key_, [](const std::string& rest) { return rest.empty(); });
  return true;
}

bool ObjectOutput::Abandon(bool /*rerun_may_help*/) {
  if (results_) store_->Abort(key_, upload_.id).IgnoreError();
  return false;
}

absl::StatusOr<bool> ObjectOutput::HasPublished(const Manifest& manifest,
                                                const Json& /*stamps*/) const {
  absl::StatusOr<ObjectInfo> there = store_->Head(key_);
  if (absl::IsNotFound(there.status())) return false;
  QD_RETURN_IF_ERROR(there.status());
  return there->tags[StoreWorkspace::kFileTag] == manifest.weights.at(0).fingerprint;
}

bool ObjectOutput::Clear(const Manifest& /*manifest*/) {
  AbortUploads(key_, [](const std::string& rest) { return rest.empty(); });
  return true;
}

}  // namespace quantd
