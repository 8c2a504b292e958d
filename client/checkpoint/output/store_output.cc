#include "client/checkpoint/output/store_output.h"

#include <algorithm>

#include "base/hash.h"
#include "base/status_macros.h"
#include "client/checkpoint/output/store_object_output.h"
#include "client/checkpoint/output/store_workspace.h"
#include "client/checkpoint/storage/remote_object.h"

namespace quantd {
namespace {

using Claim = StoreWorkspace::Claim;

// The config's tags: the manifest's `contents`, and a digest of the other objects' ETags.
constexpr char kContentsTag[] = "quantd-contents", kObjectsTag[] = "quantd-objects";
// The index and the config.
constexpr size_t kSeals = 2;
constexpr int kTriesToSeal = 3;

class PrefixOutput final : public OutputInStore {
 public:
  PrefixOutput(std::shared_ptr<const Store> store, const Location& destination,
               OutputOptions options)
      : OutputInStore(std::move(store), destination, std::move(options)),
        prefix_(key_.empty() ? "" : key_ + "/"),
        workspace_(*store_, prefix_) {}

  absl::Status Check(const Manifest& outline) const override {
    for (const Entry& entry : outline.others)
      QD_RETURN_IF_ERROR(Location::Parse(destination_.shown() + "/" + entry.name).status());
    QD_RETURN_IF_ERROR(CheckAbove());
    if (!key_.empty() && store_->Head(key_).value_or(ObjectInfo()).size > 0)
      return Invalid(destination_.shown(), " exists, and is not a folder");
    QD_ASSIGN_OR_RETURN(const Listing visible, workspace_.ListVisible());
    if (visible.empty()) return absl::OkStatus();
    // The claim goes after the config has come, so this order misses neither.
    QD_ASSIGN_OR_RETURN(const std::optional<Claim> claim, workspace_.ReadClaim());
    QD_ASSIGN_OR_RETURN(const Tags published, ConfigTags());
    if (options_.in_parts && published.contains(kContentsTag)) return absl::OkStatus();
    if (!options_.overwrite) return claim ? absl::OkStatus() : Occupied(destination_, options_);
    return CheckReplaceable(outline, visible);
  }

  absl::Status CheckUnclaimed() const override {
    QD_ASSIGN_OR_RETURN(const std::optional<Claim> claim, workspace_.ReadClaim());
    if (!claim || options_.overwrite) return absl::OkStatus();
    if (!claim->job.empty()) return HasAnotherJob(destination_);
    QD_ASSIGN_OR_RETURN(const Listing visible, workspace_.ListVisible());
    return visible.contains(std::string(kConfigName)) ? Occupied(destination_, options_)
                                                      : absl::OkStatus();
  }

  absl::Status KeepStatistics(const File& file,
                              const std::function<absl::Status()>& go_on) override {
    const std::string key = prefix_ + StoreWorkspace::kStatistics;
    QD_ASSIGN_OR_RETURN(const Upload upload, store_->Stage(key, file, {}, go_on));
    return store_->Complete(key, upload, Store::kAlways).status();
  }

  absl::StatusOr<File> KeptStatistics() const override {
    const std::filesystem::path key = prefix_ + StoreWorkspace::kStatistics;
    QD_ASSIGN_OR_RETURN(const auto folder, OpenPrefix(store_, key.parent_path(), key.filename()));
    return folder->Open(key.filename().native());
  }

  void DropStatistics() override {
    store_->Delete(prefix_ + StoreWorkspace::kStatistics).IgnoreError();
    AbortUploads(prefix_ + StoreWorkspace::kStatistics,
                 [](const std::string& rest) { return rest.empty(); });
  }

  absl::StatusOr<bool> IsPublished(const Manifest& manifest) const override {
    QD_ASSIGN_OR_RETURN(Tags tags, ConfigTags());
    if (tags[kContentsTag] != manifest.contents) return false;
    QD_ASSIGN_OR_RETURN(const Listing visible, workspace_.ListVisible());
    if (tags[kObjectsTag] != DigestOf(visible, manifest)) return false;
    const Entry& config = manifest.others.back();
    const absl::StatusOr<std::string> text = store_->Get(prefix_ + config.name);
    if (absl::IsNotFound(text.status())) return false;
    QD_RETURN_IF_ERROR(text.status());
    return Digest(*text) == config.fingerprint;
  }

  absl::Status Begin(const Manifest& manifest) override {
    QD_ASSIGN_OR_RETURN(const std::optional<Claim> found, workspace_.ReadClaim());
    QD_ASSIGN_OR_RETURN(const Listing visible, workspace_.ListVisible());
    const bool ours = found && found->job == manifest.job;
    if (found && !ours && !found->job.empty() && !options_.overwrite)
      return HasAnotherJob(destination_);
    scratch_ = found && found->scratch && !visible.contains(std::string(kConfigName));
    QD_RETURN_IF_ERROR(ours || scratch_ || options_.overwrite || visible.empty()
                           ? CheckVisible(manifest, visible)
                           : Occupied(destination_, options_));
    if (!ours) {
      QD_RETURN_IF_ERROR(workspace_.WriteClaim({manifest.job, scratch_},
                                               found ? Store::kAlways : Store::kIfAbsent));
      QD_RETURN_IF_ERROR(workspace_.CheckClaim(manifest.job));
      former_ = found;
    }
    if (found && found->job.empty())
      options_.warn("another release of quantd began this job, so all of it is done again");
    manifest_ = &manifest;
    return absl::OkStatus();
  }

  absl::StatusOr<std::optional<Json>> Finished(const Entry& entry) const override {
    QD_ASSIGN_OR_RETURN(auto staged, workspace_.Finished(entry));
    return staged ? std::optional<Json>(std::in_place, std::move(staged->results)) : std::nullopt;
  }

  absl::Status Commit(const Entry& entry, const File& file, const Json& results,
                      const std::function<absl::Status()>& go_on) override {
    QD_RETURN_IF_ERROR(workspace_.Stage(entry, file, results, go_on));
    return workspace_.CheckClaim(manifest_->job);
  }

  absl::StatusOr<bool> Publish(const std::function<absl::Status()>& go_on) override {
    const std::span<const Entry> others = manifest_->others;
    const std::span<const Entry> sides = others.first(others.size() - kSeals);
    QD_RETURN_IF_ERROR(ForEach(sides, [&](const Entry& entry) -> absl::Status {
      QD_ASSIGN_OR_RETURN(const File file, entry.open());
      return workspace_.Stage(entry, file, Json(), go_on);
    }));
    std::vector<Entry> entries = manifest_->weights;
    entries.insert(entries.end(), sides.begin(), sides.end());
    std::vector<StoreWorkspace::Staged> uploads(entries.size());
    QD_RETURN_IF_ERROR(ForEach(entries, [&](const Entry& entry) -> absl::Status {
      QD_ASSIGN_OR_RETURN(auto staged, workspace_.Finished(entry));
      if (!staged) return LostAFinishedFile();
      uploads[&entry - entries.data()] = *std::move(staged);
      return absl::OkStatus();
    }));
    QD_RETURN_IF_ERROR(go_on());
    QD_RETURN_IF_ERROR(MakeWay());
    QD_RETURN_IF_ERROR(ForEach(entries, [&](const Entry& entry) {
      return store_
          ->Complete(prefix_ + entry.name, uploads[&entry - entries.data()].upload, Store::kAlways)
          .status();
    }));
    QD_RETURN_IF_ERROR(Seal(others[others.size() - kSeals], {}).status());
    // What is checked after this listing cannot change unseen, since IsPublished compares with it.
    QD_ASSIGN_OR_RETURN(const Listing visible, workspace_.ListVisible());
    QD_RETURN_IF_ERROR(ForEach(entries, [&](const Entry& entry) -> absl::Status {
      QD_ASSIGN_OR_RETURN(const bool right,
                          workspace_.Holds(entry, uploads[&entry - entries.data()].bytes));
      return right ? absl::OkStatus() : LostAFinishedFile();
    }));
    if (const std::optional<std::string> stale = FindStaleWeights(visible))
      return absl::AbortedError(
          absl::StrCat(store_->AddressOf(prefix_ + *stale),
                       " is no part of the output, and could not be removed"));
    return SealConfig(visible);
  }

  bool Abandon(bool rerun_may_help) override {
    if (manifest_ == nullptr) return false;
    const absl::StatusOr<std::optional<Claim>> claim = workspace_.ReadClaim();
    if (!claim.ok()) return rerun_may_help;
    // Whoever has the claim will clear up.
    if (claim->has_value() && (*claim)->job != manifest_->job) return false;
    if (claim->has_value()) {
      const bool finished = workspace_.HasFinishedFiles(*manifest_).value_or(true);
      if (options_.in_parts || publishing_ || (rerun_may_help && finished)) return finished;
    }
    if (!workspace_.RemoveReceipts(*manifest_, StoreWorkspace::kOwn).ok() || !claim->has_value())
      return false;
    // This run may have been the slip.
    if (former_) {
      workspace_.WriteClaim(*former_, Store::kAlways).IgnoreError();
    } else if (!scratch_) {
      workspace_.RemoveClaim().IgnoreError();
    }
    return false;
  }

  void Discard(const Manifest& manifest) override {
    const absl::StatusOr<std::optional<Claim>> claim = workspace_.ReadClaim();
    if (!claim.ok() || (claim->has_value() && (*claim)->job != manifest.job)) return;
    const auto whose = claim->has_value() ? StoreWorkspace::kAll : StoreWorkspace::kOwn;
    if (!workspace_.RemoveReceipts(manifest, whose).ok() || !claim->has_value()) return;
    AbortUploads(prefix_, [&](const std::string& name) {
      return manifest.Replaces(name) || name == StoreWorkspace::kStatistics;
    });
    workspace_.RemoveClaim().IgnoreError();
  }

  bool HasWorkOf(const Manifest& manifest) const override {
    return workspace_.ReadClaim().value_or(std::nullopt).value_or(Claim()).job == manifest.job;
  }

  bool Clear(const Manifest& manifest) override {
    const absl::StatusOr<std::optional<Claim>> claim = workspace_.ReadClaim();
    const absl::StatusOr<Listing> visible = workspace_.ListVisible();
    if (!claim.ok() || !visible.ok()) return false;
    if (claim->has_value() && (*claim)->job == manifest.job && !visible->empty() &&
        !visible->contains(std::string(kConfigName)))
      return false;
    Discard(manifest);
    return true;
  }

 private:
  absl::Status ForEach(std::span<const Entry> entries,
                       const std::function<absl::Status(const Entry&)>& body) const {
    return store_->pool().ForUntilError(std::ssize(entries),
                                        [&](int64_t i) { return body(entries[i]); });
  }

  static const Entry* Find(const Manifest& manifest, const std::string& name) {
    for (const auto* entries : {&manifest.weights, &manifest.others}) {
      const auto found = std::ranges::find(*entries, name, &Entry::name);
      if (found != entries->end()) return &*found;
    }
    return nullptr;
  }

  std::optional<std::string> FindStaleWeights(const Listing& visible) const {
    for (const auto& [name, object] : visible) {
      if (IsOwnFile(name) && Find(*manifest_, name) == nullptr) return name;
    }
    return std::nullopt;
  }

  // Of what a loader would read beside the config.
  static std::string DigestOf(const Listing& visible, const Manifest& manifest) {
    std::string all;
    for (const auto& [name, object] : visible) {
      if (name != kConfigName && manifest.Replaces(name))
        absl::StrAppend(&all, name, "/", object.size, "/", object.etag, "/");
    }
    return Digest(all);
  }

  // Empty if there is no config.
  absl::StatusOr<Tags> ConfigTags() const {
    const absl::StatusOr<ObjectInfo> config = store_->Head(absl::StrCat(prefix_, kConfigName));
    if (absl::IsNotFound(config.status())) return Tags();
    QD_RETURN_IF_ERROR(config.status());
    return config->tags;
  }

  absl::Status CheckReplaceable(const Manifest& manifest, const Listing& visible) const {
    for (const auto& [name, object] : visible) {
      const auto read = [&] { return store_->Get(prefix_ + name); };
      if (!manifest.Replaces(name) && !IsBareCard(name, object.size, read))
        return WouldDelete(destination_, name);
    }
    return absl::OkStatus();
  }

  // With no --overwrite, the prefix may hold only what this job has begun to publish.
  absl::Status CheckVisible(const Manifest& manifest, const Listing& visible) const {
    if (options_.overwrite || scratch_) return CheckReplaceable(manifest, visible);
    for (const auto& [name, object] : visible) {
      const Entry* entry = Find(manifest, name);
      QD_ASSIGN_OR_RETURN(const bool own, entry == nullptr ? false : workspace_.Holds(*entry));
      if (!own) return Occupied(destination_, options_);
    }
    return absl::OkStatus();
  }

  // Shuts other jobs out, and removes what the new output will not replace. The config goes first,
  // so that no loader takes a mixture for whole.
  absl::Status MakeWay() {
    QD_RETURN_IF_ERROR(workspace_.CheckClaim(manifest_->job));
    QD_ASSIGN_OR_RETURN(const int64_t lost,
                        workspace_.RemoveReceipts(*manifest_, StoreWorkspace::kOthers));
    if (lost > 0 && former_ && !former_->job.empty())
      options_.warn("discarded the finished files of a job with another source or other options");
    QD_ASSIGN_OR_RETURN(const Listing visible, workspace_.ListVisible());
    QD_ASSIGN_OR_RETURN(Tags tags, ConfigTags());
    // A job that has taken the claim has not published what was listed before this.
    QD_RETURN_IF_ERROR(workspace_.CheckClaim(manifest_->job));
    QD_RETURN_IF_ERROR(CheckVisible(*manifest_, visible));
    publishing_ = true;
    std::vector<std::string> names;
    // Another part may have published this very output a moment ago.
    if (tags[kContentsTag] != manifest_->contents) names.emplace_back(kConfigName);
    for (const auto& [name, object] : visible) {
      if (Find(*manifest_, name) == nullptr) names.push_back(name);
    }
    for (const std::string& name : names) {
      if (visible.contains(name))
        QD_RETURN_IF_ERROR(store_->Delete(prefix_ + name, visible.at(name).etag));
    }
    return absl::OkStatus();
  }

  // Puts a file that every output has. It never replaces one, so a request that is held up cannot
  // spoil a later job's. Returns false if the same was there already.
  absl::StatusOr<bool> Seal(const Entry& entry, Tags tags) const {
    const std::string key = prefix_ + entry.name;
    QD_ASSIGN_OR_RETURN(const File file, entry.open());
    QD_ASSIGN_OR_RETURN(const std::string text, ReadFile(file, INT64_MAX));
    tags[StoreWorkspace::kFileTag] = entry.fingerprint;
    const Tags wanted = tags;
    tags[kRunTag] = run_;
    for (int tries = 0; tries < kTriesToSeal; ++tries) {
      QD_ASSIGN_OR_RETURN(const bool put, store_->Put(key, text, Store::kIfAbsent, tags));
      if (put) return true;
      absl::StatusOr<ObjectInfo> other = store_->Head(key);
      if (absl::IsNotFound(other.status())) continue;
      QD_RETURN_IF_ERROR(other.status());
      if (std::ranges::includes(other->tags, wanted) && store_->Get(key).value_or("") == text)
        return other->tags[kRunTag] == run_;
      QD_RETURN_IF_ERROR(workspace_.CheckClaim(manifest_->job));
      QD_RETURN_IF_ERROR(store_->Delete(key, other->etag));
    }
    return absl::AbortedError(store_->AddressOf(key) + ": another process is writing it");
  }

  absl::StatusOr<bool> SealConfig(const Listing& checked) {
    const Entry& config = manifest_->others.back();
    QD_ASSIGN_OR_RETURN(const bool first,
                        Seal(config, {{kContentsTag, manifest_->contents},
                                      {kObjectsTag, DigestOf(checked, *manifest_)}}));
    QD_ASSIGN_OR_RETURN(const bool whole, IsPublished(*manifest_));
    if (whole) {
      Discard(*manifest_);
      return first;
    }
    // A job that took the claim meanwhile has begun to put its own files under this config.
    absl::StatusOr<ObjectInfo> there = store_->Head(prefix_ + config.name);
    if (there.ok() && there->tags[kRunTag] == run_)
      QD_RETURN_IF_ERROR(store_->Delete(prefix_ + config.name, there->etag));
    return LostAFinishedFile();
  }

  // Tells a run its own write from another part's, where the answer to that was lost.
  static constexpr char kRunTag[] = "quantd-run";

  const std::string prefix_, run_ = UniqueSuffix();
  const StoreWorkspace workspace_;
  // Null until it has begun.
  const Manifest* manifest_ = nullptr;
  // The claim that this run replaced.
  std::optional<Claim> former_;
  bool scratch_ = false, publishing_ = false;
};

}  // namespace

std::unique_ptr<Output> NewStoreOutput(std::shared_ptr<const Store> store,
                                       const Location& destination, const OutputOptions& options) {
  if (options.is_folder)
    return std::make_unique<PrefixOutput>(std::move(store), destination, options);
  return std::make_unique<ObjectOutput>(std::move(store), destination, options);
}

}  // namespace quantd
