#include "client/checkpoint/job/job_statistics.h"

#include <filesystem>
#include <set>

#include "absl/strings/str_join.h"
#include "base/hash.h"
#include "base/status_macros.h"
#include "base/version.h"
#include "client/checkpoint/calibration/worker.h"
#include "client/checkpoint/job/journal.h"

namespace quantd {
namespace {

namespace fs = std::filesystem;

// All of a file of up to 64 MiB, as a tokenizer's is.
constexpr int64_t kSampleBytes = 256 << 10;

// Differs once the data does. No two runs have the same pipe.
std::string StampOfData(const fs::path& text) {
  std::set<std::string> stamps;
  const auto add = [&](const fs::path& path) {
    struct stat status{};
    if (stat(path.c_str(), &status) != 0 || S_ISDIR(status.st_mode)) return;
    stamps.insert(S_ISREG(status.st_mode)
                      ? absl::StrCat(path.native(), " ", status.st_size, "@", ModifiedNs(status))
                      : UniqueSuffix());
  };
  add(text);
  std::error_code error;
  for (fs::recursive_directory_iterator entry(text, error), end; entry != end;
       entry.increment(error)) {
    // The job's own files may be among these, and `datasets` reads no hidden one.
    if (entry->path().filename().native().starts_with('.')) {
      entry.disable_recursion_pending();
    } else {
      add(entry->path());
    }
  }
  return absl::StrJoin(stamps, "\n");
}

// Of all that the statistics depend on, but for the weights and the config.
absl::StatusOr<std::string> KeyOf(const ModelRun& run, const Model& model) {
  Json all = {std::string(kVersion), run.AsJson(), StampOfData(run.text)};
  for (const auto& [name, mode] : model.side_files) {
    QD_ASSIGN_OR_RETURN(const File file, model.directory->Open(name));
    QD_ASSIGN_OR_RETURN(const std::string digest, SampledDigest(file, kSampleBytes));
    all.push_back({name, digest});
  }
  return Digest(Dump(all));
}

std::set<std::string> NamesIn(const Model& model) {
  std::set<std::string> names;
  for (const auto& [name, tensor] : model.tensors) names.insert(name);
  return names;
}

// A tensor that no file is made of is every part's to check.
std::set<std::string> NamesForPart(const Model& model, const Plan& plan, JobPart part) {
  std::set<std::string> names = NamesIn(model), own;
  const std::vector<std::span<const Step>> files = plan.Files();
  const std::vector<size_t> mine = part.FilesOf(files);
  for (size_t file = 0; file < files.size(); ++file) {
    const bool is_own = std::ranges::count(mine, file) > 0;
    for (const Step& step : files[file]) {
      for (const SourceTensor& tensor : step.Read()) {
        if (is_own && model.Find(tensor->name)) own.insert(tensor->name);
        names.erase(tensor->name);
      }
    }
  }
  names.merge(own);
  return names;
}

absl::StatusOr<Statistics> Reopen(const Output& output, const std::string& key, const Model& model,
                                  Observer& observer) {
  QD_ASSIGN_OR_RETURN(File kept, output.KeptStatistics());
  QD_ASSIGN_OR_RETURN(Model file, Model::Of(std::move(kept)));
  QD_ASSIGN_OR_RETURN(Statistics statistics, Statistics::Open(std::move(file), model));
  if (statistics.job() != key) return absl::NotFoundError("they are another job's");
  QD_RETURN_IF_ERROR(
      statistics.CheckWeights(model, NamesIn(model), [&] { return GoOn(observer); }));
  return statistics;
}

}  // namespace

absl::StatusOr<Statistics> OpenStatistics(const std::string& path, const Model& model,
                                          const JobContext& job) {
  QD_ASSIGN_OR_RETURN(Model file, job.OpenModel({"the statistics", path}));
  return Statistics::Open(std::move(file), model);
}

absl::StatusOr<Gathered> GatherStatistics(const v1::QuantizeSpec& spec, const Model& model,
                                          Output& output, const JobContext& job) {
  QD_RETURN_IF_ERROR(job.resources.check_daemons());
  const ModelRun run = job.RunOf(spec);
  QD_ASSIGN_OR_RETURN(const std::string key, KeyOf(run, model));
  if (!spec.dry_run()) {
    QD_RETURN_IF_ERROR(output.CheckIdle());
    absl::StatusOr<Statistics> kept = Reopen(output, key, model, job.observer);
    if (kept.ok()) return Gathered{*std::move(kept), /*resumed=*/true};
    if (absl::IsUnavailable(kept.status())) return kept.status();
    QD_RETURN_IF_ERROR(output.CheckUnclaimed());
  }
  QD_ASSIGN_OR_RETURN(Calibration calibration, Calibrate(run, model, job.observer, key));
  QD_ASSIGN_OR_RETURN(Model file, Model::Of(std::move(calibration.statistics)));
  QD_ASSIGN_OR_RETURN(Statistics statistics, Statistics::Open(std::move(file), model));
  if (!spec.dry_run()) {
    QD_RETURN_IF_ERROR(job.journal.WillKeepStatistics(spec.destination()));
    QD_RETURN_IF_ERROR(
        output.KeepStatistics(statistics.file().file, [&] { return GoOn(job.observer); }));
  }
  return Gathered{std::move(statistics)};
}

absl::StatusOr<bool> AreOfRun(const Statistics& statistics, const ModelRun& run,
                              const Model& model) {
  QD_ASSIGN_OR_RETURN(const std::string key, KeyOf(run, model));
  return statistics.job() == key;
}

WeightsCheck::WeightsCheck(const Statistics& statistics, const Model& model, const Plan& plan,
                           std::optional<JobPart> part, Observer& observer)
    : result_(std::async(
          std::launch::async, [&, names = NamesForPart(model, plan, part.value_or(JobPart{}))] {
            return statistics.CheckWeights(
                model, names, [&] { return abandoned_ ? absl::CancelledError() : GoOn(observer); });
          })) {}

}  // namespace quantd
