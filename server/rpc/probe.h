// Answers what the daemon can reach.
#pragma once

#include "absl/status/status.h"
#include "quantd/v1/quantd.pb.h"
#include "server/engine/data_roots.h"
#include "server/engine/regions.h"

namespace quantd {

// `regions` is null if the call did not come over a Unix socket. It fails only for a request that
// makes no sense.
absl::Status Probe(const DataRoots& roots, const RegionTable* regions,
                   const v1::ProbeRequest& request, v1::ProbeResponse& response);

}  // namespace quantd
