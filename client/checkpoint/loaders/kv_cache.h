// Which of a model's modules have a KV cache.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "client/checkpoint/loaders/layer.h"
#include "client/checkpoint/model/model.h"

namespace quantd {

// The attention module whose keys and values this one reads, which is itself unless it shares them.
std::string CacheOwner(const Model& model, std::string_view module);

// The attention modules that keep keys and values, or read another's.
std::vector<std::string> CachingModules(const Model& model, std::span<const Layer> layers);

}  // namespace quantd
