#include "client/checkpoint/output/output_file.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/str_format.h"
#include "base/status_macros.h"

namespace quantd {
namespace {

Header Unplaced(const Plan& plan, std::span<const Step> steps) {
  Header header{.metadata = plan.metadata};
  for (const Step& step : steps)
    std::ranges::move(step.Written(), std::back_inserter(header.tensors));
  return header;
}

template <class Bits>
absl::StatusOr<bool> SaturateAs(const InFile& place, int64_t bytes, Bits infinity) {
  constexpr int64_t kPieceBytes = 1 << 20;
  bool any = false;
  std::vector<Bits> values;
  for (int64_t done = 0; done < bytes; done += kPieceBytes) {
    const int64_t size = std::min(kPieceBytes, bytes - done);
    values.resize(size / sizeof(Bits));
    QD_RETURN_IF_ERROR(place.file->Read(place.offset + done, size, values.data()));
    bool found = false;
    for (Bits& bits : values) {
      const bool infinite = static_cast<Bits>(bits << 1) == static_cast<Bits>(infinity << 1);
      found |= infinite;
      bits -= infinite ? 1 : 0;
    }
    if (found) QD_RETURN_IF_ERROR(place.file->Write(place.offset + done, size, values.data()));
    any |= found;
  }
  return any;
}

}  // namespace

std::string OutputFile::HeaderOf(const Plan& plan, std::span<const Step> steps) {
  Header header = Unplaced(plan, steps);
  return LayOut(header);
}

absl::StatusOr<OutputFile> OutputFile::Create(const std::filesystem::path& path, const Plan& plan,
                                              std::span<const Step> steps) {
  QD_ASSIGN_OR_RETURN(File file, File::Create(path));
  return Create(std::move(file), plan, steps);
}

absl::StatusOr<OutputFile> OutputFile::Create(File file, const Plan& plan,
                                              std::span<const Step> steps) {
  Header header = Unplaced(plan, steps);
  const std::string start = LayOut(header);
  if (std::ssize(start) > kMaxHeaderBytes)
    return Invalid("the output's header would be over the limit of ", kMaxHeaderBytes, " bytes");
  OutputFile output;
  int64_t size = std::ssize(start);
  for (const TensorEntry& tensor : header.tensors) {
    output.offsets_[tensor.name] = tensor.offset;
    size += tensor.bytes;
  }
  output.file_ = std::move(file);
  QD_RETURN_IF_ERROR(output.file_.Write(0, std::ssize(start), start.data()));
  QD_RETURN_IF_ERROR(output.file_.Resize(size));
  for (const Step& step : steps) {
    for (const auto& [tensor, bytes] : step.constants)
      QD_RETURN_IF_ERROR(
          output.file_.Write(output.Find(tensor).offset, tensor.bytes, bytes.data()));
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

absl::StatusOr<bool> OutputFile::Saturate(const TensorEntry& tensor) const {
  const DType dtype = WideType(tensor.dtype).value_or(DType::kF32);
  const uint32_t infinity = NarrowScalar(dtype, FloatFrom(kInfinityBits));
  return dtype == DType::kF32
             ? SaturateAs(Find(tensor), tensor.bytes, infinity)
             : SaturateAs(Find(tensor), tensor.bytes, static_cast<uint16_t>(infinity));
}

OtherFiles::OtherFiles(const Plan& plan, const Model& source) {
  for (const std::filesystem::path& name : source.side_files) {
    // The first describes the source's quantization.
    if (name != kModelOptConfigName && (name != kCardName || plan.model_card.empty()))
      copies.push_back(name);
  }
  if (!plan.model_card.empty()) texts.emplace_back(kCardName, plan.model_card);
  for (const auto& [name, config] : plan.other_configs)
    texts.emplace_back(name, DumpConfig(config));
  Json index = {{"metadata", {{"total_size", plan.OutputBytes()}}}};
  const std::vector<std::span<const Step>> files = plan.Files();
  for (size_t i = 0; i < files.size(); ++i) {
    for (const Step& step : files[i]) {
      for (const TensorEntry& tensor : step.Written())
        index["weight_map"][tensor.name] = OutputName(i, files.size());
    }
  }
  texts.emplace_back(kIndexName, Dump(index));
  texts.emplace_back(kConfigName, DumpConfig(plan.config));
}

std::string OutputName(size_t index, size_t count) {
  return count == 1 ? "model.safetensors"
                    : absl::StrFormat("model-%05d-of-%05d.safetensors", index + 1, count);
}

}  // namespace quantd
