// The gRPC service.
#pragma once

#include <atomic>
#include <vector>

#include "quantd/v1/quantd.grpc.pb.h"
#include "server/engine/engine.h"
#include "server/rpc/call_log.h"
#include "server/rpc/wire.h"

namespace quantd {

// The casts use callbacks, so that a waiting call holds no thread. The streams are few, and block.
// Every method takes its request as bytes, where the generated service would parse it unseen.
class Service final : public grpc::Service {
 public:
  // An empty `host_name` stands for the system's.
  Service(Engine& engine, std::string host_name, const LogOptions& logging, bool files_over_tcp);

  // Refuses new casts and ends benchmarks. Casts that were accepted go on.
  void StartDraining() { draining_ = true; }
  bool Drained() const { return casts_ == 0; }

 private:
  template <class RequestMessage, class ResponseMessage>
  class CastCall;

  using LeaseStream = grpc::ServerReaderWriter<v1::LeaseResponse, grpc::ByteBuffer>;
  using BenchmarkWriter = grpc::ServerWriter<v1::BenchmarkResponse>;

  // `method` is a whole path that lives for ever, and `index` counts the methods before it.
  template <class RequestMessage, class ResponseMessage>
  void AddCast(int index, const char* method);
  // Runs a blocking handler, and accounts for it.
  grpc::Status Serve(std::string_view rpc, const grpc::ServerContextBase& context,
                     const std::function<absl::Status(CallLog&)>& handler);
  absl::Status ServeLease(grpc::ServerContext& context, CallLog& log, LeaseStream& stream);
  absl::Status ServeBenchmark(grpc::ServerContext& context, CallLog& log, grpc::ByteBuffer& bytes,
                              BenchmarkWriter& writer);
  // Not ok if the caller has gone, or its deadline has passed.
  static absl::Status Wanted(const grpc::ServerContextBase& context);
  absl::Status Open() const;
  // What this caller may reach.
  DecodeContext ReachOf(const grpc::ServerContextBase& context) const;

  Engine& engine_;
  const std::string host_name_;
  const LogOptions logging_;
  const bool files_over_tcp_;
  // Cancels calls whose clients do not take their responses.
  Watchdog unread_;
  std::atomic<bool> draining_ = false;
  std::atomic<int> casts_ = 0, leases_ = 0;
  // Whether a benchmark is running on each device.
  std::vector<std::atomic<bool>> benchmarking_;
};

}  // namespace quantd
