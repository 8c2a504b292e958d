// A file that `quantctl calibrate` wrote. docs/calibration.md has its layout.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "client/checkpoint/steps/step.h"
#include "kernels/statistics.h"

namespace quantd {

// Samples of a model's weights, by which its statistics are known to be its own.
absl::StatusOr<Json> IdentityOf(const Model& model);

absl::StatusOr<InputStatistics> Read(const StatisticsInput& input);

class Statistics {
 public:
  // Refuses those of another model, and any with a number that no inputs can give.
  static absl::StatusOr<Statistics> Open(Model file, const Model& model);

  // What they were gathered on: a file's name, or "random ids".
  std::string text() const { return Text(Member(about_, "text")); }
  int64_t tokens() const { return Count(Member(about_, "tokens")); }

  // Of the inputs of a linear layer, or of one expert's matrix. Absent if it saw too few tokens.
  absl::StatusOr<std::optional<StatisticsInput>> Of(std::string_view module, int64_t columns) const;
  // These are zero if there is none. An expert's is the largest of all its layer's.
  float Amax(std::string_view module) const;
  float KvAmax(std::string_view module, size_t side) const;

 private:
  absl::Status CheckIdentity(const Model& model) const;
  absl::Status Index();
  std::string KeyOf(std::string_view module) const;

  Model file_;
  Json about_;
  std::map<std::string, StatisticsInput> inputs_;
  std::map<std::string, float> amaxes_;
};

}  // namespace quantd
