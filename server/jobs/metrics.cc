#include "server/jobs/metrics.h"

#include "proto/job_spec.h"

namespace quantd {
namespace {

using prometheus::Registry;

auto& Gauges(Registry& registry, const char* name, const char* help) {
  return prometheus::BuildGauge().Name(name).Help(help).Register(registry);
}

auto& Counters(Registry& registry, const char* name, const char* help) {
  return prometheus::BuildCounter().Name(name).Help(help).Register(registry);
}

prometheus::Counter& Crashes(Registry& registry, const char* process) {
  return Counters(registry, "quantd_job_crashes_total",
                  "Tries at jobs that were cut off, by whose process ended.")
      .Add({{"process", process}});
}

prometheus::Histogram& Seconds(Registry& registry, const char* name, const char* help) {
  return prometheus::BuildHistogram().Name(name).Help(help).Register(registry).Add(
      {}, prometheus::Histogram::BucketBoundaries{0.1, 1, 3, 10, 30, 100, 300, 1000, 3600, 4 * 3600,
                                                  24 * 3600});
}

}  // namespace

JobMetrics::JobMetrics(Registry& registry, int max_jobs)
    : queued_(Gauges(registry, "quantd_job_queued", "Jobs that wait to run.").Add({})),
      running_(Gauges(registry, "quantd_job_running", "Jobs that are running.").Add({})),
      unstored_(Gauges(registry, "quantd_job_unstored",
                       "Jobs whose last change could not be written to disk yet.")
                    .Add({})),
      stalled_(Gauges(registry, "quantd_job_stalled_seconds",
                      "The longest that a running job in each stage has gone with no progress.")),
      submitted_(
          Counters(registry, "quantd_job_submitted_total", "Jobs that were accepted, by command.")),
      ended_(Counters(registry, "quantd_job_ended_total",
                      "Jobs that have ended, by command and state.")),
      crashes_(Crashes(registry, "job")),
      daemon_crashes_(Crashes(registry, "daemon")),
      wait_(Seconds(registry, "quantd_job_wait_seconds",
                    "From a job's submission to its first start.")),
      duration_(Seconds(registry, "quantd_job_duration_seconds",
                        "From the first start of a job that is done to its end.")) {
  Gauges(registry, "quantd_job_slots", "The most jobs that may run at once.").Add({}).Set(max_jobs);
  // A rate would miss the first job of a series that only appeared with it.
  const auto& commands = *v1::JobSpec::descriptor();
  for (int i = 0; i < commands.field_count(); ++i) {
    const std::string command(commands.field(i)->name());
    submitted_.Add({{"command", command}});
    for (const auto state : {v1::Job::STATE_DONE, v1::Job::STATE_FAILED, v1::Job::STATE_CANCELLED})
      ended_.Add({{"command", command}, {"state", WordFor(state)}});
  }
  Set({});
}

void JobMetrics::Set(const Now& now) {
  queued_.Set(now.queued);
  running_.Set(now.running);
  unstored_.Set(now.unstored);
  for (int number = v1::JobStage::KIND_OPEN; number <= v1::JobStage::Kind_MAX; ++number) {
    const auto stage = static_cast<v1::JobStage::Kind>(number);
    stalled_.Add({{"stage", WordFor(stage)}})
        .Set(now.stalled_seconds.contains(stage) ? now.stalled_seconds.at(stage) : 0);
  }
}

void JobMetrics::RecordSubmitted(const v1::JobSpec& spec) {
  submitted_.Add({{"command", CommandName(spec)}}).Increment();
}

void JobMetrics::RecordEnded(const v1::Job& job, double seconds) {
  ended_.Add({{"command", CommandName(job.spec())}, {"state", WordFor(job.state())}}).Increment();
  if (job.state() == v1::Job::STATE_DONE) duration_.Observe(seconds);
}

}  // namespace quantd
