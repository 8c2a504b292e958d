#include "client/checkpoint/output/receipt.h"

#include <cmath>

#include "absl/strings/str_cat.h"
#include "client/checkpoint/model/safetensors.h"

namespace quantd {
namespace {

constexpr int kVersion = 2;

}  // namespace

std::string Stamp(const std::filesystem::path& path) {
  struct stat status{};
  return stat(path.c_str(), &status) == 0 ? absl::StrCat(status.st_size, "@", ModifiedNs(status))
                                          : "";
}

Json ResultsAsJson(const std::vector<StepResult>& results) {
  Json steps = Json::array();
  for (const auto& [error, nonfinite, overflows] : results) {
    steps.push_back({std::bit_cast<uint64_t>(error.signal), std::bit_cast<uint64_t>(error.noise),
                     BitsOf(error.worst), nonfinite, overflows});
  }
  return steps;
}

std::vector<StepResult> ResultsFromJson(const Json& steps) {
  std::vector<StepResult> results;
  for (const Json& step : steps) {
    const CastError error{std::bit_cast<double>(step.at(0).get<uint64_t>()),
                          std::bit_cast<double>(step.at(1).get<uint64_t>()), FloatFrom(step.at(2))};
    // Version 1 lacks the last.
    results.push_back(
        {error, step.at(3), step.size() > 4 ? step[4].get<bool>() : !std::isfinite(error.noise)});
  }
  return results;
}

std::optional<Receipt> Receipt::Read(const std::filesystem::path& path,
                                     const std::filesystem::path& file) try {
  const Json json = Json::parse(ReadFile(path, kMaxHeaderBytes).value_or(""));
  const bool first_version = json.at("version") == 1;
  if ((!first_version && json.at("version") != kVersion) || json.at("file") != Stamp(file))
    return std::nullopt;
  return Receipt{file, first_version ? "" : json.at("fingerprint").get<std::string>(),
                 ResultsFromJson(json.at("steps"))};
} catch (const Json::exception&) {
  return std::nullopt;
}

absl::Status Receipt::Write(const std::filesystem::path& path) const {
  const Json json = {{"version", kVersion},
                     {"fingerprint", fingerprint},
                     {"file", Stamp(file)},
                     {"steps", ResultsAsJson(results)}};
  return ReplaceFile(path, json.dump());
}

}  // namespace quantd
