// Seeded random casts, and whole domains, against the oracle.
#include <cmath>
#include <numeric>

#include "kernels/cross_check.h"
#include "tests/casts/harness.h"

namespace quantd {
namespace {

int Pick(std::mt19937_64& random, int low, int high) {
  return std::uniform_int_distribution(low, high)(random);
}
bool OneIn(std::mt19937_64& random, int n) { return Pick(random, 1, n) == 1; }

CastOptions RandomOptions(std::mt19937_64& random, Format format, bool rare) {
  CastOptions options{.scale_layout = SwizzledIf(format->swizzles() && OneIn(random, 2))};
  const auto magnitude = [&] {
    return std::ldexp(static_cast<float>(Pick(random, 1, 999)), Pick(random, -40, 8));
  };
  if (format->uses_tensor_amax && OneIn(random, 3)) options.amax = magnitude();
  if (format->has_global_scale && !options.amax && OneIn(random, 3))
    options.global_scale = magnitude();
  if (format->fp8() && OneIn(random, 4)) options.amax_cap = magnitude();
  if (format->float_scales())
    options.scale_rounding = static_cast<ScaleRounding>(Pick(random, 0, 3));
  if (rare && OneIn(random, 3)) options.stochastic_seed = random();
  return options;
}

HostCast RandomQuantize(std::mt19937_64& random, Kernel kernel, int largest) {
  const auto side = [&](bool whole_regions) -> int64_t {
    const int64_t size = Pick(random, 1, OneIn(random, 3) ? largest : 40);
    if (!whole_regions) return OneIn(random, 3) ? RoundUp<int64_t>(size, 16) : size;
    return RoundUp<int64_t>(size, kernel.format->region_columns);
  };
  const bool strict = !kernel.format->ragged;
  Matrix input =
      Awkward(random, side(strict && kernel.orientation != Orientation::kRowwise),
              side(strict && kernel.orientation != Orientation::kTransposed), kernel.dtype);
  if (OneIn(random, 5))
    input.values[random() % input.values.size()] = OneIn(random, 2) ? NAN : -INFINITY;
  HostCast job =
      Quantizing(kernel.format, kernel.dtype, input,
                 RandomOptions(random, kernel.format, /*rare=*/true), kernel.orientation);
  job.cast.kernel = kernel;
  if (CastOptions& options = job.cast.options; kernel.hadamard) {
    options.global_scale.reset();
    if (options.amax) options.transposed_amax = *options.amax * 3;
  }
  return job;
}

void Scatter(std::mt19937_64& random, HostCast& job) {
  for (const Part part : kParts) {
    if (OneIn(random, 3)) job.shift[part] = Pick(random, 1, 16);
    if (OneIn(random, 3)) job.gap[part] = OneIn(random, 2) ? 16 : Pick(random, 1, 9);
  }
}

std::vector<Kernel> EveryQuantizeKernel(const std::vector<Format>& formats) {
  std::vector<Kernel> kernels;
  for (const Format format : formats) {
    for (const DType dtype : kDTypes) {
      kernels.push_back({Op::kQuantize, format, dtype});
      if (!format->transposes) continue;
      for (const Orientation way : {Orientation::kTransposed, Orientation::kBoth}) {
        kernels.push_back({Op::kQuantize, format, dtype, way});
        if (format == FormatOf<NvFp4Training>())
          kernels.push_back(
              {.format = format, .dtype = dtype, .orientation = way, .hadamard = true});
      }
    }
  }
  return kernels;
}

TEST_P(CastTest, QuantizesRandomTensorsAloneAndInBatches) {
  std::mt19937_64 random(1);
  for (const Kernel& kernel : EveryQuantizeKernel(AllFormats())) {
    for (const int batch : {1, 1, 1, 4}) {
      std::vector<HostCast> jobs;
      for (int i = 0; i < batch; ++i)
        Scatter(random, jobs.emplace_back(RandomQuantize(random, kernel, 300)));
      RunAll(jobs);
      for (const HostCast& job : jobs) ASSERT_TRUE(MatchesOracle(job));
    }
  }
}

TEST_P(CastTest, QuantizesTensorsOfManyTiles) {
  std::mt19937_64 random(2);
  for (const Kernel& kernel : EveryQuantizeKernel(DefaultFormats())) {
    if (kernel.dtype != DType::kBf16 || kernel.orientation == Orientation::kTransposed) continue;
    for (const auto& [rows, columns] : {std::pair(2336, 160), std::pair(32, 17440)}) {
      const int64_t step = kernel.format->ragged ? 1 : kernel.format->region_columns;
      const Matrix input = Awkward(random, rows, RoundUp<int64_t>(columns, step), kernel.dtype);
      ASSERT_TRUE(MatchesOracle(Run(Quantizing(kernel.format, kernel.dtype, input,
                                               RandomOptions(random, kernel.format, /*rare=*/false),
                                               kernel.orientation))));
    }
  }
}

TEST_P(CastTest, DequantizesRandomBytesAloneAndInBatches) {
  std::mt19937_64 random(3);
  for (const Format format : DefaultFormats()) {
    for (const DType dtype : kDTypes) {
      for (const int batch : {1, 1, 1, 1, 5}) {
        std::vector<HostCast> jobs;
        for (int i = 0; i < batch; ++i) {
          const int64_t columns = RoundUp(Pick(random, 1, OneIn(random, 4) ? 2300 : 200),
                                          format->ragged ? 1 : format->region_columns);
          HostCast& job = jobs.emplace_back(Dequantizing(
              format, dtype, Window::Whole(Pick(random, 1, columns > 200 ? 5 : 140), columns),
              {.global_scale = std::ldexp(1.3F, Pick(random, -120, 20))},
              format->swizzles() && OneIn(random, 2)));
          for (const Part part : {kData, kScale}) {
            job.parts[part].resize(job.cast.ExtentOf(part).bytes());
            std::ranges::generate(job.parts[part], std::ref(random));
          }
          Scatter(random, job);
        }
        RunAll(jobs);
        for (const HostCast& job : jobs) ASSERT_TRUE(MatchesOracle(job));
      }
    }
  }
}

TEST_P(CastTest, RunsMoreTasksThanOneGridTakes) {
  std::mt19937_64 random(4);
  std::vector<HostCast> jobs(1100);
  for (HostCast& job : jobs)
    job = Quantizing(
        Named("nvfp4"), DType::kBf16,
        Awkward(random, Pick(random, 0, 3), int64_t{16} * Pick(random, 1, 120), DType::kBf16));
  RunAll(jobs);
  for (const HostCast& job : jobs) ASSERT_TRUE(MatchesOracle(job));
}

TEST_P(CastTest, WindowsGiveTheBytesOfTheWhole) {
  std::mt19937_64 random(5);
  int partial = 0;
  for (const Kernel& kernel : EveryQuantizeKernel(FormatsWithKernels())) {
    HostCast whole = RandomQuantize(random, kernel, 500);
    whole.cast.options.stochastic_seed = random();
    whole = Run(whole);
    if (whole.cast.NeedsAmaxPass() && kernel.hadamard)
      whole.cast.options.transposed_amax = FloatFrom(whole.result.transposed_amax);
    if (whole.cast.NeedsAmaxPass()) whole.cast.options.amax = FloatFrom(whole.result.amax);
    PerPart<Plane> planes;
    for (const Part part : kParts)
      planes[part] = {whole.parts[part].data(), whole.cast.ExtentOf(part).row_bytes};
    for (const Window& window : SliceWindow(
             whole.cast.window, whole.cast.WindowAlignment(),
             std::max<int64_t>(
                 whole.cast.window.rows * whole.cast.window.columns / Pick(random, 2, 40), 1))) {
      partial += window.whole() ? 0 : 1;
      HostCast piece{{kernel, window, whole.cast.options}};
      for (const Part part : kParts) {
        const Extent extent = piece.cast.ExtentOf(part);
        piece.parts[part].resize(extent.bytes());
        CopyRows({piece.parts[part].data(), extent.row_bytes},
                 piece.cast.PlanesWithin(planes)[part], extent);
      }
      const HostCast alone = Run(piece);
      for (const Part part : kParts)
        ASSERT_TRUE(SameBytes(alone.parts[part], piece.parts[part]))
            << NameOf(kernel.format) << " " << NameOf(part);
    }
  }
  EXPECT_GT(partial, 100);
}

// Every finite 16-bit value, in blocks whose first value pins the scale to 1. Larger values raise
// the scale, or saturate.
TEST_P(CastTest, EncodesEvery16BitValue) {
  for (const DType dtype : {DType::kBf16, DType::kF16}) {
    for (const auto& [name, largest] :
         std::initializer_list<std::pair<std::string, float>>{{"mxfp8:floor", 448},
                                                              {"mxfp8-e5m2:floor", 57344},
                                                              {"mxfp6-e2m3:floor", 7.5},
                                                              {"mxfp6-e3m2:floor", 28},
                                                              {"mxfp4:floor", 6},
                                                              {"mx4:floor", 6},
                                                              {"nvfp4", 6},
                                                              {"nvfp4:training", 6},
                                                              {"fp8-tensor", 448}}) {
      Matrix input = Filled(4096, 32, largest);
      for (uint32_t code = 0; code < 65536; ++code) {
        const float x = oracle::Decode(std::string(NameOf(dtype)), code);
        input.values[2 * code + 1] = std::isfinite(x) ? x : 0;
      }
      CastOptions options;
      if (name.starts_with("nvfp4")) options.global_scale = 1;
      if (name == "fp8-tensor") options.amax = largest;
      EXPECT_TRUE(MatchesOracle(Run(Quantizing(Named(name), dtype, input, options))));
    }
  }
}

// The scaled values land on each tie of E2M1, and on the F32 numbers around it.
TEST_P(CastTest, Nvfp4RoundsRightBesideEveryTie) {
  constexpr std::array kTies = {0.25F, 0.75F, 1.25F, 1.75F, 2.5F, 3.5F, 5.0F, 6.0F};
  for (const int exponent : {-110, -61, -60, 0, 59, 60, 110}) {
    Matrix input = Filled(1, 16, 0);
    for (size_t i = 0; i < 16; ++i)
      input.values[i] = std::ldexp(i < 8 ? kTies[i] : -kTies[i - 8], exponent);
    for (int steps = -6; steps <= 6; ++steps) {
      const CastOptions options{.global_scale = FloatFrom(BitsOf(PowerOfTwo(exponent)) + steps)};
      EXPECT_TRUE(MatchesOracle(Run(Quantizing(Named("nvfp4"), DType::kBf16, input, options))));
    }
  }
}

TEST_P(CastTest, ScalesEveryBf16Amax) {
  Matrix input = Filled(32768, 32, 0);
  for (uint32_t code = 0; code < 32768; ++code)
    input.at(code, code % 32) = oracle::Decode("bf16", code);
  for (const Format format : AllFormats()) {
    if (format->region_rows != 1 || format.rule == Rule::kSearch ||
        (format->region_columns > 32 && !format->ragged))
      continue;
    CastOptions options;
    if (format->has_global_scale) options.global_scale = 0.37F;
    EXPECT_TRUE(MatchesOracle(Run(Quantizing(format, DType::kBf16, input, options))));
  }
}

// One row for each BF16 mantissa of the amax, which holds every value that can round above zero.
TEST_P(CastTest, Fp8DividesEveryPairOfBf16ValuesExactly) {
  for (const uint32_t top : {0x2C00, 0x3F80, 0x7F00}) {
    Matrix input = Filled(128, int64_t{21} * 128, 0);
    for (int64_t row = 0; row < input.rows; ++row) {
      for (int64_t column = 0; column < input.columns; ++column)
        input.at(row, column) = FloatFrom((top + row - column) << 16);
    }
    EXPECT_TRUE(MatchesOracle(Run(Quantizing(Named("fp8-row"), DType::kBf16, input))));
  }
}

TEST_P(CastTest, DecodesEveryCodeUnderEveryScale) {
  for (const Format format : DefaultFormats()) {
    if (!format->swizzles()) continue;
    HostCast job =
        Dequantizing(format, DType::kF32, Window::Whole(256, 256 * 8 / format->element_bits), {});
    for (int row = 0; row < 256; ++row) {
      for (int code = 0; code < 256; ++code) job.parts[kData].push_back(code);
      job.parts[kScale].insert(job.parts[kScale].end(), job.cast.ExtentOf(kScale).row_bytes, row);
    }
    for (const DType dtype : kDTypes) {
      job.cast.kernel.dtype = dtype;
      EXPECT_TRUE(MatchesOracle(Run(job)));
    }
  }
}

TEST_P(CastTest, StochasticRoundingIsUnbiased) {
  constexpr int64_t kRows = 4096;
  for (const Format format : FormatsWithKernels()) {
    if (format->region_columns > 32 && !format->ragged) continue;
    // The first column fixes the scale, and the others lie between codes.
    Matrix input = Filled(kRows, 32, 0);
    for (int64_t i = 0; i < kRows * 32; ++i)
      input.values[i] = i % 16 == 0 ? -3 : 0.157F * static_cast<float>(i % 32 - 15);
    const HostCast job = Run(Quantizing(format, DType::kF32, input, {.stochastic_seed = 7}));
    const std::vector<float> restored = oracle::Dequantize(
        NameOf(format), {job.parts[kData], job.parts[kScale], job.cast.GlobalScale(job.result)},
        kRows, 32, false);
    for (int64_t column = 0; column < 32; ++column) {
      double sum = 0;
      for (int64_t row = 0; row < kRows; ++row) sum += restored[row * 32 + column];
      // Five standard errors, each of at most half of the widest gap between codes.
      const double gap = format->integer ? 6.0 / ((1 << format->element_bits) - 1)
                                         : std::ldexp(2, -format->mantissa_bits);
      EXPECT_NEAR(sum / kRows, input.at(0, column), 5 * gap / 2 / std::sqrt(kRows))
          << NameOf(format);
    }
    EXPECT_NE(job.parts[kData],
              Run(Quantizing(format, DType::kF32, input, {.stochastic_seed = 8})).parts[kData]);
  }
}

TEST_P(CastTest, SearchLeavesUnderThreeQuartersOfTheError) {
  std::mt19937_64 random(6);
  Matrix input = Filled(256, 2048, 0);
  std::ranges::generate(input.values, [&] { return std::normal_distribution<float>()(random); });
  const auto squared_error = [&](const std::string& name) {
    const HostCast job = Run(Quantizing(Named(name), DType::kF32, input));
    const std::vector<float> restored = oracle::Dequantize(
        name, {job.parts[kData], job.parts[kScale], job.cast.GlobalScale(job.result)}, input.rows,
        input.columns, false);
    return std::inner_product(restored.begin(), restored.end(), input.values.begin(), 0.0,
                              std::plus(), [](double a, double b) { return (a - b) * (a - b); });
  };
  const double ratio = squared_error("nvfp4:search") / squared_error("nvfp4:amax");
  RecordProperty("ratio", std::to_string(ratio));
  EXPECT_LE(ratio, 0.74);
}

// Ordinary data, on which a GPU's screening seldom hands over to the exact search.
TEST_P(CastTest, SearchesOrdinaryValuesExactly) {
  std::mt19937_64 random(7);
  Matrix input = Filled(128, 2048, 0);
  std::ranges::generate(input.values, [&] { return std::normal_distribution<float>()(random); });
  for (const char* name : {"nvfp4:search", "int3-64:search", "int4:search", "int4-32:search",
                           "int5-32:search", "int6:search", "int8-64:search"})
    EXPECT_TRUE(MatchesOracle(Run(Quantizing(Named(name), DType::kBf16, input))));
}

// The rows fall through 20 octaves, so that many blocks start at the least normal scale.
TEST_P(CastTest, SearchKeepsToNormalScalesIfAsked) {
  std::mt19937_64 random(8);
  Matrix input = Filled(160, 512, 0);
  for (int64_t row = 0; row < input.rows; ++row) {
    std::normal_distribution<float> normal(0, std::exp2(static_cast<float>(-row) / 8));
    for (int64_t column = 0; column < input.columns; ++column)
      input.at(row, column) = normal(random);
  }
  for (const DType dtype : kDTypes) {
    for (const bool normal : {false, true}) {
      const HostCast job =
          Run(Quantizing(Named("nvfp4:search"), dtype, input, {.normal_scales = normal}));
      EXPECT_TRUE(MatchesOracle(job));
      EXPECT_EQ(oracle::Decode("e4m3", std::ranges::min(job.parts[kScale])) >= 0x1p-6F, normal);
    }
  }
}

TEST_P(CastTest, PassesTheCheckThatTheDaemonStartsWith) {
  ASSERT_OK_AND_ASSIGN(CrossCheck check, CrossCheck::Create(device()));
  EXPECT_OK(check.CompareEveryKernel());
  for (const DType dtype : {DType::kBf16, DType::kF16, DType::kF32})
    EXPECT_OK(check.CompareCalibratedKernels(dtype));
}

}  // namespace
}  // namespace quantd
