#include "client/checkpoint/testing/test_model.h"

#include "client/checkpoint/storage/memory_store.h"
#include "client/checkpoint/storage/remote_object.h"

namespace quantd {
namespace {

constexpr int64_t kHidden = 128, kVocabulary = 64;

TestModel WithAttention(const std::string& model_type, int layers) {
  TestModel model(Config{{"model_type", model_type},
                         {"dtype", "bfloat16"},
                         {"hidden_size", kHidden},
                         {"vocab_size", kVocabulary},
                         {"head_dim", 64},
                         {"num_attention_heads", 2},
                         {"num_key_value_heads", 2},
                         {"num_hidden_layers", layers}});
  model.Add("model.embed_tokens.weight", {kVocabulary, kHidden});
  model.Add("lm_head.weight", {kVocabulary, kHidden});
  for (int layer = 0; layer < layers; ++layer) {
    const std::string block = absl::StrCat("model.layers.", layer, ".");
    for (const char* norm : {"input", "post_attention"})
      model.Add(absl::StrCat(block, norm, "_layernorm.weight"), {kHidden}, 0.5F);
    for (const char* leaf : {"q", "k", "v", "o"})
      model.Add(absl::StrCat(block, "self_attn.", leaf, "_proj.weight"), {kHidden, kHidden});
  }
  return model;
}

void AddMlp(const std::string& module, int64_t inner, TestModel& model) {
  model.Add(module + ".gate_proj.weight", {inner, kHidden});
  model.Add(module + ".up_proj.weight", {inner, kHidden});
  model.Add(module + ".down_proj.weight", {kHidden, inner});
}

}  // namespace

TestModel TestModel::Llama(int layers, int64_t inner) {
  TestModel model = WithAttention("llama", layers);
  for (int layer = 0; layer < layers; ++layer)
    AddMlp(absl::StrCat("model.layers.", layer, ".mlp"), inner, model);
  return model;
}

TestModel TestModel::Moe(int experts) {
  TestModel model = WithAttention("qwen3_moe", 1);
  model.config()["num_experts"] = experts;
  model.Add("model.layers.0.mlp.gate.weight", {experts, kHidden});
  for (int expert = 0; expert < experts; ++expert)
    AddMlp(absl::StrCat("model.layers.0.mlp.experts.", expert), kHidden, model);
  return model;
}

TestModel& TestModel::Add(const std::string& name, const Shape& shape, std::optional<float> value) {
  const uint32_t bits = BitsOf(value.value_or(1 + static_cast<float>(tensors_.size()) / 8));
  AddBytes(name, "BF16", shape, static_cast<char>(bits >> 24));
  std::string& bytes = tensors_[name].second;
  for (size_t i = 0; i < bytes.size(); i += 2) bytes[i] = static_cast<char>(bits >> 16);
  return *this;
}

TestModel& TestModel::AddBytes(const std::string& name, const std::string& dtype,
                               const Shape& shape, char byte) {
  const int64_t bytes = TensorBytes(dtype, shape).value();
  tensors_[name] = {{name, dtype, shape, 0, bytes}, std::string(bytes, byte)};
  return *this;
}

TestModel& TestModel::AddFile(const std::string& name, const std::string& content) {
  files_[name] = content;
  return *this;
}

void TestModel::SaveTo(const Store& store, const std::string& folder) const {
  Header header;
  for (const auto& [name, tensor] : tensors_) header.tensors.push_back(tensor.first);
  std::string weights = LayOut(header);
  for (const TensorEntry& tensor : header.tensors) weights += tensors_.at(tensor.name).second;
  std::map<std::string, std::string> files = files_;
  files.emplace(kLoneName, weights);
  files.emplace(kConfigName, DumpConfig(config_));
  for (const auto& [name, content] : files)
    EXPECT_OK(store.Put(absl::StrCat(folder, "/", name), content, Store::kAlways));
}

absl::StatusOr<Model> TestModel::Open() const {
  const auto store = std::make_shared<MemoryStore>();
  SaveTo(*store, "model");
  QD_ASSIGN_OR_RETURN(auto files, OpenPrefix(store, "model"));
  return Model::Open(std::move(files));
}

}  // namespace quantd
