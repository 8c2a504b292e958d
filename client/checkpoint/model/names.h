// Modules' names, and the patterns by which the tables know them.
#pragma once

#include <algorithm>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace quantd {

std::vector<std::string_view> PartsOf(std::string_view name);
bool IsNumber(std::string_view part);

inline bool IsAnyOf(std::string_view leaf, std::initializer_list<std::string_view> leaves) {
  return std::ranges::count(leaves, leaf) > 0;
}

// All but the last part: a tensor's module, or a module's parent. A lone part is its own.
inline std::string_view ModuleOf(std::string_view name) { return name.substr(0, name.rfind('.')); }
inline std::string_view LeafOf(std::string_view name) { return name.substr(name.rfind('.') + 1); }
// Empty if the name has one part.
std::string_view WithoutFirstPart(std::string_view name);

// Whether `name` is `ending`, or ends with a dot and `ending`.
bool EndsWithParts(std::string_view name, std::string_view ending);
// Whether one of its parts is a number, as in every layer of a stack.
bool IsNumbered(std::string_view name);

// With # for each number.
std::string PatternOf(std::string_view name);
// Gives each # of `pattern` the next number of `like`.
std::string Numbered(std::string_view pattern, std::string_view like);

// The module that holds all the routed experts of this one's layer. Empty if it is no expert.
std::string_view ExpertsOf(std::string_view module);

// Whether an MLP's matrix of this name is its last, whose inputs are its inner values.
bool IsDownProjection(std::string_view leaf);

// Siblings that engines commonly run as one matrix, and the names that they give it.
struct Fusion {
  std::vector<std::string_view> members, names;
};
// Null if modules of this name are in none.
const Fusion* FusionOf(std::string_view module);
// Sets that some architectures' engines make wider. Each holds where its last member is there.
std::span<const std::vector<std::string_view>> WiderFusions();
// As "parent.{q_proj,k_proj,v_proj}". Empty if it is in none.
std::string FusedSetOf(std::string_view module);

}  // namespace quantd
