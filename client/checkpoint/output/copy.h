// Carries out a step that needs no daemon.
#pragma once

#include "absl/status/status.h"
#include "client/checkpoint/output/output_file.h"
#include "client/client.h"

namespace quantd {

// With `refuse_nan`, a NaN is a fault of the source.
absl::Status CopyTensor(const Copy& copy, const OutputFile& output, bool refuse_nan,
                        const Client::Progress& progress);

}  // namespace quantd
