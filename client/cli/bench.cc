#include <algorithm>
#include <filesystem>
#include <iostream>

#include "absl/time/clock.h"
#include "base/status_macros.h"
#include "client/bench/report.h"
#include "client/cli/commands.h"

namespace quantd {
namespace {

constexpr int kSamplesPerIteration = 10;

absl::StatusOr<v1::Device> ChooseDevice(const v1::GetInfoResponse& info,
                                        const std::string& choice) {
  for (int i = 0; i < info.devices_size(); ++i) {
    if (choice.empty() || choice == info.devices(i).id() || choice == absl::StrCat(i))
      return info.devices(i);
  }
  return Invalid("--device ", choice, " is not one of the daemon's; `quantctl info` lists them");
}

absl::Status Export(const BenchFlags& flags, const bench::Report& report) {
  const std::string stamp = absl::FormatTime("%Y%m%d_%H%M%S", absl::Now(), absl::LocalTimeZone());
  const auto save = [&](const std::string& name, const std::string& content) {
    const std::filesystem::path path = std::filesystem::path(flags.output_dir) / name;
    QD_RETURN_IF_ERROR(ReplaceFile(path, content));
    std::cerr << "Wrote " << path.native() << '\n';
    return absl::OkStatus();
  };
  if (flags.export_csv)
    QD_RETURN_IF_ERROR(save("quantize_ops_benchmark_" + stamp + ".csv", report.AsCsv()));
  if (flags.trace)
    QD_RETURN_IF_ERROR(save("quantize_ops_trace_" + stamp + ".json", report.AsTrace()));
  return absl::OkStatus();
}

}  // namespace

absl::Status RunBench(const CommonFlags& common, const BenchFlags& flags) {
  if (flags.list) {
    std::cout << bench::Catalog();
    return absl::OkStatus();
  }
  QD_ASSIGN_OR_RETURN(const std::vector<bench::Case> cases, bench::Select(flags.selection));
  if (common.daemons.servers.size() > 1) return Invalid("bench takes one --server");
  std::error_code error;
  if (flags.export_csv || flags.trace) std::filesystem::create_directories(flags.output_dir, error);
  if (error) return ErrnoStatus(error.value(), flags.output_dir);
  QD_ASSIGN_OR_RETURN(const Daemons daemons, Daemons::Open(common.daemons));
  const Connection& connection = *daemons.client.fleet().connections().front();
  QD_ASSIGN_OR_RETURN(const v1::Device device, ChooseDevice(connection.info(), flags.device));

  v1::BenchmarkRequest request;
  for (const bench::Case& one : cases) *request.add_cases() = one.message;
  request.set_device(device.id());
  request.set_samples(flags.iterations * kSamplesPerIteration);
  request.set_no_graph(flags.no_graph);
  request.set_no_rotation(flags.no_rotation);
  bench::Report report(connection.info(), device, cases);
  std::ostream& table = common.json ? std::cerr : std::cout;
  table << report.TableHeader() << std::flush;

  grpc::ClientContext context;
  const auto reader = connection.stub().Benchmark(&context, request);
  absl::Status first_failure;
  v1::BenchmarkResponse row;
  for (size_t i = 0; i < cases.size() && reader->Read(&row); ++i) {
    table << report.Add(cases[i], row) << std::flush;
    first_failure.Update(About(absl::StrCat(cases[i].name, " at ", cases[i].message.rows(), "x",
                                            cases[i].message.columns()),
                               FromItemError(row.error())));
  }
  // The rows that did arrive are worth keeping, whatever ended the rest.
  absl::Status status = About(connection.address(), FromGrpc(reader->Finish()));
  if (common.json) std::cout << report.AsJson();
  status.Update(Export(flags, report));
  status.Update(first_failure);
  return status;
}

}  // namespace quantd
