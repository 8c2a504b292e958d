// Gathers a model's tensors into the layers that loaders see.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "client/checkpoint/loaders/view.h"

namespace quantd {

ModuleInfo InfoOf(const Architecture& architecture, const TensorEntry& tensor);

class LayerList {
 public:
  explicit LayerList(const Architecture& architecture) : architecture_(architecture) {}

  // `tensor` is as it would be unquantized, and `scheme` is absent if it is. Returns its layer's
  // index, if it has one.
  std::optional<size_t> Add(const TensorEntry& tensor, const ModuleInfo& info,
                            std::optional<Scheme> scheme);
  Layer& operator[](size_t index) { return layers_[index]; }
  std::vector<Layer> Finish() &&;

 private:
  const Architecture& architecture_;
  std::vector<Layer> layers_;
  std::map<std::string, size_t> holders_;
};

// For each layer, the name of the set of those that an engine runs as one matrix with it, or an
// empty one. The sets are those that engines commonly have, and those of `views`.
std::vector<std::string> FusedSets(std::span<const Layer> layers, std::span<const View> views);

}  // namespace quantd
