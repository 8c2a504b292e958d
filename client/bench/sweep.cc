#include "client/bench/sweep.h"

#include <list>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "base/address.h"
#include "base/file.h"
#include "base/status_macros.h"
#include "base/thread_pool.h"
#include "base/watchdog.h"
#include "client/bench/statistics.h"
#include "client/connection.h"
#include "client/interruption.h"
#include "grpcpp/completion_queue.h"
#include "kernels/task.h"
#include "re2/re2.h"

namespace quantd::bench {
namespace {

constexpr int kMaxGreetingsAtOnce = 256;

template <class Repeated>
auto ToVector(const Repeated& field) {
  return std::vector(field.begin(), field.end());
}

// "ORIENTATION_BOTH" as "both", and the unspecified value as `otherwise`.
std::string Word(std::string_view name, std::string_view otherwise = "") {
  return name.ends_with("UNSPECIFIED") ? std::string(otherwise)
                                       : absl::AsciiStrToLower(name.substr(name.rfind('_') + 1));
}

Config ReadingsJson(const v1::Readings& readings) {
  std::vector<const google::protobuf::FieldDescriptor*> fields;
  v1::Readings::GetReflection()->ListFields(readings, &fields);
  Config json = Config::object();
  for (const auto* field : fields)
    json[std::string(field->name())] = v1::Readings::GetReflection()->GetInt64(readings, field);
  return json;
}

Config Figures(const v1::Device& device, const v1::BenchmarkResponse& response) {
  if (response.seconds().empty() || response.traffic_seconds().empty())
    return {{"error", response.error().message()}};
  const std::vector<double> samples = ToVector(response.seconds());
  const double seconds = Quantile(samples, 0.5);
  const double traffic_seconds = Quantile(ToVector(response.traffic_seconds()), 0.5);
  const double rate = static_cast<double>(response.bytes()) / seconds;
  return {{"seconds", seconds},
          {"traffic_seconds", traffic_seconds},
          {"limit_ratio", traffic_seconds / seconds},
          {"spread", (Quantile(samples, 0.9) - Quantile(samples, 0.1)) / seconds},
          {"bytes", response.bytes()},
          {"bytes_per_second", rate},
          {"peak_ratio", rate / device.peak_bytes_per_second()},
          {"mean_squared_error", response.mean_squared_error()},
          {"samples", samples},
          {"traffic_samples", ToVector(response.traffic_seconds())},
          {"launches_per_sample", response.launches_per_sample()},
          {"footprint_bytes", response.footprint_bytes()},
          {"cached", response.footprint_bytes() < 3 * device.cache_bytes()},
          {"throttle_reasons", ToVector(response.throttle_reasons())},
          {"other_processes", response.other_processes()},
          {"readings", ReadingsJson(response.readings())}};
}

Config Labels(const Case& one, bool graph) {
  const v1::BenchmarkCase& spec = one.message;
  return {{"kernel", one.name},
          {"operation", Word(v1::Operation_Name(spec.operation()))},
          {"format", spec.format()},
          {"dtype", Word(v1::DataType_Name(spec.dtype()))},
          {"scale_layout", NameOf(kScaleLayouts[std::max<int>(spec.scale_layout(), 1) - 1])},
          {"fused_op", NameOf(static_cast<FusedOp>(spec.fused_op()))},
          {"orientation", Word(v1::Orientation_Name(spec.orientation()), "rowwise")},
          {"amax_given", spec.amax_given()},
          {"stochastic", spec.stochastic()},
          {"hadamard", spec.hadamard()},
          {"M", spec.rows()},
          {"K", spec.columns()},
          {"groups", spec.groups()},
          {"graph", graph},
          {"time", TimeText(absl::Now())}};
}

// One thread reads every device's rows, from one queue.
class Sweeper {
 public:
  Sweeper(const Sweep& sweep, absl::Status& first_failure)
      : sweep_(sweep),
        first_failure_(first_failure),
        results_{.runs = {sweep.run}},
        watchdog_(std::chrono::duration<double>(sweep.row_seconds)),
        interruption_([&sweep] {
          return sweep.interrupted() ? absl::CancelledError("interrupted") : absl::OkStatus();
        }) {
    std::set<std::string> addresses;
    for (const std::string& server : sweep.servers) {
      for (const std::string& address : ResolveAll(server)) {
        if (!addresses.insert(address).second) continue;
        Credentials& credentials = hosts_.emplace_back(address, sweep.credentials).credentials;
        // The certificate has the name that was asked for, and not the address behind it.
        if (address != server && credentials.UsesTls(server) && credentials.tls_server_name.empty())
          credentials.tls_server_name = HostOf(server);
      }
    }
    for (const Case& one : sweep.cases) *request_.add_cases() = one.message;
    request_.set_samples(sweep.samples);
    request_.set_no_graph(!sweep.graph);
    request_.set_no_rotation(!sweep.rotate);
  }

  Results Run() {
    ThreadPool(std::min<int>(hosts_.size(), kMaxGreetingsAtOnce))
        .For(std::ssize(hosts_), [&](int64_t i) {
          Host& host = hosts_[i];
          if (!sweep_.interrupted())
            host.connection = Connection::Open(host.address, 1, host.credentials);
        });
    for (const Host& host : hosts_) StartHost(host);
    void* tag = nullptr;
    for (bool ok = false; !streams_.empty() && queue_.Next(&tag, &ok);)
      Advance(*static_cast<Stream*>(tag), ok);
    return std::move(results_);
  }

 private:
  struct Host {
    std::string address;
    Credentials credentials;
    absl::StatusOr<std::unique_ptr<Connection>> connection = absl::CancelledError("interrupted");
  };

  // One device's call. It has one operation in the queue at a time.
  struct Stream {
    Stream(const Connection& connection, const v1::Device& of, size_t at)
        : device(of), index(at), call(connection) {}

    const v1::Device& device;
    // Among the results' devices.
    const size_t index;
    Call call;
    std::unique_ptr<grpc::ClientAsyncReader<v1::BenchmarkResponse>> reader;
    enum : uint8_t { kStarting, kReading, kFinishing } stage = kStarting;
    v1::BenchmarkResponse response;
    grpc::Status status;
    // Why this side ended it.
    absl::Status cut_off;
    std::shared_ptr<void> cover, watch;
    std::list<Stream>::iterator place;
  };

  void Fail(const Place& place, const absl::Status& status) {
    results_.failures.push_back({place, sweep_.run.id, std::string(status.message())});
    first_failure_.Update(place.device.empty() ? status : About(place.address, status));
  }

  void StartHost(const Host& host) {
    const std::string address = sweep_.is_private ? "private" : host.address;
    if (!host.connection.ok() && sweep_.interrupted()) {
      results_.runs[0].partial = true;
      return Fail({.address = address},
                  absl::CancelledError("the sweep was interrupted before it reached this daemon"));
    }
    if (!host.connection.ok()) return Fail({.address = address}, host.connection.status());
    const v1::GetInfoResponse& info = (*host.connection)->info();
    bool found = false;
    for (const v1::LostDevice& lost : info.lost_devices()) {
      if (!sweep_.device.empty() && sweep_.device != lost.id()) continue;
      found = true;
      Fail({info.host(), address, lost.id()},
           absl::UnavailableError("the device is lost: " + lost.reason()));
    }
    for (int i = 0; i < info.devices_size(); ++i) {
      const v1::Device& device = info.devices(i);
      if (!sweep_.device.empty() && sweep_.device != device.id() &&
          sweep_.device != absl::StrCat(i))
        continue;
      found = true;
      // A daemon may have been named twice, by different addresses.
      if (device.is_gpu() && !claimed_.insert(device.id()).second) continue;
      DeviceRun& run = results_.devices.emplace_back(Place{info.host(), address, device.id()},
                                                     sweep_.run.id, DeviceJson(device));
      run.json.update({{"host", info.host()},
                       {"address", address},
                       {"quantd_version", info.version()},
                       {"time", sweep_.run.started}});
      if (const absl::Status status = StartDevice(**host.connection, device); !status.ok())
        Fail(run.place, status);
    }
    if (!found)
      Fail({info.host(), address},
           Invalid("--device ", sweep_.device,
                   " is not one of the daemon's; `quantctl info` lists them"));
  }

  // That of the results' last device.
  absl::Status StartDevice(const Connection& connection, const v1::Device& device) {
    for (const v1::BenchmarkCase& one : request_.cases()) {
      if (!one.format().empty()) QD_RETURN_IF_ERROR(connection.CheckFormat(one.format()));
    }
    Stream& stream = streams_.emplace_front(connection, device, results_.devices.size() - 1);
    stream.place = streams_.begin();
    stream.cover = interruption_.Cover(stream.call.context());
    request_.set_device(device.id());
    stream.reader =
        stream.call.stub().AsyncBenchmark(stream.call.context(), request_, &queue_, &stream);
    Watch(stream);
    return absl::OkStatus();
  }

  void Watch(Stream& stream) {
    stream.watch = watchdog_.Watch([this, &stream] {
      stream.cut_off.Update(absl::DeadlineExceededError(
          absl::StrCat("no row came in ", sweep_.row_seconds, " seconds (--row-seconds)")));
      stream.call.context()->TryCancel();
    });
  }

  // Its operation has ended, well if `ok`.
  void Advance(Stream& stream, bool ok) {
    stream.watch = nullptr;
    if (stream.stage == Stream::kFinishing) return End(stream);
    if (ok && stream.stage == Stream::kReading) TakeRow(stream);
    stream.stage = ok ? Stream::kReading : Stream::kFinishing;
    ok ? stream.reader->Read(&stream.response, &stream)
       : stream.reader->Finish(&stream.status, &stream);
    Watch(stream);
  }

  void TakeRow(Stream& stream) {
    DeviceRun& run = results_.devices[stream.index];
    if (run.rows.size() == sweep_.cases.size()) {
      stream.cut_off.Update(absl::InternalError("the daemon sent too many rows"));
      return stream.call.context()->TryCancel();
    }
    Config json = Labels(sweep_.cases[run.rows.size()], sweep_.graph);
    json.update(Figures(stream.device, stream.response));
    run.Add(std::move(json));
    const Row& row = run.rows.back();
    first_failure_.Update(About(absl::StrCat(row.kernel, " at ", row.rows, "x", row.columns),
                                stream.call.Explain(FromItemError(stream.response.error()))));
    sweep_.on_row(run, hosts_.size() == 1 && results_.devices.size() == 1);
  }

  void End(Stream& stream) {
    DeviceRun& run = results_.devices[stream.index];
    const bool lacks_rows = run.rows.size() < sweep_.cases.size();
    absl::Status status = stream.cut_off;
    status.Update(FromGrpc(stream.status));
    if (lacks_rows) status.Update(absl::InternalError("the daemon sent too few rows"));
    // A signal to the whole job stops a private daemon too, which is no failure of the device.
    if (sweep_.interrupted()) {
      run.unfinished = lacks_rows;
      results_.runs[0].partial |= lacks_rows;
    } else if (!status.ok()) {
      Fail(run.place, stream.call.Explain(status));
    }
    streams_.erase(stream.place);
  }

  const Sweep& sweep_;
  absl::Status& first_failure_;
  Results results_;
  v1::BenchmarkRequest request_;
  Watchdog watchdog_;
  Interruption interruption_;
  std::vector<Host> hosts_;
  std::set<std::string> claimed_;
  grpc::CompletionQueue queue_;
  std::list<Stream> streams_;
};

}  // namespace

Config DeviceJson(const v1::Device& device) {
  return {{"id", device.id()},
          {"model", device.model()},
          {"driver", device.driver()},
          {"is_gpu", device.is_gpu()},
          {"compute_capability", device.compute_capability()},
          {"memory_bytes", device.memory_bytes()},
          {"cache_bytes", device.cache_bytes()},
          {"peak_bytes_per_second", device.peak_bytes_per_second()},
          {"measured_bytes_per_second", device.measured_bytes_per_second()},
          {"software_conversions", device.software_conversions()}};
}

absl::StatusOr<std::vector<std::string>> ReadServersFile(const std::string& path) {
  QD_ASSIGN_OR_RETURN(const std::string bytes, ReadFile(path, 1 << 24));
  const std::string text = absl::StrReplaceAll(DecodeText(bytes), {{"\r\n", "\n"}, {"\r", "\n"}});
  std::vector<std::string> servers;
  int number = 0;
  for (const std::string_view line : absl::StrSplit(text, '\n')) {
    ++number;
    const std::string_view address = absl::StripAsciiWhitespace(line.substr(0, line.find('#')));
    if (address.empty()) continue;
    if (!IsUnixAddress(address) &&
        (!HasPort(address) || !RE2::FullMatch(address, R"([\w.:%\[\]-]+)")))
      return Invalid(path, ", line ", number, ": \"", absl::CHexEscape(address.substr(0, 80)),
                     "\" is not one HOST:PORT or unix:PATH");
    servers.emplace_back(address);
  }
  if (servers.empty()) return Invalid(path, " lists no daemon");
  return servers;
}

Results Sweep::Run(absl::Status& first_failure) const {
  return Sweeper(*this, first_failure).Run();
}

}  // namespace quantd::bench
