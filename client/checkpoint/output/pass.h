// Carries a quantized tensor over with no daemon.
#pragma once

#include "absl/status/statusor.h"
#include "client/checkpoint/output/output_file.h"
#include "client/checkpoint/output/step_result.h"
#include "client/client.h"

namespace quantd {

// A NaN is a fault of the source.
absl::StatusOr<StepResult> PassTensor(const Pass& pass, const OutputFile& output,
                                      const Client::Progress& progress);

}  // namespace quantd
