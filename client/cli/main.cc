// quantctl's flags and help.
#include "CLI/CLI.hpp"
#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "base/printable.h"
#include "base/program.h"
#include "base/rows.h"
#include "base/status_macros.h"
#include "base/version.h"
#include "client/checkpoint/storage/mirror.h"
#include "client/cli/commands.h"
#include "client/roofline/catalog.h"
#include "kernels/names.h"

namespace quantd {
namespace {

class CommandLine {
 public:
  CommandLine() {
    app_.set_version_flag("--version", absl::StrCat("quantctl ", kVersion));
    app_.require_subcommand(1);
    app_.footer(
        "Example:\n  quantctl quantize HuggingFaceTB/SmolLM2-135M-Instruct out --recipe "
        "nvfp4-mixed\n\nExit codes: 0 done, 2 wrong input or usage, 1 anything else.");
    AddQuantize();
    AddDequantize();
    AddVerify();
    AddCalibrate();
    AddEvaluate();
    AddCast();
    AddBench();
    AddRoofline();
    Add("info", "Describes the daemon and its devices", "quantctl info --server 127.0.0.1:7470",
        [this] { return RunInfo(common_); });
  }

  absl::Status Run(int argc, char** argv) {
    try {
      app_.parse(argc, argv);
    } catch (const CLI::ParseError& error) {
      if (error.get_exit_code() == 0 && app_.exit(error) == 0) return absl::OkStatus();
      const bool unknown = argc > 1 && argv[1][0] != '-' && app_.get_subcommands().empty();
      return Invalid(unknown ? absl::StrCat("there is no command \"", argv[1], "\"") : error.what(),
                     "; see --help");
    }
    const absl::Status status = chosen_();
    const absl::Status named(status.code(), WithAddresses(status.message()));
    return IsInLines(status) ? InLines(named) : named;
  }

 private:
  CLI::App& Add(const std::string& name, const std::string& help, const std::string& example,
                const std::function<absl::Status()>& run) {
    CLI::App& command = *app_.add_subcommand(name, help);
    command.footer("Example:\n  " + example);
    command.set_version_flag("--version", absl::StrCat("quantctl ", kVersion));
    command.callback([this, run] { chosen_ = run; });
    command
        .add_option("--server", common_.daemons.servers,
                    "A daemon, as HOST:PORT or unix:PATH; may be repeated. With none, a private "
                    "one is started")
        ->envname("QUANTD_SERVER")
        ->type_name("ADDR")
        ->delimiter(',')
        ->allow_extra_args(false)
        ->group("Daemon");
    command
        .add_option("--devices", common_.daemons.devices,
                    "The private daemon's devices: auto, all, cpu, cpu:N, or a list of GPUs")
        ->group("Daemon");
    Credentials& credentials = common_.daemons.credentials;
    const auto secret = [&](const char* flag, const char* variable, std::string& value,
                            const char* text) {
      return command.add_option(flag, value, text)
          ->envname(variable)
          ->type_name("FILE")
          ->group("Daemon");
    };
    secret("--tls-ca", "QUANTD_TLS_CA", credentials.tls_ca,
           "Uses TLS, and trusts daemons that this signed");
    secret("--tls-cert", "QUANTD_TLS_CERT", credentials.tls_cert, "The client's certificate");
    secret("--tls-key", "QUANTD_TLS_KEY", credentials.tls_key, "Its key");
    secret("--tls-server-name", "QUANTD_TLS_SERVER_NAME", credentials.tls_server_name,
           "The name in the daemons' certificate, if not that in ADDR")
        ->type_name("NAME");
    secret("--token-file", "QUANTD_TOKEN_FILE", credentials.token_file, "Holds a bearer token");
    command.add_flag("--json", common_.json, "Prints the result as JSON");
    return command;
  }

  // For the commands that read models.
  void AddReading(CLI::App& command, std::string& revision) {
    command
        .add_option("--revision", revision,
                    "A branch, tag or commit of the source, if that is a Hugging Face id")
        ->type_name("REV");
    command.add_flag("--json-progress", common_.json_progress,
                     "Gives progress as lines of JSON, on stderr");
  }

  static std::vector<CLI::Option*> AddRunning(CLI::App& command, RunFlags& run,
                                              const std::string& otherwise) {
    return {command
                .add_option(
                    "--text", run.text,
                    "Plain text, or JSON Lines with `text` or chat `messages`. The default is " +
                        otherwise)
                ->type_name("FILE"),
            command.add_option("--tokens", run.tokens, "How many tokens to run, at most")
                ->check(CLI::Range(2, 1 << 26).description(""))
                ->type_name("N"),
            command.add_flag("--trust-remote-code", run.trust_remote_code,
                             "Runs the code in the model's own folder")};
  }

  void AddFiles(CLI::App& command, const std::string& source, const std::string& destination) {
    command.add_option("SRC", convert_.source, source)->required();
    command.add_option("DST", convert_.destination, destination)->required();
    command.add_flag("--overwrite", convert_.overwrite, "Replaces DST if it exists");
    command.add_flag("--dry-run", convert_.dry_run,
                     "Prints the plan from the headers alone, and writes nothing");
    AddReading(command, convert_.revision);
  }

  void AddQuantize() {
    CLI::App& command =
        Add("quantize", "Quantizes a model, which may itself be quantized",
            "quantctl quantize HuggingFaceTB/SmolLM2-135M-Instruct out --format nvfp4",
            [this] { return RunQuantize(common_, convert_); });
    AddFiles(command, "A model folder, a .safetensors file, a Hugging Face id or an s3:// address",
             "The folder or s3:// prefix to create");
    AddTarget(command);
    CLI::Option* statistics =
        command
            .add_option("--statistics", convert_.statistics,
                        "What `calibrate` wrote. It lessens the error of four-bit weights")
            ->type_name("FILE");
    CLI::Option* calibrate =
        command.add_flag("--calibrate", convert_.calibrate, "Runs `calibrate` first")
            ->excludes(statistics);
    for (CLI::Option* option : AddRunning(command, convert_.run, "random tokens"))
      option->needs(calibrate);
    command
        .add_option(
            "--min-sqnr", convert_.min_sqnr,
            "Measures first, and keeps each tensor that falls below this, with its fused partners")
        ->type_name("DB")
        ->excludes("--dry-run");
    command
        .add_option("--skip", convert_.skip,
                    "Keeps a module and all under it, or with re: those that a regular expression "
                    "matches; may be repeated")
        ->type_name("PATTERN")
        ->allow_extra_args(false);
    AddAudience(command, convert_.audience,
                "Promises that these load it: adapts the plan to them, or refuses the job");
    command.add_option("--report", convert_.report, "Writes each tensor's fate and error as JSON")
        ->type_name("FILE");
    AddParts(command);
    // Parts must have the very same statistics.
    calibrate->excludes("--shard");
  }

  void AddTarget(CLI::App& command) {
    TargetFlags& target = convert_.target;
    command
        .add_option("--format", target.format,
                    "nvfp4, nvfp4-w4a4, int4, int4-32, mxfp4, mxfp8, fp8-block, fp8-row or "
                    "fp8-tensor, with :RULE if wanted")
        ->type_name("SCHEME");
    command
        .add_option("--recipe", target.recipe,
                    "nvfp4-mixed: MLPs and experts in nvfp4-w4a4, and the rest in FP8. "
                    "nvfp4-experts: routed experts alone")
        ->type_name("NAME");
    command
        .add_option("--set", target.settings,
                    "Gives a format, or `keep`, to attention, mlp, experts, shared-experts or a "
                    "pattern as for "
                    "--skip; may be repeated, and the last match wins")
        ->type_name("SELECTOR=SCHEME")
        ->allow_extra_args(false);
    command.add_option("--kv-cache", target.kv_cache,
                       "fp8: declares an FP8 KV cache, and stores its scales");
    command
        .add_option("--dialect", target.dialect,
                    "compressed-tensors, fp8 (DeepSeek's, for fp8-block), modelopt (for NVFP4 and "
                    "the recipes) or "
                    "mxfp4 (gpt-oss's)")
        ->capture_default_str();
  }

  void AddCalibrate() {
    CLI::App& command =
        Add("calibrate", "Runs a model a layer at a time, and sums up each layer's inputs",
            "quantctl calibrate model statistics.safetensors --text chats.jsonl",
            [this] { return RunCalibrate(common_, convert_); });
    command.add_option("SRC", convert_.source, "A model, which may be quantized")->required();
    command.add_option("STATISTICS", convert_.destination, "The .safetensors file to create")
        ->required();
    command.add_flag("--overwrite", convert_.overwrite, "Replaces that file if it exists");
    AddRunning(command, convert_.run, "random tokens");
    AddReading(command, convert_.revision);
  }

  void AddEvaluate() {
    CLI::App& command =
        Add("evaluate", "Measures how far a checkpoint's predictions are from its original's",
            "quantctl evaluate out --against model --max-kl 0.2",
            [this] { return RunEvaluate(common_, evaluate_); });
    command.add_option("DIR", evaluate_.checkpoint, "A quantized model")->required();
    command.add_option("--against", evaluate_.against, "The original")
        ->type_name("SRC")
        ->required();
    command.add_option("--max-kl", evaluate_.max_kl, "Fails if the KL divergence is over this")
        ->type_name("X");
    AddRunning(command, evaluate_.run, "a short text of quantd's own");
    AddReading(command, evaluate_.revision);
  }

  static void AddAudience(CLI::App& command, AudienceFlags& audience, const std::string& help) {
    command.add_option("--for", audience.loaders, help + ". Any of vllm, sglang and transformers")
        ->type_name("LOADERS")
        ->delimiter(',')
        ->allow_extra_args(false);
    command
        .add_option("--tp", audience.ranks,
                    "Checks each rank's share, for the engines' tensor parallelism over N GPUs")
        ->check(CLI::Range(1, 1024).description(""))
        ->type_name("N");
  }

  void AddParts(CLI::App& command) {
    command
        .add_option("--shard", convert_.shard,
                    "Does part I of N, from 0. DST appears when the last part ends")
        ->type_name("I/N");
    command
        .add_option(
            "--max-file-bytes", convert_.max_file_bytes,
            "The size of the output's files. The default is 256MB to 5GB, by the model's size")
        ->transform(CLI::AsSizeValue(true).description(""))
        ->check(CLI::PositiveNumber.description(""))
        ->type_name("SIZE");
  }

  void AddDequantize() {
    CLI::App& command = Add("dequantize", "Restores a quantized model or a cast file",
                            "quantctl dequantize out restored --dtype bf16",
                            [this] { return RunDequantize(common_, convert_); });
    AddFiles(command, "A quantized model's folder or Hugging Face id, or a cast file",
             "The folder or file to create");
    command.add_option("--dtype", convert_.dtype,
                       "bf16, f16 or f32. The default is the type before quantizing");
    AddParts(command);
  }

  void AddVerify() {
    CLI::App& command =
        Add("verify", "Checks a quantized checkpoint for faults that would load without complaint",
            "quantctl verify out --against HuggingFaceTB/SmolLM2-135M-Instruct",
            [this] { return RunVerify(common_, verify_); });
    command.add_option("DIR", verify_.checkpoint, "A quantized model's folder or Hugging Face id")
        ->required();
    command.add_option("--against", verify_.against, "The original, to measure the real error")
        ->type_name("SRC");
    AddAudience(command, verify_.audience, "Fails unless these are known to load it");
    AddReading(command, verify_.revision);
  }

  void AddCast() {
    CLI::App& command = Add(
        "cast", "Casts every tensor of a file to NAME/data, NAME/scale and NAME/global_scale",
        "quantctl cast in.safetensors out.safetensors --format mxfp8:floor --scale-layout swizzled",
        [this] { return RunCast(common_, convert_); });
    AddFiles(command, "A .safetensors file", "The file to create");
    command.add_option("--format", convert_.target.format, FormatList() + ", with :RULE if wanted")
        ->required();
    command
        .add_option("--scale-layout", convert_.scale_layout,
                    "Swizzled is what Blackwell GEMMs read")
        ->check(CLI::IsMember({"plain", "swizzled"}));
    command
        .add_option("--orientation", convert_.orientation,
                    "Transposed output is NAME/transposed_data and NAME/transposed_scale")
        ->check(CLI::IsMember({"rowwise", "transposed", "both"}));
    command.add_option("--stochastic-seed", convert_.stochastic_seed,
                       "Rounds elements stochastically, with this seed");
  }

  void AddBench() {
    CLI::App& command =
        Add("bench", "Times casts against the memory limit, on one device or a whole fleet",
            "quantctl bench --kernels nvfp4,mxfp8+dequantize --M 4096,16384 --K 5120 --export-csv",
            [this] { return RunBench(common_, bench_); });
    bench::Selection& selection = bench_.selection;
    command
        .add_option("--kernels,--mode", selection.kernels,
                    "Kernels, as --list shows them. The default is every format, both ways")
        ->delimiter(',')
        ->type_name("LIST");
    CLI::Option* shapes =
        command.add_option("--shapes", selection.shape_sets, "Shape sets. The default is llm_eval")
            ->delimiter(',')
            ->type_name("LIST");
    CLI::Option* rows = command.add_option("--M", selection.rows, "Row counts")
                            ->delimiter(',')
                            ->type_name("LIST")
                            ->excludes(shapes);
    command.add_option("--K", selection.columns, "Column counts, each taken with each M")
        ->delimiter(',')
        ->type_name("LIST")
        ->needs(rows);
    rows->needs("--K");
    command.add_flag("--pair-MK", selection.pair, "Takes the first M with the first K, and so on");
    command
        .add_option("--num-groups", selection.groups,
                    "Splits the rows over this many tensors, cast in one launch")
        ->check(CLI::Range(1, 1 << 20).description(""));
    command.add_option("--num-iters", bench_.iterations, "Takes ten samples for each")
        ->check(CLI::Range(1, 1000).description(""));
    command.add_flag("--no-cuda-graph", bench_.no_graph, "Launches kernels one by one");
    command.add_flag("--no-rotating-buffer", bench_.no_rotation,
                     "Uses one set of buffers, which may stay in the cache");
    command.add_option("--device", bench_.device,
                       "The index or id of one device of each daemon. The default is all, at once");
    command.add_flag("--export-csv", bench_.export_csv,
                     "Writes a CSV file with a row for each shape");
    command.add_flag("--trace", bench_.trace, "Writes a Chrome trace of the samples");
    command.add_option("--output-dir", bench_.output_dir, "Where those files go")
        ->type_name("DIR")
        ->capture_default_str();
    command.add_flag("--list", bench_.list, "Lists the kernels and shape sets");
    AddSweeps(command);
  }

  void AddSweeps(CLI::App& command) {
    const auto file = [&](const char* flag, auto& value, const char* help) {
      return command.add_option(flag, value, help)->type_name("FILE")->group("Sweeps");
    };
    file("--servers-file", bench_.servers_file,
         "Daemons, an address on each line. A name with many addresses stands for them all");
    file("--baseline", bench_.baseline,
         "An earlier run's --json. The exit code is 1 if a row is slower now");
    file("--html", bench_.html, "Writes a report with charts");
    file("--merge", bench_.merge, "Runs nothing, and takes the rows from earlier runs' --json")
        ->excludes("--servers-file");
    command
        .add_option("--row-seconds", bench_.row_seconds,
                    "A device that takes longer over one row has failed")
        ->check(CLI::Range(0.1, 1e6).description(""))
        ->capture_default_str()
        ->group("Sweeps");
  }

  void AddRoofline() {
    CLI::App& command =
        Add("roofline", "Estimates whether a format speeds a linear layer up on a GPU",
            "quantctl roofline --gpu B200 --recipe nvfp4 --inference --M 4096 --K 8192 --N 8192",
            [this] { return RunRoofline(common_, roofline_); });
    command.remove_option(command.get_option("--devices"));
    command.get_option("--server")
        ->envname("")
        ->description(
            "Takes the casts' times from this daemon's first device, and not from the model");
    command.add_option("--gpu", roofline_.gpu,
                       roofline::GpuList() + ". With --server, the default is the daemon's");
    command.add_option("--recipe", roofline_.recipe, roofline::RecipeList())->capture_default_str();
    command.add_flag("--inference", roofline_.inference,
                     "One GEMM, and a cast of its input. The default is training");
    command.add_flag("--fused", roofline_.fused,
                     "Casts are fused into the op that comes before them");
    command.add_flag("--torchao", roofline_.torchao, "Uses torchao's constants and formulas");
    command.add_option("--shapes", roofline_.shapes, roofline::ShapeSetList())
        ->capture_default_str();
    const auto side = [&](const char* flag, int64_t& value, const char* help) {
      return command.add_option(flag, value, help)
          ->check(CLI::Range(int64_t{1}, int64_t{1} << 31).description(""))
          ->excludes("--shapes");
    };
    CLI::Option* m = side("--M", roofline_.m, "The input's rows");
    CLI::Option* k = side("--K", roofline_.k, "The layer's inputs")->needs(m);
    m->needs(k, side("--N", roofline_.n, "The layer's outputs")->needs(m));
    command.add_flag("--csv", roofline_.csv, "Prints torchao's CSV")->excludes("--json");
  }

  CLI::App app_{"Quantizes checkpoints and benchmarks casts through quantd.", "quantctl"};
  CommonFlags common_;
  ConvertFlags convert_;
  VerifyFlags verify_;
  EvaluateFlags evaluate_;
  BenchFlags bench_;
  RooflineFlags roofline_;
  std::function<absl::Status()> chosen_;
};

}  // namespace
}  // namespace quantd

int main(int argc, char** argv) {
  return quantd::RunProgram("quantctl", [&] {
    // gRPC's own log would bury the one line that says what went wrong.
    absl::InitializeLog();
    absl::SetStderrThreshold(absl::LogSeverityAtLeast::kFatal);
    quantd::KeepLargeAllocations();
    quantd::AllowManyFiles();
    return quantd::CommandLine().Run(argc, argv);
  });
}
