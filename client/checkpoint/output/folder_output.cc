#include "client/checkpoint/output/folder_output.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <thread>

#include "absl/strings/escaping.h"
#include "base/hash.h"
#include "base/status_macros.h"
#include "client/checkpoint/output/target_path.h"
#include "client/checkpoint/output/workspace.h"

namespace quantd {
namespace {

namespace fs = std::filesystem;

constexpr int kMarkVersion = 3;
constexpr char kStatistics[] = ".statistics", kStartedStatistics[] = ".statistics.new";
// How long a part waits for another that has begun to publish.
constexpr std::chrono::seconds kPublishing(30);

absl::StatusOr<std::string> DigestOf(const fs::path& path) {
  QD_ASSIGN_OR_RETURN(const File file, File::OpenToRead(path));
  return Digest(file);
}

class FolderOutput final : public Output {
 public:
  FolderOutput(const Location& destination, OutputOptions options)
      : options_(std::move(options)),
        target_(destination, options_.in_place),
        workspace_(target_.Hidden("")) {}

  absl::Status Check(const Manifest& outline) const override {
    absl::Status status = target_.Check(outline, options_);
    if (status.ok()) status = target_.CheckRoom(outline.bytes - workspace_.UsedBytesOfAnyJob());
    // Parts have published some job here, or have begun to. It may be this one.
    return ReadMark().is_null() ? status : absl::OkStatus();
  }

  absl::Status CheckIdle() const override { return About(target_.shown(), workspace_.CheckIdle()); }

  absl::Status KeepStatistics(const File& file,
                              const std::function<absl::Status()>& go_on) override {
    DropStatistics();
    const fs::path started = target_.Hidden(kStartedStatistics);
    const auto write = [&]() -> absl::Status {
      std::error_code error;
      fs::create_directories(started.parent_path(), error);
      QD_ASSIGN_OR_RETURN(const File copy,
                          File::Create(started, target_.ModeForWorkspace() & 0666));
      QD_RETURN_IF_ERROR(CopyFile(file, copy, go_on));
      QD_RETURN_IF_ERROR(copy.Sync());
      fs::rename(started, target_.Hidden(kStatistics), error);
      return error ? ErrnoStatus(error.value(), started) : absl::OkStatus();
    };
    const absl::Status status = write();
    if (!status.ok()) DropStatistics();
    return status;
  }

  absl::StatusOr<File> KeptStatistics() const override {
    return File::OpenToRead(target_.Hidden(kStatistics));
  }

  void DropStatistics() override {
    for (const char* ending : {kStatistics, kStartedStatistics})
      unlink(target_.Hidden(ending).c_str());
  }

  absl::StatusOr<bool> IsPublished(const Manifest& manifest) const override {
    const Json mark = ReadMark();
    if (Member(mark, "contents") != manifest.contents) return false;
    const Json& digests = Member(mark, "files");
    std::error_code error;
    for (fs::directory_iterator entry(target_.real(), error), end; entry != end;
         entry.increment(error)) {
      const std::string name = entry->path().filename();
      if (IsOwnFile(name) && !digests.contains(name)) return false;
    }
    std::vector<std::pair<std::string, std::string>> files;
    for (const auto& [name, digest] : digests.items()) {
      auto& file = files.emplace_back("", Text(digest));
      if (!absl::CUnescape(name, &file.first)) return false;
    }
    return ThreadPool(std::min(AvailableCores(), 16))
        .ForUntilError(std::ssize(files),
                       [&](int64_t i) {
                         const bool same = DigestOf(target_.real() / files[i].first).value_or("") ==
                                           files[i].second;
                         return same ? absl::OkStatus() : absl::DataLossError("");
                       })
        .ok();
  }

  absl::Status Begin(const Manifest& manifest) override {
    QD_RETURN_IF_ERROR(target_.Check(manifest, options_));
    QD_RETURN_IF_ERROR(About(target_.shown(), workspace_.Open(manifest.job, options_.in_parts,
                                                              target_.ModeForWorkspace())));
    if (workspace_.RemoveOtherReleases())
      options_.warn("another release of quantd began this job, so all of it is done again");
    // Parts that disagree would each wait for files that never come.
    const bool rival = options_.in_parts && workspace_.HasRival();
    if (rival && !options_.overwrite && !workspace_.HasFinishedFiles()) {
      workspace_.Remove();
      return HasAnotherJob(target_.destination());
    }
    manifest_ = &manifest;
    for (const Entry& entry : manifest.weights) workspace_.Adopt(entry.name, entry.fingerprint);
    // Otherwise other jobs' files stay until this one is published, in case it is the slip.
    if (rival && options_.overwrite) DiscardOthers();
    return target_.CheckRoom(manifest.bytes - workspace_.UsedBytes());
  }

  std::string DataRoot() const override { return workspace_.folder(); }
  File TakeTurn(const Entry& entry) const override { return workspace_.TakeTurn(entry.name); }

  absl::StatusOr<std::optional<Json>> Finished(const Entry& entry) const override {
    std::optional<Receipt> receipt = workspace_.Finished(entry.name, entry.fingerprint);
    return receipt ? std::optional<Json>(std::in_place, std::move(receipt->results)) : std::nullopt;
  }

  absl::StatusOr<std::shared_ptr<const File>> Start(const Entry& entry) const override {
    QD_ASSIGN_OR_RETURN(File file, File::Create(workspace_.StartFile(entry.name), entry.mode));
    return std::shared_ptr<const File>(new File(std::move(file)), [](const File* started) {
      unlink(started->path().c_str());
      delete started;
    });
  }

  absl::Status Commit(const Entry& entry, const File& file, const Json& results,
                      const std::function<absl::Status()>& /*go_on*/) override {
    Receipt receipt{entry.fingerprint, results};
    // For the mark. Each part hashes its own files, while they are in its cache.
    if (options_.in_parts) {
      QD_ASSIGN_OR_RETURN(receipt.digest, Digest(file));
    }
    return workspace_.Commit(file, entry.name, receipt);
  }

  absl::StatusOr<bool> Publish(const std::function<absl::Status()>& go_on) override {
    File turn = workspace_.TakeTurn("output");
    QD_ASSIGN_OR_RETURN(const bool done, IsPublished(*manifest_));
    if (!done) {
      if (options_.in_parts) QD_RETURN_IF_ERROR(workspace_.Claim());
      QD_RETURN_IF_ERROR(PublishClaimed(go_on));
      DiscardOthers();
      DropStatistics();
    }
    turn = File();
    workspace_.Remove();
    return !done;
  }

  bool Abandon(bool rerun_may_help) override {
    if (manifest_ == nullptr) return false;
    const auto deadline = std::chrono::steady_clock::now() + kPublishing;
    while (options_.in_parts && !workspace_.HasFinishedFiles() && workspace_.ClaimedByAnother() &&
           std::chrono::steady_clock::now() < deadline)
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
    const bool finished = workspace_.HasFinishedFiles();
    if (options_.in_parts || (rerun_may_help && finished)) return finished;
    workspace_.Remove();
    return false;
  }

  void Discard(const Manifest& /*manifest*/) override { workspace_.Remove(); }

  bool HasWorkOf(const Manifest& manifest) const override {
    return !workspace_.FoldersOf(manifest.job).empty();
  }

  Json Stamps() const override {
    Json stamps;
    for (const Entry& entry : manifest_->weights)
      stamps[entry.name] = StampOf(workspace_.output() / entry.name);
    return stamps;
  }

  absl::StatusOr<bool> HasPublished(const Manifest& manifest, const Json& stamps) const override {
    return !target_.IsFilling() && std::ranges::all_of(manifest.weights, [&](const Entry& entry) {
      const std::string stamp =
          StampOf(options_.is_folder ? target_.real() / entry.name : target_.real());
      return !stamp.empty() && Member(stamps, entry.name) == stamp;
    });
  }

  bool Clear(const Manifest& manifest) override {
    std::error_code ignored;
    if (target_.IsFilling() ||
        (!fs::exists(target_.real(), ignored) && workspace_.HoldsReplaced(manifest.job)))
      return false;
    workspace_.RemoveIdle(manifest.job);
    return true;
  }

 private:
  // What the parts of a job leave beside their output, so that one that is run again knows it.
  Json ReadMark() const {
    if (!options_.in_parts) return {};
    Json mark = ParseJsonObject(ReadFile(target_.Hidden(".done"), kMaxHeaderBytes).value_or(""))
                    .value_or(Json());
    return Member(mark, "version") == kMarkVersion ? mark : Json();
  }

  absl::Status WriteMark(const std::map<std::string, std::string>& known) const {
    Json digests = Json::object();
    for (const auto& [name, digest] : known) {
      // JSON holds only UTF-8, and a file's name need not be that.
      QD_ASSIGN_OR_RETURN(digests[absl::CEscape(name)],
                          digest.empty() ? DigestOf(workspace_.output() / name) : digest);
    }
    return ReplaceFile(target_.Hidden(".done"), Dump(Json{{"version", kMarkVersion},
                                                          {"contents", manifest_->contents},
                                                          {"files", digests}}));
  }

  absl::Status PublishClaimed(const std::function<absl::Status()>& go_on) {
    std::map<std::string, std::string> digests;
    for (const Entry& entry : manifest_->others) {
      QD_ASSIGN_OR_RETURN(const File from, entry.open());
      QD_ASSIGN_OR_RETURN(const auto to, Start(entry));
      QD_RETURN_IF_ERROR(CopyFile(from, *to, go_on));
      QD_RETURN_IF_ERROR(workspace_.Commit(*to, entry.name));
      digests[entry.name] = "";
    }
    // A late part may have made the folder anew, and empty, since the files were seen.
    for (const Entry& entry : manifest_->weights) {
      const std::optional<Receipt> receipt = workspace_.Finished(entry.name, entry.fingerprint);
      if (!receipt) return LostAFinishedFile();
      digests[entry.name] = receipt->digest;
    }
    workspace_.RemoveOutputsBut([&](const std::string& name) { return digests.contains(name); });
    // Files may have been put there since the job began.
    QD_RETURN_IF_ERROR(target_.Check(*manifest_, options_));
    if (options_.in_parts) QD_RETURN_IF_ERROR(WriteMark(digests));
    return target_.Receive(workspace_.output(), *manifest_, options_);
  }

  void DiscardOthers() const {
    if (workspace_.RemoveOthers())
      options_.warn("discarded the finished files of a job with another source or other options");
  }

  const OutputOptions options_;
  const TargetPath target_;
  Workspace workspace_;
  // Null until it has begun.
  const Manifest* manifest_ = nullptr;
};

}  // namespace

std::unique_ptr<Output> NewFolderOutput(const Location& destination, const OutputOptions& options) {
  return std::make_unique<FolderOutput>(destination, options);
}

}  // namespace quantd
