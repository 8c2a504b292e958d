#include "client/checkpoint/output/runner.h"

#include <algorithm>
#include <atomic>
#include <map>
#include <numeric>

#include "absl/strings/str_join.h"
#include "base/source_fault.h"
#include "base/status_macros.h"
#include "client/checkpoint/output/pipeline.h"

namespace quantd {
namespace {

// How often a file is started afresh for daemons that come and go.
constexpr int kMaxTries = 8;
constexpr int kReceiptsAtOnce = 8;

// Writers of one file take turns, so it takes many files to fill fast storage. An interruption
// loses those that are open.
int FilesToFill(const Client& client) {
  return std::max(std::min(AvailableCores(), 16),
                  2 * static_cast<int>(client.fleet().connections().size()));
}

std::string DescribeDevices(const Client& client) {
  std::map<std::string, int> counts;
  for (const auto& connection : client.fleet().connections()) {
    const std::string& reason = connection->info().cpu_reason();
    for (const v1::Device& device : connection->info().devices()) {
      ++counts[device.is_gpu() ? device.model()
                               : absl::StrCat("CPU (", device.model(), ")",
                                              reason.empty() ? "" : ", because ", reason)];
    }
  }
  return absl::StrJoin(counts, "; ", [](std::string* out, const auto& entry) {
    absl::StrAppend(out, entry.first, entry.second > 1 ? absl::StrCat(" x", entry.second) : "");
  });
}

class Runner {
 public:
  Runner(const Plan& plan, const Model& source, const Manifest& manifest, JobPart part,
         Output& output, Observer& observer)
      : plan_(plan),
        source_(source),
        manifest_(manifest),
        part_(part),
        output_(output),
        observer_(observer),
        files_(plan.Files()) {
    written.results.resize(plan.steps.size());
  }

  absl::Status Run(const Resources& resources, const std::optional<Milestones>& milestones) {
    if (milestones) QD_RETURN_IF_ERROR(milestones->begin(manifest_));
    QD_RETURN_IF_ERROR(output_.Begin(manifest_));
    const std::vector<size_t> own = part_.FilesOf(files_);
    QD_ASSIGN_OR_RETURN(const std::vector<size_t> waiting, Unfinished(own));
    written.resumed_files = std::ssize(own) - std::ssize(waiting);
    QD_RETURN_IF_ERROR(WriteFiles(waiting, resources));
    written.written_files = std::ssize(waiting);

    std::vector<size_t> all(files_.size());
    std::iota(all.begin(), all.end(), 0);
    QD_ASSIGN_OR_RETURN(const std::vector<size_t> missing, Unfinished(all));
    if (std::ranges::find_first_of(missing, own) != missing.end()) return LostAFinishedFile();
    if (!missing.empty()) return absl::OkStatus();
    BeginStage(observer_, v1::JobStage::KIND_PUBLISH);
    for (const auto& shard : source_.shards) QD_RETURN_IF_ERROR(shard->CheckUnchanged());
    if (milestones) QD_RETURN_IF_ERROR(milestones->publish(written));
    QD_ASSIGN_OR_RETURN(written.published, output_.Publish([&] { return GoOn(observer_); }));
    written.complete = true;
    return absl::OkStatus();
  }

  Written written;

 private:
  // Takes the file's results from its receipt, if it has one.
  absl::StatusOr<bool> Collect(size_t file) {
    QD_ASSIGN_OR_RETURN(const std::optional<Json> receipt,
                        output_.Finished(manifest_.weights[file]));
    const auto results = receipt ? ResultsFromJson(*receipt) : std::nullopt;
    if (!results || results->size() != files_[file].size()) return false;
    std::ranges::copy(*results,
                      written.results.begin() + (files_[file].data() - plan_.steps.data()));
    return true;
  }

  absl::StatusOr<std::vector<size_t>> Unfinished(std::vector<size_t> files) {
    std::vector<char> finished(files_.size());
    QD_RETURN_IF_ERROR(ThreadPool(kReceiptsAtOnce)
                           .ForUntilError(std::ssize(files), [&](int64_t i) -> absl::Status {
                             QD_ASSIGN_OR_RETURN(finished[files[i]], Collect(files[i]));
                             return absl::OkStatus();
                           }));
    std::erase_if(files, [&](size_t file) { return finished[file]; });
    return files;
  }

  absl::Status WriteFiles(const std::vector<size_t>& waiting, const Resources& resources) {
    std::vector<std::string> roots = plan_.ReadOnlyRoots();
    const std::string root = output_.DataRoot();
    if (!root.empty()) roots.push_back(root);
    QD_ASSIGN_OR_RETURN(const std::shared_ptr<const Client> client, resources.connect(roots));
    written.devices = DescribeDevices(*client);
    int64_t bytes = 0;
    for (const size_t file : waiting) bytes += WorkBytes(files_[file]);
    const Client::Progress counting = BeginStage(observer_, v1::JobStage::KIND_WRITE, bytes);
    // One file's failure stops the others.
    std::atomic<bool> failed = false;
    const Client::Progress progress = [&](int64_t more) {
      return failed ? absl::CancelledError() : counting(more);
    };
    const Pipeline pipeline(plan_, *client, progress);
    written.shared_input = pipeline.shared_input();
    if (!root.empty()) {
      // No other file can have the probe's path, which has a random part.
      QD_ASSIGN_OR_RETURN(const auto probe, output_.Start({UniqueSuffix()}));
      written.shared_output = client->Shares({.file = probe.get()}, true);
    }
    return ThreadPool(output_.FilesAtOnce(FilesToFill(*client)))
        .ForUntilError(std::ssize(waiting), [&](int64_t i) {
          const absl::Status status =
              failed ? absl::OkStatus() : WriteFile(waiting[i], pipeline, *client, progress);
          return !status.ok() && !failed.exchange(true) ? status : absl::OkStatus();
        });
  }

  absl::Status WriteFile(size_t file, const Pipeline& pipeline, const Client& client,
                         const Client::Progress& progress) {
    const Manifest::Entry& entry = manifest_.weights[file];
    // The same part may be running twice.
    const File turn = output_.TakeTurn(entry);
    QD_ASSIGN_OR_RETURN(const bool finished, Collect(file));
    if (finished) return absl::OkStatus();
    for (int tries = 0; tries < kMaxTries; ++tries) {
      const int64_t losses = client.fleet().losses();
      QD_ASSIGN_OR_RETURN(const auto started, output_.Start(entry));
      QD_ASSIGN_OR_RETURN(const OutputFile output,
                          OutputFile::Create(*started, plan_, files_[file]));
      QD_ASSIGN_OR_RETURN(const std::vector<StepResult> results,
                          pipeline.Write(files_[file], output, written.shared_output));
      // A daemon that was cut off may yet write to this file, at any time.
      if (written.shared_output && client.fleet().losses() != losses) continue;
      // Each read of a remote file has checked it.
      for (const auto& shard : source_.shards) {
        if (shard->file.remote() == nullptr) QD_RETURN_IF_ERROR(shard->CheckUnchanged());
      }
      return output_.Commit(entry, *started, ResultsAsJson(results), [&] { return progress(0); });
    }
    return absl::UnavailableError(
        absl::StrCat("a daemon was lost in each of ", kMaxTries, " tries at ", entry.name));
  }

  const Plan& plan_;
  const Model& source_;
  const Manifest& manifest_;
  const JobPart part_;
  Output& output_;
  Observer& observer_;
  const std::vector<std::span<const Step>> files_;
};

}  // namespace

absl::StatusOr<Written> WritePlan(const Plan& plan, const Model& source,
                                  std::optional<JobPart> part, Output& output,
                                  const Resources& resources, Observer& observer,
                                  const std::optional<Milestones>& milestones) {
  QD_ASSIGN_OR_RETURN(const Manifest manifest, Manifest::Of(plan, source));
  Runner runner(plan, source, manifest, part.value_or(JobPart{}), output, observer);
  Written& written = runner.written;
  // A part may be run again at any time.
  QD_ASSIGN_OR_RETURN(written.complete, part ? output.IsPublished(manifest) : false);
  if (!written.complete) {
    absl::Status status = runner.Run(resources, milestones);
    if (written.complete) return written;
    if (!status.ok() && observer.ShouldStop()) status = GoOn(observer);
    if (milestones) return status;
    const bool kept = !status.ok() && output.Abandon(!IsSourceFault(status));
    // Another run of this job may have published it, and cleared up, at any point of that.
    written.complete =
        (part || absl::IsAborted(status)) && output.IsPublished(manifest).value_or(false);
    if (!written.complete && status.ok()) return written;
    if (!written.complete) {
      return !kept ? status
                   : Appending(status, absl::IsInvalidArgument(status)
                                           ? "; the finished files are kept for a rerun"
                                           : "; the same command resumes from the finished files");
    }
  }
  output.Discard(manifest);
  return written;
}

absl::Status WriteCopy(const File& file, Output& output, Observer& observer,
                       const std::optional<Milestones>& milestones) {
  const Manifest manifest = Manifest::OfLoneFile();
  const auto go_on = [&] { return GoOn(observer); };
  const auto write = [&]() -> absl::Status {
    if (milestones) QD_RETURN_IF_ERROR(milestones->begin(manifest));
    QD_RETURN_IF_ERROR(output.Begin(manifest));
    QD_ASSIGN_OR_RETURN(const auto started, output.Start(manifest.weights[0]));
    QD_RETURN_IF_ERROR(CopyFile(file, *started, go_on));
    QD_RETURN_IF_ERROR(output.Commit(manifest.weights[0], *started, Json::array(), go_on));
    if (milestones) QD_RETURN_IF_ERROR(milestones->publish({}));
    return output.Publish(go_on).status();
  };
  const absl::Status status = write();
  if (!status.ok() && !milestones) output.Abandon(/*rerun_may_help=*/false);
  return status;
}

}  // namespace quantd
