#include "client/checkpoint/model/safetensors.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <tuple>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "base/json.h"
#include "base/status_macros.h"
#include "kernels/names.h"

namespace quantd {
namespace {

constexpr std::string_view kMetadataKey = "__metadata__";
constexpr int64_t kLengthBytes = 8;

// Zero for a type that the container does not have.
int BitsOfType(std::string_view dtype) {
  static constexpr std::array<std::pair<std::string_view, int>, 22> kTypes = {
      {{"BOOL", 8},        {"F4", 4},      {"F6_E2M3", 6}, {"F6_E3M2", 6}, {"U8", 8},
       {"I8", 8},          {"F8_E5M2", 8}, {"F8_E4M3", 8}, {"F8_E8M0", 8}, {"F8_E4M3FNUZ", 8},
       {"F8_E5M2FNUZ", 8}, {"I16", 16},    {"U16", 16},    {"F16", 16},    {"BF16", 16},
       {"I32", 32},        {"U32", 32},    {"F32", 32},    {"C64", 64},    {"F64", 64},
       {"I64", 64},        {"U64", 64}}};
  for (const auto& [name, bits] : kTypes) {
    if (name == dtype) return bits;
  }
  return 0;
}

absl::StatusOr<TensorEntry> ParseEntry(const std::string& name, const Json& json) {
  const Json& shape = Member(json, "shape");
  const Json& offsets = Member(json, "data_offsets");
  if (!shape.is_array() || !offsets.is_array() || offsets.size() != 2)
    return Invalid("needs a shape and two data_offsets");
  TensorEntry entry{
      .name = name, .dtype = Text(Member(json, "dtype")), .offset = Count(offsets[0])};
  for (const Json& size : shape) entry.shape.push_back(Count(size));
  QD_ASSIGN_OR_RETURN(entry.bytes, TensorBytes(entry.dtype, entry.shape));
  if (entry.offset < 0 || Count(offsets[1]) < entry.offset ||
      Count(offsets[1]) - entry.offset != entry.bytes) {
    return Invalid("its data_offsets do not span the ", entry.bytes, " bytes of ", entry.dtype, " ",
                   ShapeText(entry.shape));
  }
  return entry;
}

absl::StatusOr<std::map<std::string, std::string>> ParseMetadata(const Json& json) {
  std::map<std::string, std::string> metadata;
  if (json.is_null()) return metadata;
  if (!json.is_object()) return Invalid(kMetadataKey, " is not an object");
  for (const auto& [key, value] : json.items()) {
    if (!value.is_string())
      return Invalid(kMetadataKey, " holds something other than a string at \"", key, "\"");
    metadata[key] = Text(value);
  }
  return metadata;
}

absl::StatusOr<std::string> ReadHeaderText(const File& file, int64_t size) {
  std::string start(std::min<int64_t>(size, 32), '\0');
  QD_RETURN_IF_ERROR(file.Read(0, std::ssize(start), start.data()));
  if (start.starts_with("version https://git-lfs"))
    return Invalid("a Git LFS pointer, not the weights; run `git lfs pull`");
  if (size < kLengthBytes + 2)
    return Invalid("truncated: ", size, " bytes are too few for a safetensors file");
  uint64_t length = 0;
  std::memcpy(&length, start.data(), kLengthBytes);
  if (start[kLengthBytes] != '{') return Invalid("not a safetensors file");
  if (length > kMaxHeaderBytes)
    return Invalid("a header of ", length, " bytes is over the limit of ", kMaxHeaderBytes);
  if (std::cmp_greater(length, size - kLengthBytes)) return Invalid("truncated inside its header");
  std::string text(length, '\0');
  QD_RETURN_IF_ERROR(file.Read(kLengthBytes, std::ssize(text), text.data()));
  return text;
}

}  // namespace

const TensorEntry* Header::Find(std::string_view name) const {
  const auto found = std::ranges::find(tensors, name, &TensorEntry::name);
  return found == tensors.end() ? nullptr : &*found;
}

std::optional<DType> WideType(std::string_view dtype) {
  for (const DType wide : kDTypes) {
    if (ContainerType(wide) == dtype) return wide;
  }
  return std::nullopt;
}

std::string ContainerType(DType dtype) { return absl::AsciiStrToUpper(NameOf(dtype)); }

std::string ShapeText(const Shape& shape) {
  return absl::StrCat("[", absl::StrJoin(shape, ","), "]");
}

absl::StatusOr<int64_t> TensorBytes(std::string_view dtype, const Shape& shape) {
  int64_t bits = BitsOfType(dtype);
  if (bits == 0) return Invalid("unknown dtype \"", dtype, "\"");
  for (const int64_t size : shape) {
    if (size < 0 || __builtin_mul_overflow(bits, std::max<int64_t>(size, 1), &bits))
      return Invalid("the shape is malformed or too large");
  }
  if (std::ranges::count(shape, 0) > 0) return 0;
  if (bits % 8 != 0)
    return Invalid(dtype, " ", ShapeText(shape), " is not a whole number of bytes");
  return bits / 8;
}

absl::StatusOr<Header> ParseHeader(std::string_view json, int64_t data_bytes) {
  QD_ASSIGN_OR_RETURN(const Json parsed, About("header", ParseJsonObject(json)));
  Header header;
  QD_ASSIGN_OR_RETURN(header.metadata, ParseMetadata(Member(parsed, kMetadataKey)));
  for (const auto& [name, value] : parsed.items()) {
    if (name == kMetadataKey) continue;
    QD_ASSIGN_OR_RETURN(header.tensors.emplace_back(),
                        About("tensor " + name, ParseEntry(name, value)));
  }
  std::ranges::stable_sort(header.tensors, {},
                           [](const TensorEntry& t) { return std::pair(t.offset, t.bytes); });
  int64_t end = 0;
  for (TensorEntry& tensor : header.tensors) {
    if (tensor.offset != end)
      return Invalid("tensor ", tensor.name,
                     tensor.offset < end ? " overlaps another" : " has a gap before it");
    if (tensor.bytes > data_bytes - end)
      return Invalid("truncated: the file ends inside tensor ", tensor.name);
    end += tensor.bytes;
    tensor.offset += kLengthBytes + std::ssize(json);
  }
  if (end != data_bytes) return Invalid(data_bytes - end, " bytes follow the last tensor");
  return header;
}

absl::StatusOr<Header> ReadHeader(const File& file) {
  QD_ASSIGN_OR_RETURN(const int64_t size, file.Size());
  QD_ASSIGN_OR_RETURN(const std::string text,
                      About(file.path().native(), ReadHeaderText(file, size)));
  return About(file.path().native(), ParseHeader(text, size - kLengthBytes - std::ssize(text)));
}

std::string LayOut(Header& header) {
  std::ranges::sort(header.tensors, {}, [](const TensorEntry& t) {
    return std::pair(-BitsOfType(t.dtype), std::string_view(t.name));
  });
  Json json = Json::object();
  if (!header.metadata.empty()) json[kMetadataKey] = header.metadata;
  int64_t end = 0;
  for (TensorEntry& tensor : header.tensors) {
    tensor.offset = std::exchange(end, end + tensor.bytes);
    json[tensor.name] = {
        {"dtype", tensor.dtype}, {"shape", tensor.shape}, {"data_offsets", {tensor.offset, end}}};
  }
  std::string text = json.dump();
  text.resize(RoundUp<size_t>(text.size(), 8), ' ');
  const uint64_t length = text.size();
  text.insert(0, reinterpret_cast<const char*>(&length), kLengthBytes);
  for (TensorEntry& tensor : header.tensors) tensor.offset += std::ssize(text);
  return text;
}

}  // namespace quantd
