#include "client/checkpoint/job/context.h"

#include <unistd.h>

#include <cerrno>

#include "base/status_macros.h"
#include "client/checkpoint/calibration/worker.h"
#include "client/checkpoint/job/hub_source.h"
#include "client/checkpoint/model/earlier_outputs.h"
#include "client/checkpoint/model/file_kinds.h"
#include "client/checkpoint/output/pipeline.h"
#include "client/checkpoint/storage/remote_object.h"
#include "re2/re2.h"

namespace quantd {

namespace fs = std::filesystem;

absl::Status JobContext::WillWrite(std::vector<NamedLocation> outputs) {
  outputs_ = std::move(outputs);
  for (const NamedLocation& output : outputs_) {
    if (!output.text.empty()) QD_RETURN_IF_ERROR(resources.reach.CheckWrite(output.text));
  }
  return CheckApart(resources.files, outputs_);
}

void JobContext::LeaveOutInputs(std::vector<NamedLocation> inputs, Model& model) const {
  inputs.insert(inputs.end(), resources.files.begin(), resources.files.end());
  for (const NamedLocation& input : inputs) {
    const absl::StatusOr<Location> place = Location::Parse(input.text);
    if (input.text.empty() || !place.ok()) continue;
    std::erase_if(model.side_files, [&](const auto& file) {
      const absl::StatusOr<Location> own = Location::Parse((model.path / file.first).native());
      // A model's card is sometimes the text.
      if (IsKnownModelFile(file.first) || !own.ok() || !own->IsWithin(*place)) return false;
      model.left_out[file.first] = {LeftOut::kFile, "it is " + input.role + ", and may be private"};
      return true;
    });
  }
}

absl::Status JobContext::WillReadText(const ModelRun& run) const {
  if (run.trust_remote_code) QD_RETURN_IF_ERROR(resources.reach.CheckOwnCode());
  const std::string& text = run.text;
  if (text.empty()) return absl::OkStatus();
  QD_RETURN_IF_ERROR(Location::ParsePath(text).status());
  QD_RETURN_IF_ERROR(resources.reach.CheckInput(text));
  std::error_code ignored;
  const bool is_folder = fs::is_directory(text, ignored);
  QD_RETURN_IF_ERROR(CheckApart(std::array{NamedLocation{"--text", text, is_folder}}, outputs_));
  if (access(text.c_str(), R_OK) != 0) {
    const int error = errno;
    // A slip in a file's name is not sent to the Hub.
    static const RE2 of_a_file(R"((?i)\.(txt|jsonl?|ndjson|csv|tsv|parquet|arrow|gz|zst|zip)$)");
    if (error == ENOENT && LooksLikeHubId(text) && !RE2::PartialMatch(text, of_a_file))
      return absl::OkStatus();
    QD_RETURN_IF_ERROR(resources.reach.CheckRead(text));
    return ErrnoStatus(error, text);
  }
  if (is_folder || text.ends_with(".zip") || (run.split.empty() && run.subset.empty()))
    return absl::OkStatus();
  return Invalid("--split and --subset are for a folder or a Hugging Face id, and ", text,
                 " is one file");
}

// A new output may lie in a model's folder, and so may an earlier one that is replaced. All else
// there is the user's, whether or not the job reads it.
absl::Status JobContext::CheckFilesOf(const Model& model, const std::string& role) const {
  std::vector<NamedLocation> inputs = {{role, model.path, model.is_folder}};
  const auto add = [&](std::string_view name, bool is_folder = false) {
    inputs.push_back({"a file of " + role, model.path / name, is_folder});
  };
  if (!model.is_folder) return CheckApart(inputs, outputs_);
  // A new file with one of these names would change which model the folder holds.
  for (const std::string_view name : {kConfigName, kIndexName, kLoneName}) add(name);
  if (const std::string named = Text(Member(model.config, kWeightsKey)); !named.empty()) add(named);
  if (!model.index_name.empty()) add(model.index_name);
  for (const auto& shard : model.shards) add(shard->name);
  for (const auto& [name, mode] : model.side_files) add(name);
  for (const auto& [name, left] : model.left_out) {
    if (left.kind != LeftOut::kForeign) add(name, left.kind == LeftOut::kFolder);
  }
  // The folders that are left out have not been listed.
  QD_ASSIGN_OR_RETURN(const Location folder, Location::Parse(model.path.native()));
  for (const NamedLocation& output : outputs_) {
    if (output.text.empty()) continue;
    QD_ASSIGN_OR_RETURN(const Location place, Location::Parse(output.text));
    if (!place.IsWithin(folder)) continue;
    const fs::path name = place.path().lexically_relative(folder.path());
    if (IsUsersOwn(model, name)) add(name.native());
  }
  return CheckApart(inputs, outputs_);
}

absl::StatusOr<Model> JobContext::OpenOnHub(const Source& source) const {
  const HubModel hub{source.text, source.revision};
  if (source.headers_only) return ReadOnHub(hub, resources.reach.WithHubCache(), observer);
  if (source.before_fetch) QD_RETURN_IF_ERROR(source.before_fetch());
  return FetchFromHub(hub, resources.reach.WithHubCache(), observer);
}

absl::StatusOr<Model> JobContext::OpenAt(const Location& location) const {
  if (location.bucket().empty()) return Model::Open(location.shown(), resources.reach);
  QD_ASSIGN_OR_RETURN(const auto store, resources.open_store(location.bucket()));
  const fs::path& key = location.path();
  const std::string lone = key.extension() == ".safetensors" ? key.filename() : "";
  QD_ASSIGN_OR_RETURN(auto files, OpenPrefix(store, lone.empty() ? key : key.parent_path(), lone));
  return Model::Open(std::move(files), lone);
}

absl::StatusOr<Model> JobContext::OpenModel(const Source& source) const {
  QD_RETURN_IF_ERROR(resources.reach.CheckInput(source.text));
  QD_ASSIGN_OR_RETURN(const Location location, Location::Parse(source.text));
  std::error_code error;
  const bool there = !location.bucket().empty() || fs::exists(source.text, error);
  if (!there && (error || !LooksLikeHubId(source.text)))
    return ErrnoStatus(error ? error.value() : ENOENT, source.text);
  if (there && !source.revision.empty())
    return Invalid("--revision is for a Hugging Face id, and ", source.text, " is not one");
  if (there)
    QD_RETURN_IF_ERROR(
        CheckApart(std::array{NamedLocation{source.role, source.text, true}}, outputs_));
  QD_ASSIGN_OR_RETURN(Model model, there ? OpenAt(location) : OpenOnHub(source));
  // What is read on the Hub has no place that an output could reach.
  if (there || model.shards[0]->file.remote() == nullptr)
    QD_RETURN_IF_ERROR(CheckFilesOf(model, source.role));
  if (!source.weights_only) {
    QD_RETURN_IF_ERROR(model.side_fault);
    // They are copied last, and a job should not do all its work first.
    for (const auto& [name, mode] : model.side_files) {
      if (resources.reach.is_limited()) QD_RETURN_IF_ERROR(model.directory->Open(name).status());
    }
  }
  QD_RETURN_IF_ERROR(GoOn(observer));
  return model;
}

absl::StatusOr<std::unique_ptr<Output>> JobContext::OpenOutput(const std::string& destination,
                                                               bool is_folder, bool overwrite,
                                                               bool in_parts) const {
  if (in_parts && !is_folder)
    return Invalid(destination, " is one file, and has no parts for --shard");
  QD_ASSIGN_OR_RETURN(const Location location, Location::Parse(destination));
  QD_RETURN_IF_ERROR(resources.reach.CheckWrite(destination));
  const bool in_place = location.bucket().empty() && !resources.reach.MayWriteBeside(location);
  if (in_place && !is_folder) return ErrnoStatus(EISDIR, destination);
  const auto warn = [this](const std::string& warning) { observer.OnWarning(warning); };
  return Output::Open(location, {is_folder, overwrite, in_parts, warn, in_place},
                      resources.open_store);
}

absl::StatusOr<std::vector<CastError>> JobContext::Measure(const Plan& plan) const {
  QD_ASSIGN_OR_RETURN(const auto client, resources.connect(plan.ReadOnlyRoots()));
  return Pipeline(plan, *client,
                  BeginStage(observer, v1::JobStage::KIND_MEASURE, WorkBytes(plan.steps)))
      .Measure();
}

}  // namespace quantd
