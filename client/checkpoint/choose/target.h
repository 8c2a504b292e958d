// What a quantize's spec asks a checkpoint to hold, parsed.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "client/checkpoint/choose/audience.h"
#include "quantd/v1/job.pb.h"

namespace quantd {

// The scheme that is asked for some layers.
struct Setting {
  // A role, or a pattern as for --skip. Empty for the layers that no other setting matches.
  std::string selector;
  // Absent for `keep`, which leaves them as the source has them.
  std::optional<Scheme> scheme;
  // Some FP8: the source's if it has one, and otherwise that which suits the dialect.
  bool any_fp8 = false;
  // That which --size chooses.
  bool by_size = false;

  // As a flag gives it.
  std::string SchemeText() const;
};

// The most that the weight files may take, in one of two units. The other is zero.
struct SizeLimit {
  int64_t bytes = 0;
  // For each of the source's weights.
  double bits = 0;
};

// What --size has chosen.
struct Chosen {
  // By a layer's module. The others stay unquantized.
  std::map<std::string, Scheme> schemes;
  // Absent for a guess.
  std::optional<double> forecast_kl;
  // Whether that leaves out layers to which --set gives a scheme that is not measured.
  bool forecast_is_partial = false;

  // To follow the forecast in a sentence.
  std::string_view Caveat() const {
    return forecast_is_partial ? ", not counting the error of what --set names" : "";
  }
};

// As --format takes them.
std::string SchemeList();

struct Target {
  v1::QuantizeSpec spec;
  const Dialect* dialect = nullptr;
  Setting usual;
  // The recipe's, and then the user's. The last that matches a layer wins.
  std::vector<Setting> settings;
  size_t of_recipe = 0;
  Audience audience;
  // Whether the source has KV scales, which the output keeps unless the spec says otherwise.
  bool source_has_kv_scales = false;
  std::optional<SizeLimit> size;
  // With a size, for the layers that no setting matches. Null until something is chosen.
  std::shared_ptr<const Chosen> chosen;

  // A bare name of a format that has a search takes that.
  static absl::StatusOr<Target> Parse(const v1::QuantizeSpec& spec);
  // With `dialect` in place of the spec's.
  static absl::StatusOr<Target> Parse(v1::QuantizeSpec spec, const Dialect& dialect);

  // The same job for a source that has KV scales.
  absl::StatusOr<Target> CarryingKvScales() const;
  // Another job for the same source.
  absl::StatusOr<Target> With(const v1::QuantizeSpec& other, const Dialect& in) const;
  Target WithoutKvScales() const;
  // The same job for when this one has run, and its output is in the way.
  Target Again() const;
  // The same job for another audience.
  Target For(const Audience& other) const;
  // The same job in a single format and the usual dialect. What the user set to `keep` stays so.
  v1::QuantizeSpec SpecIn(std::string_view format) const;
  // That, in each format and dialect, the likeliest first.
  std::vector<Target> InEachFormat() const;

  // `index` is into `settings`, or those of the target that this was made from.
  const Setting& SettingAt(std::optional<size_t> index) const {
    return index ? settings[*index] : usual;
  }
  bool kv_cache() const {
    return spec.has_kv_cache() ? spec.kv_cache() == "fp8" : source_has_kv_scales;
  }
  // The format that it is most about.
  Format Leading() const;
};

// Refuses settings that give two schemes to modules that engines run as one.
absl::Status CheckOneScheme(std::string_view one, const Setting& its, std::string_view other,
                            const Setting& others);

}  // namespace quantd
