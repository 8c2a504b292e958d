#include "kernels/statistics.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "base/status_macros.h"

namespace quantd {
namespace {

// The shares of an input's own mean square, and of all inputs' mean, that are added to the
// diagonal. With less, the weights fit the calibration's text and suffer on any other.
constexpr double kOwnDamping = 0.1, kCommonDamping = 0.01;

using Vector = std::array<double, kMaxRank>;
using Matrix = std::array<Vector, kMaxRank>;

// The matrix is symmetric.
QD_SHARED Vector Times(const Matrix& matrix, const float* vector) {
  // This many sums stay in registers.
  constexpr int kStrip = 32;
  Vector product;
  for (int first = 0; first < kMaxRank; first += kStrip) {
    std::array<double, kStrip> sums{};
    for (int i = 0; i < kMaxRank; ++i) {
#pragma GCC unroll 32
      for (int k = 0; k < kStrip; ++k) sums[k] += matrix[i][first + k] * vector[i];
    }
#pragma GCC unroll 32
    for (int k = 0; k < kStrip; ++k) product[first + k] = sums[k];
  }
  return product;
}

QD_SHARED void Divide(const Vector& vector, double by, float* to) {
  for (int k = 0; k < kMaxRank; ++k) to[k] = static_cast<float>(vector[k] / by);
}

float Widen(uint16_t bits) { return FloatFrom(uint32_t{bits} << 16); }

// Every slab of a tensor waits for this. It has the same result on vectors of any width.
QD_SHARED std::vector<ColumnFactors> Derive(const InputStatistics& statistics, int64_t block) {
  const auto& [mean_squares, low_rank] = statistics;
  const int64_t columns = std::ssize(mean_squares);
  std::vector<ColumnFactors> factors(columns);
  if (columns == 0) return factors;
  const int64_t rank = std::ssize(low_rank) / columns;
  const double mean =
      std::accumulate(mean_squares.begin(), mean_squares.end(), 0.0) / static_cast<double>(columns);

  std::vector<double> damped(columns);
  alignas(64) Matrix p{};
  for (int k = 0; k < kMaxRank; ++k) p[k][k] = 1;
  for (int64_t i = columns - 1; i >= 0; --i) {
    ColumnFactors& own = factors[i];
    // Inputs that were always zero tell nothing, and so count alike.
    const double square = mean > 0 ? mean_squares[i] / mean : 1;
    double rest = square;
    for (int64_t k = 0; k < rank && mean > 0; ++k) {
      own.direction[k] = static_cast<float>(Widen(low_rank[i * rank + k]) / std::sqrt(mean));
      rest -= double{own.direction[k]} * own.direction[k];
    }
    own.diagonal = static_cast<float>(std::max(rest, 0.0));
    damped[i] = own.diagonal + kOwnDamping * square + kCommonDamping;

    const Vector pu = Times(p, own.direction);
    const double c = std::inner_product(pu.begin(), pu.end(), own.direction, damped[i]);
    own.weight = static_cast<float>(c);
    Divide(pu, c, own.feedback);
    for (int j = 0; j < kMaxRank; ++j) {
      const double share = pu[j] / c;
#pragma GCC unroll 16
      for (int k = 0; k < kMaxRank; ++k) p[j][k] -= share * pu[k];
    }
    for (int64_t j = i; i % block == 0 && j < std::min(i + block, columns); ++j)
      Divide(Times(p, factors[j].direction), damped[j], factors[j].target);
  }
  return factors;
}

[[gnu::target("avx2")]] std::vector<ColumnFactors> DeriveWithAvx2(const InputStatistics& statistics,
                                                                  int64_t block) {
  return Derive(statistics, block);
}

[[gnu::target("avx512f")]] std::vector<ColumnFactors> DeriveWithAvx512(
    const InputStatistics& statistics, int64_t block) {
  return Derive(statistics, block);
}

}  // namespace

absl::Status InputStatistics::Check(int64_t columns) const {
  if (std::ssize(mean_squares) != columns)
    return Invalid("the statistics are of ", mean_squares.size(), " inputs, not ", columns);
  const int64_t rank = std::ssize(low_rank) / std::max<int64_t>(columns, 1);
  if (rank > kMaxRank || rank * columns != std::ssize(low_rank))
    return Invalid("low_rank must have a row for each input, of up to ", kMaxRank, " numbers");
  for (int64_t i = 0; i < columns; ++i) {
    double squares = 0;
    for (int64_t k = 0; k < rank; ++k) {
      const double u = Widen(low_rank[i * rank + k]);
      squares += u * u;
    }
    if (!std::isfinite(mean_squares[i] + squares))
      return Invalid("the statistics hold a NaN or an infinity");
    // This leaves ample room for rounding.
    if (squares > 2.0 * mean_squares[i])
      return Invalid("input ", i, "'s mean square is negative, or less than its part in low_rank");
  }
  return absl::OkStatus();
}

std::vector<ColumnFactors> InputStatistics::Factors(int64_t block) const {
  if (__builtin_cpu_supports("avx512f")) return DeriveWithAvx512(*this, block);
  return __builtin_cpu_supports("avx2") ? DeriveWithAvx2(*this, block) : Derive(*this, block);
}

}  // namespace quantd
