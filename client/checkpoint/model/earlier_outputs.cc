#include "client/checkpoint/model/earlier_outputs.h"

#include <algorithm>
#include <array>

#include "re2/re2.h"

namespace quantd {
namespace {

namespace fs = std::filesystem;

bool IsReport(const File& file) {
  static const RE2 start(R"(^\{\n +"version": \d+,\n +"destination": )");
  std::string text(48, ' ');
  return file.Read(0, std::ssize(text), text.data()).ok() && RE2::PartialMatch(text, start);
}

bool IsBeingWritten(const Directory& directory, const fs::path& folder) {
  return std::ranges::any_of(
      directory.List(folder).value_or(std::vector<Directory::Entry>()), [](const auto& entry) {
        const std::string name = entry.name.filename();
        return name == ".quantd" || (name.starts_with(".quantd-") && name.ends_with(".filling"));
      });
}

bool IsQuantized(const Config& config) { return !Member(config, "quantization_config").is_null(); }

}  // namespace

bool IsLoneOutput(const Directory& directory, const fs::path& name) {
  const absl::StatusOr<File> file = directory.Open(name);
  if (!file.ok()) return false;
  const absl::StatusOr<Header> header = ReadHeader(*file);
  if (!header.ok()) return IsReport(*file);
  return header->metadata.contains(kStatisticsKey) || header->metadata.contains(kCastKey);
}

Twin TwinIn(const Model& model, const fs::path& folder) {
  if (IsBeingWritten(*model.directory, folder)) return Twin::kOutput;
  const absl::StatusOr<File> file = model.directory->Open(folder / kConfigName);
  const Config other = file.ok() ? ReadConfig(*file).value_or(Config()) : Config();
  // The output of a lone file has nothing else in its config.
  if (IsQuantized(other) && other.size() == 1) return Twin::kOutput;
  const auto same = [&](const char* key) {
    return Member(other, key) == Member(model.config, key);
  };
  if (other.is_null() ||
      !std::ranges::all_of(std::array{"model_type", "hidden_size", "num_hidden_layers"}, same))
    return Twin::kNone;
  return IsQuantized(other) || IsQuantized(model.config) ? Twin::kOutput : Twin::kOriginal;
}

bool IsUsersOwn(const Model& model, const fs::path& name) {
  const Directory& directory = *model.directory;
  if (directory.Has(name / kConfigName)) return TwinIn(model, name) != Twin::kOutput;
  return directory.Open(name).ok() && !IsLoneOutput(directory, name);
}

}  // namespace quantd
