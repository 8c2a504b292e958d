// A file that `quantctl calibrate` wrote. docs/calibration.md has its layout.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "client/checkpoint/calibration/identity.h"
#include "client/checkpoint/steps/step.h"
#include "kernels/statistics.h"

namespace quantd {

inline constexpr int kStatisticsVersion = 3;

absl::StatusOr<InputStatistics> Read(const StatisticsInput& input);

// As "512 tokens of chats.jsonl (split train)", from what has an Origin's members. `show` gets each
// name that a user chose.
std::string DescribeOrigin(const Json& origin, std::string (*show)(std::string_view));

class Statistics {
 public:
  // Refuses any with a number that no inputs can give, and those of another model as far as its
  // headers and config tell. CheckWeights does the rest.
  static absl::StatusOr<Statistics> Open(Model file, const Model& model);
  absl::Status CheckWeights(const Model& model, const std::set<std::string>& names,
                            const GoOnOrStop& go_on) const;

  int64_t version() const { return Count(Member(about_, "version")); }
  // Whether a backward pass has weighted them.
  bool weighted() const { return Count(Member(about_, "backward_tokens")) > 0; }
  const Shard& file() const { return *file_.shards[0]; }
  // Differs if they do.
  std::string Digest() const;
  // What they were gathered on: `text` and `tokens`, and in later versions `data` and
  // `backward_tokens`.
  Json Origin() const;
  // Empty unless they were gathered for a quantize.
  std::string job() const { return Text(Member(about_, "job")); }

  // Of the inputs of a linear layer, or of one expert's matrix. Absent if it saw too few tokens.
  absl::StatusOr<std::optional<StatisticsInput>> Of(std::string_view module, int64_t columns) const;
  // How much the error in each of a matrix's rows counts, or one number for all of them. Absent if
  // no gradient reached it.
  SourceTensor RowWeights(std::string_view module, int64_t rows) const;
  // These are zero if there is none. An expert's is the largest of all its layer's.
  float Amax(std::string_view module) const;
  float KvAmax(std::string_view module, size_t side) const;

 private:
  absl::StatusOr<bool> SawTooFew(std::string_view key) const;
  absl::Status Index();
  std::string KeyOf(std::string_view module) const;

  Model file_;
  Json about_;
  std::map<std::string, StatisticsInput> inputs_;
  std::map<std::string, float> amaxes_;
};

}  // namespace quantd
