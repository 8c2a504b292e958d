#include "client/checkpoint/output/parts.h"

#include <algorithm>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "base/status_macros.h"

namespace quantd {

absl::StatusOr<JobPart> JobPart::Parse(std::string_view text) {
  const std::pair<std::string_view, std::string_view> sides =
      absl::StrSplit(text, absl::MaxSplits('/', 1));
  JobPart part;
  if (!absl::SimpleAtoi(sides.first, &part.index) || !absl::SimpleAtoi(sides.second, &part.count) ||
      part.index < 0 || part.index >= part.count)
    return Invalid("--shard takes I/N, with I from 0 to N-1, not \"", text, "\"");
  return part;
}

std::vector<size_t> JobPart::FilesOf(const std::vector<std::span<const Step>>& files) const {
  std::vector<std::pair<int64_t, size_t>> sizes;
  for (size_t i = 0; i < files.size(); ++i) {
    int64_t bytes = 1;
    for (const Step& step : files[i]) bytes += step.OutputBytes();
    sizes.emplace_back(-bytes, i);
  }
  std::ranges::sort(sizes);
  std::vector<int64_t> loads(std::min<size_t>(count, files.size()));
  std::vector<size_t> own;
  for (const auto& [negated, file] : sizes) {
    const auto least = std::ranges::min_element(loads);
    *least -= negated;
    if (least - loads.begin() == index) own.push_back(file);
  }
  return own;
}

}  // namespace quantd
