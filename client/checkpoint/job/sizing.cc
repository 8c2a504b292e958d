#include "client/checkpoint/job/sizing.h"

#include <filesystem>

#include "base/printable.h"
#include "base/status_macros.h"
#include "client/checkpoint/fit/trials.h"
#include "client/checkpoint/job/job_statistics.h"
#include "client/checkpoint/output/runner.h"

namespace quantd {

bool Sizing::WritesErrors(const v1::QuantizeSpec& spec) {
  std::error_code ignored;
  return spec.has_errors() && !std::filesystem::exists(spec.errors(), ignored);
}

absl::StatusOr<Sizing> Sizing::Open(const v1::QuantizeSpec& spec, const Model& model,
                                    const JobContext& job, bool writes_errors) {
  Sizing self(spec, model, job);
  if (spec.has_statistics()) {
    QD_ASSIGN_OR_RETURN(Statistics statistics, OpenStatistics(spec.statistics(), model, job));
    QD_RETURN_IF_ERROR(About(spec.statistics(), self.Take(std::move(statistics))));
  }
  if (spec.has_shard() && self.table_.empty()) {
    return Invalid(spec.statistics(),
                   " has no table of errors, and parts must make the very same choices; make one "
                   "with --dry-run --errors FILE, and give that as --statistics");
  }
  if (!spec.has_errors()) return self;
  QD_RETURN_IF_ERROR(About("--errors", Location::ParsePath(spec.errors()).status()));
  if (writes_errors) {
    QD_ASSIGN_OR_RETURN(self.errors_,
                        job.OpenOutput(spec.errors(), /*is_folder=*/false, /*overwrite=*/false));
    QD_RETURN_IF_ERROR(self.errors_->Check({}));
  } else {
    QD_RETURN_IF_ERROR(self.ReadErrors());
  }
  return self;
}

absl::Status Sizing::Take(Statistics statistics) {
  if (!statistics.weighted()) {
    return Invalid(
        "--size chooses by gradients, and these statistics have none; they need a calibration "
        "with its backward pass");
  }
  QD_ASSIGN_OR_RETURN(table_, ErrorTable::In(statistics));
  origin_ = statistics.Origin();
  statistics_ = std::make_unique<Statistics>(std::move(statistics));
  return absl::OkStatus();
}

absl::Status Sizing::ReadErrors() {
  const std::string& path = spec_.errors();
  QD_ASSIGN_OR_RETURN(Statistics stored, OpenStatistics(path, model_, job_));
  QD_ASSIGN_OR_RETURN(const ErrorTable table, ErrorTable::In(stored));
  if (table.empty()) {
    return Invalid(path,
                   " has statistics and no table of errors; give it as --statistics, and a new "
                   "name to --errors");
  }
  bool same = !statistics_ || statistics_->Digest() == stored.Digest();
  if (spec_.has_text() || spec_.has_tokens()) {
    QD_ASSIGN_OR_RETURN(same, AreOfRun(stored, job_.RunOf(spec_), model_));
  }
  if (same) return Take(std::move(stored));
  return Invalid(path, " was measured on ", DescribeOrigin(stored.Origin(), Printable),
                 ", which may not be what this command names; leave out ",
                 statistics_ ? "--statistics" : "--text and --tokens",
                 " to use it, or give --errors a new name");
}

absl::Status Sizing::Complete(Output& output) {
  if (statistics_) {
    QD_RETURN_IF_ERROR(WeightsCheck(*statistics_, model_, {}, std::nullopt, job_.observer).Wait());
  } else {
    QD_ASSIGN_OR_RETURN(Gathered gathered, GatherStatistics(spec_, model_, output, job_));
    QD_RETURN_IF_ERROR(Take(std::move(gathered.statistics)));
    origin_["resumed"] = gathered.resumed;
  }
  if (table_.empty()) {
    const Measure measure = [&](const Plan& plan) { return job_.Measure(plan); };
    QD_ASSIGN_OR_RETURN(table_, MeasureErrors(model_, *statistics_, measure));
  }
  if (!errors_) return absl::OkStatus();
  QD_ASSIGN_OR_RETURN(const File file, table_.FileWith(*statistics_));
  return WriteCopy(file, *errors_, job_.observer, std::nullopt);
}

}  // namespace quantd
