#include "client/checkpoint/calibration/identity.h"

#include <algorithm>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "base/hash.h"
#include "base/status_macros.h"
#include "base/thread_pool.h"
#include "client/checkpoint/dialects/dialect.h"
#include "client/checkpoint/model/names.h"

namespace quantd {
namespace {

// These are part of the file's format.
constexpr int64_t kPieceBytes = 16 << 20, kSampledValues = 1024;
constexpr size_t kHashDigits = 16;
constexpr int kMostReaders = 16;

// Some models count their positions from the id of the padding token, or start decoding with it.
bool PaddingMatters(const Model& model) {
  return Member(model.config, "is_encoder_decoder") == true ||
         std::ranges::any_of(model.tensors, [](const auto& tensor) {
           return absl::StrContains(tensor.first, "position");
         });
}

// Whether a key of a config can change what a layer is given.
bool Matters(std::string_view key, bool padding_matters) {
  if (key == "pad_token_id") return padding_matters;
  return !key.starts_with('_') && !key.ends_with("_version") &&
         !IsAnyOf(key, {"architectures", "auto_map", "dtype", "torch_dtype", "use_cache",
                        "quantization_config", "compression_config", "transformers_weights",
                        "bos_token_id", "eos_token_id", "id2label", "label2id", "initializer_range",
                        "transformers.js_config", "task_specific_params"});
}

// A null stays, since it may turn off what is on by default.
template <class AnyJson>
Json SettingsOf(const AnyJson& config, bool padding_matters) {
  if (!config.is_object()) return config;
  Json settings = Json::object();
  for (const auto& [key, value] : config.items()) {
    if (Matters(key, padding_matters)) settings[key] = SettingsOf(value, padding_matters);
  }
  return settings;
}

// Pieces are hashed apart, so that a large tensor takes many threads.
absl::StatusOr<std::vector<std::string>> Hashes(const std::vector<SourceTensor>& tensors,
                                                const GoOnOrStop& go_on) {
  std::vector<std::vector<std::string>> parts(tensors.size());
  std::vector<std::pair<size_t, int64_t>> pieces;
  for (size_t i = 0; i < tensors.size(); ++i) {
    parts[i] = {tensors[i]->dtype, ShapeText(tensors[i]->shape)};
    for (int64_t start = 0; start < tensors[i]->bytes; start += kPieceBytes) {
      pieces.emplace_back(i, start);
      parts[i].emplace_back();
    }
  }
  QD_RETURN_IF_ERROR(ThreadPool(std::min(AvailableCores(), kMostReaders))
                         .ForUntilError(std::ssize(pieces), [&](int64_t piece) -> absl::Status {
                           QD_RETURN_IF_ERROR(go_on());
                           const auto [i, start] = pieces[piece];
                           QD_ASSIGN_OR_RETURN(
                               parts[i][2 + start / kPieceBytes],
                               Digest(tensors[i].shard->file, tensors[i]->offset + start,
                                      std::min(kPieceBytes, tensors[i]->bytes - start)));
                           return absl::OkStatus();
                         }));
  std::vector<std::string> hashes;
  hashes.reserve(parts.size());
  for (const auto& each : parts)
    hashes.push_back(Digest(absl::StrJoin(each, " ")).substr(0, kHashDigits));
  return hashes;
}

template <class... Parts>
absl::Status Another(const Json& about, const Parts&... why) {
  return Invalid("these are the statistics of another model, ", Text(Member(about, "source")), ": ",
                 why...);
}

absl::Status NotShown(const Json& about) {
  return Invalid("these statistics were made from ", Text(Member(about, "source")),
                 ", and nothing shows that this quantized model is a copy of that; calibrate this "
                 "one, or quantize that one");
}

// Version 1 has hashes of the first values of some tensors that are not quantized.
absl::Status CheckSamples(const Json& about, const Model& model) {
  const Json& samples = Member(Member(about, "identity"), "samples");
  if (samples.empty()) return Another(about, "they have no tensor in common");
  for (const auto& [name, expected] : samples.items()) {
    const SourceTensor tensor = model.Find(name);
    if (!tensor || !WideType(tensor->dtype))
      return DeclaresQuantization(model) ? NotShown(about) : Another(about, "it has ", name);
    TensorEntry start = *tensor.entry;
    start.bytes = std::min(start.bytes, kSampledValues * SizeOf(*WideType(start.dtype)));
    QD_ASSIGN_OR_RETURN(const std::vector<float> values,
                        SourceTensor{tensor.shard, &start}.ReadFloats());
    if (DigestOf(values).substr(0, kHashDigits) != Text(expected))
      return Another(about, "its ", name, " differs");
  }
  return absl::OkStatus();
}

absl::Status CheckConfig(const Json& about, const Model& model) {
  const Json settings = SettingsOf(model.config, PaddingMatters(model));
  Json changes = Json::diff(Member(Member(about, "identity"), "config"), settings);
  // transformers spells a config anew when it saves one.
  const Json saved = SettingsOf(Member(about, "saved_config"), PaddingMatters(model));
  if (Json others = Json::diff(saved, settings);
      saved.is_object() && others.size() < changes.size())
    changes = std::move(others);
  if (changes.empty()) return absl::OkStatus();
  return Another(
      about, "its config differs in ",
      absl::StrReplaceAll(absl::StripPrefix(Text(changes[0]["path"]), "/"), {{"/", "."}}));
}

}  // namespace

absl::StatusOr<Json> IdentityOf(const Model& model, const GoOnOrStop& go_on) {
  std::vector<SourceTensor> tensors;
  tensors.reserve(model.tensors.size());
  for (const auto& [name, tensor] : model.tensors) tensors.push_back(tensor);
  QD_ASSIGN_OR_RETURN(const std::vector<std::string> hashes, Hashes(tensors, go_on));
  Json by_name = Json::object();
  for (size_t i = 0; i < tensors.size(); ++i) by_name[tensors[i]->name] = hashes[i];
  return Json{{"model_type", Text(Member(model.config, "model_type"))},
              {"quantized", DeclaresQuantization(model)},
              {"config", SettingsOf(model.config, PaddingMatters(model))},
              {"tensors", by_name}};
}

absl::Status CheckOutline(const Json& about, const Model& model) {
  const Json& identity = Member(about, "identity");
  if (const std::string type = Text(Member(identity, "model_type"));
      type != Text(Member(model.config, "model_type")))
    return Another(about, "its model_type is \"", type, "\"");
  if (Member(about, "version") == 1) return CheckSamples(about, model);
  if (DeclaresQuantization(model) && Member(identity, "quantized") != true) return NotShown(about);
  const Json& hashes = Member(identity, "tensors");
  for (const auto& [name, hash] : hashes.items()) {
    if (!model.Find(name)) return Another(about, "it has ", name, ", and this one does not");
  }
  for (const auto& [name, tensor] : model.tensors) {
    if (!Member(hashes, name).is_string()) return Another(about, "it has no ", name);
  }
  return CheckConfig(about, model);
}

absl::Status CheckWeights(const Json& about, const Model& model, const std::set<std::string>& names,
                          const GoOnOrStop& go_on) {
  if (Member(about, "version") == 1) return absl::OkStatus();
  std::vector<SourceTensor> tensors;
  tensors.reserve(names.size());
  for (const std::string& name : names) tensors.push_back(model.Find(name));
  QD_ASSIGN_OR_RETURN(const std::vector<std::string> hashes, Hashes(tensors, go_on));
  std::vector<std::string> changed;
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (Member(Member(Member(about, "identity"), "tensors"), tensors[i]->name) != hashes[i])
      changed.push_back(tensors[i]->name);
  }
  if (changed.empty()) return absl::OkStatus();
  return Another(
      about, "its ", changed[0], " differs",
      changed.size() == 1 ? "" : absl::StrCat(", and so do ", changed.size() - 1, " more"));
}

}  // namespace quantd
