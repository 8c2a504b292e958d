// What one loader makes of a model's layers, by the record of its real code at work on a tiny model
// of that architecture. tests/loaders writes the records.
#pragma once

#include <array>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "client/checkpoint/loaders/layer.h"

namespace quantd {

enum class Loader : uint8_t { kVllm, kSglang, kTransformers };
inline constexpr std::array kLoaders = {Loader::kVllm, Loader::kSglang, Loader::kTransformers};

std::string_view NameOf(Loader loader);
// The release that was recorded.
std::string VersionOf(Loader loader);
// As --for takes them, each a name or a list with commas. The result has each once, in order.
absl::StatusOr<std::vector<Loader>> ParseLoaders(std::span<const std::string> names);

// What tensor parallelism shares out. Heads are rows, of which ranks may repeat the keys and
// values.
enum class Split : uint8_t { kNothing, kRows, kColumns, kHeads, kExperts };

// One of the loader's own layers.
struct Built {
  // The indexes of the layers that fill it, in the order of its rows. A tied head has none.
  std::vector<size_t> members;
  // What the loader looks up in the config. Absent if it builds the layer unquantized regardless.
  std::optional<std::string> name;
  // The names that it looks up for the parts of a fused layer.
  std::vector<std::string> parts;
  // Whether the members' stored names do not keep it.
  bool by_this_name_only = false;
  // A draft's head, which few dialects would quantize. Its name is listed as kept, and not judged.
  bool only_an_alias = false;
  Split split = Split::kNothing;
  // How many matrices it runs as one. One stored tensor may hold several.
  int64_t pieces = 1;

  // The rows and the columns that one rank holds. It must have members.
  std::pair<int64_t, int64_t> Share(std::span<const Layer> layers, int64_t ranks) const;
};

struct View {
  View(Loader loader, const Architecture& architecture, std::span<const Layer> layers);

  Loader loader;
  // Why the record does not hold for this model. Empty if it does.
  std::string untested;
  std::vector<Built> built;
  // The layers that the recorded models did not have.
  std::vector<size_t> unseen;
  // The list of what was seen to go wrong with this architecture. It may be null.
  const Json* faults;
  // The same, for what goes wrong after loading, on the generations that each names.
  const Json* kernel_faults;
  // For "embedding" and "head", what it did with that one quantized. It may be null.
  const Json* ends;
  // Whether it was seen to take layers of several formats in one checkpoint.
  bool mixes;
  // Whether W4A4, integers, the recipes and KV scales were tried in it.
  bool recipes;
  // Whether it finds a layer in a compressed-tensors config only by its name, and not as "Linear".
  bool needs_names;
};

// The layers, each with the sizes that the loader's kernel sees: one rank's share of its fused set.
std::vector<Layer> AsRun(const View& view, std::span<const Layer> layers, int64_t ranks);

// In the order of kLoaders.
std::vector<View> ViewsOf(const Architecture& architecture, std::span<const Layer> layers);

}  // namespace quantd
