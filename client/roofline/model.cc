#include "client/roofline/model.h"

#include <algorithm>
#include <cmath>

#include "base/status_macros.h"

namespace quantd::roofline {
namespace {

// The least that a kernel takes.
constexpr double kLaunchSeconds = 2e-6;
constexpr double kBf16Bytes = 2;

struct Matrix {
  double rows, columns;

  double elements() const { return rows * columns; }
  Matrix Transposed() const { return {columns, rows}; }
};

struct Tensor {
  Matrix matrix;
  const Casting& casting;
  // The op before it hands its values over, so the first read costs nothing.
  bool fused;
};

double RoundUp(double n, double step) { return std::ceil(n / step) * step; }

// Its codes and its scales.
double EncodedBytes(const Encoding& encoding, Matrix matrix) {
  const auto regions = [](double n, int64_t side) {
    return side == 0 ? 1 : std::ceil(n / static_cast<double>(side));
  };
  const double down = regions(matrix.rows, encoding.region_rows),
               across = regions(matrix.columns, encoding.region_columns);
  return matrix.elements() * encoding.element_bytes +
         (encoding.scale_bytes == 1 ? RoundUp(down, 128) * RoundUp(across, 4)
                                    : down * across * static_cast<double>(encoding.scale_bytes));
}

std::vector<Tensor> TensorsOf(const Model& model, const Layer& layer) {
  const auto m = static_cast<double>(layer.m), k = static_cast<double>(layer.k),
             n = static_cast<double>(layer.n);
  const Recipe& recipe = model.recipe;
  if (model.inference) return {{{m, k}, recipe.activation, false}};
  return {{{m, k}, recipe.activation, model.fused},
          {{n, k}, recipe.weight, false},
          {{m, n}, recipe.activation, model.fused}};
}

// The bytes that each kernel of a cast moves.
std::vector<double> Passes(const Tensor& tensor) {
  const auto& [encoding, ways, unused] = tensor.casting;
  const double read = kBf16Bytes * tensor.matrix.elements();
  const double other = EncodedBytes(encoding, tensor.matrix.Transposed());
  std::vector<double> passes;
  if (encoding.two_pass) passes.push_back(read);
  passes.push_back(read + EncodedBytes(encoding, tensor.matrix) +
                   (ways == Ways::kBothFromOneRead ? other : 0));
  if (ways == Ways::kEachApart) passes.push_back(read + other);
  return passes;
}

std::vector<double> TorchaoPasses(const Tensor& tensor, bool inference) {
  std::vector<double> passes = tensor.casting.torchao_passes;
  for (double& bytes : passes) bytes *= tensor.matrix.elements();
  const Encoding& encoding = tensor.casting.encoding;
  if (inference && encoding.region_rows == 1) {
    const double across =
        encoding.region_columns == 0
            ? 1
            : std::floor(tensor.matrix.columns / static_cast<double>(encoding.region_columns));
    passes.back() += tensor.matrix.rows * across * static_cast<double>(encoding.scale_bytes);
  }
  return passes;
}

double MemorySeconds(const Gpu& gpu, double bytes) {
  return bytes / gpu.bytes_per_second / gpu.memory_share;
}

double PassSeconds(const Model& model, double bytes) {
  const double seconds = MemorySeconds(model.gpu, bytes);
  // Measured, a kernel's start and end add to its traffic, and do not hide behind it.
  return model.torchao ? std::max(seconds, kLaunchSeconds) : seconds + kLaunchSeconds;
}

double CastSeconds(const Model& model, const Tensor& tensor) {
  std::vector<double> passes =
      model.torchao ? TorchaoPasses(tensor, model.inference) : Passes(tensor);
  if (tensor.fused) passes[0] -= kBf16Bytes * tensor.matrix.elements();
  double seconds = 0;
  for (const double bytes : passes) seconds += PassSeconds(model, bytes);
  return seconds;
}

// A product of two matrices along their rows. With no encodings, in BF16.
double GemmSeconds(const Model& model, Matrix left, Matrix right, const Encoding* of_left = nullptr,
                   const Encoding* of_right = nullptr) {
  const Gpu& gpu = model.gpu;
  double elements = left.elements() + right.elements();
  double peak = gpu.bf16, read = kBf16Bytes * elements;
  if (of_left != nullptr) {
    peak = of_left->element_bytes == 1 ? gpu.fp8 : gpu.fp4;
    // torchao counts a one-byte scale as one more element, and other scales not at all.
    if (of_left->scale_bytes == 1)
      elements += std::floor(elements / static_cast<double>(of_left->region_columns));
    read = model.torchao ? elements * of_left->element_bytes
                         : EncodedBytes(*of_left, left) + EncodedBytes(*of_right, right);
  }
  double arithmetic = 2 * left.elements() * right.rows / peak / gpu.gemm_share;
  // Fitted to whole layers on an H200, where a scaled GEMM falls further short of its peak.
  if (!model.torchao) arithmetic = arithmetic / (of_left == nullptr ? 0.95 : 0.83) + kLaunchSeconds;
  return std::max(
      {arithmetic, MemorySeconds(gpu, read + kBf16Bytes * left.rows * right.rows), kLaunchSeconds});
}

std::vector<CastRun> RunsOf(const Tensor& tensor) {
  const auto& [encoding, ways, unused] = tensor.casting;
  const std::string kernel(encoding.kernel);
  // Blocks of a scale must be whole, along both axes if both are cast.
  const double step = encoding.scale_bytes == 1 ? static_cast<double>(encoding.region_columns) : 1;
  const auto rows =
      static_cast<int64_t>(RoundUp(tensor.matrix.rows, ways == Ways::kOne ? 1 : step));
  const auto columns = static_cast<int64_t>(RoundUp(tensor.matrix.columns, step));
  if (ways == Ways::kOne) return {{kernel, rows, columns}};
  if (ways == Ways::kEachApart) return {{kernel, rows, columns}, {kernel, columns, rows}};
  return {{kernel + "+both", rows, columns}};
}

}  // namespace

absl::Status Model::Check() const {
  if (recipe.activation.encoding.element_bytes == 1 || gpu.fp4 > 0) return absl::OkStatus();
  return Invalid(
      "the ", gpu.name,
      " has no FP4 units, so FP4 cannot speed its GEMMs up; it can still store weights in FP4");
}

Estimate Model::Of(const Layer& layer) const {
  const Matrix input{static_cast<double>(layer.m), static_cast<double>(layer.k)};
  const Matrix weight{static_cast<double>(layer.n), input.columns},
      gradient{input.rows, weight.rows};
  const Encoding *activations = &recipe.activation.encoding, *weights = &recipe.weight.encoding;
  Estimate estimate;
  const auto gemm = [&](Matrix left, Matrix right, const Encoding* of_left,
                        const Encoding* of_right) {
    estimate.bf16_gemm += GemmSeconds(*this, left, right);
    estimate.narrow_gemm += GemmSeconds(*this, left, right, of_left, of_right);
  };
  gemm(input, weight, activations, weights);
  if (!inference) {
    gemm(gradient, weight.Transposed(), activations, weights);
    gemm(input.Transposed(), gradient.Transposed(),
         recipe.weight_gradient_in_bf16 ? nullptr : activations, activations);
  }
  for (const Tensor& tensor : TensorsOf(*this, layer)) estimate.cast += CastSeconds(*this, tensor);
  if (inference && fused)
    estimate.bf16_overhead = PassSeconds(*this, 2 * kBf16Bytes * input.elements());
  return estimate;
}

std::vector<CastRun> Model::Casts(const Layer& layer) const {
  std::vector<CastRun> runs;
  for (const Tensor& tensor : TensorsOf(*this, layer))
    std::ranges::move(RunsOf(tensor), std::back_inserter(runs));
  return runs;
}

double Model::MeasuredCast(const Layer& layer,
                           const std::function<double(const CastRun&)>& seconds) const {
  double total = 0;
  for (const Tensor& tensor : TensorsOf(*this, layer)) {
    const double share =
        CastSeconds(*this, tensor) / CastSeconds(*this, {tensor.matrix, tensor.casting, false});
    for (const CastRun& run : RunsOf(tensor)) total += share * seconds(run);
  }
  return total;
}

}  // namespace quantd::roofline
