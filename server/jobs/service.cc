#include "server/jobs/service.h"

#include <cstring>

#include "absl/cleanup/cleanup.h"
#include "base/status_macros.h"
#include "server/rpc/access.h"
#include "server/rpc/wire.h"

namespace quantd {
namespace {

using grpc::internal::RpcMethod;
using grpc::internal::RpcServiceMethod;

constexpr size_t kMostRequestBytes = 128 << 10;
// Each holds a thread.
constexpr int kMostWatches = 1024;

}  // namespace

template <class Request>
grpc::Status JobService::Handle(
    const char* method, const grpc::ServerContext& context, const grpc::ByteBuffer& bytes,
    const std::function<absl::Status(JobQueue&, const Request&)>& handler) {
  CallLog log(metrics_, logging_, std::strrchr(method, '/') + 1, context);
  const auto serve = [&]() -> absl::Status {
    QD_RETURN_IF_ERROR(queue_.status());
    QD_RETURN_IF_ERROR(CheckMayNameFiles(context, files_over_tcp_, "jobs"));
    if (bytes.Length() > kMostRequestBytes)
      return Invalid("a request about a job may have ", kMostRequestBytes, " bytes, and this has ",
                     bytes.Length());
    Request request;
    grpc::ByteBuffer copy(bytes);
    if (!grpc::SerializationTraits<Request>::Deserialize(&copy, &request).ok())
      return Invalid("the request is not a ", request.GetTypeName());
    QD_RETURN_IF_ERROR(CheckKnown(request));
    return handler(**queue_, request);
  };
  const absl::Status status = serve();
  log.End(status, /*stream=*/true);
  return ToGrpc(status);
}

template <class Request, class Response>
void JobService::AddUnary(
    const char* method, std::function<absl::Status(JobQueue&, const Request&, Response&)> handler) {
  const auto call = [=, this](JobService*, grpc::ServerContext* context,
                              const grpc::ByteBuffer* bytes, Response* response) {
    return Handle<Request>(method, *context, *bytes, [&](JobQueue& queue, const Request& request) {
      return handler(queue, request, *response);
    });
  };
  AddMethod(new RpcServiceMethod(
      method, RpcMethod::NORMAL_RPC,
      new grpc::internal::RpcMethodHandler<JobService, grpc::ByteBuffer, Response>(call, this)));
}

JobService::JobService(Metrics& metrics, const LogOptions& logging, bool files_over_tcp)
    : metrics_(metrics), logging_(logging), files_over_tcp_(files_over_tcp) {
  const auto answer = [](absl::StatusOr<v1::Job> job, auto& response) {
    if (job.ok()) *response.mutable_job() = std::move(*job);
    return job.status();
  };
  AddUnary<v1::SubmitJobRequest, v1::SubmitJobResponse>(
      "/quantd.v1.JobService/SubmitJob", [=](JobQueue& queue, const auto& request, auto& response) {
        return answer(queue.Submit(request), response);
      });
  AddUnary<v1::GetJobRequest, v1::GetJobResponse>(
      "/quantd.v1.JobService/GetJob", [=](JobQueue& queue, const auto& request, auto& response) {
        return answer(queue.Get(request.id()), response);
      });
  AddUnary<v1::CancelJobRequest, v1::CancelJobResponse>(
      "/quantd.v1.JobService/CancelJob", [=](JobQueue& queue, const auto& request, auto& response) {
        return answer(queue.Cancel(request.id()), response);
      });
  AddUnary<v1::ListJobsRequest, v1::ListJobsResponse>(
      "/quantd.v1.JobService/ListJobs",
      [](JobQueue& queue, const auto& request, auto& response) -> absl::Status {
        QD_ASSIGN_OR_RETURN(response, queue.List(request.page_token()));
        return absl::OkStatus();
      });

  constexpr const char* kWatch = "/quantd.v1.JobService/WatchJob";
  const auto watch = [this](JobService*, grpc::ServerContext* context,
                            const grpc::ByteBuffer* bytes,
                            grpc::ServerWriter<v1::WatchJobResponse>* writer) {
    return Handle<v1::WatchJobRequest>(
        kWatch, *context, *bytes, [&](JobQueue& queue, const auto& request) {
          const absl::Cleanup leave = [this] { --watches_; };
          if (++watches_ > kMostWatches)
            return absl::UnavailableError(
                absl::StrCat("the daemon has ", kMostWatches, " watchers of jobs already"));
          return queue.Watch(
              request, [&] { return !context->IsCancelled(); },
              [&](const v1::WatchJobResponse& response) { writer->Write(response); });
        });
  };
  AddMethod(new RpcServiceMethod(
      kWatch, RpcMethod::SERVER_STREAMING,
      new grpc::internal::ServerStreamingHandler<JobService, grpc::ByteBuffer,
                                                 v1::WatchJobResponse>(watch, this)));
}

}  // namespace quantd
