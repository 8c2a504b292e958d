#include "client/checkpoint/plan.h"

#include <algorithm>
#include <set>
#include <utility>

#include "base/status_macros.h"

namespace quantd {
namespace {

// Writers of one file take turns, so a checkpoint is cut into enough files to write at once.
constexpr int64_t kWantedFiles = 16;
constexpr int64_t kMinFileBytes = 256'000'000, kMaxFileBytes = 5'000'000'000;

}  // namespace

TensorEntry Entry(std::string name, std::string dtype, Shape shape) {
  const int64_t bytes = TensorBytes(dtype, shape).value();
  return {std::move(name), std::move(dtype), std::move(shape), 0, bytes};
}

Step Step::Copy(const SourceTensor& tensor, std::string reason) {
  return {.name = tensor->name,
          .reason = std::move(reason),
          .inputs = {tensor},
          .outputs = {*tensor.entry}};
}

std::vector<TensorEntry> Step::Written() const {
  std::vector<TensorEntry> written(outputs.begin(), outputs.end());
  written.push_back(global_scale);
  std::erase_if(written, [](const TensorEntry& entry) { return entry.dtype.empty(); });
  return written;
}

int64_t Step::InputBytes() const {
  int64_t bytes = 0;
  for (const SourceTensor& input : inputs) bytes += input ? input->bytes : 0;
  return bytes;
}

int64_t Step::OutputBytes() const {
  int64_t bytes = global_scale.bytes;
  for (const TensorEntry& output : outputs) bytes += output.bytes;
  return bytes;
}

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

std::set<const Shard*> Plan::Shards() const {
  std::set<const Shard*> shards;
  for (const Step& step : steps) {
    for (const SourceTensor& input : step.inputs) shards.insert(input.shard);
  }
  shards.erase(nullptr);
  return shards;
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

std::vector<std::vector<size_t>> Plan::Files() const {
  const int64_t most = std::clamp(OutputBytes() / kWantedFiles, kMinFileBytes, kMaxFileBytes);
  std::vector<std::vector<size_t>> files(1);
  int64_t bytes = 0;
  for (size_t i = 0; i < steps.size(); ++i) {
    if (is_folder && bytes > 0 && bytes + steps[i].OutputBytes() > most)
      files.emplace_back(), bytes = 0;
    files.back().push_back(i);
    bytes += steps[i].OutputBytes();
  }
  return files;
}

}  // namespace quantd
