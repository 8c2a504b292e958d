#include "client/probes.h"

#include <algorithm>
#include <atomic>

#include "base/address.h"
#include "base/hash.h"
#include "base/status_macros.h"

namespace quantd {
namespace {

constexpr std::chrono::seconds kProbeTime(3);
constexpr size_t kMaxKnownRegions = 1 << 16;

// The answer's sample digest, or its obstacle.
absl::StatusOr<std::string> Ask(const Fleet& fleet, const Connection& daemon,
                                const v1::ProbeRequest& request) {
  v1::ProbeResponse response;
  const auto send = [&](Call& call) {
    call.context()->set_deadline(std::chrono::system_clock::now() + kProbeTime);
    return FromGrpc(call.stub().Probe(call.context(), request, &response));
  };
  QD_RETURN_IF_ERROR(fleet.Send(send, kProbeTime, {.only = &daemon}));
  QD_RETURN_IF_ERROR(FromItemError(response.obstacle()));
  return response.sample_digest();
}

}  // namespace

bool SharesFile(const Fleet& fleet, ThreadPool& pool, const InFile& file, bool write) {
  const auto& daemons = fleet.connections();
  if (!std::ranges::all_of(daemons, [](const auto& one) { return one->info().file_buffers(); }))
    return false;
  const absl::StatusOr<std::string> own = write ? std::string() : SampledDigest(*file.file);
  if (!own.ok()) return false;
  v1::ProbeRequest request;
  request.mutable_file()->set_path(file.file->path().native());
  request.mutable_file()->set_write(write);
  if (file.modified_ns) request.mutable_file()->set_modified_ns(*file.modified_ns);
  std::atomic<bool> shared = true;
  pool.For(std::ssize(daemons), [&](int64_t i) {
    if (Ask(fleet, *daemons[i], request) != own) shared = false;
  });
  return shared;
}

absl::StatusOr<const Connection*> RegionHomes::Find(const Fleet& fleet, const Job& job) {
  const Connection* home = nullptr;
  if (job.source) {
    QD_ASSIGN_OR_RETURN(home, Find(fleet, *job.source));
  }
  for (const Part part : kParts) {
    const auto* place = std::get_if<InRegion>(&job.places[part].where);
    if (place == nullptr || !(job.Reads(part) || job.Writes(part))) continue;
    QD_ASSIGN_OR_RETURN(const Connection* found, Find(fleet, place->region));
    if (home != nullptr && home != found)
      return Invalid("its regions are lent to different daemons");
    home = found;
  }
  return home;
}

absl::StatusOr<const Connection*> RegionHomes::Find(const Fleet& fleet, const std::string& region) {
  if (fleet.connections().size() == 1) return fleet.connections()[0].get();
  {
    const MutexLock lock(mutex_);
    if (const auto found = known_.find(region); found != known_.end()) return found->second;
  }
  v1::ProbeRequest request;
  request.set_region(region);
  absl::Status failure;
  for (const auto& daemon : fleet.connections()) {
    if (!IsUnixAddress(daemon->address())) continue;
    const absl::Status status = Ask(fleet, *daemon, request).status();
    if (status.ok()) {
      const MutexLock lock(mutex_);
      if (known_.size() == kMaxKnownRegions) known_.clear();
      return known_[region] = daemon.get();
    }
    if (!absl::IsNotFound(status)) failure.Update(status);
  }
  QD_RETURN_IF_ERROR(failure);
  return absl::NotFoundError(
      "no such region on any daemon that is on a Unix socket; it was released, or its lease has "
      "ended");
}

}  // namespace quantd
