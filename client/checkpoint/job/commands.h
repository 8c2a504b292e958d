// RunJob's commands. Each spec has passed CheckSpec.
#pragma once

#include "client/checkpoint/job/context.h"
#include "client/checkpoint/job/run_job.h"

namespace quantd {

absl::StatusOr<Report> Run(const v1::QuantizeSpec& spec, JobContext& job);
absl::StatusOr<Report> Run(const v1::DequantizeSpec& spec, JobContext& job);
absl::StatusOr<Report> Run(const v1::CastSpec& spec, JobContext& job);
absl::StatusOr<Report> Run(const v1::VerifySpec& spec, JobContext& job);
absl::StatusOr<Report> Run(const v1::CalibrateSpec& spec, JobContext& job);
absl::StatusOr<Report> Run(const v1::EvaluateSpec& spec, JobContext& job);

}  // namespace quantd
