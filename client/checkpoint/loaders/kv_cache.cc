#include "client/checkpoint/loaders/kv_cache.h"

#include <set>

#include "client/checkpoint/model/names.h"

namespace quantd {

std::vector<std::string> CachingModules(const Model& model, std::span<const Layer> layers) {
  std::set<std::string> modules;
  for (const Layer& layer : layers) {
    const std::string parent(ModuleOf(layer.module));
    // Linear attention has a decay, and a state in place of a cache.
    if (layer.info.kind == Kind::kLinear && layer.info.role == Role::kAttention &&
        IsAnyOf(LeafOf(layer.module),
                {"k_proj", "qkv_proj", "kv_b_proj", "query_key_value", "Wqkv", "wqkv"}) &&
        !model.Find(parent + ".A_log") && !model.Find(parent + ".dt_bias") &&
        !model.Find(parent + ".output_gate.weight") && LeafOf(parent) != "indexer")
      modules.insert(parent);
  }
  return {modules.begin(), modules.end()};
}

}  // namespace quantd
