// Channels to one or more daemons, and calls that retry.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "quantd/v1/quantd.grpc.pb.h"

namespace quantd {

absl::Status FromGrpc(const grpc::Status& status);
absl::Status FromItemError(const v1::ItemError& error);

// One daemon. Thread-safe.
class Connection {
 public:
  // `address` is HOST:PORT or unix:PATH. Opens `channels` connections, since one carries only a
  // fraction of what a daemon can take. Fails, naming the address, if the daemon does not answer.
  static absl::StatusOr<std::unique_ptr<Connection>> Open(const std::string& address, int channels);

  const std::string& address() const { return address_; }
  const v1::GetInfoResponse& info() const { return info_; }

  // Equal `slot`s give the same channel.
  v1::QuantService::Stub& stub(size_t slot = 0) const { return *stubs_[slot % stubs_.size()]; }

 private:
  friend class Fleet;
  Connection() = default;

  std::string address_;
  v1::GetInfoResponse info_;
  std::vector<std::unique_ptr<v1::QuantService::Stub>> stubs_;
  std::atomic<int> calls_ = 0;
  std::atomic<size_t> next_slot_ = 0;
  std::atomic<bool> lost_ = false;
  std::atomic<int64_t> losses_ = 0;
};

// Daemons that share work. Thread-safe.
class Fleet {
 public:
  static absl::StatusOr<Fleet> Open(const std::vector<std::string>& addresses, int channels);

  const std::vector<std::unique_ptr<Connection>>& connections() const { return connections_; }

  // Makes `call` on the least busy daemon. While it is kResourceExhausted, backs off and makes it
  // again, for up to `patience`. If it is kUnavailable, makes it on another daemon, and leaves the
  // first alone for as long as any other is left.
  absl::Status Call(const std::function<absl::Status(v1::QuantService::Stub&)>& call,
                    std::chrono::milliseconds patience) const;

  // How many calls have been cut off. A daemon may still be at work on each of them.
  int64_t losses() const;

 private:
  std::vector<std::unique_ptr<Connection>> connections_;
};

}  // namespace quantd
