#include "client/checkpoint/output/output_file.h"

#include <algorithm>
#include <cstring>

#include "base/status_macros.h"

namespace quantd {
namespace {

template <class Bits>
absl::StatusOr<bool> Holds(const InFile& place, int64_t bytes, Bits magnitude) {
  constexpr int64_t kPieceBytes = 1 << 20;
  std::vector<Bits> values;
  for (int64_t done = 0; done < bytes; done += kPieceBytes) {
    const int64_t size = std::min(kPieceBytes, bytes - done);
    values.resize(size / sizeof(Bits));
    QD_RETURN_IF_ERROR(place.file->Read(place.offset + done, size, values.data()));
    if (std::ranges::any_of(values, [&](Bits bits) {
          return static_cast<Bits>(bits << 1) == static_cast<Bits>(magnitude << 1);
        }))
      return true;
  }
  return false;
}

}  // namespace

absl::StatusOr<OutputFile> OutputFile::Create(const File& file, const Plan& plan,
                                              std::span<const Step> steps) {
  Header header = plan.HeaderOf(steps);
  const std::string start = LayOut(header);
  if (std::ssize(start) > kMaxHeaderBytes)
    return Invalid("the output's header would be over the limit of ", kMaxHeaderBytes, " bytes");
  OutputFile output;
  int64_t size = std::ssize(start);
  for (const TensorEntry& tensor : header.tensors) {
    output.offsets_[tensor.name] = tensor.offset;
    size += tensor.bytes;
  }
  output.file_ = &file;
  QD_RETURN_IF_ERROR(file.Write(0, std::ssize(start), start.data()));
  QD_RETURN_IF_ERROR(file.Resize(size));
  for (const Step& step : steps) {
    for (const auto& [tensor, bytes] : step.constants)
      QD_RETURN_IF_ERROR(file.Write(output.Find(tensor).offset, tensor.bytes, bytes.data()));
  }
  return output;
}

absl::Status OutputFile::WriteFloats(const TensorEntry& tensor,
                                     std::span<const float> values) const {
  const DType dtype = WideType(tensor.dtype).value_or(DType::kF32);
  std::vector<uint8_t> bytes(tensor.bytes);
  for (size_t i = 0; i < values.size(); ++i) {
    const uint32_t bits = NarrowScalar(dtype, values[i]);
    std::memcpy(&bytes[i * SizeOf(dtype)], &bits, SizeOf(dtype));
  }
  const InFile place = Find(tensor);
  return place.file->Write(place.offset, tensor.bytes, bytes.data());
}

absl::StatusOr<bool> OutputFile::HasInfinity(const TensorEntry& tensor) const {
  const DType dtype = WideType(tensor.dtype).value_or(DType::kF32);
  const uint32_t infinity = NarrowScalar(dtype, FloatFrom(kInfinityBits));
  return dtype == DType::kF32 ? Holds(Find(tensor), tensor.bytes, infinity)
                              : Holds(Find(tensor), tensor.bytes, static_cast<uint16_t>(infinity));
}

}  // namespace quantd
