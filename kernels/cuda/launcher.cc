#include "kernels/cuda/launcher.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <utility>

#include "kernels/cast.h"

namespace quantd::cuda {
namespace {

bool HasRareOption(const Kernel& kernel, const Task& task) {
  const bool plain = task.layout == ScaleLayout::kPlain;
  if (task.context.software) return true;
  if (kernel.op == Op::kDequantize) {
    return task.context.global_divides || task.amax.bytes != nullptr ||
           task.global_scale.bytes != nullptr || (!plain && !task.swizzled());
  }
  if (kernel.fused != FusedOp::kNone && (task.columns > kMaxHeldColumns || task.fused.f32_weight))
    return true;
  // A cap, or the end of F16's range, can leave a scale too small for its region.
  const bool clips = std::isfinite(task.context.amax_cap) ||
                     (task.context.rounding == ScaleRounding::kF16 && kernel.dtype != DType::kF16);
  const bool lean_search =
      plain && kernel.fused == FusedOp::kNone && kernel.orientation == Orientation::kRowwise;
  // A lean kernel may count a chunk's place with no row number.
  const bool lean_stochastic =
      kernel.format == FormatOf<NvFp4Training>() && std::cmp_equal(task.index_pitch, task.columns);
  return kernel.op == Op::kQuantize &&
         ((task.stochastic && !lean_stochastic) ||
          (task.context.rule == Rule::kSearch && !lean_search) || clips);
}

// See PlannedTask::lean.
bool IsLean(const Kernel& kernel, Task& task) {
  if (kernel.op == Op::kTraffic || kernel.op == Op::kCompare) return true;
  const bool along_rows = kernel.op != Op::kAmax && kernel.format->region_rows == 1;
  const bool tiles = kernel.op == Op::kQuantize &&
                     (kernel.orientation != Orientation::kRowwise || kernel.format->block_rows > 1);
  // These kernels may take chunks in pairs.
  const bool pairs = kernel.op == Op::kQuantize && (tiles || task.swizzled());
  const int64_t least = pairs ? 2 * kChunk : kChunk;
  const int64_t step = std::max<int64_t>(along_rows ? kernel.format->region_columns : 0, least);
  if (HasRareOption(kernel, task) || task.columns % step != 0) return false;
  if (tiles && task.rows % least != 0) return false;
  const Cast cast{kernel,
                  Window::Whole(task.rows, task.columns),
                  {.scale_layout = task.layout, .wide_output = task.wide.bytes != nullptr}};
  // These codes are read as the whole words that they lie in.
  if (kernel.op == Op::kDequantize && kernel.format->inline_scales &&
      cast.ExtentOf(kData).bytes() % 4 != 0)
    return false;
  const auto planes = PlanesOf(task);
  return std::ranges::all_of(kParts, [&](Part part) {
    if (!cast.Uses(part)) return true;
    const Extent extent = cast.ExtentOf(part);
    const Plane& plane = *planes[part];
    // A fused op's kernels find each row by its number.
    const bool may_have_gaps = kernel.fused != FusedOp::kNone &&
                               (part == kValues || part == kResidual || part == kGradient);
    const bool scales = part == kScale || part == kTransposedScale;
    return reinterpret_cast<uintptr_t>(plane.bytes) % 16 == 0 &&
           (may_have_gaps ? plane.pitch % 16 == 0 : plane.pitch == extent.row_bytes) &&
           (!scales || std::in_range<uint32_t>(extent.bytes()));
  });
}

// Whether the device runs code that calls AwaitEarlierKernels and knows clusters. Code for an older
// one does not, even where the driver compiles it for this one.
bool RunsHopperCode(const void* function) {
  static std::array<std::atomic<int>, 64> versions;
  int device = 0;
  if (cudaGetDevice(&device) != cudaSuccess || device >= std::ssize(versions)) return false;
  if (cudaFuncAttributes attributes{};
      versions[device] == 0 && cudaFuncGetAttributes(&attributes, function) == cudaSuccess)
    versions[device] = attributes.ptxVersion;
  return versions[device] >= 90;
}

// There must still be enough threads to fill a large GPU several times over.
uint32_t Repeats(int64_t threads) { return std::clamp<int64_t>(threads >> 20, 1, 4); }

}  // namespace

KernelForm ChooseForm(const Choice& choice) {
  const Kernel& kernel = choice.kernel;
  if (kernel.fused != FusedOp::kNone) return FusedForm(choice);
  if (kernel.calibrated) return CalibratedForm(choice);
  switch (kernel.op) {
    case Op::kQuantize:
      return kernel.orientation == Orientation::kRowwise ? QuantizeForm(choice) : TilesForm(choice);
    case Op::kDequantize:
      return DequantizeForm(choice);
    case Op::kAmax:
    case Op::kCompare:
      return ReduceForm(choice);
    case Op::kTraffic:
      break;
  }
  return TrafficForm(choice);
}

PlannedTask Classify(const Kernel& kernel, Task task) {
  // Kernels write each output that they have a place for.
  if (kernel.orientation == Orientation::kTransposed) task.rowwise = {};
  if (kernel.op == Op::kAmax) task.sum = task.wide = {};
  const bool lean = IsLean(kernel, task);
  return {task, {}, lean};
}

Call Call::Of(const Kernel& kernel, const Task& task, bool as_if_large) {
  PlannedTask planned = Classify(kernel, task);
  const bool lone = planned.lean && task.row_counts.bytes == nullptr;
  const KernelForm form = ChooseForm({kernel, lone ? &planned.task : nullptr,
                                      as_if_large || task.rows * task.columns >= kLargeElements});
  planned.grid = form.plan(planned.task);
  Call call = Of(form, {&planned, 1});
  call.batch.repeats = form.lone ? 1 : Repeats(planned.grid.blocks * task.experts * call.threads);
  call.blocks = CeilDiv(planned.grid.blocks, call.batch.repeats);
  if (task.row_counts.bytes != nullptr)
    call.batch.expert_scale_rows = ExpertScaleRows(kernel, task);
  return call;
}

Call Call::Of(const KernelForm& form, std::span<const PlannedTask> tasks) {
  Call call{.form = form, .lone = tasks[0]};
  int64_t blocks = 0;
  for (const PlannedTask& planned : tasks) {
    blocks += planned.grid.blocks;
    call.threads = std::max(call.threads, planned.grid.threads);
  }
  if (call.threads == 0) call.threads = form.threads;
  call.batch.repeats = Repeats(blocks * call.threads);
  for (const PlannedTask& planned : tasks)
    call.blocks += CeilDiv(planned.grid.blocks, call.batch.repeats);
  return call;
}

cudaError_t Call::Issue(cudaStream_t stream) const {
  if (blocks == 0) return cudaSuccess;
  if (form.shared_bytes > 32 * 1024) {
    // Another thread may be about to launch this function with more than this call takes.
    const cudaError_t error = cudaFuncSetAttribute(
        form.function, cudaFuncAttributeMaxDynamicSharedMemorySize, kMostSharedBytes);
    if (error != cudaSuccess) return error;
  }
  cudaLaunchAttribute attributes[] = {{.id = cudaLaunchAttributeProgrammaticStreamSerialization},
                                      {.id = cudaLaunchAttributeClusterDimension}};
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].val.clusterDim = {form.cluster, 1, 1};
  const uint32_t wanted = form.cluster > 1 ? 2 : 1;
  const cudaLaunchConfig_t config{.gridDim = {blocks, static_cast<uint32_t>(lone.task.experts)},
                                  .blockDim = threads,
                                  .dynamicSmemBytes = static_cast<size_t>(form.shared_bytes),
                                  .stream = stream,
                                  .attrs = attributes,
                                  .numAttrs = RunsHopperCode(form.function) ? wanted : 0U};
  // A lone form takes only the first.
  const void* arguments[] = {&lone, &batch};
  return cudaLaunchKernelExC(&config, form.function, const_cast<void**>(arguments));
}

}  // namespace quantd::cuda
