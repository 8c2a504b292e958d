// A benchmark's rows as a table, as CSV, as JSON and as a trace.
#pragma once

#include <string>
#include <vector>

#include "client/bench/catalog.h"
#include "client/checkpoint/json.h"

namespace quantd::bench {

Config DeviceJson(const v1::Device& device);

class Report {
 public:
  // `cases` are all that were asked for, and set the width of the table.
  Report(const v1::GetInfoResponse& daemon, v1::Device device, const std::vector<Case>& cases);

  std::string TableHeader() const;
  // Returns the row's line of the table.
  std::string Add(const Case& spec, const v1::BenchmarkResponse& response);

  // In MSLK's layout: a row for each shape, and four columns for each kernel.
  std::string AsCsv() const;
  std::string AsJson() const;
  // For chrome://tracing and Perfetto: each sample's device time, end to end.
  std::string AsTrace() const;

 private:
  struct Row {
    Case spec;
    v1::BenchmarkResponse response;
    // Medians, but for `spread`: the 10th to the 90th percentile, over the median.
    double seconds = 0, traffic_seconds = 0, spread = 0;
    double gigabytes_per_second = 0, percent_of_peak = 0;
    bool cached = false;
  };

  Config RowJson(const Row& row) const;

  std::string host_, version_;
  v1::Device device_;
  int name_width_ = 8;
  std::vector<Row> rows_;
};

}  // namespace quantd::bench
