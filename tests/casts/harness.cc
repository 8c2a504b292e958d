#include "tests/casts/harness.h"

#include <cmath>

#include "absl/strings/str_format.h"
#include "kernels/cpu/device.h"
#include "kernels/cpu/simd.h"
#include "kernels/cuda/device.h"
#include "kernels/launch_list.h"

namespace quantd {
namespace {

constexpr uint8_t kGuard = 0x7F;
constexpr int64_t kGuardBytes = 256;

std::string TypeName(DType dtype) { return std::string(NameOf(dtype)); }

// A part in an allocation of its own, which it ends, so that a sanitizer sees a step past it.
struct PlacedPart {
  Memory memory;
  Bytes image;
  Plane in_image, on_device;
};

PlacedPart Place(Device& device, const HostCast& job, Part part) {
  const Extent extent = job.cast.ExtentOf(part);
  const int64_t start = kGuardBytes + job.shift[part];
  const int64_t pitch = extent.row_bytes + job.gap[part];
  const int64_t span = extent.rows == 0 ? 0 : (extent.rows - 1) * pitch + extent.row_bytes;
  const int64_t size = start + span + (job.cast.Writes(part) ? kGuardBytes : 0);
  PlacedPart placed{device.Allocate(size).value(), Bytes(size, kGuard)};
  placed.in_image = {placed.image.data() + start, pitch};
  placed.on_device = {placed.memory.data() + start, pitch};
  return placed;
}

testing::AssertionResult QuantizedMatches(const HostCast& job, bool transposed) {
  const Cast& cast = job.cast;
  constexpr std::array kRoundings = {"", "pow2", "bf16", "f16"};
  const bool transforms = transposed && cast.kernel.hadamard;
  Matrix input{cast.window.rows, cast.window.columns,
               oracle::Load(TypeName(cast.kernel.dtype), job.parts[kValues])};
  if (transforms) input = oracle::Transformed(input, TypeName(cast.kernel.dtype));
  const oracle::Quantized expected = oracle::Quantize(
      NameOf(cast.kernel.format), input,
      {cast.options.scale_layout == ScaleLayout::kSwizzled, transposed,
       transforms ? cast.options.transposed_amax : cast.options.amax, cast.options.global_scale,
       cast.options.amax_cap, kRoundings[static_cast<int>(cast.options.scale_rounding)],
       cast.options.stochastic_seed, cast.options.normal_scales});
  if (auto same = SameBytes(job.parts[transposed ? kTransposedScale : kScale], expected.scale);
      !same)
    return same << " of the scales";
  if (auto same = SameBytes(job.parts[transposed ? kTransposedData : kData], expected.data); !same)
    return same << " of the data";
  // A transform may overflow where the row-wise copy is finite.
  const bool may_differ = cast.kernel.hadamard && !transposed && !expected.nonfinite;
  if (expected.nonfinite != (job.result.nonfinite != 0) && !may_differ)
    return testing::AssertionFailure() << "the NaN flag is wrong";
  if (cast.kernel.format->has_global_scale &&
      BitsOf(cast.GlobalScale(job.result, transposed)) != BitsOf(expected.global_scale)) {
    return testing::AssertionFailure() << "the global scale is wrong";
  }
  return testing::AssertionSuccess();
}

}  // namespace

HostCast Quantizing(Format format, DType dtype, const Matrix& input, const CastOptions& options,
                    Orientation orientation) {
  return {{{Op::kQuantize, format, dtype, orientation},
           Window::Whole(input.rows, input.columns),
           options},
          {oracle::Store(TypeName(dtype), input.values)}};
}

HostCast Dequantizing(Format format, DType dtype, const Window& window,
                      const oracle::Quantized& input, bool swizzled) {
  HostCast job{{{Op::kDequantize, format, dtype}, window, {.scale_layout = SwizzledIf(swizzled)}},
               {Bytes(), input.data, input.scale}};
  if (format->has_global_scale) job.cast.options.global_scale = input.global_scale;
  return job;
}

Format Named(const std::string& format) { return ParseFormat(format).value(); }

Matrix Filled(int64_t rows, int64_t columns, float value) {
  return {rows, columns, std::vector<float>(rows * columns, value)};
}

Matrix Awkward(std::mt19937_64& random, int64_t rows, int64_t columns, DType dtype) {
  const int range = dtype == DType::kF16 ? 12 : 124;
  const auto pick = [&](int low, int high) {
    return std::uniform_int_distribution(low, high)(random);
  };
  const int center = pick(0, 3) == 0 ? pick(-range - 12, range - 4) : pick(-6, 4);
  const float largest = dtype == DType::kF16 ? 65504 : 0x1.FEp127F;
  Matrix matrix = Filled(rows, columns, 0);
  std::normal_distribution<float> normal;
  for (size_t i = 0; i < matrix.values.size();) {
    const int style = pick(0, 9);
    const int exponent = style == 0 ? center - pick(0, 30) : center + pick(-2, 2);
    for (int run = pick(1, 90); run > 0 && i < matrix.values.size(); --run) {
      float x = normal(random);
      if (style == 1) x *= 0;
      if (style == 2 || style == 3) x = std::round(x * 8) / 4;
      if (style == 4 && pick(0, 40) == 0) x *= 60;
      matrix.values[i++] = std::clamp(std::ldexp(x, exponent), -largest, largest);
    }
  }
  matrix.values = oracle::Load(TypeName(dtype), oracle::Store(TypeName(dtype), matrix.values));
  return matrix;
}

testing::AssertionResult SameBytes(const Bytes& found, const Bytes& expected) {
  if (found.size() != expected.size())
    return testing::AssertionFailure() << found.size() << " bytes for " << expected.size();
  const auto [got, want] = std::ranges::mismatch(found, expected);
  if (got == found.end()) return testing::AssertionSuccess();
  return testing::AssertionFailure()
         << absl::StrFormat("0x%02X for 0x%02X at byte %d", *got, *want, got - found.begin());
}

testing::AssertionResult MatchesOracle(const HostCast& job) {
  const Cast& cast = job.cast;
  testing::AssertionResult result = testing::AssertionSuccess();
  if (cast.kernel.op == Op::kDequantize) {
    const std::vector<float> expected = oracle::Dequantize(
        NameOf(cast.kernel.format),
        {job.parts[kData], job.parts[kScale], cast.options.global_scale.value_or(1)},
        cast.window.rows, cast.window.columns, cast.options.scale_layout == ScaleLayout::kSwizzled);
    result = SameBytes(job.parts[kValues], oracle::Store(TypeName(cast.kernel.dtype), expected));
  } else {
    if (cast.Uses(kData)) result = QuantizedMatches(job, false);
    if (result && cast.Uses(kTransposedData))
      result = QuantizedMatches(job, true) << ", transposed";
  }
  return result << ", in " << NameOf(cast.kernel.op) << " " << NameOf(cast.kernel.format) << " "
                << NameOf(cast.kernel.dtype) << " " << cast.window.rows << "x"
                << cast.window.columns;
}

void CastTest::SetUp() {
  const std::string& name = GetParam();
  if (name.starts_with("gpu")) {
    auto gpus = cuda::FindGpus();
    if (absl::IsNotFound(gpus.status())) GTEST_SKIP() << gpus.status().message();
    ASSERT_OK(gpus);
    device_ = std::move(gpus->front());
  } else {
    cpu::InstructionSet set = cpu::InstructionSet::kBaseline;
    if (name == "cpu_avx2") set = cpu::InstructionSet::kAvx2;
    if (name == "cpu_avx512") set = cpu::InstructionSet::kAvx512;
    if (set > cpu::BestInstructionSet()) GTEST_SKIP() << "this CPU lacks these instructions";
    cpu::LimitInstructionSet(set);
    device_ = cpu::NewDevice("cpu", 3);
  }
  if (name.ends_with("software")) device_->UseSoftwareConversions();
  ASSERT_OK_AND_ASSIGN(stream_, device_->NewStream());
}

void CastTest::TearDown() { cpu::LimitInstructionSet(cpu::InstructionSet::kAvx512); }

void CastTest::RunAll(std::span<HostCast> jobs) {
  std::vector<TaskResult> results(jobs.size());
  const auto results_bytes = static_cast<int64_t>(std::span(results).size_bytes());
  ASSERT_OK_AND_ASSIGN(const Memory device_results, device_->Allocate(results_bytes));
  ASSERT_OK(stream_->CopyBytes(device_results.data(), results.data(), results_bytes));
  std::vector<PerPart<PlacedPart>> placed(jobs.size());
  LaunchList list;
  for (size_t i = 0; i < jobs.size(); ++i) {
    const Cast& cast = jobs[i].cast;
    ASSERT_OK(cast.Check());
    PerPart<Plane> planes;
    for (const Part part : kParts) {
      if (!cast.Uses(part)) continue;
      PlacedPart& it = placed[i][part] = Place(*device_, jobs[i], part);
      const Extent extent = cast.ExtentOf(part);
      if (cast.Writes(part)) jobs[i].parts[part].resize(extent.bytes());
      ASSERT_EQ(std::ssize(jobs[i].parts[part]), extent.bytes()) << NameOf(part);
      if (!cast.Writes(part))
        CopyRows(it.in_image, {jobs[i].parts[part].data(), extent.row_bytes}, extent);
      ASSERT_OK(stream_->CopyBytes(it.memory.data(), it.image.data(), it.memory.size));
      planes[part] = it.on_device;
    }
    list.Add(cast, planes, reinterpret_cast<TaskResult*>(device_results.data()) + i);
  }
  ASSERT_OK(list.Enqueue(*stream_));
  ASSERT_OK(stream_->CopyBytes(results.data(), device_results.data(), results_bytes));

  for (size_t i = 0; i < jobs.size(); ++i) {
    for (const Part part : kParts) {
      if (!jobs[i].cast.Writes(part)) continue;
      PlacedPart& it = placed[i][part];
      ASSERT_OK(stream_->CopyBytes(it.image.data(), it.memory.data(), it.memory.size));
      ASSERT_OK(stream_->Finish());
      const Extent extent = jobs[i].cast.ExtentOf(part);
      CopyRows({jobs[i].parts[part].data(), extent.row_bytes}, it.in_image, extent);
      for (int64_t row = 0; row < extent.rows; ++row)
        std::fill_n(it.in_image.At(row, 0), extent.row_bytes, kGuard);
      ASSERT_TRUE(SameBytes(it.image, Bytes(it.image.size(), kGuard)))
          << ", outside " << NameOf(part) << " of " << NameOf(jobs[i].cast.kernel.format);
    }
  }
  ASSERT_OK(stream_->Finish());
  for (size_t i = 0; i < jobs.size(); ++i) jobs[i].result = results[i];
}

HostCast CastTest::Run(HostCast job) {
  RunAll({&job, 1});
  return job;
}

INSTANTIATE_TEST_SUITE_P(, CastTest,
                         testing::Values("cpu_baseline", "cpu_avx2", "cpu_avx512", "cpu_software",
                                         "gpu", "gpu_software"),
                         [](const auto& info) { return info.param; });

}  // namespace quantd
