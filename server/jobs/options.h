#pragma once

#include <string>
#include <vector>

namespace quantd {

// Each has a flag of the same name. docs/jobs.md lists them.
struct JobOptions {
  // With none, the daemon runs no jobs.
  std::string state_dir;
  bool allow_hub = false;
  std::vector<std::string> allow_bucket;
  int max_jobs = 2;
  int max_queued_jobs = 1000;
  int max_finished_jobs = 1000;
};

}  // namespace quantd
