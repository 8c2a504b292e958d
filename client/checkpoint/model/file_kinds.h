// What the name of a file or a folder beside a model's weights says about it.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace quantd {

inline constexpr std::string_view kSecondCopy = "a second copy of the weights";

// Why an output must not have it. Empty if its name, from the top of the model's folder, gives no
// reason. Models need files of too many kinds to list, so any other is taken to be the model's.
std::string_view ReasonToLeaveOut(const std::filesystem::path& name, bool is_folder);

// Whether loaders are known to read a file of this name, or it must travel with a model.
bool IsKnownModelFile(const std::filesystem::path& name);

// Whether it is of a kind in which models keep such things under names of their own.
bool IsCodeOrWeights(const std::filesystem::path& name);

// Whether a download should pass over it, if it is left out.
bool IsLargeKind(const std::filesystem::path& name, bool is_folder);
// Globs for `hf` that match all of those, and more.
std::vector<std::string> GlobsOfLargeKinds();

}  // namespace quantd
