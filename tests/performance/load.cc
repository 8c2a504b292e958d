// The C++ side of service.py and sharing.py: loads on a daemon, and a bare gRPC server to compare
// it with. Each mode but the last two prints one number.
//
//   load echo ADDR                    serves Quantize with replies of mxfp8's size, and no work
//   load calls ADDR CLIENTS CONNECTIONS ROWS     calls a second, of ROWS x 4096 BF16 to mxfp8
//   load ipc ADDR idle|busy|mixed|ROWS   the median seconds of a call through CUDA IPC
//   load cycles ADDR COUNT            GPU bytes lost over COUNT register, cast and release cycles
//   load paced ADDR message|ipc MICROSECONDS   small casts, at most so often, until stdin closes;
//                                     then the start and the seconds of each
//   load share ADDR message|ipc CALLS ROWS [CALLS ROWS]...   clients that each keep CALLS casts of
//                                     ROWS x 4096 in flight; then the rows a second of each
#include <cuda_runtime_api.h>
#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <iostream>
#include <random>
#include <thread>

#include "absl/log/check.h"
#include "absl/strings/str_format.h"
#include "base/program.h"
#include "base/rows.h"
#include "base/status_macros.h"
#include "client/client.h"
#include "client/lease.h"
#include "grpcpp/grpcpp.h"

namespace quantd {
namespace {

using Clock = std::chrono::steady_clock;

double SecondsSince(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

class Echo final : public v1::QuantService::CallbackService {
  grpc::ServerUnaryReactor* Quantize(grpc::CallbackServerContext* context,
                                     const v1::QuantizeRequest* request,
                                     v1::QuantizeResponse* response) override {
    const absl::Cord& content = request->items(0).input().plain().values().content();
    v1::QuantizeResult& result = *response->add_results();
    result.set_data(content.Subcord(0, content.size() / 2));
    result.set_scale(content.Subcord(0, content.size() / 64));
    grpc::ServerUnaryReactor* reactor = context->DefaultReactor();
    reactor->Finish(grpc::Status::OK);
    return reactor;
  }
};

absl::Status ServeEcho(const std::string& address) {
  Echo echo;
  int port = 0;
  grpc::ServerBuilder builder;
  builder.AddListeningPort(address, grpc::InsecureServerCredentials(), &port)
      .RegisterService(&echo)
      .SetMaxReceiveMessageSize(-1);
  const std::unique_ptr<grpc::Server> server = builder.BuildAndStart();
  if (server == nullptr) return Invalid("cannot listen on ", address);
  std::cout << port << '\n' << std::flush;
  std::cin.get();
  server->Shutdown();
  return absl::OkStatus();
}

double CallRate(const std::string& address, int clients, int connections, int64_t rows) {
  constexpr double kSeconds = 2;
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetMaxReceiveMessageSize(-1);
  std::vector<std::unique_ptr<v1::QuantService::Stub>> stubs(connections);
  for (auto& stub : stubs)
    stub = v1::QuantService::NewStub(
        grpc::CreateCustomChannel(address, grpc::InsecureChannelCredentials(), arguments));
  v1::QuantizeRequest request;
  v1::QuantizeItem& item = *request.add_items();
  item.set_format("mxfp8");
  item.mutable_input()->mutable_shape()->Add(rows);
  item.mutable_input()->mutable_shape()->Add(4096);
  item.mutable_input()->mutable_plain()->set_dtype(v1::DATA_TYPE_BF16);
  item.mutable_input()->mutable_plain()->mutable_values()->set_content(
      absl::Cord(std::string(rows * 8192, '\x3F')));

  std::atomic<int64_t> calls = 0;
  const Clock::time_point start = Clock::now();
  ThreadPool(clients).For(clients, [&](int64_t client) {
    while (SecondsSince(start) < kSeconds) {
      grpc::ClientContext context;
      v1::QuantizeResponse response;
      CHECK_OK(FromGrpc(stubs[client % connections]->Quantize(&context, request, &response)));
      CHECK_EQ(response.results(0).data().size(), static_cast<size_t>(rows) * 4096);
      ++calls;
    }
  });
  return static_cast<double>(calls) / SecondsSince(start);
}

// An allocation of this process's that the daemon has mapped.
class SharedMemory {
 public:
  SharedMemory(const Connection& connection, Lease& lease, int64_t bytes) : lease_(lease) {
    cudaIpcMemHandle_t handle{};
    CHECK_EQ(cudaMalloc(&address_, bytes), cudaSuccess);
    CHECK_EQ(cudaMemset(address_, 0x3F, bytes), cudaSuccess);
    CHECK_EQ(cudaDeviceSynchronize(), cudaSuccess);
    CHECK_EQ(cudaIpcGetMemHandle(&handle, address_), cudaSuccess);
    region_ = lease.Register(connection.info().devices(0).id(), {handle.reserved, sizeof(handle)})
                  .value();
  }
  SharedMemory(const SharedMemory&) = delete;
  SharedMemory& operator=(const SharedMemory&) = delete;
  ~SharedMemory() {
    CHECK_OK(lease_.Release(region_));
    cudaFree(address_);
  }

  void* address() const { return address_; }

  // An nvfp4 job in the next free bytes.
  Job Take(int64_t rows, int64_t columns) {
    Job job{
        "tensor",
        {{Op::kQuantize, FormatOf<NvFp4>()}, Window::Whole(rows, columns), {.global_scale = 1}}};
    for (const Part part : {kValues, kData, kScale}) {
      job.places[part].where = InRegion{region_, used_};
      used_ += RoundUp<int64_t>(job.cast.ExtentOf(part).bytes(), 512);
    }
    return job;
  }

 private:
  Lease& lease_;
  void* address_ = nullptr;
  std::string region_;
  int64_t used_ = 0;
};

absl::StatusOr<double> IpcSeconds(const Client& client, Lease& lease, std::string_view mode) {
  SharedMemory memory(*client.fleet().connections()[0], lease, int64_t{2} << 30);
  std::vector<Job> jobs;
  for (int64_t i = 0; mode == "mixed" && i < 256; ++i)
    jobs.push_back(memory.Take(40 + i * 37 % 330, 512 * (1 + i % 9)));
  if (jobs.empty())
    jobs.push_back(mode[0] <= '9' ? memory.Take(std::stoi(std::string(mode)), 4096)
                                  : memory.Take(16384, 16384));
  std::vector<double> samples;
  for (int i = 0; i < 201; ++i) {
    // About 3 ms of this process's own work on the GPU, which the cast does not depend on.
    for (int n = 0; mode == "busy" && n < 10; ++n)
      cudaMemsetAsync(static_cast<char*>(memory.address()) + (1 << 30), n, 1 << 30);
    const Clock::time_point start = Clock::now();
    QD_RETURN_IF_ERROR(client.Run(jobs));
    samples.push_back(SecondsSince(start));
    if (mode == "busy") cudaDeviceSynchronize();
  }
  std::ranges::sort(samples);
  return samples[samples.size() / 2];
}

absl::StatusOr<double> BytesLostOverCycles(const Client& client, Lease& lease, int count) {
  size_t before = 0, after = 0, total = 0;
  for (int i = 0; i <= count; ++i) {
    if (i == 1) cudaMemGetInfo(&before, &total);
    SharedMemory memory(*client.fleet().connections()[0], lease, 2 << 20);
    Job job = memory.Take(16, 4096);
    QD_RETURN_IF_ERROR(client.Run({&job, 1}));
  }
  cudaMemGetInfo(&after, &total);
  return static_cast<double>(before) - static_cast<double>(after);
}

absl::Status PrintPacedCalls(const std::string& address, bool ipc,
                             std::chrono::microseconds interval) {
  constexpr int64_t kRows = 8, kColumns = 4096;
  QD_ASSIGN_OR_RETURN(const Client client,
                      Client::Connect({.servers = {address}, .connections = 1}));
  std::optional<Lease> lease;
  std::optional<SharedMemory> memory;
  std::vector<Job> jobs;
  if (ipc) {
    const Connection& connection = *client.fleet().connections()[0];
    jobs.push_back(
        memory.emplace(connection, lease.emplace(connection), 2 << 20).Take(kRows, kColumns));
  }
  const std::vector<uint16_t> values(kRows * kColumns, 0x3F3F);
  const TensorView tensor{DType::kBf16, kRows, kColumns, values.data()};
  std::string lines;
  for (pollfd input{STDIN_FILENO, POLLIN, 0}; poll(&input, 1, 0) == 0;) {
    const Clock::time_point start = Clock::now();
    QD_RETURN_IF_ERROR(ipc ? client.Run(jobs) : client.Quantize({&tensor, 1}, "mxfp8").status());
    absl::StrAppendFormat(&lines, "%.6f %.6f\n",
                          std::chrono::duration<double>(start.time_since_epoch()).count(),
                          SecondsSince(start));
    std::this_thread::sleep_until(start + interval);
  }
  std::cout << lines;
  return absl::OkStatus();
}

// Counts from the first second on, when every client is at full load.
absl::StatusOr<double> RowRate(const std::string& address, bool ipc, int calls, int64_t rows,
                               Clock::time_point start) {
  constexpr double kFrom = 1, kUntil = 3;
  QD_ASSIGN_OR_RETURN(const Client client,
                      Client::Connect({.servers = {address}, .calls_in_flight = 1}));
  std::optional<Lease> lease;
  std::optional<SharedMemory> memory;
  std::vector<Job> jobs;
  if (ipc) {
    const Connection& connection = *client.fleet().connections()[0];
    // In whole pages of 2 MiB, as PyTorch allocates.
    memory.emplace(connection, lease.emplace(connection),
                   RoundUp<int64_t>(calls * rows * 4096 * 3, 2 << 20));
    for (int i = 0; i < calls; ++i) jobs.push_back(memory->Take(rows, 4096));
  }
  const std::vector<uint16_t> values(ipc ? 0 : rows * 4096, 0x3F3F);
  const TensorView tensor{DType::kBf16, rows, 4096, values.data()};
  std::atomic<int64_t> casts = 0;
  QD_RETURN_IF_ERROR(ThreadPool(calls).ForUntilError(calls, [&](int64_t i) {
    while (SecondsSince(start) < kUntil) {
      QD_RETURN_IF_ERROR(ipc ? client.Run({&jobs[i], 1})
                             : client.Quantize({&tensor, 1}, "mxfp8").status());
      const double now = SecondsSince(start);
      casts += now > kFrom && now < kUntil ? 1 : 0;
    }
    return absl::OkStatus();
  }));
  return static_cast<double>(casts * rows) / (kUntil - kFrom);
}

absl::Status PrintShares(const std::vector<std::string>& words) {
  const bool ipc = words.at(2) == "ipc";
  if (ipc) CHECK_EQ(cudaFree(nullptr), cudaSuccess);
  std::vector<double> rates((words.size() - 3) / 2);
  const Clock::time_point start = Clock::now();
  QD_RETURN_IF_ERROR(ThreadPool(static_cast<int>(rates.size()))
                         .ForUntilError(std::ssize(rates), [&](int64_t i) -> absl::Status {
                           QD_ASSIGN_OR_RETURN(rates[i],
                                               RowRate(words[1], ipc, std::stoi(words[3 + 2 * i]),
                                                       std::stoi(words[4 + 2 * i]), start));
                           return absl::OkStatus();
                         }));
  for (const double rate : rates) std::cout << rate << '\n';
  return absl::OkStatus();
}

absl::StatusOr<double> Measure(const std::vector<std::string>& words) {
  if (words[0] == "calls")
    return CallRate(words[1], std::stoi(words.at(2)), std::stoi(words.at(3)),
                    std::stoi(words.at(4)));
  QD_ASSIGN_OR_RETURN(const Client client,
                      Client::Connect({.servers = {words[1]}, .connections = 1}));
  Lease lease(*client.fleet().connections()[0]);
  return words[0] == "ipc" ? IpcSeconds(client, lease, words.at(2))
                           : BytesLostOverCycles(client, lease, std::stoi(words.at(2)));
}

}  // namespace
}  // namespace quantd

int main(int argc, char** argv) {
  return quantd::RunProgram("load", [&]() -> absl::Status {
    if (argc < 3) return quantd::Invalid("the modes are listed at the top of load.cc");
    quantd::KeepLargeAllocations();
    const std::vector<std::string> words(argv + 1, argv + argc);
    if (words[0] == "echo") return quantd::ServeEcho(words[1]);
    if (words[0] == "share") return quantd::PrintShares(words);
    if (words[0] == "paced")
      return quantd::PrintPacedCalls(words[1], words.at(2) == "ipc",
                                     std::chrono::microseconds(std::stoi(words.at(3))));
    QD_ASSIGN_OR_RETURN(const double figure, quantd::Measure(words));
    std::cout << figure << '\n';
    return absl::OkStatus();
  });
}
