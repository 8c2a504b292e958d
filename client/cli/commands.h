// The commands of quantctl, after their flags have been read. Results go to stdout, and progress
// and warnings to stderr.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "client/bench/catalog.h"
#include "client/checkpoint/choose/target.h"
#include "client/cli/daemons.h"

namespace quantd {

struct CommonFlags {
  DaemonFlags daemons;
  bool json = false, json_progress = false;
};

// --for and --tp.
struct AudienceFlags {
  std::vector<std::string> loaders;
  int64_t ranks = 1;
};

// For running a model's own code.
struct RunFlags {
  std::string text;
  // Zero for the default.
  int64_t tokens = 0;
  bool trust_remote_code = false;
};

// Of quantize, dequantize, cast and calibrate.
struct ConvertFlags {
  std::string source, destination, revision;
  bool overwrite = false, dry_run = false;
  std::string report, shard;
  int64_t max_file_bytes = 0;
  TargetFlags target;
  std::string dtype, statistics;
  bool calibrate = false;
  RunFlags run;
  std::optional<double> min_sqnr;
  std::vector<std::string> skip;
  AudienceFlags audience;
  std::string scale_layout = "plain", orientation = "rowwise";
  std::optional<uint64_t> stochastic_seed;
};

struct VerifyFlags {
  std::string checkpoint, against, revision;
  AudienceFlags audience;
};

struct EvaluateFlags {
  std::string checkpoint, against, revision;
  RunFlags run;
  std::optional<double> max_kl;
};

struct BenchFlags {
  bench::Selection selection;
  std::string device;
  int iterations = 1;
  bool no_graph = false, no_rotation = false;
  bool list = false, export_csv = false, trace = false;
  std::string output_dir = ".";
  std::string servers_file, baseline, html;
  std::vector<std::string> merge;
  double row_seconds = 120;
};

struct RooflineFlags {
  std::string gpu, recipe = "tensorwise", shapes = "pow2";
  // Zero unless one shape is given.
  int64_t m = 0, k = 0, n = 0;
  bool inference = false, fused = false, torchao = false, csv = false;
};

absl::Status RunQuantize(const CommonFlags& common, const ConvertFlags& flags);
absl::Status RunDequantize(const CommonFlags& common, const ConvertFlags& flags);
absl::Status RunCast(const CommonFlags& common, const ConvertFlags& flags);
absl::Status RunVerify(const CommonFlags& common, const VerifyFlags& flags);
absl::Status RunCalibrate(const CommonFlags& common, const ConvertFlags& flags);
absl::Status RunEvaluate(const CommonFlags& common, const EvaluateFlags& flags);
absl::Status RunBench(const CommonFlags& common, const BenchFlags& flags);
absl::Status RunRoofline(const CommonFlags& common, const RooflineFlags& flags);
absl::Status RunInfo(const CommonFlags& common);

}  // namespace quantd
