#include "client/checkpoint/output/runner.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>

#include "absl/cleanup/cleanup.h"
#include "base/status_macros.h"
#include "client/checkpoint/steps/fingerprint.h"
#include "client/checkpoint/output/sample.h"

namespace quantd {
namespace {

// How often a file is started afresh for daemons that come and go.
constexpr int kMaxTries = 8;

// Writers of one file take turns, so it takes many files to fill fast storage. An interruption
// loses those that are open.
int FilesAtOnce(const Client& client) {
  return std::max(std::min(AvailableCores(), 16),
                  2 * static_cast<int>(client.fleet().connections().size()));
}

// No other file can have the probe's path, which has a random part.
absl::StatusOr<bool> SharesFolder(const Client& client, const Workspace& workspace) {
  QD_ASSIGN_OR_RETURN(const File probe, File::Create(workspace.StartFile(UniqueSuffix())));
  const bool shared = client.Shares({.file = &probe}, true);
  unlink(probe.path().c_str());
  return shared;
}

}  // namespace

Runner::Runner(const Plan& plan, const Model& source, Destination& destination)
    : plan_(plan),
      source_(source),
      destination_(destination),
      fingerprints_(Fingerprints(plan).files),
      files_(plan.Files()),
      waiting_(destination.part().FilesOf(files_)) {
  outcome_.results.resize(plan.steps.size());
  AdoptLeftovers();
  outcome_.resumed_files =
      static_cast<int64_t>(std::erase_if(waiting_, [&](size_t file) { return Collect(file); }));
}

// A file that cannot be adopted is written again.
void Runner::AdoptLeftovers() {
  const Workspace& workspace = destination_.workspace();
  for (Receipt& leftover : workspace.Leftovers()) {
    const size_t file =
        std::ranges::find(fingerprints_, leftover.fingerprint) - fingerprints_.begin();
    const std::string name = OutputName(file, files_.size());
    if (leftover.fingerprint.empty()) {
      old_files_.push_back(std::move(leftover));
    } else if (file < files_.size() && leftover.file.filename() == name && !Collect(file)) {
      workspace.Adopt(leftover, name, fingerprints_[file]).IgnoreError();
    }
  }
  destination_.DiscardIfTold();
}

absl::StatusOr<bool> Runner::Holds(const std::filesystem::path& path, size_t file,
                                   const Pipeline& pipeline) const {
  return MatchesSample(path, plan_, files_[file], pipeline,
                       destination_.workspace().StartFile(UniqueSuffix()));
}

absl::StatusOr<bool> Runner::AdoptOldFile(size_t file, const Pipeline& pipeline) {
  if (old_files_.empty()) return false;
  const std::string header = OutputFile::HeaderOf(plan_, files_[file]);
  for (const Receipt& old : old_files_) {
    if (old.results.size() != files_[file].size() || !HasHeader(old.file, header)) continue;
    QD_ASSIGN_OR_RETURN(const bool right, Holds(old.file, file, pipeline));
    if (!right) continue;
    QD_RETURN_IF_ERROR(
        destination_.workspace().Adopt(old, OutputName(file, files_.size()), fingerprints_[file]));
    ++adopted_;
    return true;
  }
  return false;
}

absl::StatusOr<bool> Runner::WasPublishedByOldParts(const Pipeline& pipeline) {
  const std::optional<std::filesystem::path> folder = destination_.PublishedByOldParts();
  if (!folder) return false;
  bool same = true;
  for (size_t file = 0; file < files_.size() && same; ++file) {
    const std::filesystem::path path = *folder / OutputName(file, files_.size());
    same = HasHeader(path, OutputFile::HeaderOf(plan_, files_[file]));
    if (same) {
      QD_ASSIGN_OR_RETURN(same, Holds(path, file, pipeline));
    }
  }
  QD_RETURN_IF_ERROR(destination_.SettleOldParts(same));
  return same;
}

bool Runner::Collect(size_t file) {
  const auto results =
      destination_.workspace().Finished(OutputName(file, files_.size()), fingerprints_[file]);
  if (!results || results->size() != files_[file].size()) return false;
  std::ranges::copy(*results,
                    outcome_.results.begin() + (files_[file].data() - plan_.steps.data()));
  return true;
}

int64_t Runner::WorkLeft() const {
  int64_t bytes = 0;
  for (const size_t file : waiting_) bytes += WorkBytes(files_[file]);
  return bytes;
}

absl::Status Runner::WriteFile(size_t file, const Pipeline& pipeline, const Client& client) {
  const Workspace& workspace = destination_.workspace();
  const std::string name = OutputName(file, files_.size());
  // The same part may be running twice.
  const File turn = workspace.TakeTurn(name);
  if (Collect(file)) return absl::OkStatus();
  QD_ASSIGN_OR_RETURN(const bool adopted, AdoptOldFile(file, pipeline));
  if (adopted) return absl::OkStatus();
  for (int tries = 0; tries < kMaxTries; ++tries) {
    const int64_t losses = client.fleet().losses();
    const std::filesystem::path path = workspace.StartFile(name);
    const absl::Cleanup discard = [&] { unlink(path.c_str()); };
    QD_ASSIGN_OR_RETURN(const OutputFile output, OutputFile::Create(path, plan_, files_[file]));
    QD_ASSIGN_OR_RETURN(const std::vector<StepResult> results,
                        pipeline.Write(files_[file], output, outcome_.shared_output));
    // A daemon that was cut off may yet write to this file, at any time.
    if (outcome_.shared_output && client.fleet().losses() != losses) continue;
    for (const auto& shard : source_.shards) QD_RETURN_IF_ERROR(shard->CheckUnchanged());
    QD_RETURN_IF_ERROR(workspace.Commit(output.file(), name, fingerprints_[file], results));
    std::ranges::copy(results,
                      outcome_.results.begin() + (files_[file].data() - plan_.steps.data()));
    return absl::OkStatus();
  }
  return absl::UnavailableError(
      absl::StrCat("a daemon was lost in each of ", kMaxTries, " tries at ", name));
}

absl::StatusOr<Outcome> Runner::Run(const Client& client, const Client::Progress& progress) {
  // One file's failure stops the others.
  std::atomic<bool> failed = false;
  const Pipeline pipeline(plan_, client, [&](int64_t bytes) {
    return failed ? absl::CancelledError() : progress(bytes);
  });
  outcome_.shared_input = pipeline.shared_input();
  QD_ASSIGN_OR_RETURN(outcome_.shared_output, SharesFolder(client, destination_.workspace()));
  QD_ASSIGN_OR_RETURN(const bool done, WasPublishedByOldParts(pipeline));
  if (done) return absl::AlreadyExistsError("");
  QD_RETURN_IF_ERROR(
      ThreadPool(FilesAtOnce(client)).ForUntilError(std::ssize(waiting_), [&](int64_t i) {
        const absl::Status status =
            failed ? absl::OkStatus() : WriteFile(waiting_[i], pipeline, client);
        return !status.ok() && !failed.exchange(true) ? status : absl::OkStatus();
      }));
  outcome_.written_files = std::ssize(waiting_) - adopted_;
  outcome_.resumed_files += adopted_;
  // A part that release 0.1.0 finished will not run again.
  for (size_t file = 0; file < files_.size() && !old_files_.empty(); ++file) {
    const File turn = destination_.workspace().TakeTurn(OutputName(file, files_.size()));
    if (!Collect(file)) QD_RETURN_IF_ERROR(AdoptOldFile(file, pipeline).status());
  }

  size_t finished = 0;
  for (size_t file = 0; file < files_.size(); ++file) finished += Collect(file) ? 1 : 0;
  outcome_.complete = finished == files_.size() || destination_.PublishedByAPart();
  if (outcome_.complete) {
    QD_ASSIGN_OR_RETURN(outcome_.published, destination_.Publish(plan_, source_));
  } else if (destination_.part().count == 1) {
    return absl::AbortedError("a finished file was changed or removed before the job ended");
  }
  return outcome_;
}

}  // namespace quantd
