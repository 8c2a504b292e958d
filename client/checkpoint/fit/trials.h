// Has the daemons measure each layer in each of the schemes that --size chooses among.
#pragma once

#include <functional>
#include <vector>

#include "client/checkpoint/fit/error_table.h"
#include "client/checkpoint/steps/plan.h"
#include "client/job.h"

namespace quantd {

// Runs a plan's casts, and gives each step's error.
using Measure = std::function<absl::StatusOr<std::vector<CastError>>(const Plan&)>;

// The table holds for any size, loader and setting. The statistics must be weighted.
absl::StatusOr<ErrorTable> MeasureErrors(const Model& model, const Statistics& statistics,
                                         const Measure& measure);

}  // namespace quantd
