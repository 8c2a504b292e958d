#include "client/checkpoint/quantize/card.h"

#include <algorithm>
#include <set>

#include "base/status_macros.h"
#include "base/version.h"
#include "re2/re2.h"
#include "yaml-cpp/yaml.h"

namespace quantd {
namespace {

constexpr int64_t kMaxCardBytes = 64 << 20;

// Quotes each scalar that was quoted, since the language "no" is otherwise false.
void Emit(const YAML::Node& node, YAML::Emitter& out) {
  if (node.IsScalar() && node.Tag() == "!") {
    out << YAML::DoubleQuoted << node.Scalar();
  } else if (node.IsSequence()) {
    out << YAML::BeginSeq;
    for (const YAML::Node& item : node) Emit(item, out);
    out << YAML::EndSeq;
  } else if (node.IsMap()) {
    out << YAML::BeginMap;
    for (const auto& member : node) Emit(member.first, out), Emit(member.second, out);
    out << YAML::EndMap;
  } else {
    out << node;
  }
}

// Empty if the source's is not a map in YAML.
std::string Metadata(const std::string& text, const Model& source, const Target& target) try {
  YAML::Node metadata = YAML::Load(text);
  if (!metadata.IsMap() && !metadata.IsNull()) return "";
  if (source.hub) {
    metadata["base_model"] = source.hub->id;
    metadata["base_model_relation"] = "quantized";
  }
  const YAML::Node had = metadata["tags"];
  YAML::Node tags(YAML::NodeType::Sequence);
  if (had.IsScalar()) tags.push_back(YAML::Clone(had));
  if (had.IsSequence()) tags = YAML::Clone(had);
  for (const std::string_view tag :
       {std::string_view("quantd"), target.dialect->name, target.Leading()->name}) {
    if (std::none_of(tags.begin(), tags.end(),
                     [&](const YAML::Node& one) { return one.Scalar() == tag; }))
      tags.push_back(std::string(tag));
  }
  metadata["tags"] = tags;
  YAML::Emitter out;
  Emit(metadata, out);
  return out.c_str();
} catch (const YAML::Exception&) {
  return "";
}

std::string Paragraph(const Model& source, const Request& request) {
  std::string flags = request.target.AsFlags();
  for (const std::string& pattern : request.skip)
    absl::StrAppend(&flags, " --skip ", Quoted(pattern));
  const std::string from =
      source.hub ? absl::StrCat(" from [", source.hub->id, "](https://huggingface.co/",
                                source.hub->id, ") at commit `", source.hub->commit, "`")
                 : "";
  return absl::StrCat("> Quantized", from, " by quantd ", kVersion, ", with `", flags,
                      request.audience.AsFlags(), "` and ",
                      request.statistics == nullptr ? "no calibration" : "statistics of its inputs",
                      ". The source's licence applies, and any text below is its card.\n\n");
}

}  // namespace

absl::StatusOr<std::string> CardFor(const Model& source, const Request& request) {
  std::string card;
  if (std::ranges::count(source.side_files, kCardName) > 0) {
    QD_ASSIGN_OR_RETURN(const std::string bytes, ReadFile(source.path / kCardName, kMaxCardBytes));
    card = DecodeText(bytes);
  }
  static const RE2 fenced(R"((?s)\s*---[ \t]*\r?\n(.*?\n)??---[ \t]*(?:\r?\n|$))", RE2::Latin1);
  std::string_view body = card;
  std::string head;
  if (!RE2::Consume(&body, fenced, &head) && !source.hub) return "";
  std::string metadata = Metadata(head, source, request.target);
  if (metadata.empty()) metadata = Metadata("", source, request.target), body = card;
  return absl::StrCat("---\n", metadata, "\n---\n\n", Paragraph(source, request), body);
}

}  // namespace quantd
