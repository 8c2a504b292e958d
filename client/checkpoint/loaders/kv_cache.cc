#include "client/checkpoint/loaders/kv_cache.h"

#include <set>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "client/checkpoint/model/names.h"

namespace quantd {
namespace {

int64_t DonorOf(const Model& model, int64_t layer) {
  if (const Config& sources = model.Setting("kv_source_layers"); sources.is_array())
    return layer < std::ssize(sources) && Count(sources[layer]) >= 0 ? Count(sources[layer])
                                                                     : layer;
  // Gemma's last layers use the cache of the last other layer of their kind.
  const Config& kinds = model.Setting("layer_types");
  const int64_t first = std::ssize(kinds) - Count(model.Setting("num_kv_shared_layers"));
  if (!kinds.is_array() || layer < first || layer >= std::ssize(kinds)) return layer;
  for (int64_t donor = first - 1; donor >= 0; --donor) {
    if (kinds[donor] == kinds[layer]) return donor;
  }
  return layer;
}

}  // namespace

std::string CacheOwner(const Model& model, std::string_view module) {
  const std::string_view block = ModuleOf(module);
  uint32_t layer = 0;
  if (!absl::SimpleAtoi(LeafOf(block), &layer) || DonorOf(model, layer) == layer)
    return std::string(module);
  return absl::StrCat(ModuleOf(block), ".", DonorOf(model, layer), ".", LeafOf(module));
}

std::vector<std::string> CachingModules(const Model& model, std::span<const Layer> layers) {
  std::set<std::string> modules, others;
  for (const Layer& layer : layers) {
    if (layer.info.kind != Kind::kLinear || layer.info.role != Role::kAttention) continue;
    const std::string parent(ModuleOf(layer.module));
    // Linear attention has a decay, and a state in place of a cache.
    const bool caches = IsAnyOf(LeafOf(layer.module), {"k_proj", "qkv_proj", "kv_b_proj",
                                                       "query_key_value", "Wqkv", "wqkv"}) &&
                        !model.Find(parent + ".A_log") && !model.Find(parent + ".dt_bias") &&
                        !model.Find(parent + ".output_gate.weight") && LeafOf(parent) != "indexer";
    // Zaya has its projections one level further down.
    (caches ? modules : others).emplace(LeafOf(parent) == "qkv_proj" ? ModuleOf(parent) : parent);
  }
  for (const std::string& module : others) {
    if (modules.contains(CacheOwner(model, module))) modules.insert(module);
  }
  return {modules.begin(), modules.end()};
}

}  // namespace quantd
