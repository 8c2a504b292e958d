#include "client/checkpoint/calibration/worker.h"

#include <list>

#include "absl/strings/str_replace.h"
#include "base/hub_names.h"
#include "base/program.h"
#include "base/status_macros.h"
#include "base/subprocess.h"
#include "client/checkpoint/calibration/listing.h"
#include "client/checkpoint/calibration/statistics.h"

namespace quantd {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kProgressSteps = 1'000'000;

std::string NeedsOf(const ModelRun& run) {
  const bool remote = run.reach.is_limited();
  return absl::StrCat(
      "running a model needs Python with PyTorch, transformers and the quantd package",
      remote ? " on the daemon's host" : "",
      ": pip install 'quantd[calibrate]', or set QUANTD_PYTHON", remote ? " for the daemon" : "");
}

absl::StatusOr<Subprocess> StartPython(const fs::path& request) {
  // No file in the working folder may pass for a module.
  std::map<std::string, std::string> variables = {{"PYTHONSAFEPATH", "1"}};
  // The worker of this very build: in a package, or in Bazel's runfiles. A wheel has installed it.
  const fs::path program = fs::read_symlink("/proc/self/exe");
  const std::string had = Variable("PYTHONPATH");
  for (const fs::path& folder :
       {program.parent_path().parent_path() / "python",
        fs::path(program.native() + ".runfiles") / "quantd/client/python/src"}) {
    if (fs::exists(folder / "quantd/contract.binpb"))
      variables["PYTHONPATH"] = absl::StrCat(folder.native(), had.empty() ? "" : ":", had);
  }
  const auto start = [&](const std::string& python) {
    return Subprocess::Start({python, "-m", "quantd._model", request}, variables);
  };
  if (const std::string python = Variable("QUANTD_PYTHON"); !python.empty()) return start(python);
  // bazelw has the first on the PATH.
  absl::StatusOr<Subprocess> pinned = start("quantd-python");
  return pinned.ok() ? std::move(pinned) : start("python3");
}

// One run of the worker, with a folder for its files. It removes that itself if this process dies.
struct Worker {
  static absl::StatusOr<Worker> Prepare(const ModelRun& run, Observer& observer) {
    QD_ASSIGN_OR_RETURN(auto folder, TemporaryFolder::Create());
    return Worker{run, observer, std::move(folder)};
  }

  // The worker reads files itself, so a remote model is first copied into the folder.
  absl::StatusOr<const Model*> Local(const Model& model) {
    if (model.shards[0]->file.remote() == nullptr) return &model;
    QD_RETURN_IF_ERROR(ListWeights(model, std::nullopt).status());
    const fs::path copy = folder->path() / absl::StrCat("model", addresses.size());
    addresses.emplace_back(copy, model.path);
    std::vector<std::string> names = {std::string(kConfigName)};
    if (!model.index_name.empty()) names.push_back(model.index_name);
    for (const auto& shard : model.shards) names.push_back(shard->name);
    for (const auto& [name, mode] : model.side_files) names.push_back(name);
    for (const std::string& name : names) {
      std::error_code ignored;
      fs::create_directories((copy / name).parent_path(), ignored);
      QD_ASSIGN_OR_RETURN(const File from, model.directory->Open(name));
      QD_ASSIGN_OR_RETURN(const File to, File::Create(copy / name));
      QD_RETURN_IF_ERROR(CopyFile(from, to, [&] { return GoOn(observer); }));
    }
    QD_ASSIGN_OR_RETURN(Model local, Model::Open(copy));
    return &copies.emplace_back(std::move(local));
  }

  absl::StatusOr<Json> List(const Model& model, const std::optional<Server>& server = {}) {
    QD_ASSIGN_OR_RETURN(const Model* const local, Local(model));
    return ListWeights(*local, server);
  }

  absl::StatusOr<Json> Run(v1::JobStage::Kind stage, Json request) const {
    request.update(run.AsJson());
    request.update({{"work", folder->path()},
                    {"on_cpu", run.on_cpu},
                    {"reach", run.reach.AsJson()},
                    {"hub_token_file", HubTokenFile()}});
    QD_RETURN_IF_ERROR(ReplaceFile(folder->path() / "request.json", Dump(request)));
    absl::StatusOr<Subprocess> python = StartPython(folder->path() / "request.json");
    if (!python.ok()) return Invalid(python.status().message(), "; ", NeedsOf(run));
    BeginStage(observer, stage, kProgressSteps);
    int64_t done = 0;
    Json last;
    while (const auto line = python->ReadLine([&] { return observer.ShouldStop(); })) {
      last = ParseJsonObject(*line).value_or(last);
      if (last.contains("warning")) observer.OnWarning(Said(last["warning"]));
      if (!last.contains("share")) continue;
      const auto now = static_cast<int64_t>(last["share"].get<double>() * kProgressSteps);
      observer.OnProgress(now - std::exchange(done, now));
    }
    QD_RETURN_IF_ERROR(GoOn(observer));
    const int code = python->Wait();
    if (last.contains("refusal")) return Invalid(Said(last["refusal"]));
    if (last.contains("failure")) return absl::InternalError(Said(last["failure"]));
    if (code == 0 && last.contains("result")) return last["result"];
    if (code > 128)
      return absl::UnavailableError(
          absl::StrCat("the model's run was ended by signal ", code - 128));
    if (last.is_null()) return Invalid(NeedsOf(run));
    return absl::InternalError(absl::StrCat("the model's run ended with code ", code));
  }

  std::string Said(const Json& message) const {
    return absl::StrReplaceAll(Text(message), addresses);
  }

  const ModelRun& run;
  Observer& observer;
  std::unique_ptr<TemporaryFolder> folder;
  // Each copy's path, and its model's address.
  std::vector<std::pair<std::string, std::string>> addresses;
  std::list<Model> copies;
};

// With no part of the path that leads to it.
std::string NameOf(const Model& model) {
  if (model.hub) return model.hub->id;
  std::error_code remote;
  const fs::path real = fs::canonical(model.path, remote);
  return (remote ? model.path : real).filename();
}

}  // namespace

Json ModelRun::AsJson() const {
  return {{"text", text},
          {"split", split},
          {"subset", subset},
          {"column", column},
          {"tokens", tokens},
          {"trust_remote_code", trust_remote_code},
          {"no_backward", no_backward}};
}

absl::StatusOr<Calibration> Calibrate(const ModelRun& run, const Model& model, Observer& observer,
                                      const std::string& job) {
  QD_ASSIGN_OR_RETURN(Worker worker, Worker::Prepare(run, observer));
  QD_ASSIGN_OR_RETURN(const Model* const local, worker.Local(model));
  QD_ASSIGN_OR_RETURN(const Json listing, worker.List(*local));
  QD_ASSIGN_OR_RETURN(const Json identity, IdentityOf(*local, [&] { return GoOn(observer); }));
  Json own = {{"version", kStatisticsVersion}, {"source", NameOf(model)}, {"identity", identity}};
  if (!job.empty()) own["job"] = job;
  const fs::path statistics = worker.folder->path() / "statistics.safetensors";
  QD_ASSIGN_OR_RETURN(Json about,
                      worker.Run(v1::JobStage::KIND_CALIBRATE, {{"command", "calibrate"},
                                                                {"model", listing},
                                                                {"about", own},
                                                                {"statistics", statistics}}));
  for (const auto& shard : local->shards) QD_RETURN_IF_ERROR(shard->CheckUnchanged());
  QD_ASSIGN_OR_RETURN(File file, File::OpenToRead(statistics));
  return Calibration{std::move(file), std::move(about)};
}

absl::StatusOr<Json> Evaluate(const ModelRun& run, const Model& model, const Model& original,
                              const std::optional<Server>& server, Observer& observer) {
  QD_ASSIGN_OR_RETURN(Worker worker, Worker::Prepare(run, observer));
  QD_ASSIGN_OR_RETURN(const Json listing, worker.List(model, server));
  QD_ASSIGN_OR_RETURN(const Json against, worker.List(original));
  return worker.Run(v1::JobStage::KIND_EVALUATE,
                    {{"command", "evaluate"}, {"model", listing}, {"original", against}});
}

}  // namespace quantd
