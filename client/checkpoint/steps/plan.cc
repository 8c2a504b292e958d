#include "client/checkpoint/steps/plan.h"

#include <algorithm>
#include <set>
#include <utility>

#include "base/status_macros.h"

namespace quantd {
namespace {

// Writers of one file take turns, so a checkpoint is cut into enough files to write at once.
constexpr int64_t kWantedFiles = 32;
constexpr int64_t kMinFileBytes = 256'000'000, kMaxFileBytes = 5'000'000'000;

}  // namespace

int64_t Plan::InputBytes() const {
  int64_t bytes = 0;
  for (const Step& step : steps) bytes += step.InputBytes();
  return bytes;
}

int64_t Plan::OutputBytes() const {
  int64_t bytes = 0;
  for (const Step& step : steps) bytes += step.OutputBytes();
  return bytes;
}

int64_t Plan::FileBytes() const {
  int64_t bytes = OutputBytes();
  for (const std::span<const Step> file : Files()) {
    Header header = HeaderOf(file);
    bytes += std::ssize(LayOut(header));
  }
  return bytes;
}

Header Plan::HeaderOf(std::span<const Step> file) const {
  Header header{.metadata = metadata};
  for (const Step& step : file)
    std::ranges::move(step.Written(), std::back_inserter(header.tensors));
  return header;
}

std::set<const Shard*> Plan::Shards() const {
  std::set<const Shard*> shards;
  for (const Step& step : steps) {
    for (const SourceTensor& input : step.Read()) shards.insert(input.shard);
  }
  return shards;
}

std::vector<std::string> Plan::ReadOnlyRoots() const {
  std::set<std::string> roots;
  for (const Shard* shard : Shards()) {
    if (shard->file.remote() == nullptr)
      roots.insert(shard->file.path().parent_path().native() + ":ro");
  }
  return {roots.begin(), roots.end()};
}

absl::Status Plan::CheckNames() const {
  std::set<std::string> names;
  for (const Step& step : steps) {
    for (const TensorEntry& entry : step.Written()) {
      if (!names.insert(entry.name).second)
        return Invalid("the output would have two tensors named ", entry.name);
    }
  }
  return absl::OkStatus();
}

std::vector<std::span<const Step>> Plan::Files() const {
  if (!is_folder) return {steps};
  const int64_t most = max_file_bytes > 0
                           ? max_file_bytes
                           : std::clamp(OutputBytes() / kWantedFiles, kMinFileBytes, kMaxFileBytes);
  std::vector<std::span<const Step>> runs;
  size_t first = 0;
  int64_t bytes = 0;
  for (size_t i = 0; i < steps.size(); ++i) {
    const int64_t more = steps[i].OutputBytes();
    if (bytes > 0 && more > 0 && bytes + more > most &&
        (steps[i].fused_set().empty() || steps[i].fused_set() != steps[i - 1].fused_set())) {
      runs.emplace_back(&steps[first], i - first);
      first = i, bytes = 0;
    }
    bytes += more;
  }
  runs.push_back(std::span(steps).subspan(first));
  return runs;
}

}  // namespace quantd
