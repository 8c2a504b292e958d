#include "kernels/cross_check.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <vector>

#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "base/thread_pool.h"
#include "kernels/cpu/device.h"
#include "kernels/launch_list.h"
#include "kernels/names.h"
#include "kernels/statistics.h"

namespace quantd {
namespace {

constexpr int64_t kWindowElements = int64_t{1} << 23;
constexpr int kProbeRows = 32, kProbeColumns = 160;
// A probe's memory has its result, and then its tensors.
constexpr int64_t kResultBytes = 256, kProbeBytes = 1 << 20;

// Each row has its own binades, and every value has at most five significant bits, so that every
// type meets ties. F32 takes the BF16 values.
std::vector<uint8_t> ProbeValues(const Cast& cast, bool nonfinite, Part part = kValues) {
  const DType dtype =
      part == kWeight && cast.options.fused.f32_weight ? DType::kF32 : cast.kernel.dtype;
  const int mantissa_bits = dtype == DType::kF16 ? 10 : 7;
  const int infinity = dtype == DType::kF16 ? 0x7C00 : 0x7F80;
  const int exponents = infinity >> mantissa_bits;
  const auto width = std::min<int>(cast.window.columns, kProbeColumns);
  std::vector<uint8_t> bytes(cast.ExtentOf(part).bytes());
  for (int i = 0; i < std::ssize(bytes) / SizeOf(dtype); ++i) {
    const int row = i / width % kProbeRows;
    const int top = row % 2 == 0 ? exponents / 2 : row * (exponents - 1) / (kProbeRows - 1);
    const int exponent = std::max(top - (i % 3 == 0 ? i * 7 % 20 : i % 5), 0);
    int bits = (exponent << mantissa_bits) | ((i * 11 / 5 % 16) << (mantissa_bits - 4));
    if (i % 29 == 0 || row == 4) bits = 0;
    if (nonfinite && i % 1500 == 700) bits = infinity + i / 1500 % 2;
    const auto value = static_cast<uint16_t>(bits | (i % 7 < 3 ? 0x8000 : 0));
    std::memcpy(&bytes[(i + 1) * SizeOf(dtype) - 2], &value, 2);
  }
  return bytes;
}

std::vector<ColumnFactors> ProbeFactors(const Cast& cast) {
  InputStatistics statistics;
  for (int i = 0; i < cast.window.columns; ++i) {
    statistics.mean_squares.push_back(static_cast<float>(100 + i % 7 * 50));
    // From 0.5 to 1, of either sign.
    for (int k = 0; k < kMaxRank; ++k)
      statistics.low_rank.push_back(0x3F00 | ((i * 37 + k * k * 101) * (i + k) & 0x807F));
  }
  return statistics.Factors(std::max(cast.kernel.format->region_columns, 1));
}

// A quantize's parts, as DensePlanes has them. It must not find its outputs there.
std::vector<uint8_t> ProbeImage(const Cast& cast, bool nonfinite, bool every_gate) {
  std::vector<uint8_t> bytes(cast.DenseBytes(), 0xA5);
  const PerPart<Plane> planes = cast.DensePlanes(bytes.data());
  for (const Part part : {kValues, kResidual, kWeight, kGradient}) {
    std::vector<uint8_t> values = ProbeValues(cast, nonfinite, part);
    if (part != kValues)
      std::rotate(values.begin(), values.begin() + (values.empty() ? 0 : 12), values.end());
    std::ranges::copy(values, planes[part].bytes);
  }
  if (cast.kernel.calibrated) {
    const std::vector<ColumnFactors> factors = ProbeFactors(cast);
    std::memcpy(planes[kStatistics].bytes, factors.data(), cast.ExtentOf(kStatistics).bytes());
  }
  for (int64_t row = 0; cast.Uses(kRowWeights) && row < cast.window.rows; ++row) {
    const auto weight = static_cast<float>(row % 5);
    std::memcpy(planes[kRowWeights].At(row, 0), &weight, sizeof(weight));
  }
  for (int64_t i = 0; every_gate && i < 1 << 16; ++i) {
    const std::array<uint16_t, 2> gate_and_up = {static_cast<uint16_t>(i), 0x3F80};
    for (const int64_t half : {0, 1}) {
      const int64_t columns = cast.ExtentOf(kValues).row_bytes / 4;
      std::memcpy(planes[kValues].At(i / columns, 2 * (half * columns + i % columns)),
                  &gate_and_up[half], 2);
    }
  }
  for (int64_t expert = 0; expert < std::max<int64_t>(cast.options.experts, 1); ++expert) {
    const float scale = 0.01F * static_cast<float>(expert + 1);
    const auto count = static_cast<int32_t>(cast.window.rows - expert * 27);
    if (cast.Uses(kGlobalScale)) std::memcpy(planes[kGlobalScale].At(expert, 0), &scale, 4);
    if (cast.Uses(kRowCounts)) std::memcpy(planes[kRowCounts].At(expert, 0), &count, 4);
  }
  return bytes;
}

// The sums of a cast's error, over `tasks` copies of it.
absl::StatusOr<TaskResult> MeasureError(Stream& stream, const Kernel& kernel, int tasks,
                                        uint8_t* memory) {
  const Cast cast{
      kernel,
      kernel.calibrated ? Window::Whole(35, 150) : Window::Whole(kProbeRows, kProbeColumns),
      {.row_weights = kernel.calibrated}};
  std::vector<uint8_t> values = ProbeImage(cast, false, false);
  TaskResult sums{};
  auto* result = reinterpret_cast<TaskResult*>(memory);
  QD_RETURN_IF_ERROR(stream.CopyBytes(result, &sums, sizeof(sums)));
  LaunchList list;
  for (int i = 0; i < tasks; ++i) {
    uint8_t* base = memory + kResultBytes + i * kProbeBytes / 2;
    QD_RETURN_IF_ERROR(stream.CopyBytes(base, values.data(), std::ssize(values)));
    list.Add(cast, cast.DensePlanes(base), result);
    list.AddErrorMeasurement(cast, cast.DensePlanes(base), base + cast.DenseBytes(), result, 1);
  }
  QD_RETURN_IF_ERROR(list.Enqueue(stream));
  QD_RETURN_IF_ERROR(stream.CopyBytes(&sums, result, sizeof(sums)));
  QD_RETURN_IF_ERROR(stream.Finish().status());
  return sums;
}

}  // namespace

// One way through the kernels. A lone task that is aligned, has whole regions and has no rare
// option takes a kernel's lean form. Several such take the lean half of its batched form, and
// anything else the general half.
struct CrossCheck::Probe {
  int64_t rows = kProbeRows, columns = 128;
  int tasks = 1;
  // How far past an aligned address each buffer starts.
  int shift = 0;
  bool large = false;
  ScaleLayout layout = ScaleLayout::kPlain;
  bool stochastic = false;
  // A NaN would leave nothing else to see under a tensor-wide scale, so such a probe gives an amax.
  bool nonfinite = false;
  // A cap and a rounded scale for FP8, and a global scale that divides.
  bool rare_options = false;
  // Most probes take only the rules that have kernels of their own.
  bool every_rule = false;
  int experts = 0;
  // SiLU-mul's gates are all the values of their type.
  bool every_gate = false;
  bool f32_weight = false;
};

absl::StatusOr<CrossCheck> CrossCheck::Create(Device& device) {
  CrossCheck check(device);
  check.reference_ = cpu::NewDevice("reference", AvailableCores());
  if (!device.info().is_gpu) check.reference_->UseSoftwareConversions();
  QD_ASSIGN_OR_RETURN(check.stream_, device.NewStream());
  QD_ASSIGN_OR_RETURN(check.reference_stream_, check.reference_->NewStream());
  return check;
}

absl::Status CrossCheck::CompareWindow(const Cast& cast, const PerPart<Plane>& planes,
                                       TaskResult& expected) {
  if (found_.size < cast.DenseBytes()) {
    QD_ASSIGN_OR_RETURN(expected_, reference_->Allocate(cast.DenseBytes() * 3 / 2));
    QD_ASSIGN_OR_RETURN(found_, device_->AllocateStaging(expected_.size));
  }
  const PerPart<Plane> found = cast.DensePlanes(found_.data());
  PerPart<Plane> wanted = cast.DensePlanes(expected_.data());
  for (const Part part : kParts) {
    QD_RETURN_IF_ERROR(stream_->Copy(found[part], planes[part], cast.ExtentOf(part)));
    if (!cast.Writes(part)) wanted[part] = found[part];
  }
  QD_RETURN_IF_ERROR(stream_->Finish().status());

  // Rows past an expert's count stay as they were.
  if (cast.options.experts > 0) std::memcpy(expected_.data(), found_.data(), cast.DenseBytes());
  LaunchList reference;
  reference.Add(cast, wanted, &expected);
  if (cast.options.amax) reference.Add(cast.AmaxKernel(), cast.MakeTask(wanted, &expected), 0, 0);
  QD_RETURN_IF_ERROR(reference.Enqueue(*reference_stream_));
  QD_RETURN_IF_ERROR(reference_stream_->Finish().status());

  for (const Part part : kParts) {
    const Extent extent = cast.ExtentOf(part);
    if (!cast.Writes(part) ||
        std::memcmp(found[part].bytes, wanted[part].bytes, extent.bytes()) == 0)
      continue;
    const auto [got, want] =
        std::mismatch(found[part].bytes, found[part].bytes + extent.bytes(), wanted[part].bytes);
    const int64_t place = got - found[part].bytes;
    return absl::InternalError(
        absl::StrFormat("%s has 0x%02X for 0x%02X at byte %d of row %d", NameOf(part), *got, *want,
                        cast.OriginOf(part).row_bytes + place % extent.row_bytes,
                        cast.OriginOf(part).rows + place / extent.row_bytes));
  }
  return absl::OkStatus();
}

absl::Status CrossCheck::Compare(const Cast& cast, const PerPart<Plane>& planes,
                                 TaskResult* result) {
  TaskResult found{};
  QD_RETURN_IF_ERROR(stream_->CopyBytes(&found, result, sizeof(found)));
  QD_RETURN_IF_ERROR(stream_->Finish().status());
  // The windows take the device's amax on trust; their own amaxes then check it.
  Cast piece = cast;
  if (cast.NeedsAmaxPass()) piece.options.amax = FloatFrom(found.amax);
  if (cast.NeedsAmaxPass() && cast.kernel.hadamard)
    piece.options.transposed_amax = FloatFrom(found.transposed_amax);
  TaskResult expected{};
  absl::Status status;
  for (const Window& window : SliceWindow(cast.window, cast.WindowAlignment(), kWindowElements)) {
    piece.window = window;
    if (status.ok()) status = CompareWindow(piece, piece.PlanesWithin(planes), expected);
  }
  if (status.ok() &&
      (found.nonfinite != expected.nonfinite ||
       (cast.NeedsAmaxPass() &&
        (found.amax != expected.amax || found.transposed_amax != expected.transposed_amax)))) {
    status = absl::InternalError("the amax or the NaN flag differs");
  }
  return About(absl::StrCat(NameOf(cast.kernel.op), " ", NameOf(cast.kernel.format), " (",
                            NameOf(cast.kernel.dtype), ") on ", device_->info().id),
               status);
}

// The last task is compared.
absl::Status CrossCheck::RunAndCompare(const Cast& cast, const Probe& probe, uint8_t* memory) {
  auto* result = reinterpret_cast<TaskResult*>(memory);
  const auto planes = [&](int task) {
    return cast.DensePlanes(memory + kResultBytes + task * kProbeBytes / 2 + probe.shift);
  };
  TaskResult zero{};
  QD_RETURN_IF_ERROR(stream_->CopyBytes(result, &zero, sizeof(zero)));
  // A dequantize reads the codes of the cast before it.
  std::vector<uint8_t> bytes;
  if (cast.kernel.op == Op::kQuantize) bytes = ProbeImage(cast, probe.nonfinite, probe.every_gate);
  LaunchList list;
  for (int i = 0; i < probe.tasks; ++i) {
    QD_RETURN_IF_ERROR(
        stream_->CopyBytes(planes(i)[kValues].bytes, bytes.data(), std::ssize(bytes)));
    list.Add(cast, planes(i), result);
  }
  for (Launch launch : list.launches()) {
    launch.as_if_large = probe.large;
    QD_RETURN_IF_ERROR(stream_->Enqueue(launch));
  }
  return Compare(cast, planes(probe.tasks - 1), result);
}

absl::Status CrossCheck::CompareCasts(Format format, DType dtype, const Probe& probe,
                                      uint8_t* memory) {
  const int64_t step = format->ragged ? 1 : format->region_columns;
  Cast cast{{Op::kQuantize, format, dtype},
            Window::Whole(probe.rows, RoundUp(probe.columns, step)),
            {.scale_layout = probe.layout}};
  if (probe.nonfinite && format->uses_tensor_amax) cast.options.amax = 2;
  if (probe.stochastic) cast.options.stochastic_seed = 7;
  if (probe.rare_options && format->fp8()) {
    cast.options.amax_cap = 1.5F;
    cast.options.scale_rounding = ScaleRounding::kPowerOfTwo;
  }
  // Transposed output alone is the kernel of both, with half of its work left out.
  for (const Orientation orientation :
       {probe.large ? Orientation::kTransposed : Orientation::kBoth, Orientation::kRowwise}) {
    if (orientation != Orientation::kRowwise && !format->transposes) continue;
    cast.kernel.orientation = orientation;
    QD_RETURN_IF_ERROR(RunAndCompare(cast, probe, memory));
  }
  if (format == FormatOf<NvFp4Training>()) {
    Cast transformed = cast;
    transformed.kernel.orientation = Orientation::kBoth;
    transformed.kernel.hadamard = true;
    transformed.options.transposed_amax = cast.options.amax;
    QD_RETURN_IF_ERROR(About("hadamard", RunAndCompare(transformed, probe, memory)));
  }
  if (probe.stochastic) return absl::OkStatus();
  cast.kernel.op = Op::kDequantize;
  cast.options = {.scale_layout = probe.layout};
  if (format->has_global_scale) {
    cast.options.global_scale = 0.3F;
    cast.options.global_scale_divides = probe.rare_options;
  }
  return RunAndCompare(cast, probe, memory);
}

absl::Status CrossCheck::CompareFusedCasts(Format format, DType dtype, const Probe& probe,
                                           uint8_t* memory) {
  Cast cast{{Op::kQuantize, format, dtype},
            Window::Whole(probe.rows, probe.columns),
            {.scale_layout = probe.layout, .experts = probe.experts}};
  cast.options.global_scale_in_memory = format->has_global_scale && probe.experts > 0;
  if (probe.experts > 0) QD_RETURN_IF_ERROR(RunAndCompare(cast, probe, memory));
  if (probe.nonfinite && format->has_global_scale) cast.options.amax = 2;
  if (probe.rare_options) cast.options.fused = {1.5F, 1.702F, 1, 1e-5F, true};
  cast.options.fused.f32_weight = probe.f32_weight;
  cast.options.wide_output = probe.rare_options || probe.every_gate;
  for (const FusedOp op : kFusedOps) {
    if (InfoOf(op).normalizes ? probe.every_gate : probe.f32_weight) continue;
    cast.kernel.fused = op;
    if (probe.every_gate)
      cast.window = Window::Whole(probe.rows, probe.columns * InfoOf(op).result_runs);
    QD_RETURN_IF_ERROR(About(NameOf(op), RunAndCompare(cast, probe, memory)));
  }
  if (!probe.every_gate) return absl::OkStatus();
  // The least step from 1, which gives the sigmoid every value too.
  cast.kernel.fused = FusedOp::kSiluMul;
  cast.window = Window::Whole(probe.rows, probe.columns);
  cast.options.fused.alpha = std::nextafter(1.0F, 2.0F);
  return About("the sigmoid", RunAndCompare(cast, probe, memory));
}

absl::Status CrossCheck::CompareEveryFusedKernel(DType dtype, uint8_t* memory) {
  for (const Format format : FormatsWithKernels()) {
    for (const ScaleLayout layout : kScaleLayouts) {
      if (!format->fuses || !format->Has(layout)) continue;
      for (Probe probe : {Probe{.rows = 6, .columns = 640}, Probe{.rows = 6, .columns = 1024},
                          Probe{.rows = 6, .columns = 1024, .rare_options = true},
                          Probe{.rows = 6, .tasks = 2, .nonfinite = true, .rare_options = true},
                          Probe{.rows = 6, .columns = kProbeColumns, .shift = 4, .nonfinite = true},
                          Probe{.rows = 2, .columns = 8320, .large = true},
                          Probe{.rows = 6, .columns = 1152, .large = true, .nonfinite = true},
                          Probe{.rows = 6, .f32_weight = true}, Probe{.experts = 2}}) {
        probe.layout = layout;
        // F16 has one form for all sizes.
        if (dtype == DType::kBf16 || !probe.large)
          QD_RETURN_IF_ERROR(CompareFusedCasts(format, dtype, probe, memory));
      }
    }
  }
  const Probe every_gate{.rows = 512, .every_gate = true}, long_row{.rows = 1, .columns = 33024};
  QD_RETURN_IF_ERROR(CompareFusedCasts(FormatOf<MxFp8>(), dtype, every_gate, memory));
  return CompareFusedCasts(FormatOf<Fp8Row>(), dtype, long_row, memory);
}

absl::Status CrossCheck::CompareErrorSums(const Kernel& kernel, int tasks, uint8_t* memory) {
  QD_ASSIGN_OR_RETURN(const Memory host, reference_->Allocate(kResultBytes + kProbeBytes));
  QD_ASSIGN_OR_RETURN(const TaskResult found, MeasureError(*stream_, kernel, tasks, memory));
  QD_ASSIGN_OR_RETURN(const TaskResult wanted,
                      MeasureError(*reference_stream_, kernel, tasks, host.data()));
  // Sums depend on their order.
  const auto near = [](double a, double b) { return std::abs(a - b) <= 1e-6 * b; };
  if (found.worst == wanted.worst && near(found.signal, wanted.signal) &&
      near(found.noise, wanted.noise))
    return absl::OkStatus();
  return absl::InternalError(absl::StrCat("a measured error (", NameOf(kernel.dtype),
                                          ") differs on ", device_->info().id));
}

absl::Status CrossCheck::CompareCalibratedKernels(DType dtype) {
  QD_ASSIGN_OR_RETURN(const Memory owned, device_->Allocate(kResultBytes + kProbeBytes));
  uint8_t* const memory = owned.data();
  Cast cast{{.format = FormatOf<Fp8Row>(), .dtype = dtype, .calibrated = true},
            Window::Whole(3, 256)};
  QD_RETURN_IF_ERROR(CompareErrorSums(cast.kernel, 2, memory));
  for (const Format format : DefaultFormats()) {
    cast.kernel.format = format;
    cast.options.amax = format->has_global_scale ? std::optional(2.0F) : std::nullopt;
    if (format->calibrates())
      QD_RETURN_IF_ERROR(RunAndCompare(cast, {.tasks = 2, .nonfinite = true}, memory));
  }
  return absl::OkStatus();
}

absl::Status CrossCheck::CompareEveryKernel() {
  using enum ScaleLayout;
  constexpr std::array kProbes = {
      Probe{.every_rule = true},
      Probe{.large = true},
      Probe{.tasks = 2, .every_rule = true},
      Probe{
          .columns = kProbeColumns, .tasks = 2, .shift = 4, .nonfinite = true, .every_rule = true},
      Probe{.nonfinite = true},
      Probe{.columns = kProbeColumns, .stochastic = true},
      Probe{.shift = 4, .stochastic = true},
      Probe{.shift = 4, .rare_options = true},
      Probe{.layout = kSwizzled},
      Probe{.large = true, .layout = kSwizzled},
      Probe{.tasks = 2, .layout = kSwizzled},
      Probe{.columns = kProbeColumns, .shift = 4, .layout = kSwizzled},
      Probe{.layout = kColumnMajor},
      Probe{.columns = kProbeColumns, .shift = 4, .layout = kColumnMajor},
      Probe{.layout = kPackedE8m0},
      Probe{.columns = kProbeColumns, .shift = 4, .layout = kPackedE8m0},
  };
  QD_ASSIGN_OR_RETURN(const Memory memory, device_->Allocate(kResultBytes + kProbeBytes));
  for (const DType dtype : kDTypes) {
    for (const Probe& probe : kProbes) {
      for (const Format format : probe.every_rule ? AllFormats() : FormatsWithKernels()) {
        if (!format->Has(probe.layout)) continue;
        QD_RETURN_IF_ERROR(CompareCasts(format, dtype, probe, memory.data()));
      }
    }
    for (const int tasks : {1, 2}) {
      // A row that is longer than its threads can hold.
      for (const bool large : {false, true}) {
        const Probe long_row{.rows = 1, .columns = 16512, .tasks = tasks, .large = large};
        QD_RETURN_IF_ERROR(CompareCasts(FormatOf<Fp8Row>(), dtype, long_row, memory.data()));
      }
      QD_RETURN_IF_ERROR(
          CompareErrorSums({Op::kQuantize, FormatOf<Fp8Row>(), dtype}, tasks, memory.data()));
    }
  }
  QD_RETURN_IF_ERROR(CompareEveryFusedKernel(DType::kBf16, memory.data()));
  return CompareEveryFusedKernel(DType::kF16, memory.data());
}

}  // namespace quantd
