#include "server/rpc/service.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <numeric>

#include "absl/cleanup/cleanup.h"
#include "base/status_macros.h"
#include "grpc/support/time.h"
#include "server/rpc/access.h"
#include "server/rpc/describe.h"
#include "server/rpc/parse.h"
#include "server/rpc/probe.h"
#include "server/rpc/wire.h"

namespace quantd {
namespace {

using Clock = std::chrono::steady_clock;
using grpc::internal::RpcMethod;
using grpc::internal::RpcServiceMethod;

// What an item costs the daemon, and its result the response, besides their buffers.
constexpr int64_t kItemOverhead = 2048, kResultOverhead = 256;
constexpr int kMaxSamples = 10000;

double SecondsSince(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

int64_t ResponseBytes(const Item& item) {
  int64_t bytes = kResultOverhead;
  for (const Buffer& buffer : item.buffers)
    bytes += buffer.output && buffer.is<MessageBytes>() ? buffer.extent.bytes() : 0;
  return bytes;
}

int64_t MessageBytesOf(const Item& item, bool out) {
  size_t bytes = 0;
  Item::ForEachBuffer(item, [&](const Buffer& buffer) {
    if (buffer.output != out) return;
    if (const auto* message = std::get_if<MessageBytes>(&buffer.location))
      bytes += message->content.size();
    if (const auto* statistics = std::get_if<StatisticsBytes>(&buffer.location))
      bytes += statistics->mean_squares.size() + statistics->low_rank.size();
  });
  return static_cast<int64_t>(bytes);
}

// gRPC would keep a request until its response has left, counted by no budget if it is refused.
grpc::ByteBuffer& Consumable(const grpc::ByteBuffer* request) {
  return *const_cast<grpc::ByteBuffer*>(request);
}

absl::StatusOr<RegionLease::Registered> Register(Engine& engine, RegionLease& lease,
                                                 const v1::RegisterRegion& message) {
  if (message.device().empty()) return absl::NotFoundError("the region names no device");
  const auto find = [&]() -> absl::StatusOr<size_t> {
    const absl::StatusOr<size_t> device = engine.FindDevice(message.device());
    // The daemon is still there, and the client can send copies to its other devices.
    if (!absl::IsUnavailable(device.status())) return device;
    return absl::FailedPreconditionError(device.status().message());
  };
  QD_ASSIGN_OR_RETURN(const size_t device, find());
  auto region = lease.Register(*engine.devices().devices[device].device, device, message.handle());
  engine.scheduler(device).NoteFailure(region.status());
  // The device may have been lost meanwhile, and its leases ended without this one.
  if (const absl::Status status = find().status(); !status.ok()) {
    if (region.ok()) lease.Release(region->name).IgnoreError();
    return status;
  }
  return region;
}

void RecordBenchmark(Metrics::OfDevice& metrics, const Kernel& kernel,
                     const BenchmarkResult& result) {
  // Its times say nothing about the card.
  if (result.state.other_processes > 0) return;
  const int64_t launches = std::ssize(result.seconds) * result.launches_per_sample;
  metrics.RecordKernel(
      kernel, Source::kBenchmark, launches, launches * result.bytes,
      std::reduce(result.seconds.begin(), result.seconds.end()) * result.launches_per_sample);
  std::vector<double> sorted = result.seconds;
  std::ranges::sort(sorted);
  metrics.RecordBenchmark(kernel, result.bytes, sorted[sorted.size() / 2]);
}

}  // namespace

// One Quantize, Dequantize or Amax call. It holds its share of the budget until its response has
// left, and then deletes itself.
template <class RequestMessage, class ResponseMessage>
class Service::CastCall final : public grpc::ServerUnaryReactor {
 public:
  CastCall(Service& service, std::string_view rpc, grpc::CallbackServerContext& context,
           grpc::ByteBuffer& bytes, ResponseMessage& response)
      : service_(service),
        engine_(service.engine_),
        context_(context),
        log_(engine_.metrics(), service.logging_, rpc, context) {
    ++service_.casts_;
    const absl::Status refusal = Admit(context, bytes);
    if (!refusal.ok()) {
      request_.items.clear();
      End(refusal);
      return;
    }
    request_.client = ClientOf(context);
    request_.wanted = [&context] { return Wanted(context); };
    request_.done = [this, &context, &response] {
      const absl::Status status = Wanted(context);
      if (status.ok()) Respond(response);
      End(status);
    };
    engine_.Submit(request_);
  }

  void OnDone() override {
    watch_ = nullptr;
    if (unread_)
      status_ = absl::CancelledError("the response was not read in time (--max-response-seconds)");
    log_.End(status_);
    Service& service = service_;
    delete this;
    --service.casts_;
  }

 private:
  absl::Status Admit(const grpc::CallbackServerContext& context, grpc::ByteBuffer& bytes) {
    const Limits& limits = engine_.limits();
    RequestMessage message;
    QD_RETURN_IF_ERROR(ParseRequest(bytes, limits, message));
    QD_RETURN_IF_ERROR(service_.Open());
    QD_RETURN_IF_ERROR(CheckKnown(message));
    std::optional<size_t> device;
    if (!message.device().empty()) {
      QD_ASSIGN_OR_RETURN(device, engine_.FindDevice(message.device()));
    }
    const DecodeContext decoding = service_.ReachOf(context);
    request_.items.resize(message.items_size());
    int64_t response_bytes = 0;
    for (int i = 0; Item& item : request_.items) {
      item.device = device;
      absl::Status status = Decode(message.items(i++), decoding, item);
      if (status.ok() && response_bytes + ResponseBytes(item) > limits.max_message_bytes) {
        status =
            Invalid("its output would take the response over the limit of ",
                    limits.max_message_bytes, " bytes (--max-message-bytes); send it in windows");
      }
      if (!status.ok()) item = {.amax_set = item.amax_set, .status = status};
      response_bytes += ResponseBytes(item);
    }
    const int64_t held = engine_.HeldBy(request_) + message.items_size() * kItemOverhead;
    QD_ASSIGN_OR_RETURN(reservation_, engine_.budget().Reserve(ConnectionOf(context), held));
    CountTransfer(/*out=*/false);
    return absl::OkStatus();
  }

  // Here, since a device may read a message's bytes twice.
  void CountTransfer(bool out) {
    int64_t bytes = 0;
    for (const Item& item : request_.items)
      bytes += item.status.ok() ? MessageBytesOf(item, out) : 0;
    engine_.metrics().RecordTransfer(Transport::kMessage, out, bytes);
  }

  void Respond(ResponseMessage& response) {
    CountTransfer(/*out=*/true);
    for (Item& item : request_.items) {
      auto& result = *response.add_results();
      if (item.device) result.set_device(engine_.devices().devices[*item.device].info().id);
      if (item.status.ok()) {
        Encode(item, result);
      } else {
        Encode(item.status, *result.mutable_error());
        log_.NoteFailedItem(item.status);
      }
    }
  }

  void End(const absl::Status& status) {
    status_ = status;
    watch_ = service_.unread_.Watch([this] {
      unread_ = true;
      context_.TryCancel();
    });
    Finish(ToGrpc(status));
  }

  Service& service_;
  Engine& engine_;
  grpc::CallbackServerContext& context_;
  CallLog log_;
  absl::Status status_;
  Watchdog::Guard watch_;
  bool unread_ = false;
  Budget::Reservation reservation_;
  Request request_;
};

template <class RequestMessage, class ResponseMessage>
void Service::AddCast(int index, const char* method) {
  const std::string_view rpc = std::strrchr(method, '/') + 1;
  AddMethod(new RpcServiceMethod(method, RpcMethod::NORMAL_RPC, nullptr));
  MarkMethodCallback(
      index, new grpc::internal::CallbackUnaryHandler<grpc::ByteBuffer, ResponseMessage>(
                 [this, rpc](grpc::CallbackServerContext* context, const grpc::ByteBuffer* bytes,
                             ResponseMessage* response) {
                   return new CastCall<RequestMessage, ResponseMessage>(
                       *this, rpc, *context, Consumable(bytes), *response);
                 }));
}

DecodeContext Service::ReachOf(const grpc::ServerContextBase& context) const {
  if (OverUnixSocket(context)) return {engine_.limits(), &engine_.regions()};
  return {engine_.limits(), nullptr,
          CheckMayNameFiles(context, files_over_tcp_ || engine_.roots().empty(), "files")};
}

Service::Service(Engine& engine, std::string host_name, const LogOptions& logging,
                 bool files_over_tcp)
    : engine_(engine),
      host_name_(std::move(host_name)),
      logging_(logging),
      files_over_tcp_(files_over_tcp),
      unread_(std::chrono::duration<double>(engine.limits().max_response_seconds)),
      benchmarking_(engine.devices().devices.size()) {
  AddCast<v1::QuantizeRequest, v1::QuantizeResponse>(0, "/quantd.v1.QuantService/Quantize");
  AddCast<v1::DequantizeRequest, v1::DequantizeResponse>(1, "/quantd.v1.QuantService/Dequantize");
  AddCast<v1::AmaxRequest, v1::AmaxResponse>(2, "/quantd.v1.QuantService/Amax");

  const auto get_info = [this](Service*, grpc::ServerContext* context,
                               const grpc::ByteBuffer* /*empty*/, v1::GetInfoResponse* info) {
    return Serve("GetInfo", *context, [&](CallLog& /*log*/) {
      *info = Describe(engine_);
      if (!host_name_.empty()) info->set_host(host_name_);
      if (!ReachOf(*context).files.ok()) info->set_file_buffers(false);
      return absl::OkStatus();
    });
  };
  AddMethod(new RpcServiceMethod(
      "/quantd.v1.QuantService/GetInfo", RpcMethod::NORMAL_RPC,
      new grpc::internal::RpcMethodHandler<Service, grpc::ByteBuffer, v1::GetInfoResponse>(get_info,
                                                                                           this)));

  const auto lease = [this](Service*, grpc::ServerContext* context, LeaseStream* stream) {
    return Serve("Lease", *context,
                 [&](CallLog& log) { return ServeLease(*context, log, *stream); });
  };
  AddMethod(new RpcServiceMethod(
      "/quantd.v1.QuantService/Lease", RpcMethod::BIDI_STREAMING,
      new grpc::internal::BidiStreamingHandler<Service, grpc::ByteBuffer, v1::LeaseResponse>(
          lease, this)));

  const auto benchmark = [this](Service*, grpc::ServerContext* context,
                                const grpc::ByteBuffer* bytes, BenchmarkWriter* writer) {
    return Serve("Benchmark", *context, [&](CallLog& log) {
      return ServeBenchmark(*context, log, Consumable(bytes), *writer);
    });
  };
  AddMethod(new RpcServiceMethod(
      "/quantd.v1.QuantService/Benchmark", RpcMethod::SERVER_STREAMING,
      new grpc::internal::ServerStreamingHandler<Service, grpc::ByteBuffer, v1::BenchmarkResponse>(
          benchmark, this)));

  const auto probe = [this](Service*, grpc::ServerContext* context, const grpc::ByteBuffer* bytes,
                            v1::ProbeResponse* response) {
    return Serve("Probe", *context, [&](CallLog& /*log*/) {
      v1::ProbeRequest request;
      QD_RETURN_IF_ERROR(ParseRequest(Consumable(bytes), engine_.limits(), request));
      return Probe(engine_.roots(), ReachOf(*context), request, *response);
    });
  };
  AddMethod(new RpcServiceMethod(
      "/quantd.v1.QuantService/Probe", RpcMethod::NORMAL_RPC,
      new grpc::internal::RpcMethodHandler<Service, grpc::ByteBuffer, v1::ProbeResponse>(probe,
                                                                                         this)));
}

grpc::Status Service::Serve(std::string_view rpc, const grpc::ServerContextBase& context,
                            const std::function<absl::Status(CallLog&)>& handler) {
  CallLog log(engine_.metrics(), logging_, rpc, context);
  const absl::Status status = handler(log);
  log.End(status, /*stream=*/true);
  return ToGrpc(status);
}

absl::Status Service::Wanted(const grpc::ServerContextBase& context) {
  // deadline() converts to the wall clock anew each time, so it moves if the thread is held up.
  const gpr_timespec deadline = context.raw_deadline();
  if (gpr_time_cmp(deadline, gpr_now(deadline.clock_type)) < 0)
    return absl::DeadlineExceededError("the deadline passed");
  return context.IsCancelled() ? absl::CancelledError("the caller cancelled") : absl::OkStatus();
}

absl::Status Service::Open() const {
  return draining_ ? absl::UnavailableError("the daemon is stopping") : absl::OkStatus();
}

absl::Status Service::ServeLease(grpc::ServerContext& context, CallLog& log, LeaseStream& stream) {
  QD_RETURN_IF_ERROR(Open());
  if (!OverUnixSocket(context))
    return absl::PermissionDeniedError("regions are served on Unix sockets only");
  const absl::Cleanup leave = [this] { --leases_; };
  if (++leases_ > engine_.limits().max_leases) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "the daemon serves ", engine_.limits().max_leases, " leases at once (--max-leases)"));
  }
  RegionLease lease(engine_.regions(), engine_.limits().max_regions,
                    [&context] { context.TryCancel(); });
  const auto act = [&](grpc::ByteBuffer& bytes, v1::LeaseResponse& response) -> absl::Status {
    v1::LeaseRequest request;
    QD_RETURN_IF_ERROR(ParseRequest(bytes, engine_.limits(), request));
    QD_RETURN_IF_ERROR(CheckKnown(request, request.register_region()));
    if (request.has_release_region()) return lease.Release(request.release_region());
    if (!request.has_register_region())
      return Invalid("the request has no action that this daemon knows");
    QD_ASSIGN_OR_RETURN(const auto region, Register(engine_, lease, request.register_region()));
    response.set_region(region.name);
    response.set_size(region.size);
    return absl::OkStatus();
  };
  for (grpc::ByteBuffer bytes; stream.Read(&bytes);) {
    v1::LeaseResponse response;
    if (const absl::Status status = act(bytes, response); !status.ok()) {
      Encode(status, *response.mutable_error());
      log.NoteFailedItem(status);
    }
    if (!stream.Write(response)) break;
  }
  return absl::OkStatus();
}

absl::Status Service::ServeBenchmark(grpc::ServerContext& context, CallLog& log,
                                     grpc::ByteBuffer& bytes, BenchmarkWriter& writer) {
  const Limits& limits = engine_.limits();
  v1::BenchmarkRequest request;
  QD_RETURN_IF_ERROR(ParseRequest(bytes, limits, request));
  QD_RETURN_IF_ERROR(CheckKnown(request));
  if (request.samples() < 0 || request.samples() > kMaxSamples)
    return Invalid("samples must be from 1 to ", kMaxSamples);
  QD_ASSIGN_OR_RETURN(const size_t device, engine_.FindDevice(request.device()));
  if (benchmarking_[device].exchange(true))
    return absl::ResourceExhaustedError("busy: another benchmark is running on this device");
  const absl::Cleanup leave = [&] { benchmarking_[device] = false; };

  const Clock::time_point start = Clock::now();
  const auto go_on = [&]() -> absl::Status {
    QD_RETURN_IF_ERROR(engine_.FindDevice(engine_.devices().devices[device].info().id).status());
    QD_RETURN_IF_ERROR(Open());
    if (SecondsSince(start) < limits.max_benchmark_seconds) return Wanted(context);
    return absl::DeadlineExceededError(absl::StrCat("a benchmark may run for ",
                                                    limits.max_benchmark_seconds,
                                                    " seconds (--max-benchmark-seconds)"));
  };
  const auto slice = [&](const std::function<absl::Status()>& step) {
    QD_RETURN_IF_ERROR(go_on());
    return engine_.scheduler(device).RunAlone(step);
  };
  QD_ASSIGN_OR_RETURN(BenchmarkRunner runner,
                      BenchmarkRunner::Create(*engine_.devices().devices[device].device, slice,
                                              limits.max_benchmark_bytes));
  const auto run = [&](const v1::BenchmarkCase& message,
                       v1::BenchmarkResponse& row) -> absl::Status {
    BenchmarkCase spec{.graph = !request.no_graph(), .rotate = !request.no_rotation()};
    if (request.samples() > 0) spec.samples = request.samples();
    QD_ASSIGN_OR_RETURN(spec.casts, Decode(message, limits));
    QD_ASSIGN_OR_RETURN(const BenchmarkResult result, runner.Run(spec));
    RecordBenchmark(engine_.metrics(device), spec.casts[0].kernel, result);
    Encode(result, row);
    return absl::OkStatus();
  };
  for (const v1::BenchmarkCase& message : request.cases()) {
    v1::BenchmarkResponse row;
    const absl::Status status = run(message, row);
    engine_.scheduler(device).NoteFailure(status);
    QD_RETURN_IF_ERROR(go_on());
    if (!status.ok()) {
      Encode(status, *row.mutable_error());
      log.NoteFailedItem(status);
    }
    const Watchdog::Guard watch = unread_.Watch([&] { context.TryCancel(); });
    writer.Write(row);
  }
  return absl::OkStatus();
}

}  // namespace quantd
