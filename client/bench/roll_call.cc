#include "client/bench/roll_call.h"

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <unordered_map>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace quantd::bench {
namespace {

// One daemon in one run.
struct Visit {
  Place place;
  const Run* run;
  // Of its run, over the baseline and then the results.
  size_t order;
  bool in_baseline;
  // Null for one that the daemon has lost.
  std::map<std::string, const DeviceRun*> devices;

  Place PlaceOf(const std::string& id) const { return {place.host, place.address, id}; }
  // One that asked for a single device cannot say which are gone.
  bool TellsMoreThan(const Visit* other) const {
    return other == nullptr ||
           std::pair(run->whole_hosts, order) > std::pair(other->run->whole_hosts, other->order);
  }
  int64_t CountLike(const std::string& id) const {
    return std::ranges::count(devices, PlaceOf(id).IsGpu(),
                              [&](const auto& one) { return PlaceOf(one.first).IsGpu(); });
  }
};

// The earliest first.
std::vector<Visit> VisitsOf(const Results& baseline, const Results& results) {
  std::map<std::pair<size_t, std::string>, Visit> visits;
  size_t order = 0;
  for (const Results* part : {&baseline, &results}) {
    std::unordered_map<std::string, std::pair<const Run*, size_t>> runs;
    for (const Run& run : part->runs) runs[run.id] = {&run, order++};
    const auto note = [&](const Place& place, const std::string& id, const DeviceRun* device) {
      const auto [run, number] = runs.at(id);
      const Visit fresh{{place.host, place.address}, run, number, part == &baseline};
      visits.try_emplace({number, fresh.place.Name()}, fresh)
          .first->second.devices.emplace(place.device, device);
    };
    for (const DeviceRun& device : part->devices) note(device.place, device.run, &device);
    for (const Failure& failure : part->failures) {
      if (!failure.place.device.empty()) note(failure.place, failure.run, nullptr);
    }
  }
  std::vector<Visit> listed;
  listed.reserve(visits.size());
  for (auto& [key, visit] : visits) listed.push_back(std::move(visit));
  return listed;
}

class Roll {
 public:
  Roll(const Results& baseline, const Results& results) : visits_(VisitsOf(baseline, results)) {
    for (const Visit& visit : visits_) {
      ++daemons_[{visit.in_baseline ? std::optional(visit.order) : std::nullopt, visit.place.host}];
      for (const auto& [id, device] : visit.devices) last_seen_[visit.PlaceOf(id).Card()] = &visit;
      if (visit.in_baseline) continue;
      for (const Visit** kept : {&at_address_[visit.place.Name()], &on_host_[visit.place.host]}) {
        if (visit.TellsMoreThan(*kept)) *kept = &visit;
      }
    }
  }

  const std::vector<Visit>& visits() const { return visits_; }
  bool IsLastSight(const Visit& visit, const std::string& id) const {
    return last_seen_.at(visit.PlaceOf(id).Card()) == &visit;
  }
  bool Reached(const std::string& host) const { return on_host_.contains(host); }

  // The results' last visit to the same daemon, if that is later. A pod's address and name change,
  // cards move, and a host may run a daemon for each card, so no one sign tells.
  const Visit* Successor(const Visit& visit) const {
    std::map<const Visit*, size_t> shared;
    for (const auto& [id, device] : visit.devices)
      ++shared[last_seen_.at(visit.PlaceOf(id).Card())];
    const Visit* found = nullptr;
    const auto consider = [&](const Visit* other) {
      if (!other->in_baseline && other->order > visit.order && other->TellsMoreThan(found))
        found = other;
    };
    if (const auto same = at_address_.find(visit.place.Name()); same != at_address_.end())
      consider(same->second);
    if (found != nullptr) return found;
    for (const auto& [other, count] : shared) {
      if (other->place.host == visit.place.host || 2 * count > other->devices.size())
        consider(other);
    }
    if (found == nullptr && visit.in_baseline && Reached(visit.place.host) &&
        daemons_.at({std::nullopt, visit.place.host}) >=
            daemons_.at({visit.order, visit.place.host}))
      consider(on_host_.at(visit.place.host));
    return found;
  }

 private:
  const std::vector<Visit> visits_;
  std::unordered_map<std::string, const Visit*> last_seen_, at_address_, on_host_;
  // How many a host had in each run of the baseline, and in the results.
  std::map<std::pair<std::optional<size_t>, std::string>, int> daemons_;
};

std::string When(const Visit& visit) {
  return visit.run->started.empty() ? "an earlier run" : "the run of " + visit.run->started;
}

Finding Missing(const Visit& before, const Visit& now, const std::string& id) {
  const DeviceRun* device = before.devices.at(id);
  std::vector<std::string> added;
  for (const auto& [other, unused] : now.devices) {
    if (!before.devices.contains(other)) added.push_back(other);
  }
  std::string reason = absl::StrCat("its host has ", now.CountLike(id), " of the ",
                                    before.CountLike(id), " devices that it had in ", When(before));
  if (now.CountLike(id) >= before.CountLike(id))
    reason = "it has been replaced since " + When(before);
  if (!added.empty()) absl::StrAppend(&reason, "; new there: ", absl::StrJoin(added, ", "));
  return {.kind = Finding::kMissing,
          .place = now.PlaceOf(id),
          .model = device == nullptr ? "" : device->Field("model"),
          .reason = reason,
          .readings = device == nullptr ? Config() : Member(device->json, "readings")};
}

}  // namespace

std::vector<Finding> CallRoll(const Results& baseline, Results& results) {
  const Roll roll(baseline, results);
  std::vector<Finding> findings;
  // For each visit, the earlier ones to its daemon that have been gone through, back in time.
  std::map<const Visit*, std::vector<const Visit*>> between;
  // The last visit to each daemon that the results lack.
  std::vector<const Visit*> unswept;
  std::set<const DeviceRun*> gone;
  for (auto visit = roll.visits().rbegin(); visit != roll.visits().rend(); ++visit) {
    const Visit* now = roll.Successor(*visit);
    bool last_sight = false;
    for (const auto& [id, device] : visit->devices) {
      if (!roll.IsLastSight(*visit, id)) continue;
      last_sight = true;
      if (now == nullptr || !now->run->whole_hosts || now->devices.contains(id)) continue;
      gone.insert(device);
      const auto made_up = [&](const Visit* other) {
        return other->CountLike(id) >= visit->CountLike(id);
      };
      if (std::ranges::none_of(between[now], made_up))
        findings.push_back(Missing(*visit, *now, id));
    }
    if (now != nullptr) between[now].push_back(&*visit);
    if (now == nullptr && last_sight && visit->in_baseline) unswept.push_back(&*visit);
  }
  for (DeviceRun& device : results.devices) {
    if (gone.contains(&device)) device.Retire();
  }

  // A pod's address may have gone to another node since.
  std::unordered_map<std::string, std::string> hosts;
  for (const Visit& visit : roll.visits()) {
    if (!visit.in_baseline || !roll.Reached(visit.place.host))
      hosts[visit.place.address] = visit.place.host;
  }
  hosts.erase("private");
  std::set<std::string> told;
  for (Failure& failure : results.failures) {
    Place& place = failure.place;
    if (place.host.empty() && hosts.contains(place.address)) place.host = hosts[place.address];
    told.insert({place.host, place.address});
  }
  told.erase("private");
  // With no baseline to ask, what the files had found stands.
  std::set<std::string> named;
  for (const Finding& finding : findings) named.insert(finding.place.Card());
  for (const Finding& finding : results.findings) {
    if (baseline.runs.empty() && named.insert(finding.place.Card()).second)
      findings.push_back(finding);
  }
  for (const Visit* visit : unswept) {
    const Place& place = visit->place;
    // A host that was reached has several daemons, which only their addresses tell apart.
    if (!told.insert(roll.Reached(place.host) ? place.address : place.host).second) continue;
    findings.push_back({.kind = Finding::kUnswept,
                        .place = place,
                        .reason = absl::StrCat("it was not swept, and had ", visit->devices.size(),
                                               " devices in ", When(*visit))});
  }
  return findings;
}

}  // namespace quantd::bench
