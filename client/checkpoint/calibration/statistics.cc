#include "client/checkpoint/calibration/statistics.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/strip.h"
#include "base/hash.h"
#include "base/status_macros.h"
#include "client/checkpoint/model/names.h"
#include "client/job.h"

namespace quantd {
namespace {

constexpr int kVersion = 1;
constexpr int64_t kSampledTensors = 128, kSampledValues = 1024;

template <class Number>
std::string DigestOf(const std::vector<Number>& numbers) {
  return Digest({reinterpret_cast<const char*>(numbers.data()), numbers.size() * sizeof(Number)});
}

// Empty if the tensor is quantized, or not there.
absl::StatusOr<std::string> Sample(const SourceTensor& tensor) {
  if (!tensor || !WideType(tensor->dtype) || tensor->name.ends_with("scale") ||
      tensor->name.ends_with("scale_inv") || tensor->name.ends_with("scale_2"))
    return "";
  TensorEntry start = *tensor.entry;
  start.bytes = std::min(start.bytes, kSampledValues * SizeOf(*WideType(start.dtype)));
  QD_ASSIGN_OR_RETURN(const std::vector<float> values,
                      SourceTensor{tensor.shard, &start}.ReadFloats());
  return DigestOf(values).substr(0, 16);
}

}  // namespace

absl::StatusOr<Json> IdentityOf(const Model& model) {
  // In the order of their hashes, which favours no kind of tensor.
  std::map<std::string, const SourceTensor*> shuffled;
  for (const auto& [name, tensor] : model.tensors) {
    if (ExpertsOf(name).empty()) shuffled[Digest(name)] = &tensor;
  }
  Json samples = Json::object();
  for (const auto& [hash, tensor] : shuffled) {
    QD_ASSIGN_OR_RETURN(const std::string sample, Sample(*tensor));
    if (!sample.empty()) samples[(*tensor)->name] = sample;
    if (std::ssize(samples) == kSampledTensors) break;
  }
  return Json{{"model_type", Text(Member(model.config, "model_type"))}, {"samples", samples}};
}

absl::StatusOr<InputStatistics> Read(const StatisticsInput& input) {
  InputStatistics statistics;
  QD_ASSIGN_OR_RETURN(statistics.mean_squares, input.mean_squares.ReadFloats());
  const SourceTensor& low_rank = input.low_rank;
  if (!low_rank) return statistics;
  if (low_rank->dtype != "BF16") return Invalid("tensor ", low_rank->name, " is not BF16");
  statistics.low_rank.resize(low_rank->bytes / sizeof(uint16_t));
  QD_RETURN_IF_ERROR(
      low_rank.shard->file.Read(low_rank->offset, low_rank->bytes, statistics.low_rank.data()));
  return statistics;
}

absl::StatusOr<Statistics> Statistics::Open(Model file, const Model& model) {
  Statistics self;
  self.file_ = std::move(file);
  const std::filesystem::path& path = self.file_.path;
  const auto& metadata = self.file_.shards[0]->header.metadata;
  if (!metadata.contains(kStatisticsKey))
    return Invalid(path.native(), " is not a file that `quantctl calibrate` wrote");
  QD_ASSIGN_OR_RETURN(self.about_,
                      About(path.native(), ParseJsonObject(metadata.at(kStatisticsKey))));
  if (Count(Member(self.about_, "version")) != kVersion) {
    return Invalid(path.native(), " has statistics of version ",
                   Member(self.about_, "version").dump(), ", and this quantctl reads version ",
                   kVersion);
  }
  QD_RETURN_IF_ERROR(About(path.native(), self.CheckIdentity(model)));
  QD_RETURN_IF_ERROR(About(path.native(), self.Index()));
  return self;
}

absl::Status Statistics::CheckIdentity(const Model& model) const {
  const auto another = [&](const auto&... why) {
    return Invalid("these are the statistics of another model, ", Text(Member(about_, "source")),
                   ": ", why...);
  };
  const Json& identity = Member(about_, "identity");
  if (const std::string type = Text(Member(identity, "model_type"));
      type != Text(Member(model.config, "model_type")))
    return another("its model_type is \"", type, "\"");
  bool compared = false;
  for (const auto& [name, expected] : Member(identity, "samples").items()) {
    QD_ASSIGN_OR_RETURN(const std::string sample, Sample(model.Find(name)));
    if (!sample.empty() && sample != Text(expected)) return another("its ", name, " differs");
    compared |= !sample.empty();
  }
  return compared ? absl::OkStatus() : another("they have no tensor in common");
}

absl::Status Statistics::Index() {
  for (const auto& [name, tensor] : file_.tensors) {
    std::string_view key = name;
    if (absl::ConsumeSuffix(&key, "/amax")) {
      QD_ASSIGN_OR_RETURN(const std::vector<float> values, tensor.ReadFloats());
      if (values.size() != 1 || !std::isfinite(values[0]) || values[0] < 0)
        return Invalid("tensor ", name, " is NaN, infinite, negative or not one number");
      float& amax =
          amaxes_[ExpertsOf(key).empty() ? std::string(key)
                                         : absl::StrCat(ExpertsOf(key), ".", LeafOf(key))];
      amax = std::max(amax, values[0]);
    } else if (absl::ConsumeSuffix(&key, "/mean_squares")) {
      StatisticsInput input{tensor, file_.Find(absl::StrCat(key, "/low_rank"))};
      QD_ASSIGN_OR_RETURN(const InputStatistics values, Read(input));
      QD_RETURN_IF_ERROR(About(key, values.Check(std::ssize(values.mean_squares))));
      input.digest = DigestOf(values.mean_squares) + DigestOf(values.low_rank);
      inputs_.emplace(key, std::move(input));
    }
  }
  return absl::OkStatus();
}

std::string Statistics::KeyOf(std::string_view module) const {
  if (!ExpertsOf(module).empty())
    return absl::StrCat(ModuleOf(module), IsDownProjection(LeafOf(module)) ? ".inner" : ".in");
  const Json& shared = Member(Member(about_, "shared"), module);
  return shared.is_string() ? Text(shared) : std::string(module);
}

absl::StatusOr<std::optional<StatisticsInput>> Statistics::Of(std::string_view module,
                                                              int64_t columns) const {
  const auto found = inputs_.find(KeyOf(module));
  if (found == inputs_.end()) return std::nullopt;
  const Shape& shape = found->second.mean_squares->shape;
  if (shape == Shape{columns}) return found->second;
  return Invalid(file_.path.native(), ": these are the statistics of another model: ", module,
                 " has ", columns, " inputs, and they have ", ShapeText(shape));
}

float Statistics::Amax(std::string_view module) const {
  std::string key = KeyOf(module);
  if (!ExpertsOf(key).empty()) key = absl::StrCat(ExpertsOf(key), ".", LeafOf(key));
  const auto found = amaxes_.find(key);
  return found == amaxes_.end() ? 0 : found->second;
}

float Statistics::KvAmax(std::string_view module, size_t side) const {
  return Amax(absl::StrCat(module, side == 0 ? ".keys" : ".values"));
}

}  // namespace quantd
