// A benchmark's results as a table, as CSV, as a trace and as a web page.
#pragma once

#include <string>

#include "client/bench/results.h"
#include "client/bench/timeline.h"

namespace quantd::bench {

// One device's table, a line at a time. `name_width` is that of the longest kernel's name.
std::string TableHeader(const DeviceRun& run, int name_width);
std::string TableLine(const Row& row, int name_width);

// Every device's rows in one table, and then, if there are several, each one's verdict.
std::string AsTable(const Results& results);
// What follows the table: each regressed row, each finding with the gravest last, and a summary.
std::string AsConclusion(const Results& results);

// In MSLK's layout: a row for each shape, and four columns for each kernel. With several devices,
// first the columns that tell them apart, and last those of their runs.
std::string AsCsv(const Results& results);
// For chrome://tracing and Perfetto: each sample's device time, end to end.
std::string AsTrace(const Results& results);
// It has no script, and loads nothing.
std::string AsHtml(const Results& results, const Timeline& timeline);

}  // namespace quantd::bench
