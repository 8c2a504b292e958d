#include "server/engine/test_device.h"

#include <cstring>
#include <random>
#include <utility>

#include "base/status_macros.h"
#include "kernels/cpu/device.h"

namespace quantd {

namespace {

class PacedReplay final : public Replay {
 public:
  PacedReplay(std::unique_ptr<Replay> real, double seconds)
      : real_(std::move(real)), seconds_(seconds) {}

  absl::StatusOr<double> Run() override {
    QD_RETURN_IF_ERROR(real_->Run().status());
    return seconds_ * std::uniform_real_distribution(0.99, 1.01)(random_);
  }

 private:
  std::unique_ptr<Replay> real_;
  double seconds_;
  std::minstd_rand random_{std::random_device{}()};
};

void Spoil(const Launch& launch) {
  const Task& task = launch.tasks.back();
  if (launch.kernel.op == Op::kAmax || launch.kernel.op == Op::kCompare) {
    ++(launch.kernel.op == Op::kAmax ? task.result->amax : task.result->worst);
  } else if (launch.kernel.op == Op::kDequantize) {
    *task.values.bytes ^= 1;
  } else {
    *(launch.kernel.orientation == Orientation::kTransposed ? task.transposed : task.rowwise)
         .data.bytes ^= 1;
  }
}

}  // namespace

class TestDevice::TestStream final : public Stream {
 public:
  TestStream(TestDevice& device, std::unique_ptr<Stream> cpu)
      : device_(device), cpu_(std::move(cpu)) {}

  absl::Status Copy(Plane to, Plane from, Extent extent) override {
    return cpu_->Copy(to, from, extent);
  }

  absl::Status Enqueue(const Launch& launch) override {
    QD_RETURN_IF_ERROR(device_.Admit(launch));
    if (device_.bytes_per_second) turns_.push_back(device_.TakeTurn(launch));
    QD_RETURN_IF_ERROR(cpu_->Enqueue(launch));
    if (device_.faulty_conversions && launch.kernel.op == Op::kQuantize) Spoil(launch);
    if (device_.spoils && device_.spoils(launch)) Spoil(launch);
    return absl::OkStatus();
  }

  absl::StatusOr<std::vector<double>> Finish() override {
    absl::StatusOr<std::vector<double>> seconds = cpu_->Finish();
    return seconds.ok() && device_.bytes_per_second ? std::exchange(turns_, {}) : seconds;
  }

  absl::StatusOr<std::unique_ptr<Replay>> Record(std::span<const Launch> launches,
                                                 bool as_graph) override {
    std::vector<Launch> recorded(launches.begin(), launches.end());
    // Here the fault is a kernel that leaves out its last row.
    for (Launch& launch : recorded) launch.tasks.back().rows -= device_.faulty_conversions ? 1 : 0;
    if (!launches.empty()) QD_RETURN_IF_ERROR(device_.Admit(launches[0]));
    QD_ASSIGN_OR_RETURN(std::unique_ptr<Replay> replay, cpu_->Record(recorded, as_graph));
    if (!device_.launch_seconds) return replay;
    return std::make_unique<PacedReplay>(
        std::move(replay), *device_.launch_seconds * static_cast<double>(launches.size()));
  }

 private:
  TestDevice& device_;
  std::unique_ptr<Stream> cpu_;
  std::vector<double> turns_;
};

TestDevice::TestDevice(std::string id)
    : cpu_(cpu::NewDevice("cpu", 2)),
      info_{.id = std::move(id),
            .model = "Test GPU",
            .is_gpu = true,
            .cache_bytes = 1 << 20,
            .peak_bytes_per_second = 1e12} {}

void TestDevice::Hold(int64_t bytes) {
  const MutexLock lock(mutex_);
  hold_from_ = bytes;
}

void TestDevice::Resume() {
  Hold(INT64_MAX);
  resumed_.NotifyAll();
}

std::vector<size_t> TestDevice::launches() {
  const MutexLock lock(mutex_);
  return launches_;
}

void TestDevice::FailLaunches(absl::Status status) {
  const MutexLock lock(mutex_);
  failure_ = std::move(status);
}

void TestDevice::Abandon(const absl::Status& why) {
  FailLaunches(why);
  Resume();
}

absl::Status TestDevice::Admit(const Launch& launch) {
  if (before_launch) QD_RETURN_IF_ERROR(before_launch());
  const MutexLock lock(mutex_);
  launches_.push_back(launch.tasks.size());
  ++held_;
  while (launch.bytes >= hold_from_) resumed_.Wait(mutex_);
  --held_;
  return failure_;
}

double TestDevice::TakeTurn(const Launch& launch) {
  const std::chrono::duration<double> length(static_cast<double>(launch.bytes) /
                                             bytes_per_second.value_or(1));
  std::chrono::steady_clock::time_point end;
  {
    const MutexLock lock(mutex_);
    end = free_at_ = std::max(free_at_, std::chrono::steady_clock::now()) +
                     std::chrono::duration_cast<std::chrono::nanoseconds>(length);
  }
  std::this_thread::sleep_until(end);
  return length.count();
}

absl::StatusOr<Memory> TestDevice::Allocate(int64_t bytes) {
  if (bytes > largest_allocation) return absl::ResourceExhaustedError("out of device memory");
  QD_ASSIGN_OR_RETURN(Memory memory, cpu_->Allocate(bytes));
  std::memset(memory.data(), 0xA5, bytes);
  return memory;
}

absl::StatusOr<Memory> TestDevice::AllocateStaging(int64_t bytes) {
  QD_ASSIGN_OR_RETURN(const Memory memory, cpu_->Allocate(bytes));
  staging_bytes_ += bytes;
  return Memory{
      {memory.data(), [this, memory](uint8_t* /*bytes*/) { staging_bytes_ -= memory.size; }},
      bytes};
}

uint8_t* TestDevice::Export(const std::string& handle, int64_t bytes) {
  const MutexLock lock(mutex_);
  return (exports_[handle] = std::vector<uint8_t>(bytes)).data();
}

absl::StatusOr<Memory> TestDevice::Import(std::string_view handle) {
  const MutexLock lock(mutex_);
  const auto found = exports_.find(handle);
  if (found == exports_.end()) return Invalid("no such handle");
  ++open_imports_;
  return Memory{{found->second.data(), [this](uint8_t* /*bytes*/) { --open_imports_; }},
                std::ssize(found->second)};
}

absl::StatusOr<std::unique_ptr<Stream>> TestDevice::NewStream() {
  QD_ASSIGN_OR_RETURN(std::unique_ptr<Stream> cpu, cpu_->NewStream());
  return std::make_unique<TestStream>(*this, std::move(cpu));
}

}  // namespace quantd
