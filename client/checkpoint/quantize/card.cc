#include "client/checkpoint/quantize/card.h"

#include <algorithm>

#include "base/status_macros.h"
#include "base/version.h"
#include "client/checkpoint/job/spec.h"
#include "re2/re2.h"
#include "yaml-cpp/yaml.h"

namespace quantd {
namespace {

constexpr int64_t kMaxCardBytes = 64 << 20;
// With every alias written out. The longest lists of scores on the Hub have about a tenth of this.
constexpr int64_t kMaxMetadataBytes = 4 << 20, kBytesOfANode = 8;
constexpr int kMaxMetadataDepth = 64;

// Takes the node's size from `room`. An alias may name a node that holds it, or double at each
// level.
bool Fits(const YAML::Node& node, int depth, int64_t& room) {
  room -= kBytesOfANode + (node.IsScalar() ? std::ssize(node.Scalar()) : 0);
  if (room < 0 || depth > kMaxMetadataDepth) return false;
  return std::all_of(node.begin(), node.end(), [&](const auto& item) {
    return node.IsMap() ? Fits(item.first, depth + 1, room) && Fits(item.second, depth + 1, room)
                        : Fits(item, depth + 1, room);
  });
}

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
absl::StatusOr<std::string> Metadata(const std::string& text, const Model& source,
                                     const Target& target) try {
  int64_t room = kMaxMetadataBytes;
  const bool too_long = std::ssize(text) > room;
  YAML::Node metadata = YAML::Load(too_long ? "" : text);
  if (too_long || !Fits(metadata, 0, room)) {
    return Invalid((source.path / kCardName).native(),
                   ": with its aliases written out, its YAML metadata is over the limit of ",
                   kMaxMetadataBytes >> 20, " MiB or of ", kMaxMetadataDepth, " levels");
  }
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

// A card is published, so it has the flags that shape the weights, and no path.
std::string PublicFlags(const v1::QuantizeSpec& spec) {
  v1::QuantizeSpec shown;
  if (spec.has_format()) shown.set_format(spec.format());
  if (spec.has_recipe()) shown.set_recipe(spec.recipe());
  if (spec.has_dialect()) shown.set_dialect(spec.dialect());
  *shown.mutable_settings() = spec.settings();
  if (spec.has_kv_cache()) shown.set_kv_cache(spec.kv_cache());
  *shown.mutable_skip() = spec.skip();
  if (spec.has_min_sqnr()) shown.set_min_sqnr(spec.min_sqnr());
  *shown.mutable_loaders() = spec.loaders();
  if (spec.has_tp()) shown.set_tp(spec.tp());
  return FlagsOf(shown);
}

std::string Paragraph(const Model& source, const Target& target, bool has_statistics) {
  const std::string from =
      source.hub ? absl::StrCat(" from [", source.hub->id, "](https://huggingface.co/",
                                source.hub->id, ") at commit `", source.hub->commit, "`")
                 : "";
  return absl::StrCat("> Quantized", from, " by quantd ", kVersion, ", with `",
                      PublicFlags(target.spec), "` and ",
                      has_statistics ? "statistics of its inputs" : "no calibration",
                      ". The source's licence applies, and any text below is its card.\n\n");
}

}  // namespace

absl::StatusOr<std::string> CardFor(const Model& source, const Target& target,
                                    bool has_statistics) {
  std::string card;
  if (source.side_files.contains(kCardName)) {
    QD_ASSIGN_OR_RETURN(const File file, source.directory->Open(kCardName));
    QD_ASSIGN_OR_RETURN(const std::string bytes, ReadFile(file, kMaxCardBytes));
    card = DecodeText(bytes);
  }
  static const RE2 fenced(R"((?s)\s*---[ \t]*\r?\n(.*?\n)??---[ \t]*(?:\r?\n|$))", RE2::Latin1);
  std::string_view body = card;
  std::string head;
  if (!RE2::Consume(&body, fenced, &head) && !source.hub) return "";
  QD_ASSIGN_OR_RETURN(std::string metadata, Metadata(head, source, target));
  if (metadata.empty()) metadata = Metadata("", source, target).value(), body = card;
  return absl::StrCat("---\n", metadata, "\n---\n\n", Paragraph(source, target, has_statistics),
                      body);
}

}  // namespace quantd
