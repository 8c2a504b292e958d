#include "client/bench/catalog.h"

#include <algorithm>
#include <map>
#include <optional>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/printable.h"
#include "base/status_macros.h"
#include "client/slab.h"
#include "kernels/names.h"

namespace quantd::bench {
namespace {

using Shapes = std::vector<std::pair<int64_t, int64_t>>;

Shapes Cross(const std::vector<int64_t>& rows, const std::vector<int64_t>& columns) {
  Shapes shapes;
  for (const int64_t m : rows) {
    for (const int64_t k : columns) shapes.emplace_back(m, k);
  }
  return shapes;
}

std::map<std::string, Shapes> ShapeSets() {
  const std::vector<int64_t> hidden = {1024, 2048, 4096, 5120, 6144, 7168, 8192};
  std::map<std::string, Shapes> sets = {
      {"llm_eval",
       {{1, 5120},
        {1024, 5120},
        {2000, 5120},
        {4096, 5120},
        {16384, 5120},
        {1024, 7168},
        {4096, 4096}}},
      {"decode_1024", Cross({1}, hidden)},
      {"prefill_1024", Cross({2048, 4096, 8192, 16384}, hidden)},
      {"large", Cross({16384}, {16384, 5120})},
      {"mx4_sizes", Cross({1}, {12024, 24048, 1 << 19, 1 << 20, 1 << 25, (1 << 25) + 16, 1 << 26,
                                (1 << 26) + 16})},
  };
  for (int64_t side = 1024; side <= 65536; side *= 2) sets["squares"].emplace_back(side, side);
  for (const auto& [model, columns] :
       std::map<std::string, int64_t>{{"llama4", 5120}, {"deepseek", 7168}, {"llama3_70b", 8192}}) {
    sets[model + "_decode"] = Cross({1, 16, 32, 64, 128, 256}, {columns});
    sets[model + "_prefill"] = Cross({1024, 4096, 16384, 32768, 65536}, {columns});
  }
  return sets;
}

std::map<std::string, std::string> Aliases() {
  std::map<std::string, std::string> aliases = {
      {"Copy", "memcpy"},
      {"TritonFP8Rowwise", "fp8-row"},
      {"CudaFP8Rowwise", "fp8-row"},
      {"TritonFP8Blockwise", "fp8-block"},
      {"TritonFP8Groupwise", "fp8-group"},
      {"TritonFP8Tensorwise", "fp8-tensor"},
      {"CudaFP8Tensorwise", "fp8-tensor"},
      {"TritonNVFP4", "nvfp4+swizzled"},
      {"TritonNVFP4Stacked", "nvfp4+swizzled"},
      {"TritonMXFP4", "mxfp4:ceil+swizzled"},
      {"TritonMXFP4Stacked", "mxfp4:ceil+swizzled"},
      {"dim0_mxfp4_floor", "mxfp4:floor"},
      {"dim0_nvfp4", "nvfp4"},
      {"dim0_nvfp4_triton_swizzle", "nvfp4+swizzled"},
      {"fp32_to_mx4", "mx4+f32"},
      {"mx4_to_fp32", "mx4+f32+dequantize"},
  };
  for (const std::string rule : {"floor", "rceil"}) {
    for (const char* way : {"", "_triton"})
      aliases[absl::StrCat("dim0_mxfp8", way, "_", rule)] = "mxfp8:" + rule;
    for (const char* way : {"", "_triton", "_cuda"})
      aliases[absl::StrCat("dim1_mxfp8", way, "_", rule)] = "mxfp8:" + rule + "+transposed";
    aliases["dim0_mxfp8_cutedsl_2d_" + rule] = "mxfp8:" + rule + "+swizzled";
    aliases["dim1_mxfp8_cutedsl_2d_" + rule] = "mxfp8:" + rule + "+transposed+swizzled";
  }
  return aliases;
}

absl::Status ApplyOption(std::string_view option, v1::BenchmarkCase& message) {
  const auto named = [&](const auto& choices) {
    const auto found = std::ranges::find(choices, option, [](auto one) { return NameOf(one); });
    return found == choices.end() ? std::nullopt : std::optional(*found);
  };
  if (const absl::StatusOr<DType> dtype = ParseDType(option); dtype.ok())
    message.set_dtype(ToWire(*dtype));
  else if (option == "dequantize" && !message.format().empty())
    message.set_operation(v1::OPERATION_DEQUANTIZE);
  else if (const auto layout = named(kScaleLayouts))
    message.set_scale_layout(ToWire(*layout));
  else if (const auto op = named(kFusedOps); op && !message.format().empty())
    message.set_fused_op(static_cast<v1::FusedOp>(*op));
  else if (option == "transposed")
    message.set_orientation(v1::ORIENTATION_TRANSPOSED);
  else if (option == "both")
    message.set_orientation(v1::ORIENTATION_BOTH);
  else if (option == "stochastic")
    message.set_stochastic(true);
  else if (option == "hadamard" && !message.format().empty())
    message.set_hadamard(true);
  else if (option == "find-amax" || option == "given-amax")
    message.set_amax_given(option == "given-amax");
  else
    return Invalid("unknown option +", option);
  return absl::OkStatus();
}

absl::StatusOr<Case> ParseKernel(const std::string& name) {
  const auto aliases = Aliases();
  const auto alias = aliases.find(name);
  const std::vector<std::string> words =
      absl::StrSplit(alias == aliases.end() ? name : alias->second, '+');
  Case result{name};
  result.message.set_dtype(v1::DATA_TYPE_BF16);
  result.message.set_operation(v1::OPERATION_COPY);
  if (words[0] != "memcpy") {
    QD_ASSIGN_OR_RETURN(const Format format, ParseFormat(words[0]));
    result.message.set_operation(v1::OPERATION_QUANTIZE);
    result.message.set_format(NameOf(format));
    // Other tools' benchmarks all leave out the pass that finds NVFP4's global scale.
    result.message.set_amax_given(format->has_global_scale);
    if (alias == aliases.end()) result.name = NameOf(format) + name.substr(words[0].size());
  }
  for (size_t i = 1; i < words.size(); ++i)
    QD_RETURN_IF_ERROR(ApplyOption(words[i], result.message));
  return result;
}

absl::StatusOr<Shapes> SelectShapes(const Selection& selection) {
  if (selection.pair && selection.rows.size() != selection.columns.size())
    return Invalid("--pair-MK needs as many M as K");
  Shapes shapes = selection.pair ? Shapes() : Cross(selection.rows, selection.columns);
  for (size_t i = 0; selection.pair && i < selection.rows.size(); ++i)
    shapes.emplace_back(selection.rows[i], selection.columns[i]);
  const auto sets = ShapeSets();
  for (const std::string& name : selection.shape_sets) {
    if (!sets.contains(name))
      return InLines(Invalid("unknown shape set \"", name, "\"\n", Catalog()));
    std::ranges::copy(sets.at(name), std::back_inserter(shapes));
  }
  Shapes distinct;
  for (const auto& shape : shapes.empty() ? sets.at("llm_eval") : shapes) {
    if (shape.first < 1 || shape.second < 1) return Invalid("M and K must be positive");
    if (std::ranges::count(distinct, shape) == 0) distinct.push_back(shape);
  }
  return distinct;
}

}  // namespace

absl::StatusOr<std::vector<Case>> Select(const Selection& selection) {
  std::vector<std::string> names = selection.kernels;
  for (const char* option : {"", "+dequantize"}) {
    for (size_t i = 0; selection.kernels.empty() && i < kFormats.size(); ++i)
      names.push_back(absl::StrCat(kFormats[i].name, option));
  }
  std::vector<Case> kernels;
  for (const std::string& name : names) {
    const absl::StatusOr<Case> kernel = ParseKernel(name);
    if (!kernel.ok())
      return InLines(Invalid("kernel ", name, ": ", kernel.status().message(), "\n", Catalog()));
    kernels.push_back(*kernel);
  }
  QD_ASSIGN_OR_RETURN(const Shapes shapes, SelectShapes(selection));
  std::vector<Case> cases;
  for (const auto& [rows, columns] : shapes) {
    for (const Case& kernel : kernels) {
      v1::BenchmarkCase& message = cases.emplace_back(kernel).message;
      message.set_rows(rows);
      message.set_columns(columns);
      message.set_groups(selection.groups);
    }
  }
  return cases;
}

std::string Catalog() {
  std::string text = absl::StrCat(
      "A kernel is memcpy, or FORMAT[:RULE] followed by any options, as in mxfp8:floor+swizzled.\n "
      " Formats: ",
      FormatList(),
      "\n  Options: +dequantize +transposed +both +hadamard +stochastic +f16 +f32"
      "\n           +swizzled +column-major +packed-ue8m0\n          ",
      absl::StrJoin(kFusedOps, "",
                    [](std::string* out, FusedOp op) { absl::StrAppend(out, " +", NameOf(op)); }),
      "\n           +find-amax (nvfp4 is otherwise given its scale) +given-amax (for "
      "fp8-tensor)\nOther tools' names:\n");
  for (const auto& [alias, kernel] : Aliases())
    absl::StrAppendFormat(&text, "  %-30s %s\n", alias, kernel);
  absl::StrAppend(&text, "Shape sets:\n");
  for (const auto& [name, shapes] : ShapeSets()) {
    absl::StrAppendFormat(&text, "  %-30s %d shapes, %dx%d ... %dx%d\n", name, shapes.size(),
                          shapes.front().first, shapes.front().second, shapes.back().first,
                          shapes.back().second);
  }
  return text;
}

}  // namespace quantd::bench
