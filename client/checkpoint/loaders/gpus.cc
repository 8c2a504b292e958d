#include "client/checkpoint/loaders/gpus.h"

#include <algorithm>
#include <optional>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/status_macros.h"

namespace quantd {
namespace {

struct Family {
  std::string_view name;
  std::vector<std::string_view> cards;
};

// In the order of Generation.
const std::vector<Family>& Families() {
  static const std::vector<Family> families = {
      {"Ampere", {"A100"}},
      {"Ada", {"L40S", "L4", "RTX 4090"}},
      {"Hopper", {"H100", "H200", "GH200"}},
      {"Blackwell", {"B200", "B300", "GB200", "GB300"}},
      {"RTX Blackwell", {"RTX 5090", "RTX PRO 6000"}},
      {"AMD", {"MI300X"}},
  };
  return families;
}

// "NVIDIA H100-SXM" as "h100 sxm ".
std::string Plain(std::string_view name) {
  std::vector<std::string> words =
      absl::StrSplit(absl::AsciiStrToLower(name), absl::ByAnyChar(" -_"), absl::SkipEmpty());
  for (const char* maker : {"nvidia", "geforce", "amd", "instinct"}) std::erase(words, maker);
  return absl::StrJoin(words, " ") + " ";
}

// A card's name may go on with its form and memory, as nvidia-smi gives it.
std::optional<Generation> GenerationOf(std::string_view name) {
  const auto names_it = [&](std::string_view card) { return Plain(name).starts_with(Plain(card)); };
  for (size_t i = 0; i < Families().size(); ++i) {
    const Family& family = Families()[i];
    if (absl::EqualsIgnoreCase(absl::StripAsciiWhitespace(name), family.name) ||
        std::ranges::any_of(family.cards, names_it))
      return static_cast<Generation>(i);
  }
  return std::nullopt;
}

}  // namespace

std::string_view NameOf(Generation gpu) { return Families()[static_cast<size_t>(gpu)].name; }

std::string NamesOf(std::span<const Generation> gpus) {
  std::string text;
  for (size_t i = 0; i < gpus.size(); ++i)
    absl::StrAppend(&text, i == 0 ? "" : i + 1 < gpus.size() ? ", " : " and ", NameOf(gpus[i]));
  return text;
}

std::string_view CardOf(Generation gpu) { return Families()[static_cast<size_t>(gpu)].cards[0]; }

std::string CardList() {
  return absl::StrJoin(Families(), ", ", [](std::string* out, const Family& family) {
    out->append(absl::StrJoin(family.cards, ", "));
  });
}

absl::StatusOr<std::vector<Generation>> ParseGpus(std::span<const std::string> names) {
  std::set<Generation> gpus;
  for (const std::string& list : names) {
    for (const std::string_view name : absl::StrSplit(list, ',')) {
      const std::optional<Generation> gpu = GenerationOf(name);
      if (!gpu) {
        return Invalid("unknown GPU \"", name, "\"; --gpu takes ", CardList(),
                       ", or a generation, as Hopper");
      }
      gpus.insert(*gpu);
    }
  }
  return std::vector(gpus.begin(), gpus.end());
}

}  // namespace quantd
