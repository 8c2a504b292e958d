#include "kernels/c/run.h"
#include "kernels/cuda/launcher.h"

namespace quantd {
namespace {

cudaError_t Enqueue(const Cast& cast, const Task& task, float* global_scale, cudaStream_t stream) {
  cudaError_t error = cudaSuccess;
  if (cast.kernel.op == Op::kAmax)
    error = cudaMemsetAsync(task.amax.bytes, 0, cast.ExtentOf(kAmax).bytes(), stream);
  if (cast.NeedsAmaxPass()) {
    error = cudaMemsetAsync(task.result, 0, sizeof(TaskResult), stream);
    if (error == cudaSuccess) error = cuda::Call::Of(cast.AmaxKernel(), task).Issue(stream);
  }
  if (error == cudaSuccess) error = cuda::Call::Of(cast.kernel, task).Issue(stream);
  if (error == cudaSuccess && global_scale != nullptr)
    error = cuda::StoreGlobalScale(task, global_scale, stream);
  return error;
}

}  // namespace

std::string EnqueueOnGpu(const Cast& cast, const Task& task, float* global_scale, int device,
                         void* stream) {
  int current = 0;
  cudaError_t error = cudaGetDevice(&current);
  if (error == cudaSuccess && current != device) error = cudaSetDevice(device);
  if (error == cudaSuccess) {
    error = Enqueue(cast, task, global_scale, static_cast<cudaStream_t>(stream));
    if (current != device) cudaSetDevice(current);
  }
  if (error == cudaSuccess) return "";
  cudaGetLastError();  // Otherwise this thread would report the error again.
  return std::string("CUDA: ") + cudaGetErrorString(error);
}

}  // namespace quantd
