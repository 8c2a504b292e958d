#include "client/checkpoint/output/store_output.h"

#include <algorithm>
#include <atomic>
#include <set>

#include "absl/strings/strip.h"
#include "base/status_macros.h"
#include "client/checkpoint/storage/mirror.h"
#include "client/checkpoint/steps/fingerprint.h"

namespace quantd {
namespace {

constexpr int kVersion = 1;
constexpr std::string_view kState = ".quantd/", kMarker = ".quantd/job.json";
// Some are fetched and cast while others are sent. Local disk holds no more.
constexpr int kFilesAtOnce = 4;

std::string ReceiptName(const std::string& file) { return absl::StrCat(kState, file, ".json"); }

// Stores differ on the quotes.
std::string_view Bare(std::string_view etag) {
  return absl::StripSuffix(absl::StripPrefix(etag, "\""), "\"");
}

}  // namespace

absl::StatusOr<BucketJob> BucketJob::Prepare(std::string_view address, const Model& source,
                                             bool is_folder, const Destination::Options& options) {
  QD_ASSIGN_OR_RETURN(const Store store, Store::Open(address));
  if ((WithAddresses(source.path.native()) + "/").starts_with(store.AddressOf()))
    return Invalid(address, ": the output would replace the source");
  BucketJob self(store, source, options);
  if (is_folder) {
    QD_RETURN_IF_ERROR(self.CheckPrefix());
    return self;
  }
  std::tie(self.store_, self.lone_) = store.Split();
  if (self.lone_.empty() || options.part)
    return Invalid(address, ": one file needs a name, and has no parts");
  QD_ASSIGN_OR_RETURN(const Objects objects, self.store_.List(self.lone_));
  if (objects.contains(self.lone_) && !options.overwrite)
    return Invalid(address, " exists; give --overwrite to replace it");
  return self;
}

absl::StatusOr<std::string> BucketJob::Owner() const {
  const absl::StatusOr<std::string> text = store_.Get(kMarker);
  if (absl::IsNotFound(text.status())) return "";
  QD_RETURN_IF_ERROR(text.status());
  const Json marker = ParseJsonObject(*text).value_or(Json());
  return Member(marker, "version") == kVersion ? Text(Member(marker, "job")) : "unknown";
}

absl::Status BucketJob::CheckOwner() const {
  QD_ASSIGN_OR_RETURN(const std::string owner, Owner());
  if (owner == options_.job) return absl::OkStatus();
  return absl::AbortedError(store_.AddressOf() + ": another quantctl has taken it");
}

absl::StatusOr<bool> BucketJob::IsPublished() const {
  const absl::StatusOr<Store::Object> config = store_.Head(kConfigName);
  if (config.ok()) return config->job == options_.job;
  if (absl::IsNotFound(config.status())) return false;
  return config.status();
}

absl::Status BucketJob::CheckPrefix() {
  const std::string shown = store_.AddressOf();
  QD_ASSIGN_OR_RETURN(Objects objects, store_.List());
  std::erase_if(objects, [](const auto& object) { return object.first.starts_with(kState); });
  if (objects.empty()) return absl::OkStatus();
  QD_ASSIGN_OR_RETURN(const std::string owner, Owner());
  // The marker goes after the config has come, so this order misses neither.
  QD_ASSIGN_OR_RETURN(const bool published, IsPublished());
  published_ = published && options_.part && owner.empty();
  if (published_ || owner == options_.job) return absl::OkStatus();
  if (!options_.overwrite) {
    return owner.empty() ? Invalid(shown, " exists; give --overwrite to replace it")
                         : Invalid(shown,
                                   " has the finished files of a job with another source or other "
                                   "options; run that again, or give --overwrite to discard them");
  }
  for (const auto& [name, object] : objects) {
    if (!IsReplaceable(name, *source_))
      return Invalid(shown, " holds ", name,
                     ", which is no part of the output; move that, or choose another prefix");
  }
  return absl::OkStatus();
}

absl::Status BucketJob::Claim() {
  const std::string marker = Json{{"version", kVersion}, {"job", options_.job}}.dump();
  QD_ASSIGN_OR_RETURN(const std::string owner, Owner());
  if (owner != options_.job) {
    // It may have filled since it was checked.
    QD_RETURN_IF_ERROR(CheckPrefix());
    QD_RETURN_IF_ERROR(owner.empty() ? store_.PutIfAbsent(kMarker, marker)
                                     : store_.Put(kMarker, marker));
    QD_RETURN_IF_ERROR(CheckOwner());
  }
  // No loader may take an earlier checkpoint for whole while its files are replaced.
  const absl::StatusOr<Store::Object> config = store_.Head(kConfigName);
  if (absl::IsNotFound(config.status()) ||
      (config.ok() && config->job == options_.job && options_.part))
    return absl::OkStatus();
  QD_RETURN_IF_ERROR(store_.Delete(kConfigName));
  return store_.Delete(kIndexName);
}

void BucketJob::Keep(size_t file, const std::vector<StepResult>& results) {
  std::ranges::copy(results,
                    outcome_.results.begin() + (files_[file].data() - plan_->steps.data()));
}

absl::StatusOr<std::vector<char>> BucketJob::Collect() {
  QD_ASSIGN_OR_RETURN(const Objects objects, store_.List());
  std::vector<char> finished(files_.size());
  QD_RETURN_IF_ERROR(
      store_.pool().ForUntilError(std::ssize(files_), [&](int64_t file) -> absl::Status {
        const std::string name = OutputName(file, files_.size());
        if (!objects.contains(name) || !objects.contains(ReceiptName(name)))
          return absl::OkStatus();
        const absl::StatusOr<std::string> text = store_.Get(ReceiptName(name));
        if (!text.ok()) return absl::IsNotFound(text.status()) ? absl::OkStatus() : text.status();
        try {
          const Json receipt = Json::parse(*text);
          const std::vector<StepResult> results = ResultsFromJson(receipt.at("steps"));
          if (receipt.at("version") != kVersion ||
              receipt.at("fingerprint") != fingerprints_[file] ||
              receipt.at("etag") != Bare(objects.at(name).etag) ||
              results.size() != files_[file].size())
            return absl::OkStatus();
          Keep(file, results);
          finished[file] = 1;
        } catch (const Json::exception&) {
          finished[file] = 0;
        }
        return absl::OkStatus();
      }));
  return finished;
}

absl::StatusOr<int64_t> BucketJob::Start(const Plan& plan) {
  plan_ = &plan;
  fingerprints_ = Fingerprints(plan).files;
  files_ = plan.Files();
  waiting_ = options_.part.value_or(JobPart{}).FilesOf(files_);
  outcome_.results.resize(plan.steps.size());
  if (lone_.empty()) {
    QD_RETURN_IF_ERROR(Claim());
    QD_ASSIGN_OR_RETURN(const std::vector<char> finished, Collect());
    outcome_.resumed_files =
        static_cast<int64_t>(std::erase_if(waiting_, [&](size_t file) { return finished[file]; }));
  }
  int64_t bytes = 0;
  for (const size_t file : waiting_) bytes += WorkBytes(files_[file]);
  return bytes;
}

absl::Status BucketJob::WriteFile(size_t file, const Pipeline& pipeline,
                                  const Client::Progress& progress) {
  const std::string name = lone_.empty() ? OutputName(file, files_.size()) : lone_;
  QD_ASSIGN_OR_RETURN(File scratch, File::CreateTemporary());
  QD_ASSIGN_OR_RETURN(const OutputFile output,
                      OutputFile::Create(std::move(scratch), *plan_, files_[file]));
  QD_ASSIGN_OR_RETURN(const std::vector<StepResult> results,
                      pipeline.Write(files_[file], output, false));
  // Each read of a remote file has checked it.
  for (const auto& shard : source_->shards) {
    if (shard->file.remote() == nullptr) QD_RETURN_IF_ERROR(shard->CheckUnchanged());
  }
  if (lone_.empty()) QD_RETURN_IF_ERROR(CheckOwner());
  QD_ASSIGN_OR_RETURN(const std::string etag,
                      store_.Upload(name, output.file(), [&] { return progress(0); }));
  Keep(file, results);
  if (!lone_.empty()) return absl::OkStatus();
  const Json receipt = {{"version", kVersion},
                        {"fingerprint", fingerprints_[file]},
                        {"etag", Bare(etag)},
                        {"steps", ResultsAsJson(results)}};
  return store_.Put(ReceiptName(name), receipt.dump());
}

absl::Status BucketJob::WriteAll(const Client& client, const Client::Progress& progress) {
  // One file's failure stops the others.
  std::atomic<bool> failed = false;
  const Client::Progress stopping = [&](int64_t bytes) {
    return failed ? absl::CancelledError() : progress(bytes);
  };
  const Pipeline pipeline(*plan_, client, stopping);
  outcome_.shared_input = pipeline.shared_input();
  outcome_.written_files = std::ssize(waiting_);
  return ThreadPool(kFilesAtOnce).ForUntilError(std::ssize(waiting_), [&](int64_t i) {
    const absl::Status status =
        failed ? absl::OkStatus() : WriteFile(waiting_[i], pipeline, stopping);
    return !status.ok() && !failed.exchange(true) ? status : absl::OkStatus();
  });
}

absl::Status BucketJob::RemoveState() const {
  QD_ASSIGN_OR_RETURN(const Objects state, store_.List(kState));
  for (const auto& [name, object] : state) {
    if (name != kMarker) QD_RETURN_IF_ERROR(store_.Delete(name));
  }
  return store_.Delete(kMarker);
}

absl::Status BucketJob::Publish(const Client::Progress& progress) {
  for (const auto& shard : source_->shards) QD_RETURN_IF_ERROR(shard->CheckUnchanged());
  QD_RETURN_IF_ERROR(CheckOwner());
  const OtherFiles others(*plan_, *source_);
  std::set<std::string> names;
  for (size_t file = 0; file < files_.size(); ++file) names.insert(OutputName(file, files_.size()));
  for (const auto& [name, text] : others.texts) names.insert(name);
  QD_ASSIGN_OR_RETURN(const Objects objects, store_.List());
  for (const auto& [name, object] : objects) {
    if (IsOwnFile(name) && !names.contains(name)) QD_RETURN_IF_ERROR(store_.Delete(name));
  }
  QD_RETURN_IF_ERROR(
      ThreadPool(kFilesAtOnce)
          .ForUntilError(std::ssize(others.copies), [&](int64_t i) -> absl::Status {
            QD_ASSIGN_OR_RETURN(const File file, source_->open(source_->path / others.copies[i]));
            return store_.Upload(others.copies[i], file, [&] { return progress(0); }).status();
          }));
  for (const auto& [name, text] : others.texts)
    QD_RETURN_IF_ERROR(store_.Put(name, text, options_.job));
  outcome_.published = true;
  store_.AbortUploads(IsOwnFile);
  return RemoveState();
}

absl::Status BucketJob::Finish(const Client::Progress& progress) {
  QD_ASSIGN_OR_RETURN(const std::vector<char> finished, Collect());
  outcome_.complete = std::ranges::count(finished, 0) == 0;
  if (outcome_.complete) return Publish(progress);
  if (options_.part && options_.part->count > 1) return absl::OkStatus();
  return absl::AbortedError("a finished file was changed or removed before the job ended");
}

absl::StatusOr<Outcome> BucketJob::Run(const Client& client, const Client::Progress& progress) {
  absl::Status status = WriteAll(client, progress);
  if (!lone_.empty()) {
    outcome_.complete = outcome_.published = true;
  } else if (status.ok()) {
    status = Finish(progress);
  }
  // Another part may have published the output, and removed the state, at any point of that.
  if (options_.part && !outcome_.published && IsPublished().value_or(false)) {
    outcome_.complete = true;
    status = RemoveState();
  }
  if (!status.ok()) return status;
  return outcome_;
}

}  // namespace quantd
