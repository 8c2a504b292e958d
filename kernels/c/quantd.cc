#include "kernels/c/quantd.h"

#include <array>
#include <exception>
#include <span>
#include <string>
#include <vector>

#include "kernels/c/run.h"

namespace quantd {
namespace {

static_assert(int{QUANTD_PARTS} == kStatistics && int{QUANTD_ROW_COUNTS} == kRowCounts &&
              int{QUANTD_SEED} == kSeed && QUANTD_F32 == static_cast<int>(DType::kF32) &&
              QUANTD_BOTH == static_cast<int>(Orientation::kBoth) &&
              QUANTD_PACKED_UE8M0 == static_cast<int>(ScaleLayout::kPackedE8m0) &&
              QUANTD_ROUND_TO_F16 == static_cast<int>(ScaleRounding::kF16) &&
              QUANTD_SILU_MUL_BACKWARD == static_cast<int>(FusedOp::kSiluMulBackward) &&
              QUANTD_FIND_AMAX == static_cast<int>(Op::kAmax) &&
              QUANTD_WORKSPACE_BYTES >= sizeof(TaskResult));

std::string DecodeCast(const quantd_cast& given, Cast& cast) {
  if (given.size != sizeof(given)) return "the cast's size is not one that this library knows";
  const std::string name = given.format == nullptr ? "" : given.format;
  const std::optional<Format> format = given.op == QUANTD_FIND_AMAX ? Format{} : FindFormat(name);
  if (!format) return "unknown format \"" + name + "\"";
  const auto within = [](uint32_t value, uint32_t last) { return value <= last; };
  if (!within(given.op, QUANTD_FIND_AMAX) || !within(given.dtype, QUANTD_F32) ||
      !within(given.orientation, given.op == QUANTD_QUANTIZE ? QUANTD_BOTH : QUANTD_ROWWISE) ||
      !within(given.scale_layout, QUANTD_PACKED_UE8M0) ||
      !within(given.scale_rounding, QUANTD_ROUND_TO_F16) ||
      !within(given.fused_op, kFusedOps.size()) || !within(given.flags, 2 * QUANTD_F32_WEIGHT - 1))
    return "the cast has a choice or a flag that this library does not know";

  const auto has = [&](uint32_t flag) { return (given.flags & flag) != 0; };
  cast = {{.op = static_cast<Op>(given.op),
           .format = *format,
           .dtype = static_cast<DType>(given.dtype),
           .orientation = static_cast<Orientation>(given.orientation),
           .fused = static_cast<FusedOp>(given.fused_op),
           .hadamard = has(QUANTD_HADAMARD)},
          Window::Whole(given.rows, given.columns),
          {.scale_layout = static_cast<ScaleLayout>(given.scale_layout),
           .scale_rounding = static_cast<ScaleRounding>(given.scale_rounding),
           .wide_output = has(QUANTD_WANT_WIDE),
           .global_scale_in_memory = has(QUANTD_GLOBAL_SCALE_IN_MEMORY),
           .experts = given.experts,
           .amax_in_memory = has(QUANTD_AMAX_IN_MEMORY) || given.op == QUANTD_FIND_AMAX,
           .seed_in_memory = has(QUANTD_SEED_IN_MEMORY)}};
  CastOptions& options = cast.options;
  if (has(QUANTD_HAS_AMAX)) options.amax = given.amax;
  if (has(QUANTD_HAS_AMAX) && has(QUANTD_HADAMARD)) options.transposed_amax = given.transposed_amax;
  if (has(QUANTD_HAS_GLOBAL_SCALE)) options.global_scale = given.global_scale;
  if (has(QUANTD_HAS_AMAX_CAP)) options.amax_cap = given.amax_cap;
  if (has(QUANTD_HAS_SEED)) options.stochastic_seed = given.seed;
  if (has(QUANTD_HAS_GATING)) options.fused = {given.limit, given.alpha, given.beta};
  options.fused.epsilon = given.epsilon;
  options.fused.weight_plus_one = has(QUANTD_WEIGHT_PLUS_ONE);
  options.fused.f32_weight = has(QUANTD_F32_WEIGHT);
  return cast.Fault();
}

bool IsAligned(const void* address, size_t bytes) {
  return reinterpret_cast<uintptr_t>(address) % bytes == 0;
}

std::string Place(const Cast& cast, std::span<const quantd_buffer> buffers,
                  PerPart<Plane>& planes) {
  for (const Part part : kParts) {
    const Extent extent = cast.ExtentOf(part);
    const quantd_buffer buffer = part < buffers.size() ? buffers[part] : quantd_buffer{};
    planes[part] = {static_cast<uint8_t*>(buffer.bytes),
                    buffer.pitch == 0 ? extent.row_bytes : buffer.pitch};
    const char* fault = nullptr;
    if (extent.bytes() > 0 && buffer.bytes == nullptr) fault = " has no buffer";
    if (planes[part].pitch < extent.row_bytes) fault = " has a pitch that is less than a row";
    const bool words = part == kGlobalScale || part == kRowCounts || part == kAmax;
    if (words && (!IsAligned(buffer.bytes, 4) || buffer.pitch % 4 != 0))
      fault = " is not aligned to 4 bytes";
    if (part == kSeed && !IsAligned(buffer.bytes, 8)) fault = " is not aligned to 8 bytes";
    if (fault != nullptr) return std::string(NameOf(part)) + fault;
  }
  return "";
}

std::string Launch(const quantd_cast& given, std::span<const quantd_buffer> buffers,
                   void* workspace, int device, void* stream) {
  Cast cast;
  PerPart<Plane> planes;
  std::string fault = DecodeCast(given, cast);
  if (fault.empty()) fault = Place(cast, buffers, planes);
  if (!fault.empty()) return fault;
  if (cast.NeedsAmaxPass() && (workspace == nullptr || !IsAligned(workspace, alignof(TaskResult))))
    return "finding the amax takes an aligned workspace";
  const Task task =
      cast.MakeTask(planes, cast.NeedsAmaxPass() ? static_cast<TaskResult*>(workspace) : nullptr);
  float* global_scale = cast.kernel.format->has_global_scale && !cast.Uses(kGlobalScale)
                            ? reinterpret_cast<float*>(planes[kGlobalScale].bytes)
                            : nullptr;
  if (device != QUANTD_CPU) return EnqueueOnGpu(cast, task, global_scale, device, stream);
  RunOnCpu(cast, task, global_scale);
  return "";
}

// No exception may leave a C function.
template <class Body>
const char* Answer(const Body& body) {
  thread_local std::string message;
  try {
    message = body();
  } catch (const std::exception& error) {
    message = error.what();
  }
  return message.empty() ? nullptr : message.c_str();
}

}  // namespace
}  // namespace quantd

int quantd_describe(int index, quantd_format* format) {
  if (index < 0 || index >= std::ssize(quantd::kFormats)) return 0;
  const quantd::FormatInfo& info = quantd::kFormats[index];
  static const auto* const names = [] {
    auto* all = new std::vector<std::array<std::string, 4>>;
    for (const quantd::FormatInfo& one : quantd::kFormats) {
      all->push_back({std::string(one.name), std::string(NameOf(one.rules[0])),
                      std::string(one.element_type), std::string(one.scale_type)});
    }
    return all;
  }();
  const auto& [name, rule, element, scale] = (*names)[index];
  *format = {name.c_str(),        rule.c_str(),       element.c_str(),
             scale.c_str(),       info.element_bits,  info.region_rows,
             info.region_columns, info.inline_scales, info.has_global_scale};
  return 1;
}

const char* quantd_check(const quantd_cast* cast, quantd_extent* extents, int parts) {
  return quantd::Answer([&] {
    quantd::Cast decoded;
    std::string fault = quantd::DecodeCast(*cast, decoded);
    for (int part = 0; part < parts && fault.empty(); ++part) {
      const quantd::Extent extent =
          part < QUANTD_PARTS ? decoded.ExtentOf(quantd::kParts[part]) : quantd::Extent{};
      extents[part] = {extent.rows, extent.row_bytes};
    }
    return fault;
  });
}

const char* quantd_launch(const quantd_cast* cast, const quantd_buffer* buffers, int parts,
                          void* workspace, int device, void* stream) {
  return quantd::Answer([&] {
    return quantd::Launch(*cast, {buffers, static_cast<size_t>(quantd::Max(parts, 0))}, workspace,
                          device, stream);
  });
}
