#include "client/checkpoint/choose/layers.h"

#include <algorithm>
#include <numeric>

#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "client/checkpoint/model/names.h"
#include "client/checkpoint/steps/experts.h"
#include "client/checkpoint/steps/modules.h"

namespace quantd {
namespace {

// One expert's inner size and that of its input, from any of its matrices or stacks.
std::pair<int64_t, int64_t> ExpertSizes(std::string_view module, const Shape& shape,
                                        const ModuleInfo& info, Stacking stacking) {
  int64_t outputs = shape[shape.size() - 2], inputs = shape.back();
  if (shape.size() == 3 && stacking != Stacking::kOutputsFirst) std::swap(outputs, inputs);
  const std::string_view leaf = info.holds.empty() ? LeafOf(module) : info.holds;
  if (IsDownProjection(leaf)) return {inputs, outputs};
  return {leaf == "gate_up_proj" ? outputs / 2 : outputs, inputs};
}

class Partition {
 public:
  explicit Partition(size_t size) : parents_(size) {
    std::iota(parents_.begin(), parents_.end(), 0);
  }

  size_t Root(size_t item) {
    while (parents_[item] != item) item = parents_[item] = parents_[parents_[item]];
    return item;
  }
  void Join(size_t one, size_t other) { parents_[Root(one)] = Root(other); }

 private:
  std::vector<size_t> parents_;
};

void JoinSiblings(std::span<const Layer> layers, Partition& partition) {
  std::map<std::string_view, size_t> by_module;
  std::map<std::string, size_t> by_set;
  for (size_t i = 0; i < layers.size(); ++i) by_module[layers[i].module] = i;
  for (size_t i = 0; i < layers.size(); ++i) {
    const std::string& module = layers[i].module;
    if (const std::string set = FusedSetOf(module); !set.empty())
      partition.Join(i, by_set.try_emplace(set, i).first->second);
    for (const std::vector<std::string_view>& members : WiderFusions()) {
      if (LeafOf(module) != members.back()) continue;
      for (const std::string_view member : members) {
        const auto sibling = by_module.find(absl::StrCat(ModuleOf(module), ".", member));
        if (sibling != by_module.end()) partition.Join(i, sibling->second);
      }
    }
  }
}

std::string NameOfSet(std::span<const Layer> layers, std::span<const size_t> members) {
  const std::string& first = layers[members[0]].module;
  std::string common = FusedSetOf(first);
  if (std::ranges::all_of(
          members, [&](size_t member) { return FusedSetOf(layers[member].module) == common; }) &&
      (!common.empty() || members.size() == 1))
    return common;
  return absl::StrCat(ModuleOf(first), ".{",
                      absl::StrJoin(members, ",",
                                    [&](std::string* out, size_t member) {
                                      out->append(LeafOf(layers[member].module));
                                    }),
                      "}");
}

}  // namespace

ModuleInfo InfoOf(const Architecture& architecture, const TensorEntry& tensor) {
  if (tensor.shape.size() < 2) return {Kind::kOther};
  return architecture.Describe(absl::StripSuffix(tensor.name, ".weight"), tensor.shape);
}

std::optional<size_t> LayerList::Add(const TensorEntry& tensor, const ModuleInfo& info,
                                     std::optional<Scheme> scheme) {
  const std::string module(absl::StripSuffix(tensor.name, ".weight"));
  const std::string holder = HolderOf(tensor, info);
  if (holder.empty()) {
    if (!IsMatrixWeight(tensor)) return std::nullopt;
    layers_.push_back({module, architecture_.KeyOf(module), info, false, tensor.shape[0],
                       tensor.shape[1], tensor.bytes, scheme});
    return layers_.size() - 1;
  }
  const auto [place, is_new] = holders_.try_emplace(holder, layers_.size());
  if (is_new) {
    const auto [inner, input] = ExpertSizes(module, tensor.shape, info, architecture_.stacking());
    layers_.push_back({holder, architecture_.KeyOf(holder), info, true, inner, input});
  }
  Layer& layer = layers_[place->second];
  layer.bytes += tensor.bytes;
  if (!layer.scheme) layer.scheme = scheme;
  if (tensor.shape.size() == 3) layer.stacks.push_back(module);
  if (!scheme || scheme != layer.scheme) layer.odd_parts.push_back(module);
  return place->second;
}

std::vector<Layer> LayerList::Finish() && {
  for (Layer& layer : layers_) {
    if (!layer.scheme) layer.odd_parts = {};
  }
  return std::move(layers_);
}

std::vector<std::string> FusedSets(std::span<const Layer> layers, std::span<const View> views) {
  Partition partition(layers.size());
  JoinSiblings(layers, partition);
  for (const View& view : views) {
    for (const Built& built : view.built) {
      if (!built.name) continue;
      for (const size_t member : built.members) partition.Join(member, built.members[0]);
    }
  }
  std::map<size_t, std::vector<size_t>> sets;
  for (size_t i = 0; i < layers.size(); ++i) sets[partition.Root(i)].push_back(i);
  std::vector<std::string> names(layers.size());
  for (const auto& [root, members] : sets) {
    const std::string name = NameOfSet(layers, members);
    for (const size_t member : members) names[member] = name;
  }
  return names;
}

}  // namespace quantd
