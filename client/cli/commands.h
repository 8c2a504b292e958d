// The commands of quantctl, after their flags have been read. Results go to stdout, and progress
// and warnings to stderr.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "client/bench/catalog.h"
#include "client/cli/daemons.h"
#include "quantd/v1/job.pb.h"

namespace quantd {

struct CommonFlags {
  DaemonFlags daemons;
  bool json = false, json_progress = false;
};

struct RemoteFlags {
  bool remote = false, detach = false;
  std::string request_id;
};

struct BenchFlags {
  bench::Selection selection;
  std::string device;
  int iterations = 1;
  bool no_graph = false, no_rotation = false;
  bool list = false, export_csv = false, trace = false;
  std::string output_dir = ".";
  std::string servers_file, baseline, history, html;
  std::vector<std::string> merge, compare;
  // Kinds of finding, or "none". Empty for the default.
  std::vector<std::string> fail_on;
  double row_seconds = 120;
};

struct RooflineFlags {
  std::string gpu, recipe = "tensorwise", shapes = "pow2";
  // Zero unless one shape is given.
  int64_t m = 0, k = 0, n = 0;
  bool inference = false, fused = false, torchao = false, csv = false;
};

// Any command on a checkpoint.
absl::Status RunAndPrint(const CommonFlags& common, const v1::JobSpec& spec);
// The same for another program: a JobSpec comes on stdin, and JobEvents go to stdout, all as JSON.
absl::Status RunSpec(const CommonFlags& common);
// The same on a daemon's host, and what that daemon then runs there.
absl::Status RunRemotely(const CommonFlags& common, const RemoteFlags& flags,
                         const v1::JobSpec& spec);
absl::Status RunStoredJob();
// `action` is list, show, wait or cancel.
absl::Status RunJobs(const CommonFlags& common, const std::string& action, const std::string& id);
absl::Status RunBench(const CommonFlags& common, const BenchFlags& flags);
absl::Status RunRoofline(const CommonFlags& common, const RooflineFlags& flags);
absl::Status RunInfo(const CommonFlags& common);

}  // namespace quantd
