// The C++ client. client/example.cc shows it at work, and docs/api.md describes it.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "base/thread_pool.h"
#include "client/connection.h"
#include "client/job.h"
#include "client/policy.h"

namespace quantd {

class RegionHomes;
class RetainedRoom;
struct Slab;

struct ClientOptions {
  // HOST:PORT or unix:PATH. Several share the work, and one that is lost has its share retried.
  std::vector<std::string> servers;
  Credentials credentials;
  // For each server.
  int connections = 8;
  int calls_in_flight = 24;
  // The size of a message's larger side. Tensors are cut to it, and small ones packed up to it.
  int64_t slab_bytes = kSlabBytes;
  // How long a call is retried while the daemons are busy.
  std::chrono::milliseconds patience = kBusyTime;
  // How long a call is retried once every daemon is out of reach, if `patience` is no shorter.
  std::chrono::milliseconds reconnect = kReconnectTime;
  // Told, from any thread and once for each outage, that calls are waiting for a daemon.
  std::function<void(const std::string& address)> on_waiting;
};

// A matrix in the caller's memory. Fold leading axes into its rows.
struct TensorView {
  DType dtype = DType::kBf16;
  int64_t rows = 0, columns = 0;
  const void* values = nullptr;
  // The bytes from the start of one row to the start of the next. Zero means no gap.
  int64_t pitch = 0;
};

struct QuantizedTensor {
  Format format;
  ScaleLayout scale_layout = ScaleLayout::kPlain;
  int64_t rows = 0, columns = 0;
  std::vector<uint8_t> data, scale;
  // nvfp4 only.
  float global_scale = 0;
  // The input held a NaN or an infinity.
  bool nonfinite = false;
};

// Cuts tensors of any size into slabs and keeps many in flight. Thread-safe.
class Client {
 public:
  static absl::StatusOr<Client> Connect(const ClientOptions& options);

  const Fleet& fleet() const { return fleet_; }

  // `format` is a name such as "nvfp4" or "mxfp8:floor". An error names its tensor by index.
  absl::StatusOr<std::vector<QuantizedTensor>> Quantize(std::span<const TensorView> tensors,
                                                        std::string_view format,
                                                        const CastOptions& options = {}) const;
  // Gives each tensor's values with no gaps.
  absl::StatusOr<std::vector<std::vector<uint8_t>>> Dequantize(
      std::span<const QuantizedTensor> tensors, DType dtype) const;

  // Told, from any thread, of the bytes of values that have just been done, and of zero bytes
  // several times a second. Anything but ok stops the run with that status, and cuts off the calls
  // in flight, except those that use regions.
  using Progress = std::function<absl::Status(int64_t bytes)>;

  // The general form: any casts, between memory, files and GPU regions. It stops at the first
  // failure, and outputs may then be partly written.
  absl::Status Run(std::span<Job> jobs, const Progress& progress = nullptr) const;

  // Whether every daemon can open `file` by its path, and finds it modified last at `modified_ns`
  // if that is given. To read it they must also find the same bytes: all of them in a file of up to
  // 1 MiB, and in a larger one 1 MiB in pieces that are evenly spread.
  bool Shares(const InFile& file, bool write) const;

 private:
  Client(ClientOptions options, Fleet fleet);

  absl::StatusOr<std::vector<Slab>> Cut(std::span<Job> jobs) const;
  absl::Status SupplyAmaxes(std::span<Slab> slabs, const Progress& progress) const;
  std::vector<Window> Slice(const Job& job) const;
  std::vector<std::span<Slab>> Pack(std::span<Slab> slabs) const;
  absl::Status Send(std::span<Slab> slabs, Interruption* interruption) const;

  ClientOptions options_;
  Fleet fleet_;
  CallSize size_;
  // Whether slabs cross a network, and so carry checksums.
  bool checksums_ = false;
  std::unique_ptr<ThreadPool> pool_;
  std::shared_ptr<RegionHomes> homes_;
  std::shared_ptr<RetainedRoom> room_;
};

}  // namespace quantd
