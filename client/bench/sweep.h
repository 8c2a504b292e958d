// Runs one benchmark on every device of many daemons at once.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/bench/catalog.h"
#include "client/bench/results.h"
#include "client/credentials.h"

namespace quantd::bench {

Config DeviceJson(const v1::Device& device);

// An address on each line. What follows a # is a comment.
absl::StatusOr<std::vector<std::string>> ReadServersFile(const std::string& path);

struct Sweep {
  // A name with many addresses stands for them all.
  std::vector<std::string> servers;
  Credentials credentials;
  // The results call the daemon "private", since its address means nothing afterwards.
  bool is_private = false;
  // The index or the id of one device of each daemon. Empty for all.
  std::string device;
  std::vector<Case> cases;
  int samples = 10;
  bool graph = true, rotate = true;
  // A device that takes longer over one row has hung.
  double row_seconds = 120;
  // What its rows are labelled with.
  bench::Run run = bench::Run::StartingNow();
  // Asked several times a second. Once it is true the sweep ends, with the rows that it has.
  std::function<bool()> interrupted = [] { return false; };
  // Told of each row as it comes, and of whether its device is the only one.
  std::function<void(const DeviceRun& run, bool alone)> on_row = [](const DeviceRun&, bool) {};

  // What fails is in the results, and costs the rest nothing. `first_failure` gets its status.
  Results Run(absl::Status& first_failure) const;
};

}  // namespace quantd::bench
