// Answers what the daemon can reach.
#pragma once

#include "absl/status/status.h"
#include "quantd/v1/quantd.pb.h"
#include "server/engine/data_roots.h"
#include "server/rpc/wire.h"

namespace quantd {

// It fails only for a request that makes no sense.
absl::Status Probe(const DataRoots& roots, const DecodeContext& caller,
                   const v1::ProbeRequest& request, v1::ProbeResponse& response);

}  // namespace quantd
