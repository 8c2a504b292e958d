#include "client/checkpoint/quantize/shortfall.h"

#include <algorithm>
#include <array>
#include <map>

#include "absl/strings/str_format.h"
#include "client/checkpoint/choose/decision.h"
#include "client/checkpoint/steps/unquantized.h"
#include "proto/job_spec.h"
#include "re2/re2.h"

namespace quantd {
namespace {

// The shares that count as little, and as enough for a command to be worth giving.
constexpr double kLittle = 0.5, kEnough = 0.75;
// Those that leave a linear layer unquantized though the user did not ask for that.
constexpr std::array kUnasked = {
    Reason::kColumns16,    Reason::kColumns32,       Reason::kColumns64,
    Reason::kColumns128,   Reason::kStackForEngines, Reason::kOwnDialectOnly,
    Reason::kUnknownStack, Reason::kForLoader,       Reason::kConv1d};

struct Tally {
  explicit Tally(const Choices& choices) {
    int64_t quantized = 0, all = 0;
    for (const TensorChoice& choice : choices.tensors()) {
      const int64_t bytes = choice.wide->OutputBytes();
      const auto* left = std::get_if<ToLeave>(&choice.outcome);
      if (left != nullptr && std::ranges::count(kUnasked, left->reason) == 0) continue;
      (left != nullptr ? missed[left->reason] : quantized) += bytes;
      all += bytes;
    }
    share = static_cast<double>(quantized) / static_cast<double>(all);
  }

  std::map<Reason, int64_t> missed;
  double share;
};

// The job in other formats, the nearest first.
std::vector<v1::QuantizeSpec> Formats(const Target& target) {
  std::vector<v1::QuantizeSpec> specs(2, target.spec);
  const auto narrow_groups = [](std::string& text) {
    RE2::Replace(&text, R"((^|=)(int\d)(?:-64)?(:|$))", R"(\1\2-32\3)");
  };
  if (specs[1].has_format()) narrow_groups(*specs[1].mutable_format());
  for (std::string& setting : *specs[1].mutable_settings()) narrow_groups(setting);
  if (target.Leading()->element_bits == 4) specs.push_back(target.SpecIn("nvfp4"));
  specs.push_back(target.SpecIn("fp8-row"));
  specs.emplace_back(target.SpecIn("mxfp4")).set_dialect(kGptOss.name);
  return specs;
}

std::string BetterCommand(const Model& model, const Architecture& architecture,
                          const Target& target) {
  std::vector<Audience> audiences = {target.audience};
  if (!target.audience.engines_only()) {
    for (std::vector<Loader> engines : std::vector<std::vector<Loader>>{
             {Loader::kVllm, Loader::kSglang}, {Loader::kVllm}, {Loader::kSglang}})
      audiences.push_back(target.audience.With(std::move(engines)));
  }
  const std::vector<Step> wide = PlanWide(model, DType::kBf16).value().steps;
  const std::set<std::string> none_too_lossy;
  std::set<std::string> tried = {CommandOf(target.For(target.audience).spec)};
  for (v1::QuantizeSpec& spec : Formats(target)) {
    for (const Audience& audience : audiences) {
      audience.WriteTo(spec);
      absl::StatusOr<Target> other = Target::Parse(spec);
      if (other.ok() && target.source_has_kv_scales) other = other->CarryingKvScales();
      if (!other.ok() || !tried.insert(CommandOf(spec)).second) continue;
      const auto decision = Decision::Make(model, architecture, *other, none_too_lossy, wide);
      if (decision.ok() && Tally((*decision)->choices()).share >= kEnough) return CommandOf(spec);
    }
  }
  return "";
}

}  // namespace

std::string DescribeShortfall(const Model& model, const Architecture& architecture,
                              const Target& target, const Choices& choices) {
  const Tally tally(choices);
  if (tally.share > kLittle) return "";
  const auto most =
      std::ranges::max_element(tally.missed, {}, [](const auto& one) { return one.second; });
  const std::string command = BetterCommand(model, architecture, target.Again());
  return absl::StrFormat("Only %.0f%% of the linear layers' bytes are quantized (%s)%s%s",
                         100 * tally.share, TextOf(most->first),
                         command.empty() ? "" : ". This does the job: ", command);
}

}  // namespace quantd
