#include "client/checkpoint/output/store_workspace.h"

#include <algorithm>

#include "base/status_macros.h"
#include "base/version.h"

namespace quantd {
namespace {

constexpr int kStateVersion = 2;
constexpr char kState[] = ".quantd/", kClaim[] = ".quantd/job.json";

}  // namespace

std::string StoreWorkspace::ReceiptKey(const Entry& entry) const {
  return absl::StrCat(prefix_, kState, entry.name, ".", entry.fingerprint, ".json");
}

// Null if there is no such object, or it is of another version.
absl::StatusOr<Json> StoreWorkspace::ReadJson(const std::string& key) const {
  const absl::StatusOr<std::string> text = store_.Get(key);
  if (absl::IsNotFound(text.status())) return Json();
  QD_RETURN_IF_ERROR(text.status());
  Json json = ParseJsonObject(*text).value_or(Json());
  return Member(json, "version") == kStateVersion ? json : Json();
}

absl::StatusOr<Listing> StoreWorkspace::ListVisible() const {
  QD_ASSIGN_OR_RETURN(const Listing objects, store_.List(prefix_));
  Listing visible;
  for (const auto& [key, object] : objects) {
    const std::string name = key.substr(prefix_.size());
    if (!name.starts_with(kState)) visible[name] = object;
  }
  return visible;
}

absl::StatusOr<std::optional<StoreWorkspace::Claim>> StoreWorkspace::ReadClaim() const {
  const absl::StatusOr<std::string> text = store_.Get(prefix_ + kClaim);
  if (absl::IsNotFound(text.status())) return std::nullopt;
  QD_RETURN_IF_ERROR(text.status());
  const Json json = ParseJsonObject(*text).value_or(Json());
  if (Member(json, "release") != kVersion) return Claim{"", true, *text};
  return Claim{Text(Member(json, "job")), Member(json, "scratch") == true, *text};
}

absl::Status StoreWorkspace::WriteClaim(const Claim& claim, Store::Condition condition) const {
  const Json json = {{"version", kStateVersion},
                     {"release", kVersion},
                     {"job", claim.job},
                     {"scratch", claim.scratch}};
  return store_.Put(prefix_ + kClaim, claim.text.empty() ? json.dump() : claim.text, condition)
      .status();
}

absl::Status StoreWorkspace::CheckClaim(const std::string& job) const {
  QD_ASSIGN_OR_RETURN(const std::optional<Claim> claim, ReadClaim());
  if (claim && claim->job == job) return absl::OkStatus();
  return absl::AbortedError(store_.AddressOf(prefix_) + ": another quantctl has taken it");
}

absl::Status StoreWorkspace::RemoveClaim() const { return store_.Delete(prefix_ + kClaim); }

absl::Status StoreWorkspace::Stage(const Entry& entry, const File& file, const Json& results,
                                   const std::function<absl::Status()>& go_on) const {
  const std::string key = prefix_ + entry.name;
  QD_ASSIGN_OR_RETURN(const int64_t bytes, file.Size());
  QD_ASSIGN_OR_RETURN(const Upload upload,
                      store_.Stage(key, file, {{kFileTag, entry.fingerprint}}, go_on));
  const std::string receipt = Dump(Json{{"version", kStateVersion},
                                        {"name", entry.name},
                                        {"upload", upload.id},
                                        {"parts", upload.parts},
                                        {"bytes", bytes},
                                        {"steps", results}});
  QD_ASSIGN_OR_RETURN(const bool first, store_.Put(ReceiptKey(entry), receipt, Store::kIfAbsent));
  if (first) return absl::OkStatus();
  QD_ASSIGN_OR_RETURN(const std::optional<Staged> other, Finished(entry));
  if (!other) return store_.Put(ReceiptKey(entry), receipt, Store::kAlways).status();
  return other->upload.id == upload.id ? absl::OkStatus() : store_.Abort(key, upload.id);
}

absl::StatusOr<std::optional<StoreWorkspace::Staged>> StoreWorkspace::Finished(
    const Entry& entry) const {
  QD_ASSIGN_OR_RETURN(const Json receipt, ReadJson(ReceiptKey(entry)));
  if (receipt.is_null()) return std::nullopt;
  Staged staged{{Text(Member(receipt, "upload"))}, Count(Member(receipt, "bytes"))};
  staged.results = Member(receipt, "steps");
  for (const Json& part : Member(receipt, "parts")) staged.upload.parts.push_back(Text(part));
  // In this order, one that is being completed is found either way.
  QD_ASSIGN_OR_RETURN(bool there, store_.IsStaged(prefix_ + entry.name, staged.upload));
  if (!there) {
    QD_ASSIGN_OR_RETURN(there, Holds(entry, staged.bytes));
  }
  return there ? std::optional(std::move(staged)) : std::nullopt;
}

absl::StatusOr<bool> StoreWorkspace::Holds(const Entry& entry, int64_t bytes) const {
  absl::StatusOr<ObjectInfo> object = store_.Head(prefix_ + entry.name);
  if (absl::IsNotFound(object.status())) return false;
  QD_RETURN_IF_ERROR(object.status());
  return object->tags[kFileTag] == entry.fingerprint && (bytes < 0 || object->size == bytes);
}

absl::StatusOr<bool> StoreWorkspace::HasFinishedFiles(const Manifest& manifest) const {
  QD_ASSIGN_OR_RETURN(const Listing state, store_.List(prefix_ + kState));
  return std::ranges::any_of(manifest.weights,
                             [&](const Entry& entry) { return state.contains(ReceiptKey(entry)); });
}

absl::StatusOr<int64_t> StoreWorkspace::RemoveReceipts(const Manifest& manifest,
                                                       Whose whose) const {
  std::set<std::string> own;
  for (const auto* entries : {&manifest.weights, &manifest.others}) {
    for (const Entry& entry : *entries) own.insert(ReceiptKey(entry));
  }
  QD_ASSIGN_OR_RETURN(const Listing state, store_.List(prefix_ + kState));
  std::vector<std::string> keys;
  for (const auto& [key, object] : state) {
    if (key == prefix_ + kStatistics) {
      if (whose == kAll) QD_RETURN_IF_ERROR(store_.Delete(key));
    } else if (key != prefix_ + kClaim && (whose == kAll || own.contains(key) == (whose == kOwn))) {
      keys.push_back(key);
    }
  }
  QD_RETURN_IF_ERROR(store_.pool().ForUntilError(std::ssize(keys), [&](int64_t i) -> absl::Status {
    QD_ASSIGN_OR_RETURN(const Json receipt, ReadJson(keys[i]));
    // With no id, the request to abort an upload would be one to delete its object.
    if (const std::string id = Text(Member(receipt, "upload")); !id.empty())
      QD_RETURN_IF_ERROR(store_.Abort(prefix_ + Text(Member(receipt, "name")), id));
    return store_.Delete(keys[i]);
  }));
  return std::ssize(keys);
}

}  // namespace quantd
