#include "kernels/names.h"

#include <algorithm>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/status_macros.h"

namespace quantd {
namespace {

// A name from outside, made fit for a one-line message.
std::string Quoted(std::string_view name) {
  return absl::StrCat("\"", absl::CHexEscape(name.substr(0, 64)), "\"");
}

}  // namespace

absl::StatusOr<Format> ParseFormat(std::string_view name) {
  if (const std::optional<Format> format = FindFormat(name)) return *format;
  const std::optional<Format> bare = FindFormat(name.substr(0, name.find(':')));
  if (!bare) return Invalid("unknown format ", Quoted(name), "; the formats are ", FormatList());
  std::vector<std::string_view> known;
  for (const Rule rule : bare->info().rules) {
    if (rule != Rule::kNone) known.push_back(NameOf(rule));
  }
  return Invalid("unknown format ", Quoted(name), "; ", bare->info().name,
                 known.empty() ? " has no rules" : " takes the rules ", absl::StrJoin(known, ", "));
}

std::string NameOf(Format format) {
  return absl::StrCat(format->name, format.rule == Rule::kNone ? "" : ":", NameOf(format.rule));
}

std::vector<Format> DefaultFormats() {
  std::vector<Format> formats;
  formats.reserve(kFormats.size());
  for (const FormatInfo& info : kFormats) {
    formats.push_back({static_cast<uint8_t>(formats.size()), info.rules[0]});
  }
  return formats;
}

std::vector<Format> FormatsWithKernels() {
  std::vector<Format> formats = DefaultFormats();
  formats.push_back(FormatOf<NvFp4Training>());
  return formats;
}

std::vector<Format> AllFormats() {
  std::vector<Format> formats;
  for (const Format format : DefaultFormats()) {
    formats.push_back(format);
    for (const Rule rule : format->rules) {
      if (rule != Rule::kNone && rule != format.rule) formats.push_back({format.index, rule});
    }
  }
  return formats;
}

std::string FormatList() {
  return absl::StrJoin(kFormats, ", ",
                       [](std::string* out, const FormatInfo& info) { out->append(info.name); });
}

absl::StatusOr<DType> ParseDType(std::string_view name) {
  for (const DType dtype : kDTypes) {
    if (NameOf(dtype) == name) return dtype;
  }
  return Invalid("unknown type ", Quoted(name), "; the types are bf16, f16, f32");
}

std::string_view NameOf(DType dtype) {
  if (dtype == DType::kF32) return "f32";
  return dtype == DType::kF16 ? "f16" : "bf16";
}

std::string_view NameOf(Op op) {
  switch (op) {
    case Op::kQuantize:
      return "quantize";
    case Op::kDequantize:
      return "dequantize";
    case Op::kAmax:
      return "amax";
    case Op::kCompare:
      return "compare";
    case Op::kTraffic:
      break;
  }
  return "traffic";
}

}  // namespace quantd
