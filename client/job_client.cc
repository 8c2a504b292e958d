#include "client/job_client.h"

#include <optional>
#include <set>
#include <thread>

#include "base/status_macros.h"
#include "client/interruption.h"

namespace quantd {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::milliseconds kPause(200);

bool IsCallersFault(const absl::Status& status) {
  return absl::IsNotFound(status) || absl::IsFailedPrecondition(status) ||
         absl::IsPermissionDenied(status) || absl::IsUnauthenticated(status) ||
         absl::IsUnimplemented(status);
}

}  // namespace

absl::StatusOr<JobClient> JobClient::Connect(const std::string& address,
                                             const Credentials& credentials) {
  JobClient client;
  QD_ASSIGN_OR_RETURN(client.connection_, Connection::Open(address, 1, credentials));
  client.stub_ = v1::JobService::NewStub(client.connection_->channel());
  return client;
}

absl::Status JobClient::Send(const std::function<grpc::Status(grpc::ClientContext*, bool&)>& body,
                             const Patience& patience) const {
  Interruption interruption(
      [&] { return patience.stop() ? absl::CancelledError("interrupted") : absl::OkStatus(); });
  for (Clock::time_point impatient = Clock::now() + patience.time;;
       std::this_thread::sleep_for(kPause)) {
    Call call(*connection_);
    const auto cover = interruption.Cover(call.context());
    bool heard = false;
    const absl::Status status = FromGrpc(body(call.context(), heard));
    if (status.ok()) return status;
    QD_RETURN_IF_ERROR(interruption.status());
    if (IsCallersFault(status))
      return Invalid(connection_->address(), ": ", call.Explain(status).message());
    if (RemedyFor(status) != Remedy::kMove) return status;
    if (heard) impatient = Clock::now() + patience.time;
    if (Clock::now() > impatient)
      return absl::UnavailableError(
          absl::StrCat("lost the daemon at ", connection_->address(), ": ", status.message()));
  }
}

template <class Request, class Response>
absl::StatusOr<Response> JobClient::Ask(grpc::Status (Stub::*method)(grpc::ClientContext*,
                                                                     const Request&, Response*),
                                        const Request& request, const Patience& patience) const {
  Response response;
  QD_RETURN_IF_ERROR(
      Send([&](grpc::ClientContext* context,
               bool& /*heard*/) { return (*stub_.*method)(context, request, &response); },
           patience));
  return response;
}

absl::StatusOr<v1::Job> JobClient::Submit(const v1::JobSpec& spec, const std::string& request_id,
                                          const Patience& patience) const {
  v1::SubmitJobRequest request;
  *request.mutable_spec() = spec;
  request.set_request_id(request_id);
  QD_ASSIGN_OR_RETURN(const auto response, Ask(&Stub::SubmitJob, request, patience));
  return response.job();
}

absl::StatusOr<v1::Job> JobClient::Get(const std::string& id) const {
  v1::GetJobRequest request;
  request.set_id(id);
  QD_ASSIGN_OR_RETURN(const auto response, Ask(&Stub::GetJob, request, {}));
  return response.job();
}

absl::StatusOr<std::vector<v1::Job>> JobClient::List() const {
  std::vector<v1::Job> jobs;
  v1::ListJobsRequest request;
  do {
    QD_ASSIGN_OR_RETURN(const auto page, Ask(&Stub::ListJobs, request, {}));
    jobs.insert(jobs.end(), page.jobs().begin(), page.jobs().end());
    request.set_page_token(page.next_page_token());
  } while (!request.page_token().empty());
  return jobs;
}

absl::StatusOr<v1::Job> JobClient::Cancel(const std::string& id, const Patience& patience) const {
  v1::CancelJobRequest request;
  request.set_id(id);
  QD_ASSIGN_OR_RETURN(const auto response, Ask(&Stub::CancelJob, request, patience));
  return response.job();
}

absl::StatusOr<v1::JobResult> JobClient::Follow(
    const std::string& id, bool from_start, const Patience& patience,
    const std::function<void(const v1::WatchJobResponse&)>& on_update) const {
  v1::WatchJobRequest request;
  request.set_id(id);
  request.set_from_start(from_start);
  std::optional<v1::JobResult> result;
  std::set<std::string> warned;
  const auto watch = [&](grpc::ClientContext* context, bool& heard) {
    const auto reader = stub_->WatchJob(context, request);
    v1::WatchJobResponse update;
    while (reader->Read(&update)) {
      heard = true;
      if (update.event().has_stage()) request.set_from_start(false);
      if (update.event().has_result()) {
        result = update.event().result();
      } else if (!update.event().has_warning() || warned.insert(update.event().warning()).second) {
        on_update(update);
      }
    }
    const grpc::Status status = reader->Finish();
    if (result) return grpc::Status::OK;
    if (status.ok()) return grpc::Status(grpc::StatusCode::UNAVAILABLE, "it gave no result");
    if (heard && !patience.stop() && RemedyFor(FromGrpc(status)) == Remedy::kMove) {
      update.mutable_event()->set_warning(absl::StrCat("lost the daemon at ",
                                                       connection_->address(), ", which keeps job ",
                                                       id, "; waiting for it"));
      on_update(update);
    }
    return status;
  };
  QD_RETURN_IF_ERROR(Send(watch, patience));
  return result.value_or(v1::JobResult());
}

}  // namespace quantd
