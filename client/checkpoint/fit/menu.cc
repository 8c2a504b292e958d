#include "client/checkpoint/fit/menu.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_join.h"
#include "base/status_macros.h"

namespace quantd {
namespace {

absl::StatusOr<std::vector<int64_t>> BytesOfLayers(const Drafts& drafts, const Draft& draft,
                                                   int64_t* all = nullptr) {
  QD_ASSIGN_OR_RETURN(const auto steps, drafts.StepsOf(draft));
  std::vector<int64_t> bytes(draft.layers.size());
  for (const auto& [step, layer] : steps) {
    if (layer) bytes[*layer] += LeastBytesOf(step);
    if (all != nullptr) *all += LeastBytesOf(step);
  }
  return bytes;
}

// For a byte of a layer. Each further bit leaves a quarter, and smaller groups a little less.
double GuessedError(Format format) {
  return std::pow(4, -format->element_bits) * std::log2(format->region_columns) * 1e-9;
}

}  // namespace

int64_t LeastBytesOf(const Step& step) {
  constexpr std::string_view kAround = R"("":{"dtype":"","shape":[],"data_offsets":[0,]},)";
  int64_t bytes = step.OutputBytes();
  for (const TensorEntry& tensor : step.Written()) {
    bytes += std::ssize(absl::StrCat(kAround, tensor.name, tensor.dtype,
                                     absl::StrJoin(tensor.shape, ","), tensor.bytes));
  }
  return bytes;
}

absl::StatusOr<Menu> Menu::Of(const Drafts& drafts, const ErrorTable& table) {
  Menu self(drafts);
  const Draft bare = drafts.With({});
  const auto measured = [&](const Layer& layer) { return table.layers.contains(layer.module); };
  if (!table.empty() && std::ranges::none_of(bare.layers, measured))
    return Invalid("the table of errors names none of this model's layers");
  QD_ASSIGN_OR_RETURN(std::vector<int64_t> kept, BytesOfLayers(drafts, bare, &self.base_.bytes));
  for (const Survey::Weight& weight : drafts.survey().weights()) {
    if (weight.tied && weight.layer && !bare.QuantizesAnEnd())
      kept[*weight.layer] = self.untying_bytes_ = LeastBytesOf(weight.wide);
  }
  self.more_bytes_.resize(bare.layers.size());
  for (const Scheme& scheme : Candidates()) {
    const Draft& draft = self.throughout_.emplace_back(drafts.Throughout(scheme));
    QD_ASSIGN_OR_RETURN(const std::vector<int64_t> bytes, BytesOfLayers(drafts, draft));
    for (size_t layer = 0; layer < bytes.size(); ++layer) {
      std::optional<int64_t>& more = self.more_bytes_[layer].emplace_back();
      if (draft.layers[layer].scheme == scheme) more = bytes[layer] - kept[layer];
    }
  }
  self.errors_.resize(bare.layers.size());
  self.Forecast(table);
  for (size_t layer = 0; layer < bare.layers.size(); ++layer) {
    if (const auto& scheme = bare.layers[layer].scheme)
      self.base_.error += self.ErrorOf(layer, *scheme);
  }
  return self;
}

// A layer that the table lacks is taken to be as delicate as the middle one, byte for byte.
void Menu::Forecast(const ErrorTable& table) {
  const std::vector<Layer>& layers = drafts_.survey().layers();
  for (const Scheme& scheme : Candidates()) {
    std::vector<double> of_a_byte;
    std::vector<size_t> lacking;
    const std::string_view name = scheme.format->name;
    for (size_t i = 0; i < layers.size(); ++i) {
      const auto found = table.layers.find(layers[i].module);
      if (found == table.layers.end() || !found->second.contains(name)) {
        lacking.push_back(i);
        continue;
      }
      errors_[i][name] = found->second.find(name)->second;
      of_a_byte.push_back(errors_[i][name] /
                          static_cast<double>(std::max<int64_t>(layers[i].bytes, 1)));
    }
    std::ranges::sort(of_a_byte);
    const double usual =
        of_a_byte.empty() ? GuessedError(scheme.format) : of_a_byte[of_a_byte.size() / 2];
    for (const size_t i : lacking) errors_[i][name] = usual * static_cast<double>(layers[i].bytes);
  }
}

double Menu::ErrorOf(size_t layer, const Scheme& scheme) const {
  const auto found = errors_[layer].find(scheme.format->name);
  return found == errors_[layer].end() ? 0 : found->second;
}

std::vector<Menu::Option> Menu::OptionsOf(std::span<const size_t> layers, const Palette& palette,
                                          const Bans& bans) const {
  const Layer& first = drafts_.survey().layers()[layers[0]];
  std::vector<Option> options;
  for (size_t candidate = 0; candidate < Candidates().size(); ++candidate) {
    if (palette.only.value_or(candidate) != candidate ||
        (IsEnd(first.info.role) && !palette.ends) ||
        (palette.only_integers && !Candidates()[candidate].format->integer))
      continue;
    Option option;
    for (const size_t layer : layers) {
      const std::optional<int64_t>& bytes = more_bytes_[layer][candidate];
      if (!bytes || bans.contains({layer, candidate})) break;
      option.cost.bytes += *bytes;
      option.cost.error += ErrorOf(layer, Candidates()[candidate]);
      option.picks.emplace_back(layer, candidate);
    }
    if (option.picks.size() == layers.size()) options.push_back(std::move(option));
  }
  // Loaders mistake unquantized experts among quantized ones.
  if (options.empty() || IsEnd(first.info.role) || (palette.keeps && !first.routed))
    options.emplace_back();
  return options;
}

std::vector<Menu::Option> Menu::Untying(const std::vector<Option>& one,
                                        const std::vector<Option>& other) const {
  std::vector<Option> options;
  for (const Option& its : one) {
    for (const Option& others : other) {
      Option& both = options.emplace_back(its);
      both.picks.insert(both.picks.end(), others.picks.begin(), others.picks.end());
      both.cost.bytes += others.cost.bytes + (both.picks.empty() ? 0 : untying_bytes_);
      both.cost.error += others.cost.error;
    }
  }
  return options;
}

std::vector<std::vector<Menu::Option>> Menu::Lists(const Palette& palette, const Bans& bans,
                                                   bool experts_alike) const {
  const std::vector<Layer>& layers = drafts_.survey().layers();
  std::vector<std::vector<Option>> lists, ends;
  std::vector<size_t> experts;
  for (size_t layer = 0; layer < layers.size(); ++layer) {
    const std::vector<size_t>& set = drafts_.chooser().SetOf(layer).layers;
    const bool castable =
        std::ranges::any_of(more_bytes_[layer], &std::optional<int64_t>::has_value);
    if (layer != set[0] || !castable || !drafts_.IsFree(layer)) continue;
    if (experts_alike && layers[layer].routed) {
      experts.insert(experts.end(), set.begin(), set.end());
    } else {
      const bool tied = IsEnd(layers[layer].info.role) && untying_bytes_ > 0;
      (tied ? ends : lists).push_back(OptionsOf(set, palette, bans));
    }
  }
  if (!experts.empty()) lists.push_back(OptionsOf(experts, palette, bans));
  ends.resize(2, {Option()});
  lists.push_back(Untying(ends[0], ends[1]));
  return lists;
}

}  // namespace quantd
