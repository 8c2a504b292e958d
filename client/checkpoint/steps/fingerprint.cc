#include "client/checkpoint/steps/fingerprint.h"

#include <algorithm>
#include <type_traits>

#include "absl/strings/str_cat.h"
#include "base/hash.h"
#include "base/version.h"
#include "kernels/names.h"

namespace quantd {
namespace {

// Hugging Face's cache names a file by its SHA-256, so each host's own download is the same source.
// Some stores give every file one time, so others go by samples of their bytes too.
std::string Identity(const Shard& shard) {
  if (shard.file.remote() != nullptr) return shard.file.remote()->Identity();
  const std::filesystem::path& path = shard.file.path();
  const std::string name = path.filename();
  if (name.size() == 64 && path.parent_path().filename() == "blobs") return name;
  constexpr int64_t kSampleBytes = 256;
  return absl::StrCat(name, SampledDigest(shard.file, kSampleBytes).value_or(""), "@",
                      shard.modified_ns);
}

// Writes actions out whole. Each struct is taken apart by a structured binding, so a new field
// fails to compile until it is added here.
class Describer {
 public:
  explicit Describer(const Plan& plan) {
    for (const Shard* shard : plan.Shards()) identities_[shard] = Identity(*shard);
  }

  template <class T>
  std::string Of(const T& value) {
    text_.clear();
    Add(value);
    return text_;
  }

 private:
  template <class... Fields>
  void All(const Fields&... fields) {
    text_ += '(';
    (Add(fields), ...);
    text_ += ')';
  }

  template <class T>
    requires std::is_integral_v<T> || std::is_enum_v<T>
  void Add(T value) {
    absl::StrAppend(&text_, static_cast<int64_t>(value), ",");
  }
  void Add(float value) { Add(BitsOf(value)); }
  void Add(const std::string& text) { absl::StrAppend(&text_, text.size(), ":", text); }
  void Add(Format format) { Add(std::string(NameOf(format))); }
  template <class T>
  void Add(const std::optional<T>& value) {
    value ? All(*value) : All();
  }
  template <class... Types>
  void Add(const std::variant<Types...>& value) {
    std::visit([&](const auto& held) { All(value.index(), held); }, value);
  }
  void Add(const PerPart<TensorEntry>& parts) {
    for (const TensorEntry& part : parts) Add(part);
  }

  template <class T>
  void Add(const std::vector<T>& items) {
    Add(items.size());
    for (const T& item : items) Add(item);
  }

  void Add(const TensorEntry& entry) {
    const auto& [name, dtype, shape, offset, bytes] = entry;
    All(name, dtype, ShapeText(shape), offset, bytes);
  }
  void Add(const SourceTensor& tensor) {
    tensor ? All(identities_.at(tensor.shard), *tensor.entry) : All();
  }
  void Add(const Cast& cast) {
    const auto& [kernel, window, options] = cast;
    const auto& [op, format, dtype, orientation, traffic_variant, fused, calibrated, hadamard] =
        kernel;
    const auto& [total_rows, total_columns, row, column, rows, columns] = window;
    const auto& [layout, amax, global_scale, divides, amax_cap, rounding, normal, seed,
                 fused_options, wide, in_memory, experts, transposed_amax, amax_in_memory,
                 seed_in_memory, row_weights] = options;
    const auto& [limit, alpha, beta, epsilon, plus_one, f32_weight] = fused_options;
    All(hadamard, transposed_amax, amax_in_memory, seed_in_memory, f32_weight, row_weights);
    All(fused, layout, limit, alpha, beta, epsilon, plus_one, wide, in_memory, experts, calibrated);
    All(op, format, dtype, orientation, traffic_variant, total_rows, total_columns, row, column,
        rows, columns, amax, global_scale, divides, amax_cap, rounding, normal, seed);
  }
  void Add(const Strides& strides) {
    const auto& [pitch, transposed_rows] = strides;
    All(pitch, transposed_rows);
  }
  void Add(const WideInput& input) {
    const auto& [tensor, strides] = input;
    All(tensor, strides);
  }
  void Add(const WideOutput& output) {
    const auto& [tensor, strides, offset] = output;
    All(tensor, strides, offset);
  }
  // The global scale's value is in the cast, and an input's scale in a step's constants.
  void Add(const QuantizedInput& input) {
    const auto& [cast, data, scale, global_scale, input_scale] = input;
    All(cast, data, scale);
  }
  void Add(const Quantize& action) {
    const auto& [from, cast, to, global_scale, divides, fused_set, statistics] = action;
    All(from, cast, to, global_scale, divides, fused_set, statistics);
  }
  void Add(const StatisticsInput& input) {
    const auto& [mean_squares, low_rank, digest, mean, row_weights] = input;
    All(digest);
  }
  void Add(const Pass& action) {
    const auto& [from, format, data, scale, global_scale, divides, set_scales] = action;
    All(from, format, data, scale, global_scale, divides, set_scales);
  }
  void Add(const Constant& constant) {
    const auto& [tensor, bytes] = constant;
    All(tensor, bytes);
  }
  template <class Action>
    requires std::is_same_v<Action, Copy> || std::is_same_v<Action, Dequantize> ||
             std::is_same_v<Action, Compare>
  void Add(const Action& action) {
    const auto& [from, to] = action;
    All(from, to);
  }

  std::map<const Shard*, std::string> identities_;
  std::string text_;
};

}  // namespace

Fingerprints::Fingerprints(const Plan& plan) {
  Describer describer(plan);
  std::map<std::string_view, std::string> sets;
  for (const Step& step : plan.steps) {
    if (!step.fused_set().empty() && step.cast()->NeedsAmaxPass())
      sets[step.fused_set()] += Digest(describer.Of(step.As<Quantize>()->from));
  }
  std::string all = DumpConfig(plan.config);
  for (const auto& [name, config] : plan.other_configs) all += name + DumpConfig(config);
  for (const std::span<const Step> file : plan.Files()) {
    std::string text = absl::StrCat(kVersion, Dump(Json(plan.metadata)));
    for (const Step& step : file)
      absl::StrAppend(&text, describer.Of(step.action), describer.Of(step.constants),
                      sets[step.fused_set()]);
    all += files.emplace_back(Digest(text));
  }
  whole = Digest(all);
}

}  // namespace quantd
