// A cast as callers describe it: its checks, the sizes of its buffers, and the task that runs it.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/format.h"
#include "kernels/task.h"

namespace quantd {

// The kernels count chunks in 32 bits. Rows count as if padded to 128 columns.
inline constexpr int64_t kMaxCastElements = int64_t{60} << 30;

// Keeps every product of a size with a small factor inside 64 bits.
inline constexpr int64_t kMaxTensorElements = int64_t{1} << 52;

// A rectangle of a tensor that is seen as a matrix.
struct Window {
  int64_t total_rows = 0, total_columns = 0;
  int64_t row = 0, column = 0;
  int64_t rows = 0, columns = 0;

  static Window Whole(int64_t rows, int64_t columns) {
    return {rows, columns, 0, 0, rows, columns};
  }
  // The whole of a tensor whose leading axes fold into rows. A scalar is one element.
  static absl::StatusOr<Window> OfShape(std::span<const int64_t> shape);

  bool whole() const { return rows == total_rows && columns == total_columns; }
  Window Transposed() const { return {total_columns, total_rows, column, row, columns, rows}; }
};

struct CastOptions {
  ScaleLayout scale_layout = ScaleLayout::kPlain;
  // The tensor's largest magnitude, for fp8-tensor and nvfp4. If absent it is computed.
  std::optional<float> amax;
  // nvfp4's global scale: an alternative to `amax` when quantizing, and needed to dequantize.
  std::optional<float> global_scale;
  // Dequantize only: `global_scale` holds 1/g, and block scales are divided by it.
  bool global_scale_divides = false;
  // The FP8 formats only.
  std::optional<float> amax_cap;
  ScaleRounding scale_rounding = ScaleRounding::kNone;
  // nvfp4 only: neither the search nor statistics choose a block scale under 2^-6.
  bool normal_scales = false;
  // Elements round stochastically if this is set.
  std::optional<uint64_t> stochastic_seed;
  FusedOptions fused;
  // A fused cast also writes its op's result, as BF16.
  bool wide_output = false;
  // nvfp4's global scale is the part kGlobalScale: an F32, or one for each expert.
  bool global_scale_in_memory = false;
  // If it is not zero, the window is the most that one of this many experts has. The parts hold
  // theirs one after another, and kRowCounts has an int32 for each. No other row is touched.
  int64_t experts = 0;
  // With Kernel::hadamard and `amax`: the largest magnitude after the transform.
  std::optional<float> transposed_amax;
  // The amax is the part kAmax, which an amax pass writes: an F32, or two with Kernel::hadamard.
  bool amax_in_memory = false;
  // Elements round stochastically, and the seed is the part kSeed: 64 bits.
  bool seed_in_memory = false;
  // With statistics: the part kRowWeights has an F32 for each row, which weighs its measured error.
  bool row_weights = false;
};

// The buffers that a cast can have.
enum Part : uint8_t {
  kValues,
  kData,
  kScale,
  kTransposedData,
  kTransposedScale,
  kResidual,
  kWeight,
  kSum,
  kWide,
  kGlobalScale,
  kRowCounts,
  kGradient,
  kAmax,
  kSeed,
  kStatistics,
  kRowWeights,
};
inline constexpr std::array kParts = {
    kValues, kData, kScale,      kTransposedData, kTransposedScale, kResidual,
    kWeight, kSum,  kWide,       kGlobalScale,    kRowCounts,       kGradient,
    kAmax,   kSeed, kStatistics, kRowWeights};
std::string_view NameOf(Part part);

template <class T>
using PerPart = std::array<T, kParts.size()>;

// A quantize, dequantize or amax of one window. Its buffers hold that window alone. The window of a
// fused cast is that of its op's result. The methods
// other than Check require that Check passes.
struct Cast {
  Kernel kernel;
  Window window;
  CastOptions options;

  absl::Status Check() const;
  // The same, for code that must not link Abseil. Empty if the check passes.
  std::string Fault() const;

  bool Uses(Part part) const;
  bool Writes(Part part) const;
  // Empty for a part that is not used.
  Extent ExtentOf(Part part) const;
  // Where the window's part starts in the whole tensor's.
  Extent OriginOf(Part part) const;
  // Every input and output, each counted once.
  int64_t Bytes() const;

  // The parts one after another with no gaps between rows, each aligned to 256 bytes. What a
  // quantize reads comes first.
  int64_t DenseBytes() const;
  PerPart<Plane> DensePlanes(uint8_t* base) const;
  // The window's parts within those of the whole tensor.
  PerPart<Plane> PlanesWithin(const PerPart<Plane>& whole) const;

  // What the origin of a window must be a multiple of, as rows and columns. A `columns` of zero
  // means that rows cannot be cut.
  struct Alignment {
    int64_t rows, columns;
  };
  Alignment WindowAlignment() const;

  // Whether a launch of AmaxKernel() must run the same task first.
  bool NeedsAmaxPass() const;
  Kernel AmaxKernel() const {
    return {
        .op = Op::kAmax, .dtype = kernel.dtype, .fused = kernel.fused, .hadamard = kernel.hadamard};
  }
  // The pass itself, as a cast of its own.
  Cast AmaxPass() const { return {AmaxKernel(), window, {.fused = options.fused}}; }

  Task MakeTask(const PerPart<Plane>& planes, TaskResult* result) const;
  // The global scale that an nvfp4 quantize used, for one of its outputs.
  float GlobalScale(const TaskResult& result, bool transposed = false) const;
};

// Cuts `whole` into windows of about `max_elements`, in row-major order. Whole rows are
// preferred, since they are contiguous in memory.
std::vector<Window> SliceWindow(const Window& whole, Cast::Alignment step, int64_t max_elements);

}  // namespace quantd
