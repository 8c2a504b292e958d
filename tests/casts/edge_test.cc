// Small inputs of the kinds that have broken other quantizers.
#include <cmath>

#include "kernels/launch_list.h"
#include "tests/casts/harness.h"

namespace quantd {
namespace {

using testing::Each;
using testing::ElementsAre;

oracle::Quantized Output(const HostCast& job) {
  return {job.parts[kData], job.parts[kScale], job.cast.GlobalScale(job.result)};
}

std::vector<float> Floats(const HostCast& job) { return oracle::Load("f32", job.parts[kValues]); }

TEST_P(CastTest, OffsetsPass32Bits) {
  if (GetParam() != "gpu") GTEST_SKIP() << "needs 20 GiB of GPU memory";
  constexpr int64_t kColumns = 16384;
  ASSERT_OK_AND_ASSIGN(const Memory memory, device().Allocate(int64_t{18} << 30));
  auto* result = reinterpret_cast<TaskResult*>(memory.data() + memory.size) - 1;
  std::mt19937_64 random(1);
  const auto run = [&](const Cast& cast) {
    LaunchList list;
    list.Add(cast, cast.DensePlanes(memory.data()), result);
    ASSERT_OK(list.Enqueue(stream()));
  };
  // The tensor is zero but for its last rows, which must come out as they do alone.
  const auto check = [&](Format format, Orientation orientation, Window tail) {
    SCOPED_TRACE(NameOf(format));
    Bytes zeros(1 << 20);
    ASSERT_OK(stream().CopyBytes(memory.data(), zeros.data(), 1 << 20));
    for (int64_t done = 1 << 20; done < memory.size; done *= 2) {
      ASSERT_OK(stream().CopyBytes(memory.data() + done, memory.data(),
                                   std::min(done, memory.size - done)));
    }
    HostCast alone =
        Run(Quantizing(format, DType::kBf16, Awkward(random, tail.rows, tail.columns, DType::kBf16),
                       {}, orientation));
    Cast whole{alone.cast.kernel, Window::Whole(tail.total_rows, tail.total_columns)};
    const PerPart<Plane> planes =
        Cast{whole.kernel, tail}.PlanesWithin(whole.DensePlanes(memory.data()));
    const auto read = [&](Part part) {
      const Extent extent = alone.cast.ExtentOf(part);
      Bytes bytes(extent.bytes());
      EXPECT_OK(stream().Copy({bytes.data(), extent.row_bytes}, planes[part], extent));
      EXPECT_OK(stream().Finish());
      return bytes;
    };
    const Extent values = alone.cast.ExtentOf(kValues);
    ASSERT_OK(
        stream().Copy(planes[kValues], {alone.parts[kValues].data(), values.row_bytes}, values));
    run(whole);
    for (const Part part : kParts)
      EXPECT_TRUE(SameBytes(read(part), alone.parts[part])) << NameOf(part);
    if (orientation != Orientation::kRowwise) return;
    HostCast back = Run(Dequantizing(format, DType::kBf16, alone.cast.window, Output(alone)));
    run({back.cast.kernel, whole.window, back.cast.options});
    EXPECT_TRUE(SameBytes(read(kValues), back.parts[kValues]));
  };
  for (const Format format : DefaultFormats()) {
    for (const int64_t rows : {131072, 262144})
      check(format, Orientation::kRowwise, {rows + 1, kColumns, rows, 0, 1, kColumns});
    if (format->transposes)
      check(format, Orientation::kBoth, {262144 + 32, kColumns, 262144, 0, 32, kColumns});
    const int64_t length = int64_t{1} << 32;
    if (!format.is<Fp8Row>())
      check(format, Orientation::kRowwise, {1, length + kColumns, 0, length, 1, kColumns});
  }
}

TEST_P(CastTest, TakesMoreRowsThanAGridAxis) {
  const bool gpu = GetParam() == "gpu";
  if (!gpu && GetParam() != "cpu_avx2") GTEST_SKIP() << "large; one CPU back end is enough";
  std::mt19937_64 random(2);
  for (const auto& [rows, columns] :
       {std::pair<int64_t, int64_t>(65536, 128), {262141, 128}, {8388609, 32}}) {
    if (!gpu && rows > 65536) break;
    // The rows repeat, so the oracle need only cast one period of them.
    const Matrix period = Awkward(random, 384, columns, DType::kBf16);
    const auto repeat = [](const Bytes& bytes, int64_t size) {
      Bytes repeated(size);
      for (int64_t at = 0; at < size; at += std::ssize(bytes))
        std::copy_n(bytes.begin(), std::min(std::ssize(bytes), size - at), repeated.begin() + at);
      return repeated;
    };
    for (const Format format : DefaultFormats()) {
      if (format->region_rows * format->block_rows > 1 && rows % 128 != 0) continue;
      if (!format->ragged && columns % format->region_columns != 0) continue;
      const oracle::Quantized expected = oracle::Quantize(NameOf(format), period, {});
      const HostCast job =
          Run({{{Op::kQuantize, format, DType::kBf16}, Window::Whole(rows, columns)},
               {repeat(oracle::Store("bf16", period.values), rows * columns * 2)}});
      EXPECT_TRUE(
          SameBytes(job.parts[kData], repeat(expected.data, job.cast.ExtentOf(kData).bytes())))
          << NameOf(format);
      EXPECT_TRUE(
          SameBytes(job.parts[kScale], repeat(expected.scale, job.cast.ExtentOf(kScale).bytes())))
          << NameOf(format);
    }
  }
}

TEST_P(CastTest, TakesEmptyTensors) {
  for (const Format format : DefaultFormats()) {
    for (const auto& [rows, columns] : {std::pair(0, 128), {3, 0}, {0, 0}}) {
      const HostCast job = Run(Quantizing(format, DType::kBf16, Filled(rows, columns, 0),
                                          {.scale_layout = SwizzledIf(format->swizzles())}));
      EXPECT_TRUE(MatchesOracle(job));
      EXPECT_TRUE(MatchesOracle(Run(
          Dequantizing(format, DType::kBf16, job.cast.window, Output(job), format->swizzles()))));
    }
  }
}

TEST_P(CastTest, ZeroRegionsComeBackAsZeros) {
  for (const Format format : AllFormats()) {
    for (const float second_row : {0.0F, 1.0F}) {
      Matrix input = Filled(2, 128, 0);
      std::fill_n(&input.at(1, 0), 128, second_row);
      const HostCast job = Run(Quantizing(format, DType::kBf16, input));
      EXPECT_EQ(job.result.nonfinite, 0);
      const std::vector<float> restored =
          Floats(Run(Dequantizing(format, DType::kF32, job.cast.window, Output(job))));
      EXPECT_THAT(std::span(restored).first(128), Each(0)) << NameOf(format);
      // The largest magnitude lies half a step past the largest integer.
      const float error =
          format->integer ? 1.05F / ((1 << format->element_bits) - 1) + 0x1p-8F : 1e-6F;
      EXPECT_THAT(std::span(restored).last(128), Each(testing::FloatNear(second_row, error)))
          << NameOf(format);
    }
  }
}

TEST_P(CastTest, DecodesTheEndsOfE8m0) {
  const std::vector<float> restored = Floats(Run(Dequantizing(
      Named("mxfp8"), DType::kF32, Window::Whole(3, 32), {Bytes(96, 0x38), {0, 254, 255}})));
  EXPECT_EQ(BitsOf(restored[0]), 0x00400000);
  EXPECT_EQ(restored[32], 0x1p127F);
  EXPECT_TRUE(std::isnan(restored[64]));
}

TEST_P(CastTest, NanPoisonsItsBlockAndNoOther) {
  for (const Format format : AllFormats()) {
    if (format->region_rows != 1 || format->region_columns == kWhole) continue;
    const int64_t block = format->region_columns;
    for (const float poison : {NAN, INFINITY, -INFINITY}) {
      Matrix input = Filled(block, 3 * block, 1.5F);
      for (int64_t i = 0; i < block; ++i) input.at(i, block + i) = poison;
      CastOptions options;
      if (format->has_global_scale) options.global_scale = 1;
      const HostCast job = Run(Quantizing(format, DType::kBf16, input, options));
      EXPECT_EQ(job.result.nonfinite, 1);
      const std::vector<float> restored =
          Floats(Run(Dequantizing(format, DType::kF32, job.cast.window, Output(job))));
      ASSERT_EQ(std::ssize(restored), 3 * block * block);
      for (int64_t i = 0; i < std::ssize(restored); ++i)
        ASSERT_EQ(std::isnan(restored[i]), i / block % 3 == 1) << NameOf(format) << " " << i;
    }
  }
}

TEST_P(CastTest, DecodesSubnormalNvfp4Scales) {
  const std::vector<float> restored =
      Floats(Run(Dequantizing(Named("nvfp4"), DType::kF32, Window::Whole(7, 16),
                              {Bytes(56, 0x77), {1, 2, 3, 4, 5, 6, 7}})));
  for (size_t code = 1; code <= 7; ++code)
    EXPECT_EQ(restored[16 * (code - 1)], 0.01171875F * static_cast<float>(code));
}

TEST_P(CastTest, DividesByAReciprocalGlobalScale) {
  HostCast job = Dequantizing(Named("nvfp4"), DType::kF32, Window::Whole(1, 16),
                              {Bytes(8, 0x77), {0x3D}, 4300.8F});
  job.cast.options.global_scale_divides = true;
  EXPECT_THAT(Floats(Run(job)), Each(6 * (1.625F / 4300.8F)));
}

TEST_P(CastTest, Nvfp4ScaleSaturatesBelowNan) {
  const HostCast job =
      Run(Quantizing(Named("nvfp4"), DType::kBf16, Filled(1, 16, 6144), {.global_scale = 1}));
  EXPECT_THAT(job.parts[kScale], ElementsAre(0x7E));
  EXPECT_THAT(Floats(Run(Dequantizing(Named("nvfp4"), DType::kF32, job.cast.window, Output(job)))),
              Each(2688));
}

// The harness fills outputs with 0x7F first.
TEST_P(CastTest, ClearsSwizzlePadding) {
  for (const int64_t rows : {1, 127, 129}) {
    const Bytes scale = Run(Quantizing(Named("nvfp4"), DType::kBf16, Filled(rows, 16, 6),
                                       {.scale_layout = ScaleLayout::kSwizzled, .global_scale = 1}))
                            .parts[kScale];
    EXPECT_EQ(scale[0], 0x38);
    EXPECT_EQ(std::ranges::count(scale, 0x38), rows);
    EXPECT_EQ(std::ranges::count(scale, 0), RoundUp<int64_t>(rows, 128) * 4 - rows);
  }
}

TEST_P(CastTest, SwizzlesAnOddNumberOfScaleColumns) {
  Matrix input = Filled(130, 80, 6);
  input.at(128, 64) = 12;
  const Bytes scale = Run(Quantizing(Named("nvfp4"), DType::kBf16, input,
                                     {.scale_layout = ScaleLayout::kSwizzled, .global_scale = 1}))
                          .parts[kScale];
  ASSERT_EQ(scale.size(), 2048);
  EXPECT_EQ(scale[1536], 0x40);
}

// The harness fills the gaps with 0x7F, which as a value would swamp every scale.
TEST_P(CastTest, ReadsOnlyTheRowsOfAStridedOrMisalignedInput) {
  std::mt19937_64 random(3);
  for (const Format format : DefaultFormats()) {
    for (const auto& [rows, columns] :
         {std::pair(4, 128), {3, 46}, {4, 513}, {3, 1000}, {2, 1025}}) {
      if (!format->ragged && columns != 128) continue;
      for (const auto& [shift, gap] : {std::pair(0, 0), {0, 512}, {2, 0}, {1, 1}}) {
        HostCast job =
            Quantizing(format, DType::kBf16, Awkward(random, rows, columns, DType::kBf16));
        job.shift = {shift, shift / 2, shift / 2};
        job.gap[kValues] = gap;
        EXPECT_TRUE(MatchesOracle(Run(job)));
      }
    }
  }
}

TEST_P(CastTest, RoundsTiesToEvenButInMx4) {
  Matrix input = Filled(2, 32, 0);
  for (int i = 0; const float tie : {0.25F, 0.75F, 1.25F, 1.75F, 2.5F, 3.5F, 5.0F, 6.0F}) {
    input.at(0, i) = tie;
    input.at(1, i++) = -tie;
  }
  const HostCast job = Run(Quantizing(Named("mxfp4"), DType::kBf16, input));
  EXPECT_THAT(job.parts[kScale], ElementsAre(127, 127));
  EXPECT_THAT(std::span(job.parts[kData]).first(4), ElementsAre(0x20, 0x42, 0x64, 0x76));
  EXPECT_THAT(std::span(job.parts[kData]).subspan(16, 4), ElementsAre(0xA8, 0xCA, 0xEC, 0xFE));
  const HostCast away = Run(Quantizing(Named("mx4"), DType::kBf16, input));
  EXPECT_THAT(std::span(away.parts[kData]).first(4), ElementsAre(0x21, 0x43, 0x65, 0x77));
}

}  // namespace
}  // namespace quantd
