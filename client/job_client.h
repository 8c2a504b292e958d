// Jobs that run on a daemon's host. docs/jobs.md describes them.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/connection.h"
#include "client/policy.h"
#include "quantd/v1/job.grpc.pb.h"

namespace quantd {

// Every call rides out a dropped link and a restart of the daemon. What no retry can help is
// kInvalidArgument. Thread-safe.
class JobClient {
 public:
  struct Patience {
    // For which the daemon may be out of reach.
    std::chrono::seconds time = kJobCallTime;
    // It is asked several times a second. Once it is true, the call ends with kCancelled.
    std::function<bool()> stop = [] { return false; };
  };

  static absl::StatusOr<JobClient> Connect(const std::string& address,
                                           const Credentials& credentials);

  absl::StatusOr<v1::Job> Submit(const v1::JobSpec& spec, const std::string& request_id,
                                 const Patience& patience) const;
  absl::StatusOr<v1::Job> Get(const std::string& id) const;
  absl::StatusOr<std::vector<v1::Job>> List() const;
  absl::StatusOr<v1::Job> Cancel(const std::string& id, const Patience& patience) const;

  // Gives `on_update` all but the result, and each warning once. The loss of the link is a warning
  // too.
  absl::StatusOr<v1::JobResult> Follow(
      const std::string& id, bool from_start, const Patience& patience,
      const std::function<void(const v1::WatchJobResponse&)>& on_update) const;

 private:
  using Stub = v1::JobService::Stub;

  // `body` sets its second argument if it has heard from the daemon, which renews the patience.
  absl::Status Send(const std::function<grpc::Status(grpc::ClientContext*, bool&)>& body,
                    const Patience& patience) const;
  template <class Request, class Response>
  absl::StatusOr<Response> Ask(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                            Response*),
                               const Request& request, const Patience& patience) const;

  std::unique_ptr<Connection> connection_;
  std::unique_ptr<Stub> stub_;
};

}  // namespace quantd
