#include <atomic>
#include <cstring>
#include <thread>
#include <vector>

#include "kernels/c/run.h"
#include "kernels/cpu/launch.h"

namespace quantd {
namespace {

// The library keeps no threads in its caller's process, so each must have work enough to start for.
void Loop(int64_t count, const std::function<void(int64_t)>& body) {
  constexpr int64_t kTilesOfAThread = 8;
  std::atomic<int64_t> next = 0;
  const auto work = [&] {
    for (int64_t index = next++; index < count; index = next++) body(index);
  };
  std::vector<std::jthread> helpers;
  for (int64_t i = 1; i < count / kTilesOfAThread && i < std::thread::hardware_concurrency(); ++i)
    helpers.emplace_back(work);
  work();
}

}  // namespace

void RunOnCpu(const Cast& cast, const Task& task, float* global_scale) {
  if (cast.kernel.op == Op::kAmax) {
    TaskResult found{};
    Task finding = task;
    finding.result = &found;
    cpu::Run(cast.kernel, {&finding, 1}, false, Loop);
    std::memcpy(task.amax.bytes, &found, cast.ExtentOf(kAmax).bytes());
    return;
  }
  if (cast.NeedsAmaxPass()) {
    *task.result = {};
    cpu::Run(cast.AmaxKernel(), {&task, 1}, false, Loop);
  }
  cpu::Run(cast.kernel, {&task, 1}, false, Loop);
  if (global_scale != nullptr) WriteGlobalScales(task, global_scale);
}

}  // namespace quantd
