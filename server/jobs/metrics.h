// The quantd_job_* metrics. docs/jobs.md describes each.
#pragma once

#include <map>

#include "prometheus/counter.h"
#include "prometheus/gauge.h"
#include "prometheus/histogram.h"
#include "prometheus/registry.h"
#include "quantd/v1/job.pb.h"

namespace quantd {

// Thread-safe.
class JobMetrics {
 public:
  JobMetrics(prometheus::Registry& registry, int max_jobs);

  struct Now {
    int queued = 0, running = 0, unstored = 0;
    // The longest that any running job in each stage has gone with no progress.
    std::map<v1::JobStage::Kind, double> stalled_seconds;
  };
  void Set(const Now& now);

  void RecordSubmitted(const v1::JobSpec& spec);
  void RecordFirstStart(double waited_seconds) { wait_.Observe(waited_seconds); }
  void RecordCrash(bool of_daemon) { (of_daemon ? daemon_crashes_ : crashes_).Increment(); }
  void RecordEnded(const v1::Job& job, double seconds);

 private:
  prometheus::Gauge &queued_, &running_, &unstored_;
  prometheus::Family<prometheus::Gauge>& stalled_;
  prometheus::Family<prometheus::Counter>&submitted_, &ended_;
  prometheus::Counter &crashes_, &daemon_crashes_;
  prometheus::Histogram &wait_, &duration_;
};

}  // namespace quantd
