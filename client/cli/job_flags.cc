#include "client/cli/job_flags.h"

#include "absl/log/die_if_null.h"
#include "client/checkpoint/choose/target.h"
#include "client/checkpoint/loaders/gpus.h"
#include "kernels/names.h"
#include "proto/job_spec.h"

namespace quantd {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using google::protobuf::Reflection;

// One command's flags. A field's name and type give its flag's.
class Flags {
 public:
  Flags(const AddCommand& add, v1::JobSpec& spec, const std::string& name, const std::string& help,
        const std::string& example)
      : app_(add(name, help, example)),
        spec_(spec),
        command_(*ABSL_DIE_IF_NULL(v1::JobSpec::descriptor()->FindFieldByName(name))) {}

  // `value` is what the help calls the flag's value, or the argument.
  const Flags& Add(std::string_view name, const std::string& value, const std::string& help) const {
    const FieldDescriptor* field = ABSL_DIE_IF_NULL(command_.message_type()->FindFieldByName(name));
    const std::string flag = FlagOf(*field);
    const auto command = [spec = &spec_, which = &command_] {
      return v1::JobSpec::GetReflection()->MutableMessage(spec, which);
    };
    const auto option = [&]<class T>(void (Reflection::*set)(Message*, const FieldDescriptor*, T)
                                         const) {
      return app_.add_option_function<T>(
          flag.empty() ? value : flag,
          [=](const T& given) { (command()->GetReflection()->*set)(command(), field, given); },
          help);
    };
    if (field->is_repeated()) {
      const auto add = [=](const std::vector<std::string>& each) {
        for (const std::string& one : each)
          command()->GetReflection()->AddString(command(), field, one);
      };
      app_.add_option_function<std::vector<std::string>>(flag, add, help)->allow_extra_args(false);
    } else if (field->cpp_type() == FieldDescriptor::CPPTYPE_BOOL) {
      const auto set = [=](int64_t count) {
        command()->GetReflection()->SetBool(command(), field, count > 0);
      };
      app_.add_flag_function(flag, set, help);
    } else if (field->cpp_type() == FieldDescriptor::CPPTYPE_DOUBLE) {
      option(&Reflection::SetDouble);
    } else if (field->cpp_type() == FieldDescriptor::CPPTYPE_INT64) {
      option(&Reflection::SetInt64);
    } else if (field->cpp_type() == FieldDescriptor::CPPTYPE_UINT64) {
      option(&Reflection::SetUInt64);
    } else {
      option.operator()<std::string>(&Reflection::SetString)->required(flag.empty());
    }
    if (!flag.empty() && !value.empty()) app_.get_option(flag)->type_name(value);
    return *this;
  }

  const Flags& Revision() const {
    return Add("revision", "REV",
               "A branch, tag or commit of the source, if that is a Hugging Face id");
  }

  const Flags& Files(const std::string& source, const std::string& destination) const {
    return Add("source", "SRC", source)
        .Add("destination", "DST", destination)
        .Add("overwrite", "", "Replaces DST if it exists")
        .Add("dry_run", "", "Prints the plan from the headers, and writes no checkpoint")
        .Revision();
  }

  const Flags& Running(const std::string& otherwise) const {
    return Add("text", "DATA",
               "Texts or chats: a file (text, JSON, CSV, Parquet), a folder or a Hugging Face "
               "dataset's id. The default is " +
                   otherwise)
        .Add("split", "NAME", "The split of that folder or dataset")
        .Add("subset", "NAME", "Its subset, if it has several")
        .Add("column", "NAME",
             "The field that holds each record's text or chat, if it has no usual name")
        .Add("tokens", "N", "How many tokens to run, at most")
        .Add("trust_remote_code", "", "Runs the code in the model's own folder");
  }

  const Flags& Calibrating() const {
    return Running("a text of quantd's own")
        .Add("no_backward", "",
             "Skips the backward pass, for less time and memory and somewhat more error");
  }

  const Flags& Gpus(const std::string& help) const {
    return Add("gpus", "GPUS", help + ". Any of " + CardList());
  }

  const Flags& Audience(const std::string& help) const {
    return Add("loaders", "LOADERS", help)
        .Gpus("Where the engines will serve it. With none, --for speaks of Hopper")
        .Add("tp", "N",
             "Checks each rank's share, for the engines' tensor parallelism over N GPUs");
  }

  const Flags& Parts() const {
    return Add("shard", "I/N", "Does part I of N, from 0. DST appears when the last part ends")
        .Add("max_file_bytes", "SIZE",
             "The size of the output's files. The default is 256MB to 5GB, by the model's size");
  }

 private:
  CLI::App& app_;
  v1::JobSpec& spec_;
  const FieldDescriptor& command_;
};

void AddQuantize(const AddCommand& add, v1::JobSpec& spec) {
  Flags(add, spec, "quantize", "Quantizes a model, which may itself be quantized",
        "quantctl quantize HuggingFaceTB/SmolLM2-135M-Instruct out --format nvfp4")
      .Files("A model folder, a .safetensors file, a Hugging Face id or an s3:// address",
             "The folder or s3:// prefix to create")
      .Add("format", "SCHEME", SchemeList() + ", with :RULE if wanted")
      .Add("size", "SIZE",
           "In place of --format: gives each layer the scheme that leaves the least error in this "
           "size of weight files, as 130MB or 4.5bits. With no --statistics, it calibrates first")
      .Add("errors", "FILE",
           "Keeps what --size has calibrated and measured. If the file exists it is read, so that "
           "another size costs only the writing")
      .Add(
          "recipe", "NAME",
          "nvfp4-mixed: MLPs and experts in nvfp4-w4a4, and the rest in FP8. nvfp4-experts: routed "
          "experts alone")
      .Add(
          "settings", "SELECTOR=SCHEME",
          "Gives a scheme to attention, mlp, experts, shared-experts, embedding, head or a pattern "
          "as for --skip. The scheme `keep` leaves them unquantized. May be repeated, and the last "
          "match wins")
      .Add("kv_cache", "TYPE",
           "fp8 declares an FP8 KV cache, and stores its scales. The default is the source's, "
           "which `none` drops")
      .Add("dialect", "NAME",
           "compressed-tensors (the default), fp8 (DeepSeek's, for fp8-block), modelopt (for NVFP4 "
           "and the recipes) or mxfp4 (gpt-oss's)")
      .Add("statistics", "FILE", "What `calibrate` wrote. It lessens the error of FP4 and integers")
      .Add("calibrate", "", "Runs `calibrate` first. The next seven flags need it, or --size")
      .Calibrating()
      .Add("min_sqnr", "DB",
           "Measures first, and leaves each tensor that falls below this unquantized, with its "
           "fused partners")
      .Add("skip", "PATTERN",
           "Leaves a module and all under it unquantized, or with re: those that a regular "
           "expression matches; may be repeated")
      .Audience(
          "Promises that these load it: adapts the plan to them, or refuses the job. Any of vllm, "
          "sglang and transformers. `none` writes it even if one would load wrong weights")
      .Add("report", "FILE",
           "Writes each tensor's fate and error as JSON, or a page if FILE ends in .html")
      .Parts();
}

}  // namespace

void AddJobCommands(const AddCommand& add, v1::JobSpec& spec) {
  AddQuantize(add, spec);
  Flags(add, spec, "dequantize", "Restores a quantized model or a cast file",
        "quantctl dequantize out restored --dtype bf16")
      .Files("A quantized model's folder or Hugging Face id, or a cast file",
             "The folder or file to create")
      .Add("dtype", "TYPE", "bf16, f16 or f32. The default is the type before quantizing")
      .Parts();
  Flags(add, spec, "verify",
        "Checks a quantized checkpoint for faults that would load without complaint",
        "quantctl verify out --against HuggingFaceTB/SmolLM2-135M-Instruct")
      .Add("checkpoint", "DIR", "A quantized model's folder or Hugging Face id")
      .Add("against", "SRC", "The original, to measure the real error")
      .Audience("Fails unless these are known to load it. Any of vllm, sglang and transformers")
      .Revision();
  Flags(add, spec, "calibrate", "Runs a model a layer at a time, and sums up each layer's inputs",
        "quantctl calibrate model statistics.safetensors --text chats.jsonl")
      .Add("source", "SRC", "A model, which may be quantized")
      .Add("statistics", "STATISTICS", "The .safetensors file to create")
      .Add("overwrite", "", "Replaces that file if it exists")
      .Calibrating()
      .Revision();
  Flags(add, spec, "evaluate",
        "Measures how far a checkpoint's predictions are from its original's",
        "quantctl evaluate out --against model --max-kl 0.2")
      .Add("checkpoint", "DIR", "A quantized model")
      .Add("against", "SRC", "The original. Required")
      .Add("max_kl", "X", "Fails if the KL divergence is over this")
      .Gpus("Gives layers the activations that they get when served there, not the config's")
      .Add("loaders", "ENGINE", "The engine that --gpu speaks of: vllm, the default, or sglang")
      .Running("a short text of quantd's own")
      .Revision();
  Flags(add, spec, "cast",
        "Casts every tensor of a file to NAME/data, NAME/scale and NAME/global_scale",
        "quantctl cast in.safetensors out.safetensors --format mxfp8:floor --scale-layout swizzled")
      .Files("A .safetensors file", "The file to create")
      .Add("format", "FORMAT", FormatList() + ", with :RULE if wanted. Required")
      .Add("scale_layout", "LAYOUT", "plain, or swizzled, which is what Blackwell GEMMs read")
      .Add("orientation", "WAY",
           "rowwise, transposed or both. Transposed output is NAME/transposed_data and "
           "NAME/transposed_scale")
      .Add("stochastic_seed", "N", "Rounds elements stochastically, with this seed");
}

}  // namespace quantd
