#include "client/cli/observers.h"

#include <iostream>

#include "base/printable.h"
#include "google/protobuf/util/json_util.h"

namespace quantd {

void Printer::OnStage(const v1::JobStage& stage) {
  const bool bytes =
      stage.kind() == v1::JobStage::KIND_WRITE || stage.kind() == v1::JobStage::KIND_MEASURE;
  bar_.Restart(stage.total(), bytes);
  if (stage.kind() == v1::JobStage::KIND_FETCH)
    std::cerr << "Fetching " << Printable(stage.subject()) << " from Hugging Face\n";
}

void Printer::OnWarning(std::string_view warning) {
  bar_.EndLine();
  Warn(warning);
}

void EventWriter::OnStage(const v1::JobStage& stage) {
  v1::JobEvent event;
  *event.mutable_stage() = stage;
  const MutexLock lock(mutex_);
  done_ = 0, total_ = stage.total();
  Write(event);
}

void EventWriter::OnProgress(int64_t more) {
  const MutexLock lock(mutex_);
  done_ = std::min(done_ + more, total_);
  const auto now = std::chrono::steady_clock::now();
  if (more <= 0 || (done_ < total_ && now - told_ < std::chrono::milliseconds(100))) return;
  told_ = now;
  v1::JobEvent event;
  event.mutable_progress()->set_done(done_);
  event.mutable_progress()->set_total(total_);
  Write(event);
}

void EventWriter::OnWarning(std::string_view warning) {
  v1::JobEvent event;
  event.set_warning(AsUtf8(Printable(warning)));
  const MutexLock lock(mutex_);
  Write(event);
}

absl::Status EventWriter::End(const absl::StatusOr<Report>& report) {
  const absl::Status status = report.ok() ? report->status : report.status();
  v1::JobEvent event;
  v1::JobResult& result = *event.mutable_result();
  result.set_code(status.raw_code());
  result.set_message(
      AsUtf8(IsInLines(status) ? std::string(status.message()) : Printable(status.message())));
  if (report.ok()) {
    result.set_report(report->json);
    result.set_text(AsUtf8(report->text));
  }
  const MutexLock lock(mutex_);
  Write(event);
  return status;
}

void EventWriter::Write(const v1::JobEvent& event) {
  std::string line;
  if (!google::protobuf::util::MessageToJsonString(event, &line).ok() || !(std::cout << line << '\n'
                                                                                     << std::flush))
    unread_ = true;
}

}  // namespace quantd
