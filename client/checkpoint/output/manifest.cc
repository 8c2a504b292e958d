#include "client/checkpoint/output/manifest.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "base/hash.h"
#include "base/status_macros.h"
#include "client/checkpoint/steps/fingerprint.h"
#include "re2/re2.h"

namespace quantd {
namespace {

// A larger side file is only sampled.
constexpr int64_t kMostHashedBytes = 64 << 20;

std::string IndexOf(const Plan& plan) {
  Json index = {{"metadata", {{"total_size", plan.OutputBytes()}}}};
  const std::vector<std::span<const Step>> files = plan.Files();
  for (size_t i = 0; i < files.size(); ++i) {
    for (const Step& step : files[i]) {
      for (const TensorEntry& tensor : step.Written())
        index["weight_map"][tensor.name] = OutputName(i, files.size());
    }
  }
  return Dump(index);
}

Manifest::Entry TextEntry(std::string_view name, std::string text, mode_t mode = 0666) {
  return {std::string(name), "", mode,
          [text = std::move(text)] { return File::CreateInMemory(text); }};
}

absl::StatusOr<std::string> FingerprintOf(const Manifest::Entry& entry) {
  QD_ASSIGN_OR_RETURN(const File file, entry.open());
  if (file.remote() != nullptr) return Digest(file.remote()->Identity());
  QD_ASSIGN_OR_RETURN(const int64_t size, file.Size());
  return size > kMostHashedBytes ? SampledDigest(file) : Digest(file);
}

}  // namespace

std::string OutputName(size_t index, size_t count) {
  return count == 1 ? std::string(kLoneName)
                    : absl::StrFormat("model-%05d-of-%05d.safetensors", index + 1, count);
}

bool IsOwnFile(std::string_view name) {
  static const RE2 weights(R"(model(-\d+-of-\d+)?\.safetensors)");
  return name == kIndexName || name == kConfigName || name == kModelOptConfigName ||
         RE2::FullMatch(name, weights);
}

bool IsBareCard(std::string_view name, int64_t bytes,
                absl::FunctionRef<absl::StatusOr<std::string>()> read) {
  return name == kCardName && bytes < kMostHashedBytes &&
         read().value_or("").ends_with(kCardNoteEnd);
}

Manifest Manifest::Outline(const Plan& plan, const Model& source) {
  Manifest self{.bytes = plan.OutputBytes()};
  for (size_t i = 0, count = plan.Files().size(); i < count; ++i)
    self.weights.push_back({OutputName(i, count)});
  if (!plan.is_folder) return self;
  mode_t card_mode = 0666;
  for (const auto& [name, mode] : source.side_files) {
    if (name == kCardName && !plan.model_card.empty()) {
      card_mode = mode;
    } else if (name != kModelOptConfigName) {  // That describes the source's quantization.
      const auto open = [&source, name] { return source.directory->Open(name); };
      self.others.push_back({name, "", mode, open, /*copied=*/true});
    }
  }
  if (!plan.model_card.empty())
    self.others.push_back(TextEntry(kCardName, plan.model_card, card_mode));
  for (const auto& [name, config] : plan.other_configs)
    self.others.push_back(TextEntry(name, DumpConfig(config)));
  self.others.push_back(TextEntry(kIndexName, IndexOf(plan)));
  self.others.push_back(TextEntry(kConfigName, DumpConfig(plan.config), source.config_mode));
  return self;
}

absl::StatusOr<Manifest> Manifest::Of(const Plan& plan, const Model& source) {
  Manifest self = Outline(plan, source);
  const Fingerprints fingerprints(plan);
  for (size_t i = 0; i < self.weights.size(); ++i)
    self.weights[i].fingerprint = fingerprints.files[i];
  std::string all = self.job = fingerprints.whole;
  for (Entry& entry : self.others) {
    QD_ASSIGN_OR_RETURN(entry.fingerprint, FingerprintOf(entry));
    absl::StrAppend(&all, "/", entry.name, "/", entry.fingerprint);
  }
  self.contents = Digest(all);
  return self;
}

Manifest Manifest::OfLoneFile() {
  const std::string id = UniqueSuffix();
  return {.weights = {{OutputName(0, 1), id}}, .job = id, .contents = id};
}

bool Manifest::Replaces(const std::string& name) const {
  return IsOwnFile(name) || std::ranges::find(others, name, &Entry::name) != others.end();
}

}  // namespace quantd
