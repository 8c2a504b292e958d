// What becomes of a job's record as things happen to it. These write nothing and start nothing.
#pragma once

#include <chrono>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "proto/job_spec.h"
#include "record.pb.h"
#include "server/jobs/process.h"

namespace quantd {

inline constexpr int kMostCrashes = 5, kMostDaemonCrashes = 10;

// The time now, and the seconds since such a time.
std::string Timestamp();
double SecondsSince(const std::string& timestamp);

v1::JobResult ResultOf(const absl::Status& status);

// Adds it to the record's events. A warning that an earlier try gave is not added again.
void AddEvent(const v1::JobEvent& event, JobRecord& record);

void BeginTry(JobRecord& record);
// For a try that nobody stopped. Gives the job a verdict, unless another try may do better: the
// result is then how long to wait for that.
std::chrono::milliseconds Judge(TryEnd end, JobRecord& record);
// For a job that was running when the daemon died.
void BlameForDaemonsCrash(JobRecord& record);
// It may be what makes the daemon crash, and then must not take other jobs with it.
bool MustRunAlone(const JobRecord& record);
void Requeue(JobRecord& record);
// Takes the verdict out of the record, which keeps only its code and its message.
v1::JobResult End(JobRecord& record);

// Each in its one spelling, for the two below. A dry run has no output.
std::vector<SpecPath> RealPathsOf(const v1::JobSpec& spec);
// Whether either job writes a place that the other names, or a folder above it.
bool MustWaitFor(std::span<const SpecPath> later, std::span<const SpecPath> earlier);
bool ReadsOutputOf(std::span<const SpecPath> later, std::span<const SpecPath> earlier);

}  // namespace quantd
