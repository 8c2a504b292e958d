#include "kernels/cross_check.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "base/thread_pool.h"
#include "kernels/cpu/device.h"
#include "kernels/launch_list.h"
#include "kernels/names.h"

namespace quantd {
namespace {

constexpr int64_t kWindowElements = int64_t{1} << 23;
constexpr int64_t kProbeRows = 32, kProbeColumns = 160;

// Each row has its own binades, and every value has at most five significant bits, so that every
// type meets ties. F32 takes the BF16 values.
std::vector<uint8_t> ProbeValues(DType dtype, bool nonfinite) {
  const int mantissa_bits = dtype == DType::kF16 ? 10 : 7;
  const int infinity = dtype == DType::kF16 ? 0x7C00 : 0x7F80;
  const int exponents = infinity >> mantissa_bits;
  std::vector<uint8_t> bytes(kProbeRows * kProbeColumns * SizeOf(dtype));
  for (int i = 0; i < kProbeRows * kProbeColumns; ++i) {
    const int row = i / static_cast<int>(kProbeColumns);
    const int top =
        row % 2 == 0 ? exponents / 2 : row * (exponents - 1) / static_cast<int>(kProbeRows - 1);
    const int exponent = std::max(top - (i % 3 == 0 ? i * 7 % 20 : i % 5), 0);
    int bits = (exponent << mantissa_bits) | ((i * 11 / 5 % 16) << (mantissa_bits - 4));
    if (i % 29 == 0 || row == 4) bits = 0;
    if (nonfinite && i % 1500 == 700) bits = infinity + i / 1500 % 2;
    const auto value = static_cast<uint16_t>(bits | (i % 7 < 3 ? 0x8000 : 0));
    std::memcpy(&bytes[(i + 1) * SizeOf(dtype) - 2], &value, 2);
  }
  return bytes;
}

}  // namespace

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
  TaskResult expected{};
  absl::Status status;
  for (const Window& window : SliceWindow(cast.window, cast.WindowAlignment(), kWindowElements)) {
    piece.window = window;
    if (status.ok()) status = CompareWindow(piece, piece.PlanesWithin(planes), expected);
  }
  if (status.ok() && (found.nonfinite != expected.nonfinite ||
                      (cast.NeedsAmaxPass() && found.amax != expected.amax))) {
    status = absl::InternalError("the amax or the NaN flag differs");
  }
  return About(absl::StrCat(NameOf(cast.kernel.op), " ", NameOf(cast.kernel.format), " (",
                            NameOf(cast.kernel.dtype), ") on ", device_->info().id),
               status);
}

// More than one task takes the kernel's batched form. The last of them is compared.
absl::Status CrossCheck::RunAndCompare(const Cast& cast, uint8_t* buffers, TaskResult* result,
                                       int tasks) {
  TaskResult zero{};
  QD_RETURN_IF_ERROR(stream_->CopyBytes(result, &zero, sizeof(zero)));
  LaunchList list;
  for (int i = 0; i < tasks; ++i)
    list.Add(cast, cast.DensePlanes(buffers + i * cast.DenseBytes()), result);
  QD_RETURN_IF_ERROR(list.Enqueue(*stream_));
  return Compare(cast, cast.DensePlanes(buffers + (tasks - 1) * cast.DenseBytes()), result);
}

absl::Status CrossCheck::CompareEveryKernel() {
  constexpr int64_t kRoom = 1 << 20;
  QD_ASSIGN_OR_RETURN(const Memory memory, device_->Allocate(kRoom + sizeof(TaskResult)));
  auto* result = reinterpret_cast<TaskResult*>(memory.data() + kRoom);
  for (const DType dtype : kDTypes) {
    for (const Format format : AllFormats()) {
      for (const int tasks : {1, 2}) {
        // A NaN would leave nothing else to see under a tensor-wide scale, so one run has none.
        std::vector<uint8_t> values = ProbeValues(dtype, tasks == 2);
        Cast cast{{Op::kQuantize, format, dtype}, Window::Whole(kProbeRows, kProbeColumns)};
        if (tasks == 2 && format->uses_tensor_amax) cast.options.amax = 2;
        for (const Orientation orientation : {Orientation::kBoth, Orientation::kRowwise}) {
          if (orientation == Orientation::kBoth && !format->transposes) continue;
          cast.kernel.orientation = orientation;
          for (int i = 0; i < tasks; ++i) {
            QD_RETURN_IF_ERROR(stream_->CopyBytes(memory.data() + i * cast.DenseBytes(),
                                                  values.data(), std::ssize(values)));
          }
          QD_RETURN_IF_ERROR(RunAndCompare(cast, memory.data(), result, tasks));
        }
        cast.kernel.op = Op::kDequantize;
        cast.options = {};
        if (format->has_global_scale) cast.options.global_scale = 0.3F;
        QD_RETURN_IF_ERROR(RunAndCompare(cast, memory.data(), result, tasks));
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace quantd
