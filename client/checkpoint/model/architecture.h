// What each of a model's matrices is. A header does not tell a linear layer from an embedding, so
// this comes from architectures.json and additions.json, and from guesses where they are silent.
#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "client/checkpoint/model/model.h"

namespace quantd {

enum class Kind : uint8_t {
  kLinear,
  // A linear layer with an output for each head, or another that engines keep wide.
  kGate,
  kRouter,
  kHead,
  // Shares its weight with another layer.
  kTied,
  kEmbedding,
  kNorm,
  // Of another medium than text, or a projector from one.
  kTower,
  kDraft,
  // [in, out], which no loader decompresses.
  kConv1d,
  // A layer's experts, in one 3-D tensor.
  kStack,
  kOther,
};

enum class Role : uint8_t { kAttention, kMlp, kExperts, kSharedExperts, kEmbedding, kHead, kOther };
std::string_view NameOf(Role role);
// A model's ends are its embedding of tokens, and the head that gives each token's logit.
inline bool IsEnd(Role role) { return role == Role::kEmbedding || role == Role::kHead; }

inline constexpr char kTieKey[] = "tie_word_embeddings", kUsualHead[] = "lm_head";

// Whether a model's ends share a weight.
enum class Tie : uint8_t {
  kNone,
  // The config can part them, if the head is stored as `lm_head`.
  kLoose,
  // The model's code may count on it, or on more than the config says.
  kFast,
};

// How a model stores a layer's E experts in two stacks, for a hidden size H and an expert's size I.
enum class Stacking : uint8_t {
  kUnknown,
  // [E,2I,H] and [E,H,I]. The first I outputs are the gate's.
  kOutputsFirst,
  // The transposes of those.
  kInputsFirst,
  // One or the other, by the release that saved it.
  kEither,
  // As kInputsFirst, but the gate's outputs are the even ones.
  kInterleaved,
};

struct ModuleInfo {
  Kind kind = Kind::kLinear;
  Role role = Role::kOther;
  // No table has it.
  bool guessed = false;
  // transformers splits or joins it on load.
  bool reshaped = false;
  // Engines take it in FP8, and in nothing narrower.
  bool float8_at_least = false;
  // Of a stack: "gate_up_proj", "down_proj", or empty if that is not known.
  std::string_view holds;
};

class Architecture {
 public:
  explicit Architecture(const Model& model);

  const std::string& model_type() const { return model_type_; }
  // Empty if the config names none.
  const std::string& class_name() const { return class_name_; }
  // The types whose rows apply, the whole model's and then its text model's, as the tables know
  // them.
  const std::vector<std::string>& table_types() const { return table_types_; }
  // Whether the table has the whole model's type.
  bool known() const { return known_; }

  // `module` is a tensor's name less any ".weight".
  ModuleInfo Describe(std::string_view module, const Shape& shape) const;

  // The module's pattern, less the leading parts that differ from one class of a model to another.
  std::string KeyOf(std::string_view module) const;
  // The names that transformers gives it, where they differ in more than those leading parts.
  std::vector<std::string> LoadedNames(std::string_view module) const;
  // The heads of the model's classes, whether or not a checkpoint stores them.
  std::vector<std::string> Heads() const;
  // Modules that the model has though a checkpoint may not store them, since they can share
  // another's weight. Each comes with and without the usual leading parts.
  std::vector<std::string> TiedModules() const;
  // The name of the tower that holds it. Empty if there is none, or it has no name of its own.
  std::string_view TowerOf(std::string_view module) const;

  Tie tie() const;
  Stacking stacking() const { return stacking_; }
  // Whether transformers takes unquantized experts only as stacks.
  bool loads_only_stacks() const { return stacking_ != Stacking::kUnknown && !loads_apart_; }
  // Whether stacks are split and quantized though no engine was named.
  bool splits_by_default() const { return loads_apart_ || Addition("split_by_default") == true; }
  // Whether transformers takes every layer's experts apart from compressed-tensors.
  bool splits_from_compressed_tensors() const {
    return Addition("splits_from_compressed_tensors") == true;
  }
  // Whether transformers restores quantized experts as it loads them, to gather them into stacks.
  bool stacks_quantized_experts() const {
    return stacking_ != Stacking::kUnknown && loads_apart_ && !splits_from_compressed_tensors();
  }
  // The tensor that stores the stack `holds` of the experts module `experts`.
  std::string StackName(std::string_view experts, std::string_view holds) const;

 private:
  void AddRows(const Json& entry);
  const Json& Addition(std::string_view key) const;
  ModuleInfo LookUp(std::string_view module, const Shape& shape) const;
  const Json* RowOf(std::string_view module) const;
  bool IsDraft(std::string_view module) const;

  const Model& model_;
  std::string model_type_, class_name_;
  std::vector<std::string> table_types_;
  bool known_ = false, loads_apart_ = false;
  Stacking stacking_ = Stacking::kUnknown;
  std::set<std::string, std::less<>> wrappers_ = {"model", "language_model"};
  // By key, stored or loaded.
  std::map<std::string, const Json*, std::less<>> rows_;
  // Modules that hold routed experts, and the numbered layers that only draft tokens.
  std::set<std::string, std::less<>> experts_, drafts_;
  // Whether the text model has a prefix of its own, which sets all else apart.
  bool nested_ = false;
};

}  // namespace quantd
