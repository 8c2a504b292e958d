// Small models that never touch a disk.
#pragma once

#include <map>
#include <string>

#include "base/testing.h"
#include "client/checkpoint/model/model.h"
#include "client/checkpoint/storage/store.h"
#include "proto/testing.h"

namespace quantd {

class TestModel {
 public:
  explicit TestModel(Config config) : config_(std::move(config)) {}

  // With its embedding, its head and its norms. Its MLPs are `inner` wide.
  static TestModel Llama(int layers = 1, int64_t inner = 256);
  // One layer of Qwen3's, whose experts are stored apart.
  static TestModel Moe(int experts);

  // BF16 values, all `value`. The default differs from tensor to tensor.
  TestModel& Add(const std::string& name, const Shape& shape, std::optional<float> value = {});
  // Every byte is `byte`.
  TestModel& AddBytes(const std::string& name, const std::string& dtype, const Shape& shape,
                      char byte);
  TestModel& AddFile(const std::string& name, const std::string& content);
  Config& config() { return config_; }

  // Under the key `folder`.
  void SaveTo(const Store& store, const std::string& folder) const;
  absl::StatusOr<Model> Open() const;

 private:
  Config config_;
  std::map<std::string, std::pair<TensorEntry, std::string>> tensors_;
  std::map<std::string, std::string> files_;
};

}  // namespace quantd
