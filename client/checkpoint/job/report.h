// What a job found, for programs and for people.
#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "base/json.h"
#include "client/checkpoint/steps/plan.h"
#include "client/job.h"

namespace quantd {

inline constexpr int kReportVersion = 1;

struct Report {
  // What --json prints, and what is printed without it.
  std::string json, text;
  // Not ok if the job ran to its end, and what it found is a failure: a checkpoint with faults, or
  // a divergence over --max-kl.
  absl::Status status;
};

// For --report: the JSON, or a page if the name ends in .html.
absl::Status WriteReport(const std::string& path, const Report& report);

// A line with the overall error and the worst tensor's. Empty if nothing was lost.
std::string DescribeError(const Plan& plan, const std::vector<CastError>& errors);
Config ErrorAsJson(const CastError& error);
// A line for each adaptation and each loader.
std::string DescribeVerdicts(const Plan& plan);

}  // namespace quantd
