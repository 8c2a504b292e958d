// Opens a model that is on the Hub.
#pragma once

#include "absl/status/statusor.h"
#include "client/checkpoint/job/observer.h"
#include "client/checkpoint/model/model.h"
#include "client/checkpoint/storage/hub.h"

namespace quantd {

// Reads its headers where they are, or in the cache if the Hub is out of reach.
absl::StatusOr<Model> ReadOnHub(const HubModel& hub, const Reach& reach, Observer& observer);

// Fetches it into the cache, without the large files that are no part of it.
absl::StatusOr<Model> FetchFromHub(const HubModel& hub, const Reach& reach, Observer& observer);

}  // namespace quantd
