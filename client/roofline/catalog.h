// The GPUs, recipes and shapes that the roofline model knows. docs/roofline.md has their sources.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace quantd::roofline {

struct Gpu {
  std::string_view name;
  // Dense FLOP/s. Zero if it has no such units.
  double bf16, fp8, fp4;
  double bytes_per_second;
  // The shares of those peaks that kernels reach.
  double gemm_share = 0.78, memory_share = 0.92;
};

// How a format stores a tensor.
struct Encoding {
  // As `quantctl bench` names its cast.
  std::string_view kernel;
  double element_bytes;
  // What shares a scale. Zero spans the tensor.
  int64_t region_rows, region_columns;
  // A scale of one byte is stored swizzled, and so padded.
  int64_t scale_bytes;
  // It needs the whole tensor's amax first.
  bool two_pass = false;
};

enum class Ways : uint8_t { kOne, kBothFromOneRead, kEachApart };

// What one tensor goes through.
struct Casting {
  Encoding encoding;
  // Training needs a tensor along each of its axes.
  Ways ways;
  // torchao's account of the same: the bytes for each element in each of its kernels.
  std::vector<double> torchao_passes;
};

struct Recipe {
  // With spaces around each.
  std::string_view names;
  // Inference has no `weight`, which is cast ahead of time, but its encoding counts in the GEMM.
  Casting activation, weight;
  bool weight_gradient_in_bf16 = false;
};

// A linear layer with an input of M by K and a weight of K by N.
struct Layer {
  std::string name;
  int64_t m, k, n;
};

absl::StatusOr<Gpu> FindGpu(std::string_view name, bool torchao);
absl::StatusOr<Recipe> FindRecipe(std::string_view name, bool inference, bool torchao);
absl::StatusOr<std::vector<Layer>> FindShapes(std::string_view name);

// For help.
std::string GpuList();
std::string RecipeList();
std::string ShapeSetList();

}  // namespace quantd::roofline
