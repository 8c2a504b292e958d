// What benchmarks found, on any number of devices and in any number of runs.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "base/json.h"

namespace quantd::bench {

// In RFC 3339, to the millisecond.
std::string TimeText(absl::Time time);
// The start of time if `text` is none, as in results of version 1.
absl::Time TimeOf(const std::string& text);

// One use of `quantctl bench` that measured something.
struct Run {
  std::string id, started;
  // It was interrupted.
  bool partial = false;
  // It asked for every device of each host, so that one that it lacks is gone.
  bool whole_hosts = true;

  static Run StartingNow();
};

// One kernel at one shape. Only its JSON has every field.
struct Row {
  std::string json;
  std::string kernel, error;
  // For the table, as "cached".
  std::string notes;
  int64_t rows = 0, columns = 0;
  // Equal for rows that measure the same thing on the same model, and for those that do but for
  // their shapes.
  uint64_t kind = 0, family = 0;
  // The median and the first quartile of its samples. Zero if it failed.
  double seconds = 0, fast_seconds = 0;
  // How far apart the samples' 10th and 90th percentiles are, and their quartiles, over the median.
  double spread = 0, noise = 0;
  double bytes = 0, bytes_per_second = 0, peak_ratio = 0, limit_ratio = 0, mean_squared_error = 0;

  // No later run has measured the same thing on its device, or found the device gone.
  bool current = true;

  std::string Shape() const;
};

enum class Verdict : uint8_t { kOk, kSlow, kInconclusive, kBusy, kAlone, kFailed };
inline constexpr std::array<std::string_view, 6> kVerdictNames = {"ok",   "slow",  "inconclusive",
                                                                  "busy", "alone", "failed"};
inline std::string_view NameOf(Verdict verdict) {
  return kVerdictNames[static_cast<size_t>(verdict)];
}

struct KernelSpeed {
  std::string kernel;
  uint64_t family = 0;
  double relative_speed = 0;
};

// A row that is slower than in a baseline.
struct Regression {
  KernelSpeed row;
  std::string shape;
};

// Where a device or a daemon is. The host and the device may be unknown, and so empty.
struct Place {
  std::string host, address, device;

  // The three, without the address of a private daemon.
  std::string Name() const;
  // Equal for one device in all runs. A GPU's id follows it from host to host.
  std::string Card() const;
  bool IsGpu() const { return device.starts_with("GPU-") || device.starts_with("MIG-"); }
};

// One device in one run.
struct DeviceRun {
  Place place;
  std::string run;
  // The device's description, with `quantd_version`, `time` and `readings`.
  Config json;
  std::vector<Row> rows;
  // Other processes used it.
  bool busy = false;
  // Its run was interrupted before its last row.
  bool unfinished = false;
  // Some of what it says still stands. Only these are judged, by their current rows, and the others
  // keep what their own runs said.
  bool current = true;

  Verdict verdict = Verdict::kAlone;
  // Its speed over that of the others of its model, and the difference that noise could make.
  std::optional<double> relative_speed;
  double noise = 0;
  // Those that are slower than the rest of its kernels, the slowest first.
  std::vector<KernelSpeed> slow_kernels;
  // Its speed over that of the fastest of its model, if that is what puts it in doubt.
  std::optional<double> of_fastest;
  // Whether a baseline had one of its rows.
  bool compared = false;
  std::vector<Regression> regressions;

  // Gives the row the labels of this device and run that it lacks.
  void Add(Config row);
  std::string Field(std::string_view name) const { return Text(Member(json, name)); }
  void Retire();
  // Its times tell how fast the card is.
  bool IsSound(const Row& row) const { return !busy && row.seconds > 0; }
};

struct Failure {
  // Of no device if the whole daemon failed.
  Place place;
  std::string run, error;
  // No later run has tried that daemon.
  bool current = true;
};

// Something that needs attention.
struct Finding {
  // The least grave first.
  enum Kind : uint8_t { kUnswept, kInconclusive, kDegraded, kRegressed, kSlow, kMissing, kFailed };
  static constexpr std::array<std::string_view, 7> kNames = {
      "unswept", "inconclusive", "degraded", "regressed", "slow", "missing", "failed"};

  Kind kind = kFailed;
  Place place;
  std::string model, reason;
  // The time of the first of the runs that have said so in a row, if this one is not the first.
  std::string since;
  // Against its peers, or for kRegressed its slowest row against the baseline.
  std::optional<double> relative_speed;
  std::vector<KernelSpeed> kernels;
  Config readings;
  // A slow card may be that too.
  bool regressed = false;
  // Of one that was read from a file: the last run there.
  std::string run;

  std::string_view KindName() const { return kNames[kind]; }
};

struct Results {
  // Each of these three has the earliest run first.
  std::vector<Run> runs;
  std::vector<DeviceRun> devices;
  std::vector<Failure> failures;
  // The gravest last.
  std::vector<Finding> findings;

  // Keeps every run, once. Those that have no time come first, in the order given. A finding is
  // kept unless a later run has been to its host.
  static Results Merge(std::vector<Results> parts);
  // An interruption has left something unmeasured, which no later run has made up for.
  bool IsPartial() const;
};

}  // namespace quantd::bench
