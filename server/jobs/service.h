// JobService on the wire.
#pragma once

#include <atomic>

#include "absl/status/statusor.h"
#include "quantd/v1/job.grpc.pb.h"
#include "server/jobs/queue.h"
#include "server/rpc/call_log.h"

namespace quantd {

// Every method takes its request as bytes, so that a large one is refused before it is parsed.
class JobService final : public grpc::Service {
 public:
  JobService(Metrics& metrics, const LogOptions& logging, bool files_over_tcp);

  // Before the server starts. `queue` must outlive that. A failure is why the daemon runs no jobs.
  void Serve(absl::StatusOr<JobQueue*> queue) { queue_ = std::move(queue); }

 private:
  // `method` is a whole path that lives for ever.
  template <class Request, class Response>
  void AddUnary(const char* method,
                std::function<absl::Status(JobQueue&, const Request&, Response&)> handler);
  template <class Request>
  grpc::Status Handle(const char* method, const grpc::ServerContext& context,
                      const grpc::ByteBuffer& bytes,
                      const std::function<absl::Status(JobQueue&, const Request&)>& handler);

  Metrics& metrics_;
  const LogOptions logging_;
  const bool files_over_tcp_;
  absl::StatusOr<JobQueue*> queue_;
  std::atomic<int> watches_ = 0;
};

}  // namespace quantd
