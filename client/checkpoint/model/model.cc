#include "client/checkpoint/model/model.h"

#include <fcntl.h>

#include <algorithm>
#include <cstring>
#include <ranges>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "base/printable.h"
#include "base/status_macros.h"
#include "base/thread_pool.h"
#include "client/checkpoint/model/earlier_outputs.h"
#include "client/checkpoint/model/side_files.h"
#include "client/job.h"
#include "re2/re2.h"

namespace quantd {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxFaultLines = 20;
// Each is a round trip or two, where the files are remote.
constexpr int kHeadersAtOnce = 8;

// Tensor names to file names.
using WeightMap = std::map<std::string, std::string>;

// Empty if the name leads out of its folder.
std::string NameWithin(const std::string& text) {
  const fs::path name = fs::path(text).lexically_normal();
  return name.empty() || name.is_absolute() || *name.begin() == ".." ? "" : name.native();
}

absl::StatusOr<std::unique_ptr<Shard>> OpenShard(const Directory& directory,
                                                 const std::string& name) {
  auto shard = std::make_unique<Shard>(name);
  QD_ASSIGN_OR_RETURN(shard->file, directory.Open(name));
  // Errors give the name that the user knows, and not the blob that a cache links it to.
  QD_ASSIGN_OR_RETURN(shard->header, ReadHeader(shard->file));
  if (shard->file.remote() != nullptr) return shard;
  QD_ASSIGN_OR_RETURN(const struct stat status, shard->file.Stat());
  shard->modified_ns = ModifiedNs(status);
  QD_ASSIGN_OR_RETURN(const fs::path real, shard->file.RealPath());
  QD_ASSIGN_OR_RETURN(shard->file, shard->file.Reopen(O_RDONLY, real));
  return shard;
}

absl::Status AddShard(absl::StatusOr<std::unique_ptr<Shard>> shard, Model& model) {
  QD_RETURN_IF_ERROR(shard.status());
  const Shard& added = *model.shards.emplace_back(*std::move(shard));
  for (const TensorEntry& entry : added.header.tensors) {
    if (!model.tensors.emplace(entry.name, SourceTensor{&added, &entry}).second)
      return Invalid((model.path / added.name).native(), ": tensor ", entry.name,
                     " is in another file too");
  }
  return absl::OkStatus();
}

void AddIndexedShards(const WeightMap& map, Model& model, Faults& faults) {
  std::set<std::string> files, added;
  for (const auto& [tensor, file] : map) files.insert(file);
  const std::vector<std::string> names(files.begin(), files.end());
  std::vector<absl::StatusOr<std::unique_ptr<Shard>>> shards(names.size());
  ThreadPool(std::min<int>(names.size(), kHeadersAtOnce)).For(std::ssize(names), [&](int64_t i) {
    shards[i] = OpenShard(*model.directory, names[i]);
  });
  for (size_t i = 0; i < names.size(); ++i) {
    const absl::Status status = AddShard(std::move(shards[i]), model);
    faults.Add(status);
    if (!status.ok()) continue;
    added.insert(names[i]);
    for (const TensorEntry& tensor : model.shards.back()->header.tensors) {
      if (!map.contains(tensor.name) || map.at(tensor.name) != names[i])
        model.misfiled.push_back(tensor.name);
    }
  }
  for (const auto& [tensor, file] : map) {
    if (added.contains(file) && !model.Find(tensor))
      faults.Add(Invalid((model.path / file).native(), ": lacks tensor ", tensor,
                         ", which the index names"));
  }
}

absl::StatusOr<std::string> FindLoneFile(const Directory& directory) {
  if (directory.Has(kLoneName)) return std::string(kLoneName);
  QD_ASSIGN_OR_RETURN(const std::vector<Directory::Entry> entries, directory.List(""));
  std::vector<std::string> found;
  for (const Directory::Entry& entry : entries) {
    if (entry.name.extension() == ".safetensors" && !entry.name.native().starts_with('.'))
      found.push_back(entry.name);
  }
  for (size_t i = found.size(); i-- > 0 && found.size() > 1;) {
    if (found[i] == "adapter_model.safetensors" || IsLoneOutput(directory, found[i]))
      found.erase(found.begin() + i);
  }
  if (found.empty())
    return Invalid(directory.path().native(),
                   ": no .safetensors file; weights in other containers are not read");
  if (found.size() > 1 || absl::StrContains(found[0], "-of-")) {
    return Invalid(directory.path().native(), ": no model.safetensors, and no ", kIndexName,
                   " to say which files are the model");
  }
  return found[0];
}

// The model's one file or its index. Saving twice into one folder can leave both.
absl::StatusOr<std::string> FindWeights(const Model& model) {
  const Directory& directory = *model.directory;
  // Some tools rename the file and leave the config, so one that is not there is passed over.
  if (std::string named = NameWithin(Text(Member(model.config, kWeightsKey)));
      !named.empty() && directory.Has(named))
    return named;
  if (!directory.Has(kIndexName)) return FindLoneFile(directory);
  if (!directory.Has(kLoneName)) return std::string(kIndexName);
  QD_ASSIGN_OR_RETURN(const WeightMap map, ReadIndex(directory, kIndexName));
  const auto files = std::views::values(map);
  if (std::ranges::count(files, kLoneName) > 0) return std::string(kIndexName);
  if (std::ranges::none_of(files, [&](const std::string& name) { return directory.Has(name); }))
    return std::string(kLoneName);
  return Invalid(model.path.native(), " holds two models, model.safetensors and the files of ",
                 kIndexName, "; remove the stale one");
}

absl::Status ReadModelConfig(Model& model) {
  if (!model.directory->Has(kConfigName)) return absl::OkStatus();
  QD_ASSIGN_OR_RETURN(const File file, model.directory->Open(kConfigName));
  QD_ASSIGN_OR_RETURN(model.config, ReadConfig(file));
  return absl::OkStatus();
}

absl::Status ReadWeights(Model& model, Faults& faults) {
  QD_ASSIGN_OR_RETURN(const std::string name, FindWeights(model));
  if (!name.ends_with(".index.json")) return AddShard(OpenShard(*model.directory, name), model);
  model.index_name = name;
  QD_ASSIGN_OR_RETURN(const WeightMap map, ReadIndex(*model.directory, name));
  AddIndexedShards(map, model, faults);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<WeightMap> ReadIndex(const Directory& directory, std::string_view name) {
  QD_ASSIGN_OR_RETURN(const File file, directory.Open(name));
  const std::string& path = file.path().native();
  QD_ASSIGN_OR_RETURN(const std::string text, ReadFile(file, kMaxHeaderBytes));
  QD_ASSIGN_OR_RETURN(const Json index, About(path, ParseJsonObject(DecodeText(text))));
  const Json& entries = Member(index, "weight_map");
  if (!entries.is_object() || entries.empty()) return Invalid(path, ": no weight_map");
  WeightMap map;
  for (const auto& [tensor, holder] : entries.items()) {
    map[tensor] = NameWithin(Text(holder));
    if (map[tensor].empty())
      return Invalid(path, ": tensor ", tensor, " is not in a file of this folder");
  }
  return map;
}

absl::StatusOr<std::vector<float>> SourceTensor::ReadFloats() const {
  const std::optional<DType> dtype = WideType(entry->dtype);
  if (!dtype && entry->dtype != "F8_E8M0")
    return Invalid("tensor ", entry->name, " is ", entry->dtype, ", not BF16, F16 or F32");
  std::vector<uint8_t> bytes(entry->bytes);
  QD_RETURN_IF_ERROR(shard->file.Read(entry->offset, entry->bytes, bytes.data()));
  std::vector<float> values(entry->bytes / (dtype ? SizeOf(*dtype) : 1));
  if (!dtype) {
    std::ranges::transform(bytes, values.begin(),
                           [](uint8_t code) { return MxFp8::Scale::Value(code, {}); });
    return values;
  }
  for (size_t i = 0; i < values.size(); ++i) {
    uint32_t bits = 0;
    std::memcpy(&bits, &bytes[i * SizeOf(*dtype)], SizeOf(*dtype));
    values[i] = WidenScalar(*dtype, bits);
  }
  return values;
}

absl::StatusOr<Model> Model::Open(const fs::path& path, const Reach& reach) {
  std::error_code error;
  if (!fs::is_directory(path, error))
    return Open(Directory::OnDisk(path.parent_path(), reach), path.filename());
  QD_ASSIGN_OR_RETURN(Model model, Open(Directory::OnDisk(path, reach)));
  if (std::string owner, name, commit; RE2::FullMatch(
          fs::canonical(path, error).native(),
          ".*/models--([^/]+?)--([^/]+)/snapshots/([0-9a-f]{40})", &owner, &name, &commit))
    model.hub = {absl::StrCat(owner, "/", name), commit};
  return model;
}

absl::StatusOr<Model> Model::Open(std::shared_ptr<const Directory> directory,
                                  const std::string& lone) {
  Model model{
      .path = directory->path(), .is_folder = lone.empty(), .directory = std::move(directory)};
  if (!model.is_folder) {
    model.path /= lone;
    QD_RETURN_IF_ERROR(AddShard(OpenShard(*model.directory, lone), model));
    return model;
  }
  Faults faults;
  faults.Add(ReadModelConfig(model));
  faults.Add(ReadWeights(model, faults));
  QD_RETURN_IF_ERROR(faults.status());
  FindSideFiles(model);
  return model;
}

absl::StatusOr<Model> Model::Of(File file) {
  Model model{.path = file.path()};
  auto shard = std::make_unique<Shard>("", std::move(file));
  QD_ASSIGN_OR_RETURN(shard->header, ReadHeader(shard->file));
  QD_RETURN_IF_ERROR(AddShard(std::move(shard), model));
  return model;
}

absl::Status Shard::CheckUnchanged() const {
  if (file.remote() != nullptr) return file.remote()->CheckUnchanged();
  QD_ASSIGN_OR_RETURN(const struct stat status, file.Stat());
  if (ModifiedNs(status) == modified_ns) return absl::OkStatus();
  return absl::AbortedError(absl::StrCat(file.path().native(), " changed while it was read"));
}

SourceTensor Model::Find(std::string_view name) const {
  const auto found = tensors.find(name);
  return found == tensors.end() ? SourceTensor{} : found->second;
}

bool Model::IsAdapter() const {
  const auto lora = [](const auto& tensor) { return absl::StrContains(tensor.first, ".lora_"); };
  return (!tensors.empty() && std::ranges::all_of(tensors, lora)) ||
         (is_folder && shards.size() == 1 && shards[0]->name == "adapter_model.safetensors");
}

const Config& Model::TextConfig() const {
  const Config* inner = &config;
  for (const char* key : {"thinker_config", "language_config", "llm_config", "text_config"}) {
    if (Member(*inner, key).is_object()) inner = &Member(*inner, key);
  }
  return *inner;
}

const Config& Model::Setting(std::string_view key) const {
  const Config& own = Member(config, key);
  return own.is_null() ? Member(TextConfig(), key) : own;
}

void Faults::Add(const absl::Status& status) {
  if (status.ok()) return;
  if (code_ == absl::StatusCode::kOk) code_ = status.code();
  lines_.push_back(Printable(status.message()));
}

absl::Status Faults::status() const {
  std::string text =
      absl::StrJoin(std::span(lines_).first(std::min(lines_.size(), kMaxFaultLines)), "\n");
  if (lines_.size() > kMaxFaultLines)
    absl::StrAppend(&text, "\nand ", lines_.size() - kMaxFaultLines, " more faults");
  return InLines({code_, text});
}

int64_t Model::TensorBytes() const {
  int64_t bytes = 0;
  for (const auto& [name, tensor] : tensors) bytes += tensor->bytes;
  return bytes;
}

}  // namespace quantd
