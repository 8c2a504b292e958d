#include "kernels/cuda/stream.h"

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>
#include <vector>

#include "base/status_macros.h"
#include "kernels/cuda/launcher.h"
#include "kernels/cuda/status.h"

namespace quantd::cuda {
namespace {

template <auto kDestroy>
struct Destroyer {
  void operator()(auto* handle) const { kDestroy(handle); }
};

template <class Handle, auto kDestroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroyer<kDestroy>>;

using Event = Owned<cudaEvent_t, cudaEventDestroy>;

// The device's time between two points of a stream.
class Stopwatch {
 public:
  static absl::StatusOr<Stopwatch> Create() {
    Stopwatch stopwatch;
    for (Event* event : {&stopwatch.start_, &stopwatch.stop_}) {
      cudaEvent_t created = nullptr;
      QD_RETURN_IF_ERROR(ToStatus(cudaEventCreate(&created), "creating an event"));
      event->reset(created);
    }
    return stopwatch;
  }

  absl::Status Time(cudaStream_t stream, const auto& enqueue) {
    QD_RETURN_IF_ERROR(ToStatus(cudaEventRecord(start_.get(), stream), "recording an event"));
    QD_RETURN_IF_ERROR(enqueue());
    return ToStatus(cudaEventRecord(stop_.get(), stream), "recording an event");
  }

  // The stream must have finished.
  absl::StatusOr<double> Seconds() const {
    float milliseconds = 0;
    QD_RETURN_IF_ERROR(ToStatus(cudaEventElapsedTime(&milliseconds, start_.get(), stop_.get()),
                                "reading an event"));
    return milliseconds * 1e-3;
  }

 private:
  Event start_, stop_;
};

// The memory of task tables, in pairs of a host page and a device page.
class TablePages {
 public:
  explicit TablePages(Device& device) : device_(device) {}

  absl::StatusOr<Batch> Upload(std::span<const PlannedTask> tasks, uint32_t repeats,
                               cudaStream_t stream) {
    const size_t ends_bytes = RoundUp<size_t>(tasks.size() * sizeof(uint32_t), 128);
    const size_t bytes = ends_bytes + RoundUp<size_t>(tasks.size_bytes(), 128);
    if (used_ + bytes > kPageBytes) ++page_, used_ = 0;
    if (page_ == pages_.size()) {
      QD_ASSIGN_OR_RETURN(Memory host, device_.AllocateStaging(kPageBytes));
      QD_ASSIGN_OR_RETURN(Memory device, device_.Allocate(kPageBytes));
      pages_.emplace_back(std::move(host), std::move(device));
    }
    uint8_t* host = pages_[page_].first.data() + used_;
    uint8_t* device = pages_[page_].second.data() + used_;
    used_ += bytes;
    auto* ends = reinterpret_cast<uint32_t*>(host);
    for (uint32_t end = 0; const PlannedTask& task : tasks)
      *ends++ = end += CeilDiv(task.grid.blocks, repeats);
    std::memcpy(host + ends_bytes, tasks.data(), tasks.size_bytes());
    QD_RETURN_IF_ERROR(ToStatus(
        cudaMemcpyAsync(device, host, bytes, cudaMemcpyHostToDevice, stream), "uploading tasks"));
    return Batch{reinterpret_cast<const PlannedTask*>(device + ends_bytes),
                 reinterpret_cast<const uint32_t*>(device), static_cast<int>(tasks.size()),
                 repeats};
  }

  // Call when no launch that uses the tables is left.
  void Reuse() { page_ = used_ = 0; }

 private:
  static constexpr size_t kPageBytes = size_t{1} << 20;
  static_assert(kMaxBatch * (sizeof(PlannedTask) + sizeof(uint32_t)) + 256 <= kPageBytes);

  Device& device_;
  std::vector<std::pair<Memory, Memory>> pages_;
  size_t page_ = 0;
  size_t used_ = 0;
};

absl::Status Issue(std::span<const Call> calls, cudaStream_t stream) {
  for (const Call& call : calls)
    QD_RETURN_IF_ERROR(ToStatus(call.Issue(stream), "launching a kernel"));
  return absl::OkStatus();
}

// Appends the calls of `launch`: one, unless it has experts, or more than a grid takes.
absl::Status Prepare(const Launch& launch, bool software, TablePages& tables, cudaStream_t stream,
                     std::vector<Call>& calls) {
  const KernelForm form = ChooseForm({launch.kernel});
  std::vector<PlannedTask> tasks;
  for (Task task : launch.tasks) {
    task.context.software |= software;
    if (launch.tasks.size() == 1 || task.row_counts.bytes != nullptr) {
      calls.push_back(Call::Of(launch.kernel, task, launch.as_if_large));
      continue;
    }
    PlannedTask planned = Classify(launch.kernel, task);
    planned.grid = form.plan(planned.task);
    if (planned.grid.blocks > 0) tasks.push_back(planned);
  }
  for (std::span<const PlannedTask> rest = tasks; !rest.empty();) {
    size_t count = 0;
    int64_t blocks = 0;
    while (count < std::min<size_t>(rest.size(), kMaxBatch) &&
           (count == 0 || blocks + rest[count].grid.blocks <= std::numeric_limits<int32_t>::max()))
      blocks += rest[count++].grid.blocks;
    Call& call = calls.emplace_back(Call::Of(form, rest.first(count)));
    QD_ASSIGN_OR_RETURN(call.batch, tables.Upload(rest.first(count), call.batch.repeats, stream));
    rest = rest.subspan(count);
  }
  return absl::OkStatus();
}

class CudaReplay final : public Replay {
 public:
  CudaReplay(Device& device, cudaStream_t stream, Stopwatch stopwatch)
      : stream_(stream), tables_(device), stopwatch_(std::move(stopwatch)) {}

  absl::Status Add(const Launch& launch, bool software) {
    return Prepare(launch, software, tables_, stream_, calls_);
  }

  absl::Status Capture() {
    QD_RETURN_IF_ERROR(ToStatus(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeRelaxed),
                                "capturing a graph"));
    absl::Status status = Issue(calls_, stream_);
    cudaGraph_t captured = nullptr;
    status.Update(ToStatus(cudaStreamEndCapture(stream_, &captured), "capturing a graph"));
    const Owned<cudaGraph_t, cudaGraphDestroy> graph(captured);
    QD_RETURN_IF_ERROR(status);
    cudaGraphExec_t executable = nullptr;
    QD_RETURN_IF_ERROR(
        ToStatus(cudaGraphInstantiate(&executable, graph.get()), "building a graph"));
    graph_.reset(executable);
    return absl::OkStatus();
  }

  absl::StatusOr<double> Run() override {
    QD_RETURN_IF_ERROR(stopwatch_.Time(stream_, [&] {
      return graph_ ? ToStatus(cudaGraphLaunch(graph_.get(), stream_), "launching a graph")
                    : Issue(calls_, stream_);
    }));
    QD_RETURN_IF_ERROR(ToStatus(cudaStreamSynchronize(stream_), "running kernels"));
    return stopwatch_.Seconds();
  }

 private:
  cudaStream_t stream_;
  TablePages tables_;
  Stopwatch stopwatch_;
  std::vector<Call> calls_;
  Owned<cudaGraphExec_t, cudaGraphExecDestroy> graph_;
};

class CudaStream final : public Stream {
 public:
  CudaStream(Device& device, int ordinal, const std::atomic<bool>& software, cudaStream_t stream)
      : device_(device), ordinal_(ordinal), software_(software), tables_(device), stream_(stream) {}

  absl::Status Copy(Plane to, Plane from, Extent extent) override {
    if (extent.bytes() == 0) return absl::OkStatus();
    QD_RETURN_IF_ERROR(Select());
    if (extent.rows == 1 || (to.pitch == extent.row_bytes && from.pitch == extent.row_bytes)) {
      return ToStatus(
          cudaMemcpyAsync(to.bytes, from.bytes, extent.bytes(), cudaMemcpyDefault, stream_.get()),
          "copying");
    }
    return ToStatus(cudaMemcpy2DAsync(to.bytes, to.pitch, from.bytes, from.pitch, extent.row_bytes,
                                      extent.rows, cudaMemcpyDefault, stream_.get()),
                    "copying");
  }

  absl::Status Enqueue(const Launch& launch) override {
    QD_RETURN_IF_ERROR(Select());
    if (running_ == stopwatches_.size()) {
      QD_ASSIGN_OR_RETURN(Stopwatch stopwatch, Stopwatch::Create());
      stopwatches_.push_back(std::move(stopwatch));
    }
    std::vector<Call> calls;
    QD_RETURN_IF_ERROR(Prepare(launch, software_, tables_, stream_.get(), calls));
    QD_RETURN_IF_ERROR(
        stopwatches_[running_].Time(stream_.get(), [&] { return Issue(calls, stream_.get()); }));
    ++running_;
    return absl::OkStatus();
  }

  absl::StatusOr<std::vector<double>> Finish() override {
    std::vector<double> seconds(std::exchange(running_, 0));
    tables_.Reuse();
    QD_RETURN_IF_ERROR(ToStatus(cudaStreamSynchronize(stream_.get()), "running kernels"));
    for (size_t i = 0; i < seconds.size(); ++i) {
      QD_ASSIGN_OR_RETURN(seconds[i], stopwatches_[i].Seconds());
    }
    return seconds;
  }

  absl::StatusOr<std::unique_ptr<Replay>> Record(std::span<const Launch> launches,
                                                 bool as_graph) override {
    QD_RETURN_IF_ERROR(Select());
    QD_ASSIGN_OR_RETURN(Stopwatch stopwatch, Stopwatch::Create());
    // Earlier kernels may have asked L2 to keep lines of these buffers. Not every GPU has such
    // lines.
    if (cudaCtxResetPersistingL2Cache() != cudaSuccess) cudaGetLastError();
    auto replay = std::make_unique<CudaReplay>(device_, stream_.get(), std::move(stopwatch));
    for (const Launch& launch : launches) QD_RETURN_IF_ERROR(replay->Add(launch, software_));
    if (as_graph) QD_RETURN_IF_ERROR(replay->Capture());
    return replay;
  }

 private:
  absl::Status Select() const { return ToStatus(cudaSetDevice(ordinal_), "selecting the GPU"); }

  Device& device_;
  const int ordinal_;
  const std::atomic<bool>& software_;
  TablePages tables_;
  Owned<cudaStream_t, cudaStreamDestroy> stream_;
  std::vector<Stopwatch> stopwatches_;
  size_t running_ = 0;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Stream>> NewStream(Device& device, int ordinal,
                                                  const std::atomic<bool>& software) {
  QD_RETURN_IF_ERROR(ToStatus(cudaSetDevice(ordinal), "selecting the GPU"));
  // Many threads wait at once, and their cores have copies to do. Sleeping measured no faster.
  QD_RETURN_IF_ERROR(ToStatus(cudaSetDeviceFlags(cudaDeviceScheduleYield), "choosing how to wait"));
  cudaStream_t stream = nullptr;
  QD_RETURN_IF_ERROR(
      ToStatus(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream"));
  return std::make_unique<CudaStream>(device, ordinal, software, stream);
}

}  // namespace quantd::cuda
