#include "client/checkpoint/calibration/statistics.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "base/hash.h"
#include "base/status_macros.h"
#include "base/thread_pool.h"
#include "client/checkpoint/model/names.h"
#include "client/job.h"

namespace quantd {
namespace {

// The square of a range, with its headroom, must be a number in F32.
constexpr float kLargestAmax = 1e18F;
constexpr int64_t kShortestWindow = 32;
constexpr int kMostReaders = 16;
constexpr std::string_view kOfRows = "/row_weights";

absl::Status CheckOfRows(const SourceTensor& tensor) {
  QD_ASSIGN_OR_RETURN(const std::vector<float> values, tensor.ReadFloats());
  if (tensor->dtype == "F32" && tensor->shape.size() == 1 && !values.empty() &&
      std::ranges::all_of(values, [](float value) { return std::isfinite(value) && value >= 0; }))
    return absl::OkStatus();
  return Invalid("tensor ", tensor->name, " is NaN, infinite, negative or not a vector of F32");
}

}  // namespace

std::string DescribeOrigin(const Json& origin, std::string (*show)(std::string_view)) {
  const Json& data = Member(origin, "data");
  std::vector<std::string> facts;
  for (const char* key : {"subset", "split", "commit"}) {
    if (Member(data, key).is_string())
      facts.push_back(absl::StrCat(key, " ", show(Text(data[key]))));
  }
  for (const Json& column : Member(data, "columns")) {
    if (column != "text") facts.push_back("column " + show(Text(column)));
  }
  if (const int64_t read = Count(Member(data, "files_read")); read != Count(Member(data, "files")))
    facts.push_back(absl::StrCat(read, " of its ", Count(Member(data, "files")), " files"));
  if (const int64_t count = Count(Member(data, "with_images")); count > 0)
    facts.push_back(absl::StrCat(count, count == 1 ? " record" : " records", " with images"));
  if (Member(origin, "backward_tokens") == 0) facts.emplace_back("no backward pass");
  return absl::StrCat(Count(Member(origin, "tokens")), " tokens of ",
                      show(Text(Member(origin, "text"))),
                      facts.empty() ? "" : absl::StrCat(" (", absl::StrJoin(facts, ", "), ")"));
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
  if (self.version() < 1 || self.version() > kStatisticsVersion) {
    return Invalid(path.native(), " has statistics of version ",
                   Member(self.about_, "version").dump(),
                   ", and this quantctl reads up to version ", kStatisticsVersion);
  }
  QD_RETURN_IF_ERROR(About(path.native(), CheckOutline(self.about_, model)));
  QD_RETURN_IF_ERROR(About(path.native(), self.Index()));
  return self;
}

absl::Status Statistics::CheckWeights(const Model& model, const std::set<std::string>& names,
                                      const GoOnOrStop& go_on) const {
  const absl::Status status = quantd::CheckWeights(about_, model, names, go_on);
  return absl::IsInvalidArgument(status) ? About(file_.path.native(), status) : status;
}

Json Statistics::Origin() const {
  Json origin = {{"text", Member(about_, "text")}, {"tokens", Member(about_, "tokens")}};
  for (const char* key : {"data", "backward_tokens"}) {
    if (about_.contains(key)) origin[key] = about_[key];
  }
  return origin;
}

std::string Statistics::Digest() const {
  std::string all = Dump(about_);
  for (const auto& [key, input] : inputs_) absl::StrAppend(&all, key, input.digest);
  return quantd::Digest(all);
}

// Version 1 gave some models' last layers only each sequence's last token. Their ranges would clip.
absl::StatusOr<bool> Statistics::SawTooFew(std::string_view key) const {
  const SourceTensor count = file_.Find(absl::StrCat(key, "/tokens"));
  int64_t tokens = 0;
  if (version() > 1 || !ExpertsOf(key).empty() || !count || count->bytes != sizeof(tokens))
    return false;
  QD_RETURN_IF_ERROR(count.shard->file.Read(count->offset, sizeof(tokens), &tokens));
  return tokens * kShortestWindow <= Count(Member(about_, "tokens"));
}

absl::Status Statistics::Index() {
  for (const auto& [name, tensor] : file_.tensors) {
    std::string_view key = name;
    if (name.ends_with(kOfRows)) QD_RETURN_IF_ERROR(CheckOfRows(tensor));
    if (!absl::ConsumeSuffix(&key, "/amax") && !absl::ConsumeSuffix(&key, "/mean_squares"))
      continue;
    QD_ASSIGN_OR_RETURN(const bool unsound, SawTooFew(key));
    if (unsound) continue;
    if (!name.ends_with("/amax")) {
      inputs_.emplace(key, StatisticsInput{tensor, file_.Find(absl::StrCat(key, "/low_rank"))});
      continue;
    }
    QD_ASSIGN_OR_RETURN(const std::vector<float> values, tensor.ReadFloats());
    if (values.size() != 1 || !std::isfinite(values[0]) || values[0] < 0)
      return Invalid("tensor ", name, " is NaN, infinite, negative or not one number");
    if (values[0] > kLargestAmax)
      return Invalid("tensor ", name, " is ", values[0], ", which no scale can make room for");
    float& amax = amaxes_[ExpertsOf(key).empty() ? std::string(key)
                                                 : absl::StrCat(ExpertsOf(key), ".", LeafOf(key))];
    amax = std::max(amax, values[0]);
  }
  std::vector<std::pair<const std::string, StatisticsInput>*> each;
  each.reserve(inputs_.size());
  for (auto& entry : inputs_) each.push_back(&entry);
  return ThreadPool(std::min(AvailableCores(), kMostReaders))
      .ForUntilError(std::ssize(each), [&](int64_t i) -> absl::Status {
        auto& [key, input] = *each[i];
        QD_ASSIGN_OR_RETURN(const InputStatistics values, Read(input));
        input.digest = DigestOf(values.mean_squares) + DigestOf(values.low_rank);
        input.mean = std::accumulate(values.mean_squares.begin(), values.mean_squares.end(), 0.0) /
                     static_cast<double>(std::max<size_t>(values.mean_squares.size(), 1));
        return About(key, values.Check(std::ssize(values.mean_squares)));
      });
}

std::string Statistics::KeyOf(std::string_view module) const {
  if (!ExpertsOf(module).empty())
    return absl::StrCat(ModuleOf(module), IsDownProjection(LeafOf(module)) ? ".inner" : ".in");
  const Json& shared = Member(Member(about_, "shared"), module);
  return shared.is_string() ? Text(shared) : std::string(module);
}

absl::StatusOr<std::optional<StatisticsInput>> Statistics::Of(std::string_view module,
                                                              int64_t columns) const {
  // Modules that share an input weigh it each by its own gradients.
  auto found = inputs_.find(std::string(module));
  if (found == inputs_.end()) found = inputs_.find(KeyOf(module));
  if (found == inputs_.end()) return std::nullopt;
  const Shape& shape = found->second.mean_squares->shape;
  if (shape == Shape{columns}) return found->second;
  return Invalid(file_.path.native(), ": these are the statistics of another model: ", module,
                 " has ", columns, " inputs, and they have ", ShapeText(shape));
}

SourceTensor Statistics::RowWeights(std::string_view module, int64_t rows) const {
  if (SourceTensor own = file_.Find(absl::StrCat(module, kOfRows));
      own || ExpertsOf(module).empty())
    return own;
  // transformers holds an expert's gate and its up projection as one matrix.
  const SourceTensor both = file_.Find(absl::StrCat(KeyOf(module), kOfRows));
  const Fusion* fusion = FusionOf(module);
  if (!both || fusion == nullptr || both->shape != Shape{2 * rows}) return both;
  const auto half = std::make_shared<TensorEntry>(Entry(both->name, "F32", {rows}));
  half->offset = both->offset + (LeafOf(module) == fusion->members[0] ? 0 : half->bytes);
  return {both.shard, half.get(), half};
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
