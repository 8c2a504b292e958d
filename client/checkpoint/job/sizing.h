// Where --size gets its statistics and its table of errors: from a file, or by measuring.
#pragma once

#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "client/checkpoint/fit/error_table.h"
#include "client/checkpoint/job/context.h"

namespace quantd {

class Sizing {
 public:
  // Whether --errors names a file that is not there yet.
  static bool WritesErrors(const v1::QuantizeSpec& spec);
  // Reads what the spec's files hold. The arguments must outlive it.
  static absl::StatusOr<Sizing> Open(const v1::QuantizeSpec& spec, const Model& model,
                                     const JobContext& job, bool writes_errors);

  // Null until there are any.
  const Statistics* statistics() const { return statistics_.get(); }
  // What they were gathered on, as a report gives it.
  const Json& origin() const { return origin_; }
  const ErrorTable& table() const { return table_; }

  // Checks statistics against the weights or gathers them, measures if there is no table, and
  // writes any --errors. `output` is the job's.
  absl::Status Complete(Output& output);

 private:
  Sizing(const v1::QuantizeSpec& spec, const Model& model, const JobContext& job)
      : spec_(spec), model_(model), job_(job) {}

  absl::Status Take(Statistics statistics);
  absl::Status ReadErrors();

  const v1::QuantizeSpec& spec_;
  const Model& model_;
  const JobContext& job_;
  std::unique_ptr<const Statistics> statistics_;
  Json origin_;
  ErrorTable table_;
  // Null unless --errors is to be written.
  std::unique_ptr<Output> errors_;
};

}  // namespace quantd
