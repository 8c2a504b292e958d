// quantctl's flags and help.
#include "CLI/CLI.hpp"
#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "base/program.h"
#include "base/rows.h"
#include "base/status_macros.h"
#include "base/version.h"
#include "client/bench/results.h"
#include "client/cli/commands.h"
#include "client/cli/job_flags.h"
#include "client/roofline/catalog.h"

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
    AddJobCommands(std::bind_front(&CommandLine::AddJob, this), spec_);
    AddJobs();
    AddBench();
    AddRoofline();
    Add("info", "Describes the daemon and its devices", "quantctl info --server 127.0.0.1:7470",
        [this] { return RunInfo(common_); });
    CLI::App& run_spec = Add(
        "run-spec", "For programs: runs the JobSpec on stdin, and prints its events, all as JSON",
        R"(echo '{"verify": {"checkpoint": "out"}}' | quantctl run-spec)",
        [this] { return RunSpec(common_); });
    run_spec.remove_option(run_spec.get_option("--json"));
    AddReconnect(run_spec);
    app_.add_subcommand("run-stored")->group("")->callback([this] { chosen_ = RunStoredJob; });
    for (CLI::App* command : app_.get_subcommands(nullptr)) RefuseFlagsAsValues(*command);
  }

  absl::Status Run(int argc, char** argv) {
    QD_RETURN_IF_ERROR(RefuseEmptyArguments(argc, argv));
    try {
      app_.parse(argc, argv);
    } catch (const CLI::ParseError& error) {
      if (error.get_exit_code() == 0 && app_.exit(error) == 0) return absl::OkStatus();
      const bool unknown = argc > 1 && argv[1][0] != '-' && app_.get_subcommands().empty();
      return Invalid(unknown ? absl::StrCat("there is no command \"", argv[1], "\"") : error.what(),
                     "; see --help");
    }
    return chosen_();
  }

 private:
  CLI::App& Add(const std::string& name, const std::string& help, const std::string& example,
                const std::function<absl::Status()>& run, CLI::App* parent = nullptr) {
    CLI::App& command = *(parent == nullptr ? &app_ : parent)->add_subcommand(name, help);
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

  CLI::App& AddJob(const std::string& name, const std::string& help, const std::string& example) {
    CLI::App& command = Add(name, help, example, [this] {
      return remote_.remote ? RunRemotely(common_, remote_, spec_) : RunAndPrint(common_, spec_);
    });
    AddJsonProgress(command);
    AddReconnect(command);
    CLI::Option* remote =
        command
            .add_flag("--remote", remote_.remote,
                      "Runs the job on the host of --server. Paths are that host's, and absolute")
            ->group("Daemon");
    command
        .add_flag("--detach", remote_.detach,
                  "Prints the remote job's id, and does not wait for it")
        ->needs(remote)
        ->group("Daemon");
    command
        .add_option(
            "--request-id", remote_.request_id,
            "A name for the remote job. The same command with the same name makes no second job")
        ->type_name("NAME")
        ->needs(remote)
        ->group("Daemon");
    return command;
  }

  void AddReconnect(CLI::App& command) {
    command
        .add_option("--reconnect-seconds", common_.daemons.reconnect_seconds,
                    "How long a job that runs here waits once every --server is out of reach")
        ->envname("QUANTD_RECONNECT_SECONDS")
        ->check(CLI::Range(0, 1 << 20).description(""))
        ->capture_default_str()
        ->group("Daemon");
  }

  void AddJsonProgress(CLI::App& command) {
    command.add_flag("--json-progress", common_.json_progress,
                     "Gives progress as lines of JSON, on stderr");
  }

  void AddJobs() {
    CLI::App* jobs =
        app_.add_subcommand("jobs",
                            "Lists, shows, waits for and cancels the jobs on a daemon's host")
            ->require_subcommand(1);
    jobs->set_version_flag("--version", absl::StrCat("quantctl ", kVersion));
    jobs->footer("Example:\n  quantctl jobs list --server gpu1:7470");
    for (const auto& [name, help] : std::initializer_list<std::pair<std::string, const char*>>{
             {"list", "Lists the jobs, the oldest first"},
             {"show", "Gives a job's state, and its report if it has one"},
             {"wait", "Follows a job, and exits as it did. Ctrl-C leaves it running"},
             {"cancel", "Stops a job, and removes its unfinished files"}}) {
      CLI::App& command = Add(
          name, help,
          absl::StrCat("quantctl jobs ", name, name == "list" ? "" : " ID", " --server gpu1:7470"),
          [this, name] { return RunJobs(common_, name, job_id_); }, jobs);
      command.remove_option(command.get_option("--devices"));
      command.get_option("--server")->description("The daemon, as HOST:PORT or unix:PATH");
      if (name != "list")
        command.add_option("ID", job_id_, "As --detach and `jobs list` print it")->required();
      if (name == "wait") AddJsonProgress(command);
      RefuseFlagsAsValues(command);
    }
  }

  // An unset variable with no quotes leaves a flag to take the next one for its value.
  static void RefuseFlagsAsValues(CLI::App& command) {
    for (CLI::Option* option : command.get_options()) {
      if (option->get_positional() || option->get_type_size_max() == 0) continue;
      option->transform(CLI::Validator(
          [](const std::string& value) {
            return value.starts_with("--") ? "it has no value, and " + value + " is a flag" : "";
          },
          ""));
    }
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
         "An earlier run's --json. Finds the cards that are slower now, or gone");
    file("--history", bench_.history,
         "Keeps each sweep's JSON in this folder. The earlier ones are the default baseline")
        ->type_name("DIR");
    std::vector<std::string> kinds(bench::Finding::kNames.begin(), bench::Finding::kNames.end());
    kinds.emplace_back("none");
    command
        .add_option("--fail-on", bench_.fail_on,
                    "What makes the exit code 1, besides a failure: slow, missing, inconclusive, "
                    "regressed, degraded or unswept. Or none. The default is missing,regressed")
        ->delimiter(',')
        ->check(CLI::IsMember(kinds).description(""))
        ->type_name("LIST")
        ->group("Sweeps");
    file("--html", bench_.html, "Writes a report with charts");
    file("--merge", bench_.merge, "Runs nothing, and takes the rows from earlier runs' --json")
        ->excludes("--servers-file");
    file("--compare", bench_.compare,
         "Runs nothing, and says what changed from one run's --json to another's, for each kernel "
         "and model")
        ->expected(2)
        ->option_text("OLD NEW")
        ->excludes("--servers-file", "--merge", "--baseline", "--history", "--html", "--export-csv",
                   "--trace", "--kernels");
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
  v1::JobSpec spec_;
  RemoteFlags remote_;
  std::string job_id_;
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
