#include "client/checkpoint/output_files.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "client/checkpoint/destination.h"
#include "client/checkpoint/dialect.h"

namespace quantd {
namespace {

namespace fs = std::filesystem;

// Gives the copy ordinary permissions, where a cache's files may be read-only.
absl::Status CopyFile(const fs::path& from, const fs::path& to) {
  std::error_code error;
  fs::create_directories(to.parent_path(), error);
  QD_ASSIGN_OR_RETURN(const File source, File::OpenToRead(from));
  QD_ASSIGN_OR_RETURN(const struct stat status, source.Stat());
  QD_ASSIGN_OR_RETURN(const File copy, File::Create(to));
  std::vector<char> buffer(std::min<int64_t>(status.st_size, 1 << 20));
  for (int64_t done = 0; done < status.st_size; done += std::ssize(buffer)) {
    const int64_t bytes = std::min(std::ssize(buffer), status.st_size - done);
    QD_RETURN_IF_ERROR(source.Read(done, bytes, buffer.data()));
    QD_RETURN_IF_ERROR(copy.Write(done, bytes, buffer.data()));
  }
  return copy.Sync();
}

}  // namespace

absl::StatusOr<OutputFiles> OutputFiles::Create(const Plan& plan, const fs::path& folder) {
  OutputFiles output;
  output.folder_ = folder;
  const std::vector<std::vector<size_t>> groups = plan.Files();
  for (const std::vector<size_t>& steps : groups) {
    const int index = static_cast<int>(output.files_.size());
    Header header{.metadata = plan.metadata};
    for (const size_t step : steps)
      std::ranges::move(plan.steps[step].Written(), std::back_inserter(header.tensors));
    const std::string start = LayOut(header);
    if (std::ssize(start) > kMaxHeaderBytes)
      return Invalid("the output's header would be over the limit of ", kMaxHeaderBytes, " bytes");
    int64_t size = std::ssize(start);
    for (const TensorEntry& tensor : header.tensors) {
      output.places_[tensor.name] = {index, tensor.offset};
      size += tensor.bytes;
    }
    const std::string name = groups.size() == 1 ? std::string(Destination::kLoneFile)
                                                : absl::StrFormat("model-%05d-of-%05d.safetensors",
                                                                  index + 1, groups.size());
    QD_ASSIGN_OR_RETURN(output.files_.emplace_back(), File::Create(folder / name));
    QD_RETURN_IF_ERROR(output.files_.back().Write(0, std::ssize(start), start.data()));
    QD_RETURN_IF_ERROR(output.files_.back().Resize(size));
  }
  return output;
}

InFile OutputFiles::Find(const TensorEntry& tensor) const {
  const auto& [file, offset] = places_.at(tensor.name);
  return {&files_[file], offset};
}

absl::Status OutputFiles::WriteFloats(const TensorEntry& tensor,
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

absl::Status OutputFiles::Complete(const Plan& plan, const Model& source) const {
  for (const File& file : files_) QD_RETURN_IF_ERROR(file.Sync());
  if (!plan.is_folder) return absl::OkStatus();
  for (const fs::path& name : source.side_files) {
    // That one describes the source's quantization.
    if (name != kModelOptConfigName)
      QD_RETURN_IF_ERROR(CopyFile(source.path / name, folder_ / name));
  }
  for (const auto& [name, config] : plan.other_configs)
    QD_RETURN_IF_ERROR(ReplaceFile(folder_ / name, DumpConfig(config)));
  Json index = {{"metadata", {{"total_size", plan.OutputBytes()}}}};
  for (const auto& [name, place] : places_)
    index["weight_map"][name] = files_[place.first].path().filename().native();
  QD_RETURN_IF_ERROR(ReplaceFile(folder_ / kIndexName, Dump(index)));
  return ReplaceFile(folder_ / kConfigName, DumpConfig(plan.config));
}

}  // namespace quantd
