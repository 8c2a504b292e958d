#include "client/checkpoint/quantize/card_metadata.h"

#include <algorithm>

#include "base/status_macros.h"
#include "re2/re2.h"
#include "yaml-cpp/yaml.h"

namespace quantd {
namespace {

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

// The source's, less those that say how it was quantized, and then the output's own.
YAML::Node Tags(const YAML::Node& had, const CardFacts& facts) {
  static const RE2 of_quantizing(
      "(?i)quantd|quantized|compressed-tensors|llm-?compressor|modelopt|model optimizer|awq|gptq|"
      R"(\d-?bit|w\d+a\d+|(nv|mx)?fp[48]([-_].*)?|int[48](-\d+)?)");
  YAML::Node tags(YAML::NodeType::Sequence);
  const auto add = [&](const YAML::Node& tag) {
    if (!RE2::FullMatch(tag.Scalar(), of_quantizing)) tags.push_back(YAML::Clone(tag));
  };
  if (had.IsScalar()) add(had);
  if (had.IsSequence()) std::for_each(had.begin(), had.end(), add);
  tags.push_back("quantd");
  for (const std::string& tag : facts.tags) tags.push_back(tag);
  return tags;
}

}  // namespace

absl::StatusOr<std::string> CardMetadata(const std::string& text, const Model& source,
                                         const CardFacts& facts) try {
  int64_t room = kMaxMetadataBytes;
  const bool too_long = std::ssize(text) > room;
  YAML::Node metadata = YAML::Load(too_long ? "" : text);
  if (too_long || !Fits(metadata, 0, room)) {
    return Invalid((source.path / kCardName).native(),
                   ": with its aliases written out, its YAML metadata is over the limit of ",
                   kMaxMetadataBytes >> 20, " MiB or of ", kMaxMetadataDepth, " levels");
  }
  if (!metadata.IsMap() && !metadata.IsNull()) return "";
  // The Hub shows these as the output's own.
  for (const char* key : {"model-index", "eval_results", "quantized_by"}) metadata.remove(key);
  const YAML::Node& given = metadata;
  const auto says = [&](const char* key, std::string_view value) {
    return given.IsMap() && given[key] && given[key].Scalar() == value;
  };
  if (!facts.loads_in_transformers && says("library_name", "transformers"))
    metadata.remove("library_name");
  if (facts.tags.empty() && says("base_model_relation", "quantized"))
    metadata.remove("base_model_relation");
  if (source.hub) metadata["base_model"] = source.hub->id;
  if (source.hub && !facts.tags.empty()) metadata["base_model_relation"] = "quantized";
  metadata["tags"] = Tags(metadata["tags"], facts);
  YAML::Emitter out;
  Emit(metadata, out);
  return out.c_str();
} catch (const YAML::Exception&) {
  return "";
}

}  // namespace quantd
