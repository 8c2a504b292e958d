// Channels to one or more daemons, and calls that retry.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/secrets.h"
#include "client/credentials.h"
#include "client/policy.h"
#include "quantd/v1/quantd.grpc.pb.h"

namespace quantd {

absl::Status FromGrpc(const grpc::Status& status);
absl::Status FromItemError(const v1::ItemError& error);

class Connection;
class Interruption;

// One call to a daemon, with its token and an id that the daemon's log quotes.
class Call {
 public:
  // Equal `slot`s give the same channel.
  explicit Call(const Connection& connection, size_t slot = 0);

  v1::QuantService::Stub& stub() const { return stub_; }
  grpc::ClientContext* context() { return &context_; }
  // Adds the call's id to a failure, and says so if the daemon is too old for the call.
  absl::Status Explain(const absl::Status& status) const;

 private:
  const Connection& connection_;
  v1::QuantService::Stub& stub_;
  grpc::ClientContext context_;
  const std::string id_;
};

// One daemon. Thread-safe.
class Connection {
 public:
  // `address` is HOST:PORT or unix:PATH. Opens `channels` connections, since one carries only a
  // fraction of what a daemon can take. Fails, naming the address, if the daemon does not answer
  // or is too old.
  static absl::StatusOr<std::unique_ptr<Connection>> Open(const std::string& address, int channels,
                                                          const Credentials& credentials = {});

  const std::string& address() const { return address_; }
  const v1::GetInfoResponse& info() const { return info_; }

  // Equal `slot`s give the same channel. A Call adds what the daemon may need besides.
  v1::QuantService::Stub& stub(size_t slot = 0) const { return *stubs_[slot % stubs_.size()]; }

  // The first slot's, for the daemon's other services.
  const std::shared_ptr<grpc::Channel>& channel() const { return channel_; }

  // Refuses a format, or a rule, that the daemon is too old to have.
  absl::Status CheckFormat(std::string_view name) const;

 private:
  friend class Call;
  friend class Fleet;
  Connection() = default;

  std::string address_, name_;
  v1::GetInfoResponse info_;
  std::shared_ptr<TokenFile> token_;
  std::shared_ptr<grpc::Channel> channel_;
  std::vector<std::unique_ptr<v1::QuantService::Stub>> stubs_;
  std::atomic<int> calls_ = 0;
  std::atomic<size_t> next_slot_ = 0;
  // When a call last found it lost. The start of time, if one that began later has succeeded.
  std::atomic<std::chrono::steady_clock::time_point> lost_at_{};
  std::atomic<int64_t> losses_ = 0;
  // A caller has been told that calls are waiting for it.
  std::atomic<bool> awaited_ = false;
};

struct SendOptions {
  // The one daemon that may take the call. If null, any may.
  const Connection* only = nullptr;
  // If it ends the call, its status is returned.
  Interruption* interruption = nullptr;
  // These are as in ClientOptions.
  std::chrono::milliseconds reconnect = kShortReconnectTime;
  std::function<void(const std::string& address)> on_waiting;
};

// Daemons that share work. Thread-safe.
class Fleet {
 public:
  // Does without the daemons that cannot be reached, if any other can.
  static absl::StatusOr<Fleet> Open(const std::vector<std::string>& addresses, int channels,
                                    const Credentials& credentials);

  const std::vector<std::unique_ptr<Connection>>& connections() const { return connections_; }

  const std::vector<absl::Status>& unreached() const { return unreached_; }

  // Runs `body` with a call to the least busy daemon, and again as its failure's Remedy says. It
  // backs off for up to `patience`. A daemon that a call has moved from is left alone for as long
  // as any other is left. With none left, it tries each in turn for `options.reconnect` more.
  absl::Status Send(const std::function<absl::Status(Call&)>& body,
                    std::chrono::milliseconds patience, const SendOptions& options = {}) const;

  // How many calls have been cut off. A daemon may still be at work on each of them.
  int64_t losses() const;

 private:
  Connection& Choose(const Connection* only) const;

  std::vector<std::unique_ptr<Connection>> connections_;
  std::vector<absl::Status> unreached_;
};

}  // namespace quantd
