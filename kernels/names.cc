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

std::string_view NameOf(Rule rule) {
  switch (rule) {
    case Rule::kFloor:
      return "floor";
    case Rule::kCeil:
      return "ceil";
    case Rule::kEven:
      return "even";
    case Rule::kRceil:
      return "rceil";
    case Rule::kNearest:
      return "nearest";
    case Rule::kAmax:
      return "amax";
    case Rule::kSearch:
      return "search";
    case Rule::kNone:
      break;
  }
  return "";
}

absl::StatusOr<Format> ParseFormat(std::string_view name) {
  const size_t colon = name.find(':');
  const auto* info = std::ranges::find(kFormats, name.substr(0, colon), &FormatInfo::name);
  if (info == kFormats.end()) {
    return Invalid("unknown format ", Quoted(name), "; the formats are ", FormatList());
  }
  const auto index = static_cast<uint8_t>(info - kFormats.begin());
  if (colon == std::string_view::npos) return Format{index, info->rules[0]};

  std::vector<std::string_view> known;
  for (const Rule rule : info->rules) {
    if (rule == Rule::kNone) break;
    if (NameOf(rule) == name.substr(colon + 1)) return Format{index, rule};
    known.push_back(NameOf(rule));
  }
  return Invalid("unknown format ", Quoted(name), "; ", info->name,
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
