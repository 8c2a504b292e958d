#include "client/checkpoint/calibration/worker.h"

#include <cerrno>
#include <cstdlib>
#include <fstream>

#include "base/status_macros.h"
#include "client/checkpoint/storage/mirror.h"
#include "client/checkpoint/calibration/listing.h"
#include "client/checkpoint/calibration/statistics.h"
#include "client/cli/progress.h"
#include "base/subprocess.h"
#include "client/checkpoint/job/summary.h"

namespace quantd {
namespace {

namespace fs = std::filesystem;

// Of a corpus, only as much is read as could be needed.
constexpr int64_t kLeastTextBytes = 64 << 20, kTextBytesOfAToken = 64;

// The worker of this very build: in a package, or in Bazel's runfiles. In a wheel, it is installed.
void FindPackage() {
  const fs::path program = fs::read_symlink("/proc/self/exe");
  for (const fs::path& folder :
       {program.parent_path().parent_path() / "python",
        fs::path(program.native() + ".runfiles") / "quantd/client/python/src"}) {
    if (!fs::exists(folder / "quantd/contract.binpb")) continue;
    const char* had = std::getenv("PYTHONPATH");
    setenv("PYTHONPATH",
           (had == nullptr ? folder.native() : absl::StrCat(folder.native(), ":", had)).c_str(), 1);
  }
}

absl::StatusOr<Subprocess> StartWorker(const fs::path& request) {
  FindPackage();
  // No file in the working folder may pass for a module.
  setenv("PYTHONSAFEPATH", "1", 1);
  const auto start = [&](const char* python) {
    return Subprocess::Start({python, "-m", "quantd._model", request});
  };
  if (const char* python = std::getenv("QUANTD_PYTHON")) return start(python);
  // bazelw has the first on the PATH.
  absl::StatusOr<Subprocess> pinned = start("quantd-python");
  return pinned.ok() ? std::move(pinned) : start("python3");
}

absl::Status CopyText(const RunFlags& flags, const fs::path& to) {
  std::ifstream stream(flags.text, std::ios::binary);
  std::string bytes(kLeastTextBytes + kTextBytesOfAToken * flags.tokens, '\0');
  if (!stream || stream.read(bytes.data(), std::ssize(bytes)).bad())
    return ErrnoStatus(errno, flags.text);
  bytes.resize(stream.gcount());
  std::string text = DecodeText(bytes);
  if (const size_t end = text.rfind('\n'); !stream.eof() && end != std::string::npos)
    text.resize(end);
  return ReplaceFile(to, text);
}

absl::StatusOr<Json> Listed(const Model& model) {
  QD_ASSIGN_OR_RETURN(Json listing, ListWeights(model));
  QD_RETURN_IF_ERROR(Download(model));
  return listing;
}

absl::StatusOr<Json> RunWorker(const CommonFlags& common, const RunFlags& flags, Json request) {
  constexpr std::string_view kNeeds =
      "running a model needs Python with PyTorch, transformers and the quantd package: pip install "
      "'quantd[calibrate]', or set QUANTD_PYTHON";
  QD_ASSIGN_OR_RETURN(const auto folder, TemporaryFolder::Create());
  request.update({{"work", folder->path()},
                  {"tokens", flags.tokens},
                  {"text_name", flags.text},
                  {"trust_remote_code", flags.trust_remote_code},
                  {"on_cpu", common.daemons.devices.starts_with("cpu")}});
  if (!flags.text.empty()) QD_RETURN_IF_ERROR(CopyText(flags, folder->path() / "text"));
  QD_RETURN_IF_ERROR(ReplaceFile(folder->path() / "request.json", Dump(request)));
  absl::StatusOr<Subprocess> worker = StartWorker(folder->path() / "request.json");
  if (!worker.ok()) return Invalid(worker.status().message(), "; ", kNeeds);
  constexpr int64_t kSteps = 1'000'000;
  ProgressBar bar(kSteps, common.json_progress, /*rate=*/false);
  int64_t done = 0;
  Json last;
  while (const std::optional<std::string> line = worker->ReadLine()) {
    last = ParseJsonObject(*line).value_or(last);
    if (last.contains("warning")) Warn(Text(last["warning"]));
    if (!last.contains("share")) continue;
    const auto now = static_cast<int64_t>(last["share"].get<double>() * kSteps);
    bar.Add(now - std::exchange(done, now));
  }
  const int code = worker->Wait();
  if (last.contains("refusal")) return Invalid(Text(last["refusal"]));
  if (code == 0 && last.contains("result")) return last["result"];
  if (last.is_null()) return Invalid(kNeeds);
  return absl::InternalError(absl::StrCat("the model's run ended with code ", code));
}

}  // namespace

absl::StatusOr<Json> Calibrate(const CommonFlags& common, const RunFlags& flags, const Model& model,
                               const fs::path& statistics) {
  QD_ASSIGN_OR_RETURN(const Json listing, Listed(model));
  QD_ASSIGN_OR_RETURN(const Json identity, IdentityOf(model));
  const std::string source =
      model.hub ? model.hub->id
                : fs::path(WithAddresses(fs::canonical(model.path).native())).filename().native();
  return RunWorker(common, flags,
                   {{"command", "calibrate"},
                    {"model", listing},
                    {"identity", identity},
                    {"source", source},
                    {"statistics", fs::absolute(statistics)}});
}

absl::StatusOr<Json> Evaluate(const CommonFlags& common, const RunFlags& flags, const Model& model,
                              const Model& original) {
  QD_ASSIGN_OR_RETURN(const Json listing, Listed(model));
  QD_ASSIGN_OR_RETURN(const Json against, Listed(original));
  return RunWorker(common, flags,
                   {{"command", "evaluate"}, {"model", listing}, {"original", against}});
}

}  // namespace quantd
