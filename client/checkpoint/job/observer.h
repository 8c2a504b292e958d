// How a job tells whoever runs it what it is doing, and learns when to stop.
#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

#include "absl/status/status.h"
#include "quantd/v1/job.pb.h"

namespace quantd {

// Any thread may call any of these, several at once.
class Observer {
 public:
  virtual ~Observer() = default;

  virtual void OnStage(const v1::JobStage& /*stage*/) {}
  // How much more of the last stage's total is done. It may be zero.
  virtual void OnProgress(int64_t /*more*/) {}
  virtual void OnWarning(std::string_view /*warning*/) {}
  // It is asked several times a second. Once it is true, it must stay so.
  virtual bool ShouldStop() { return false; }
};

inline absl::Status GoOn(Observer& observer) {
  return observer.ShouldStop() ? absl::CancelledError("interrupted") : absl::OkStatus();
}

// Returns a Client::Progress for the stage.
inline std::function<absl::Status(int64_t)> BeginStage(Observer& observer, v1::JobStage::Kind kind,
                                                       int64_t total = 0,
                                                       std::string_view subject = "") {
  v1::JobStage stage;
  stage.set_kind(kind);
  stage.set_total(total);
  stage.set_subject(subject);
  observer.OnStage(stage);
  return [&observer](int64_t more) {
    observer.OnProgress(more);
    return GoOn(observer);
  };
}

}  // namespace quantd
