// The casts of training, where they go beyond the random ones of property_test.cc.
#include <cmath>

#include "tests/casts/harness.h"

namespace quantd {
namespace {

// Lean tasks with ragged edges both ways, in every layout that the oracle has.
TEST_P(CastTest, CastsTilesBothWays) {
  std::mt19937_64 random(1);
  for (const Format format : FormatsWithKernels()) {
    if (!format->transposes) continue;
    for (int turn = 0; turn < 8; ++turn) {
      const DType dtype = turn < 6 ? DType::kBf16 : DType::kF16;
      Matrix input = Awkward(random, 288, format.is<Fp8Group>() ? 384 : 416, dtype);
      CastOptions options{.scale_layout = SwizzledIf(format->swizzles() && turn % 2 == 1)};
      const bool hadamard = format == FormatOf<NvFp4Training>() && turn >= 3;
      if (turn % 3 == 2) {
        input.at(130, 7) = NAN, input.at(287, 383) = INFINITY;
        if (dtype == DType::kBf16) input.at(40, 200) = 0x1p126F;
        if (format->uses_tensor_amax) options.amax = 3;
        if (hadamard) options.transposed_amax = 5;
      }
      if (format.rule == Rule::kTraining && turn % 4 == 1) options.stochastic_seed = random();
      HostCast job = Quantizing(format, dtype, input, options, Orientation::kBoth);
      job.cast.kernel.hadamard = hadamard;
      ASSERT_TRUE(MatchesOracle(Run(job)));
    }
  }
}

// Each value lies between codes, some of them very near one. The means of a million draws tell a
// bias of a quarter of a percent of the gap, and of less for those.
TEST_P(CastTest, TrainingRoundsBothCopiesWithoutBiasAndIndependently) {
  constexpr int64_t kSide = 1024;
  for (const float x : {0.001953125F, 0.3125F, -0.498046875F, 1.0078125F, -2.75F, 4.03125F, 5.5F}) {
    Matrix input = Filled(kSide, kSide, x);
    for (int64_t i = 0; i < kSide * kSide; ++i) {
      if (i / kSide % 16 == i % 16) input.values[i] = 6;
    }
    const HostCast job =
        Run(Quantizing(Named("nvfp4:training"), DType::kBf16, input,
                       {.global_scale = 1, .stochastic_seed = 3}, Orientation::kBoth));
    const auto restored = [&](Part data, Part scale) {
      return oracle::Dequantize("nvfp4:training", {job.parts[data], job.parts[scale]}, kSide, kSide,
                                false);
    };
    const std::vector<float> rows = restored(kData, kScale),
                             columns = restored(kTransposedData, kTransposedScale);
    double count = 0, of_rows = 0, of_columns = 0, squares = 0, across = 0, beside = 0;
    for (int64_t i = 0; i + 1 < kSide * kSide; ++i) {
      if (input.values[i] != x) continue;
      const double error = rows[i] - x, other = columns[i % kSide * kSide + i / kSide] - x;
      count += 1, of_rows += error, of_columns += other, squares += error * error;
      across += error * other, beside += error * (rows[i + 1] - input.values[i + 1]);
    }
    ASSERT_GT(squares, 0) << x;
    // Five standard errors.
    for (const double sum : {of_rows, of_columns})
      EXPECT_LT(std::abs(sum), 5 * std::sqrt(squares)) << x;
    for (const double sum : {across, beside})
      EXPECT_LT(std::abs(sum / squares), 6 / std::sqrt(count)) << x;
  }
}

TEST_P(CastTest, SquareBlocksGiveBothCopiesTheSameValues) {
  std::mt19937_64 random(2);
  for (const DType dtype : kDTypes) {
    const HostCast job = Run(Quantizing(Named("nvfp4-16x16"), dtype,
                                        Awkward(random, 160, 96, dtype), {}, Orientation::kBoth));
    const float g = job.cast.GlobalScale(job.result);
    const Matrix rows{
        160, 96,
        oracle::Dequantize("nvfp4:amax", {job.parts[kData], job.parts[kScale], g}, 160, 96, false)};
    const Matrix columns{
        96, 160,
        oracle::Dequantize("nvfp4:amax",
                           {job.parts[kTransposedData], job.parts[kTransposedScale], g}, 96, 160,
                           false)};
    for (int64_t i = 0; i < rows.rows * rows.columns; ++i)
      ASSERT_EQ(rows.at(i / 96, i % 96), columns.at(i % 96, i / 96));
  }
}

}  // namespace
}  // namespace quantd
