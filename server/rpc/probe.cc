#include "server/rpc/probe.h"

#include "base/hash.h"
#include "base/status_macros.h"

namespace quantd {
namespace {

absl::Status Reach(const DataRoots& roots, const DecodeContext& caller, const v1::FileProbe& probe,
                   v1::ProbeResponse& response) {
  QD_RETURN_IF_ERROR(caller.files);
  QD_ASSIGN_OR_RETURN(
      const File file,
      roots.OpenFile(probe.path(), probe.write(),
                     probe.has_modified_ns() ? std::optional(probe.modified_ns()) : std::nullopt));
  if (probe.write()) return absl::OkStatus();
  QD_ASSIGN_OR_RETURN(*response.mutable_sample_digest(), SampledDigest(file));
  return absl::OkStatus();
}

absl::Status Reach(const RegionTable* regions, const std::string& name) {
  if (regions != nullptr) return regions->Find(name).status();
  return absl::PermissionDeniedError("regions are served on Unix sockets only");
}

}  // namespace

absl::Status Probe(const DataRoots& roots, const DecodeContext& caller,
                   const v1::ProbeRequest& request, v1::ProbeResponse& response) {
  QD_RETURN_IF_ERROR(CheckKnown(request, request.file()));
  if (!request.has_file() && !request.has_region())
    return Invalid("the probe names neither a file nor a region");
  const absl::Status obstacle = request.has_file() ? Reach(roots, caller, request.file(), response)
                                                   : Reach(caller.regions, request.region());
  if (!obstacle.ok()) Encode(obstacle, *response.mutable_obstacle());
  return absl::OkStatus();
}

}  // namespace quantd
