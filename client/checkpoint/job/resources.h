// What a job works with, besides the files that its spec names.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/location.h"
#include "base/reach.h"
#include "client/checkpoint/storage/store.h"
#include "client/client.h"

namespace quantd {

struct Resources {
  // A client of the daemons, for one stage. A dry run needs none, and a daemon that is started for
  // the job must be given these --data-root values, which are known only once it is planned.
  std::function<absl::StatusOr<std::shared_ptr<const Client>>(const std::vector<std::string>&)>
      connect;
  // Fails as `connect` will, if that is cheap to find out. It comes before a long calibration.
  std::function<absl::Status()> check_daemons = [] { return absl::OkStatus(); };
  StoreOpener open_store;
  // A model is not to be run on a GPU.
  bool cpu_only = false;
  // Files that these read, such as a token, which no output may replace.
  std::vector<NamedLocation> files;
  Reach reach;
  // Set for a job that is started again and again until it has ended, and whose user cannot clear
  // up after it. It is a file of the job's own, in which each run leaves notes for the next.
  std::filesystem::path journal;
};

}  // namespace quantd
