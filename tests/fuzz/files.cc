// What is read from a checkpoint's files and from the command line.
#include <fstream>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "client/checkpoint/quantize/planner.h"
#include "client/checkpoint/steps/fingerprint.h"
#include "client/checkpoint/steps/unquantized.h"
#include "client/checkpoint/verify/verify.h"
#include "kernels/names.h"
#include "tests/fuzz/targets.h"

namespace quantd::fuzz {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kDataBytes = 8192;
// Each covers kDataBytes.
constexpr std::string_view kWideHeader =
    R"({"__metadata__":{"format":"pt"},"l.0.q_proj.weight":{"dtype":"BF16","shape":[32,64],"data_offsets":[0,4096]},)"
    R"("l.0.experts.down_proj":{"dtype":"F16","shape":[2,32,32],"data_offsets":[4096,8192]}})";
constexpr std::string_view kQuantizedHeader =
    R"({"l.0.o.weight":{"dtype":"F8_E4M3","shape":[89,92],"data_offsets":[4,8192]},)"
    R"("l.0.o.weight_scale_inv":{"dtype":"F32","shape":[1,1],"data_offsets":[0,4]}})";
constexpr std::string_view kWideConfig =
    R"({"model_type":"llama4","text_config":{"hidden_size":32},"a":[NaN,-Infinity,"é"]})";
constexpr std::string_view kFp8Config =
    R"({"quantization_config":{"quant_method":"fp8","weight_block_size":[128,128],"ignored_layers":["a"]}})";

// A model's folder, whose files a target replaces.
class Folder {
 public:
  Folder() { fs::create_directories(path_); }
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;
  ~Folder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  void Put(std::string_view name, std::string_view content) const {
    fs::remove(path_ / name);
    std::ofstream(path_ / name) << content;
  }
  void PutWeights(std::string_view name, std::string_view header) const {
    const uint64_t size = header.size();
    Put(name, absl::StrCat(std::string_view(reinterpret_cast<const char*>(&size), 8), header,
                           std::string(kDataBytes, '?')));
  }

  // Whether the model opens. No plan for it may read outside its files.
  bool Plans() const {
    const absl::StatusOr<Model> model = Model::Open(path_);
    if (!model.ok()) return false;
    for (const auto& [format, dialect] :
         {std::pair{"nvfp4", "compressed-tensors"}, {"fp8-block", "fp8"}, {"mxfp4", "mxfp4"}}) {
      v1::QuantizeSpec spec;
      spec.set_format(format);
      spec.set_dialect(dialect);
      Check(PlanQuantize(*model, *quantd::Target::Parse(spec)));
    }
    Check(PlanDequantize(*model, std::nullopt));
    Verify(*model, &*model, {}, absl::OkStatus).IgnoreError();
    return true;
  }

 private:
  static void Check(const absl::StatusOr<Plan>& plan) {
    if (!plan.ok()) return;
    CHECK_EQ(Fingerprints(*plan).whole.size(), 32U);
    for (const Step& step : plan->steps) {
      for (const SourceTensor& input : step.Read())
        CHECK(input->offset + input->bytes <= input.shard->file.Stat()->st_size);
    }
  }

  const fs::path path_ = fs::temp_directory_path() / ("quantd-fuzz-" + UniqueSuffix());
};

bool Safetensors(std::string_view input) {
  static const Folder folder;
  const absl::StatusOr<Header> header = ParseHeader(input, kDataBytes);
  // A file's header may not start with a space, as JSON may.
  if (!header.ok() || !input.starts_with('{')) return false;
  Header again = *header;
  const absl::StatusOr<Header> reread = ParseHeader(LayOut(again).substr(8), kDataBytes);
  CHECK_OK(reread.status());
  CHECK(reread->tensors.size() == header->tensors.size() && reread->metadata == header->metadata);
  folder.PutWeights("model.safetensors", input);
  for (const std::string_view config :
       {kWideConfig, kFp8Config,
        std::string_view(
            R"({"model_type":"gpt_oss","quantization_config":{"quant_method":"mxfp4"}})")}) {
    folder.Put(kConfigName, config);
    CHECK(folder.Plans());
  }
  return true;
}

bool Index(std::string_view input) {
  static const Folder folder;
  folder.PutWeights("a.safetensors", kWideHeader);
  folder.PutWeights("b.safetensors", kQuantizedHeader);
  folder.Put(kIndexName, input);
  return folder.Plans();
}

bool ModelConfig(std::string_view input) {
  static const Folder folder;
  const absl::StatusOr<Config> config = ParseConfig(input);
  if (!config.ok()) return false;
  const std::string written = DumpConfig(*config);
  CHECK_EQ(DumpConfig(ParseConfig(written).value()), written);
  folder.Put(kConfigName, input);
  for (const std::string_view header : {kWideHeader, kQuantizedHeader}) {
    folder.PutWeights("model.safetensors", header);
    CHECK(folder.Plans());
  }
  return true;
}

bool FormatName(std::string_view input) {
  if (const absl::StatusOr<DType> dtype = ParseDType(input); dtype.ok())
    CHECK(*ParseDType(NameOf(*dtype)) == *dtype);
  const absl::StatusOr<Format> format = ParseFormat(input);
  if (format.ok()) CHECK(ParseFormat(NameOf(*format)).value() == *format);
  return format.ok();
}

}  // namespace

std::vector<Target> FileTargets() {
  return {
      {"safetensors",
       Safetensors,
       {std::string(kWideHeader), std::string(kQuantizedHeader),
        R"({"l.0.experts.down_proj_blocks":{"dtype":"U8","shape":[2,120,2,16],"data_offsets":[0,7680]},)"
        R"("l.0.experts.down_proj_scales":{"dtype":"U8","shape":[2,120,2],"data_offsets":[7680,8160]},)"
        R"("b":{"dtype":"I64","shape":[4],"data_offsets":[8160,8192]}})"}},
      {"index",
       Index,
       {R"({"metadata":{"total_size":1},"weight_map":{"l.0.q_proj.weight":"a.safetensors","l.0.o.weight":"./b.safetensors"}})"}},
      {"config",
       ModelConfig,
       {std::string(kWideConfig), std::string(kFp8Config),
        R"({"quantization_config":{"quant_method":"modelopt","quant_algo":"NVFP4","ignore":["l*"]}})",
        R"({"quantization_config":{"quant_method":"compressed-tensors","ignore":["re:.*o$"],"config_groups":{"g":)"
        R"({"targets":["Linear"],"weights":{"num_bits":8,"type":"float","strategy":"channel"}}}}})"}},
      {"format", FormatName, {"nvfp4:search", "mxfp8", "mxfp6-e2m3:floor", "fp8-row"}},
  };
}

}  // namespace quantd::fuzz
