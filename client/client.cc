#include "client/client.h"

#include <algorithm>
#include <atomic>
#include <iterator>
#include <numeric>
#include <set>
#include <utility>

#include "base/address.h"
#include "base/hash.h"
#include "base/source_fault.h"
#include "base/status_macros.h"
#include "client/amax_sets.h"
#include "client/interruption.h"
#include "client/probes.h"
#include "client/slab.h"
#include "kernels/names.h"

namespace quantd {
namespace {

using Stub = v1::QuantService::Stub;

// A slab of shared files is no message, and can be larger. One that is stored transposed is short
// runs of its file, and needs many rows to make them longer.
constexpr int64_t kFileSlabFactor = 2, kTransposedSlabFactor = 4;

// A calibrated cast's time on a GPU goes by its slabs' columns, whatever their rows, and each slab
// carries the statistics.
constexpr int64_t kCalibratedSlabFactor = 4;

// The most that a fused cast reads or writes for each byte of its op's result.
constexpr int64_t kFusedBytesFactor = 3;

// From the most cut up to the least.
enum class Route : uint8_t { kMessages, kFiles, kRegions };

Route RouteOf(const Job& job) {
  Route route = job.source ? RouteOf(*job.source) : Route::kRegions;
  for (const Part part : {kValues, kData, kResidual, kGradient, kSum, kWide}) {
    const Place& place = job.places[part];
    if (!job.cast.Uses(part) || std::holds_alternative<std::monostate>(place.where) ||
        std::holds_alternative<InRegion>(place.where))
      continue;
    route = std::min(route, Travels(place) ? Route::kMessages : Route::kFiles);
  }
  return route;
}

Cast::Alignment AlignmentOf(const Job& job) {
  const Cast::Alignment own = job.cast.WindowAlignment();
  if (!job.source) return own;
  const Cast::Alignment other = job.source->cast.WindowAlignment();
  return {std::lcm(own.rows, other.rows), std::lcm(own.columns, other.columns)};
}

// A daemon takes a window of one stored matrix, so each matrix must start where a window can.
void ChooseWhoTransposes(Job& job) {
  const int64_t run = job.places[kValues].transposed_rows;
  auto* file = std::get_if<InFile>(&job.places[kValues].where);
  if (run == 0 || file == nullptr) return;
  file->shared &= run >= job.cast.window.rows || run % AlignmentOf(job).rows == 0;
}

bool IsLocal(const Slab& slab) {
  return slab.cast.kernel.op == Op::kAmax && !slab.job->source && !slab.cast.kernel.hadamard &&
         slab.cast.kernel.fused == FusedOp::kNone && Travels(slab.job->places[kValues]);
}

int64_t PackedBytes(const Slab& slab) {
  if (RouteOf(*slab.job) == Route::kRegions) return 0;
  const FusedInfo& op = InfoOf(slab.cast.kernel.fused);
  const int64_t values = slab.cast.ExtentOf(kValues).bytes();
  return slab.cast.ExtentOf(kStatistics).bytes() +
         (op.id == FusedOp::kNone ? values
                                  : values / op.value_runs * op.result_runs * kFusedBytesFactor);
}

absl::Status CheckPlaces(const Job& job) {
  for (const Part part : kParts) {
    if (!job.Reads(part) && !job.Writes(part)) continue;
    const Extent extent = job.cast.ExtentOf(part);
    const Place& place = job.places[part];
    if (extent.bytes() > 0 && std::holds_alternative<std::monostate>(place.where))
      return Invalid(NameOf(part), " has no place");
    if (place.transposed_rows != 0 && (part != kValues || place.transposed_rows < 0 ||
                                       !std::holds_alternative<InFile>(place.where)))
      return Invalid("only values in a file can be stored transposed");
    if (place.pitch != 0 && place.pitch < job.StoredRowBytes(part))
      return Invalid("the pitch of ", NameOf(part), " is less than a row");
  }
  return absl::OkStatus();
}

absl::Status CheckJob(const Job& job) {
  if (!job.cast.window.whole()) return Invalid("a job casts a whole tensor");
  QD_RETURN_IF_ERROR(job.cast.Check());
  for (const Part part : {kGlobalScale, kRowCounts, kAmax, kSeed}) {
    if (job.cast.Uses(part))
      return Invalid("only the in-process library has ", NameOf(part), " in memory");
  }
  if (job.cast.kernel.fused != FusedOp::kNone &&
      (job.source || job.places[kValues].transposed_rows != 0))
    return Invalid("a fused op takes plain values");
  if (job.cast.kernel.calibrated != (job.statistics != nullptr))
    return Invalid("a job has statistics if its kernel is calibrated, and only then");
  if (job.statistics) QD_RETURN_IF_ERROR(job.statistics->Check(job.cast.window.columns));
  QD_RETURN_IF_ERROR(CheckPlaces(job));
  if (!job.source) return absl::OkStatus();
  Job source = *job.source;
  if (source.cast.kernel.op != Op::kDequantize || job.cast.kernel.dtype != DType::kBf16 ||
      source.cast.window.rows != job.cast.window.rows ||
      source.cast.window.columns != job.cast.window.columns) {
    return Invalid("its source must be a dequantize to BF16, of the same shape");
  }
  source.places[kValues] = {InMemory{}};
  return CheckJob(source);
}

bool IsIntact(const v1::QuantizeResult& result) {
  return result.checksum() == Checksum({result.data(), result.scale(), result.transposed_data(),
                                        result.transposed_scale(), result.sum(), result.wide()});
}
bool IsIntact(const v1::DequantizeResult& result) {
  return result.checksum() == Checksum({result.values()});
}
bool IsIntact(const v1::AmaxResult& /*result*/) { return true; }

// gRPC's own refusal of a large message reads as if the daemon were busy.
absl::Status CheckFits(const Fleet& fleet, const Slab& slab, int64_t bytes) {
  for (const auto& daemon : fleet.connections()) {
    const int64_t limit = daemon->info().limits().message_bytes();
    if (bytes <= limit || (slab.home != nullptr && slab.home != daemon.get())) continue;
    return Invalid(slab.job->name, ": ", bytes,
                   " bytes that must travel together are over the limit of ", limit, " at ",
                   daemon->address(), " (--max-message-bytes)");
  }
  return absl::OkStatus();
}

template <class Request, class Response>
absl::Status SendAs(grpc::Status (Stub::*rpc)(grpc::ClientContext*, const Request&, Response*),
                    const Fleet& fleet, std::chrono::milliseconds patience,
                    const SendOptions& options, std::span<Slab> slabs) {
  Request request;
  for (const Slab& slab : slabs) QD_RETURN_IF_ERROR(slab.Fill(*request.add_items()));
  QD_RETURN_IF_ERROR(CheckFits(fleet, slabs[0], request.ByteSizeLong()));
  Response response;
  const auto send = [&](Call& call) -> absl::Status {
    QD_RETURN_IF_ERROR(FromGrpc((call.stub().*rpc)(call.context(), request, &response)));
    if (response.results_size() != request.items_size())
      return absl::InternalError("the daemon's response lacks results");
    for (int i = 0; const auto& result : response.results()) {
      const Slab& slab = slabs[i++];
      QD_RETURN_IF_ERROR(About(slab.job->name, FromItemError(result.error())));
      if (slab.checksums && !IsIntact(result))
        return absl::DataLossError(slab.job->name +
                                   ": the response's bytes do not match their checksum");
    }
    return absl::OkStatus();
  };
  QD_RETURN_IF_ERROR(fleet.Send(send, patience, options));
  for (int i = 0; Slab& slab : slabs) QD_RETURN_IF_ERROR(slab.Take(response.results(i++)));
  return absl::OkStatus();
}

}  // namespace

Client::Client(ClientOptions options, Fleet fleet)
    : options_(std::move(options)),
      fleet_(std::move(fleet)),
      size_{.slab_bytes = options_.slab_bytes},
      pool_(std::make_unique<ThreadPool>(options_.calls_in_flight *
                                         static_cast<int>(options_.servers.size()))),
      homes_(std::make_shared<RegionHomes>()),
      room_(std::make_shared<RetainedRoom>(fleet_)) {
  for (const auto& connection : fleet_.connections()) {
    checksums_ |= !IsUnixAddress(connection->address());
    const v1::Limits& limits = connection->info().limits();
    size_ = size_.Within(limits.message_bytes(), limits.queued_bytes(), limits.items_per_request());
  }
}

absl::StatusOr<Client> Client::Connect(const ClientOptions& options) {
  QD_ASSIGN_OR_RETURN(Fleet fleet,
                      Fleet::Open(options.servers, options.connections, options.credentials));
  return Client(options, std::move(fleet));
}

std::vector<Window> Client::Slice(const Job& job) const {
  const Route route = RouteOf(job);
  if (route == Route::kRegions) return {job.cast.window};
  int64_t bytes = size_.slab_bytes * (route == Route::kFiles ? kFileSlabFactor : 1);
  if (job.places[kValues].transposed_rows != 0) bytes = size_.slab_bytes * kTransposedSlabFactor;
  if (job.statistics) bytes = std::max(bytes, size_.slab_bytes * kCalibratedSlabFactor);
  if (job.cast.kernel.fused != FusedOp::kNone) bytes /= kFusedBytesFactor;
  const Window& whole = job.cast.window;
  const int64_t run = Travels(job.places[kValues]) ? 0 : job.places[kValues].transposed_rows;
  std::vector<Window> windows;
  Window matrix = whole;
  do {
    if (run != 0) matrix.rows = std::min(run, whole.rows - matrix.row);
    std::ranges::copy(SliceWindow(matrix, AlignmentOf(job),
                                  std::max<int64_t>(bytes / SizeOf(job.cast.kernel.dtype), 1)),
                      std::back_inserter(windows));
    matrix.row += matrix.rows;
  } while (matrix.row < whole.rows);
  return windows;
}

// The slabs of an amax set lie together, and have its number, unless one slab is all of it.
absl::StatusOr<std::vector<Slab>> Client::Cut(std::span<Job> jobs) const {
  std::vector<Slab> slabs;
  for (const AmaxSet& set : AmaxSetsOf(jobs)) {
    const size_t first = slabs.size();
    for (const size_t index : set) {
      Job& job = jobs[index];
      QD_ASSIGN_OR_RETURN(const Connection* home, About(job.name, homes_->Find(fleet_, job)));
      for (const Window& window : Slice(job)) {
        slabs.push_back({&job, {job.cast.kernel, window, job.cast.options}, checksums_, {}, home});
        // A row of fp8-row cannot be cut. It is refused before anything is read.
        if (job.Reads(kValues) && Travels(job.places[kValues]) && !IsLocal(slabs.back()))
          QD_RETURN_IF_ERROR(
              CheckFits(fleet_, slabs.back(), slabs.back().cast.ExtentOf(kValues).bytes()));
      }
    }
    if (slabs.size() - first == 1 || !jobs[set[0]].cast.NeedsAmaxPass()) continue;
    for (Slab& slab : std::span(slabs).subspan(first)) slab.amax_set = set[0] + 1;
  }
  return slabs;
}

// A set that cannot go in one call is read for its amax first, and is then no set.
absl::Status Client::SupplyAmaxes(std::span<Slab> slabs, const Progress& progress) const {
  std::vector<Job> passes;
  // For each pass, the slabs that wait for it.
  std::vector<std::span<Slab>> waiting;
  for (const std::span<Slab> set : Inseparable(slabs)) {
    if (set[0].amax_set == 0 ||
        (std::ssize(set) <= size_.items && room_->Suits(set, size_.slab_bytes)))
      continue;
    for (size_t i = 0; i < set.size(); ++i) {
      if (i > 0 && set[i].job == set[i - 1].job) continue;
      passes.push_back(set[i].job->AmaxPass());
      waiting.push_back(set);
    }
  }
  if (passes.empty()) return absl::OkStatus();
  const Progress uncounted = [&](int64_t /*bytes*/) { return progress(0); };
  QD_RETURN_IF_ERROR(Run(passes, progress ? uncounted : nullptr));
  for (size_t i = 0; i < passes.size(); ++i) {
    for (Slab& slab : waiting[i]) {
      const auto raise = [](std::optional<float>& amax, float found) {
        amax = FloatFrom(std::max(BitsOf(amax.value_or(0)), BitsOf(found)));
      };
      raise(slab.cast.options.amax, passes[i].amax);
      if (slab.cast.kernel.hadamard)
        raise(slab.cast.options.transposed_amax, passes[i].transposed_amax);
      slab.amax_set = 0;
    }
  }
  return absl::OkStatus();
}

// Runs of slabs that make one call each.
std::vector<std::span<Slab>> Client::Pack(std::span<Slab> slabs) const {
  std::vector<std::span<Slab>> calls;
  int64_t bytes = 0;
  for (const std::span<Slab> more : Inseparable(slabs)) {
    int64_t size = 0;
    for (const Slab& slab : more) size += PackedBytes(slab);
    const Slab* first = calls.empty() ? nullptr : calls.back().data();
    if (first != nullptr && first->cast.kernel.op == more[0].cast.kernel.op &&
        IsLocal(*first) == IsLocal(more[0]) && first->home == more[0].home &&
        bytes + size <= size_.slab_bytes &&
        std::ssize(calls.back()) + std::ssize(more) <= size_.items) {
      calls.back() = {calls.back().data(), calls.back().size() + more.size()};
      bytes += size;
    } else {
      calls.push_back(more);
      bytes = size;
    }
  }
  return calls;
}

absl::Status Client::Send(std::span<Slab> slabs, Interruption* interruption) const {
  // A region is in use until its call has been answered, so that is always waited for. It does not
  // outlast its connection.
  const SendOptions how =
      slabs[0].home != nullptr
          ? SendOptions{.only = slabs[0].home}
          : SendOptions{nullptr, interruption, options_.reconnect, options_.on_waiting};
  const Op op = slabs[0].cast.kernel.op;
  if (IsLocal(slabs[0])) {
    for (Slab& slab : slabs) QD_RETURN_IF_ERROR(slab.FindAmax());
  } else if (op == Op::kAmax) {
    QD_RETURN_IF_ERROR(SendAs(&Stub::Amax, fleet_, options_.patience, how, slabs));
  } else if (op == Op::kQuantize) {
    const std::shared_ptr<void> room = room_->Take(slabs);
    QD_RETURN_IF_ERROR(SendAs(&Stub::Quantize, fleet_, options_.patience, how, slabs));
  } else {
    QD_RETURN_IF_ERROR(SendAs(&Stub::Dequantize, fleet_, options_.patience, how, slabs));
  }
  const Slab* refused = nullptr;
  for (const Slab& slab : slabs) {
    // One slab spoils its whole set, and its own amax tells which.
    if (slab.result.nonfinite && slab.job->refuse_nonfinite &&
        (refused == nullptr || slab.result.amax > refused->result.amax))
      refused = &slab;
  }
  return refused == nullptr ? absl::OkStatus()
                            : SourceFault(refused->job->name, " holds a NaN or an infinity");
}

absl::Status Client::Run(std::span<Job> jobs, const Progress& progress) const {
  std::set<std::string> formats;
  for (Job& job : jobs) {
    QD_RETURN_IF_ERROR(About(job.name, CheckJob(job)));
    ChooseWhoTransposes(job);
    if (job.cast.kernel.op != Op::kAmax) formats.insert(NameOf(job.cast.kernel.format));
    if (job.source) formats.insert(NameOf(job.source->cast.kernel.format));
  }
  for (const auto& connection : fleet_.connections()) {
    for (const std::string& format : formats) QD_RETURN_IF_ERROR(connection->CheckFormat(format));
  }
  QD_ASSIGN_OR_RETURN(std::vector<Slab> slabs, Cut(jobs));
  QD_RETURN_IF_ERROR(SupplyAmaxes(slabs, progress));

  const auto interruption =
      progress ? std::make_unique<Interruption>([&] { return progress(0); }) : nullptr;
  const std::vector<std::span<Slab>> calls = Pack(slabs);
  QD_RETURN_IF_ERROR(pool_->ForUntilError(std::ssize(calls), [&](int64_t index) -> absl::Status {
    QD_RETURN_IF_ERROR(Send(calls[index], interruption.get()));
    int64_t bytes = 0;
    for (const Slab& slab : calls[index]) bytes += slab.cast.ExtentOf(kValues).bytes();
    return progress ? progress(bytes) : absl::OkStatus();
  }));
  if (interruption != nullptr) QD_RETURN_IF_ERROR(interruption->status());

  for (Job& job : jobs) job.amax = job.transposed_amax = 0, job.nonfinite = false, job.error = {};
  for (const Slab& slab : slabs) {
    Job& job = *slab.job;
    job.amax = FloatFrom(std::max(BitsOf(job.amax), slab.result.amax));
    job.transposed_amax =
        FloatFrom(std::max(BitsOf(job.transposed_amax), slab.result.transposed_amax));
    job.global_scale = slab.result.global_scale;
    job.transposed_global_scale = slab.result.transposed_global_scale;
    job.nonfinite |= slab.result.nonfinite;
    job.error += slab.result.error;
  }
  return absl::OkStatus();
}

bool Client::Shares(const InFile& file, bool write) const {
  return SharesFile(fleet_, *pool_, file, write);
}

absl::StatusOr<std::vector<QuantizedTensor>> Client::Quantize(std::span<const TensorView> tensors,
                                                              std::string_view format,
                                                              const CastOptions& options) const {
  QD_ASSIGN_OR_RETURN(const Format parsed, ParseFormat(format));
  std::vector<QuantizedTensor> outputs;
  outputs.reserve(tensors.size());
  std::vector<Job> jobs;
  for (const TensorView& tensor : tensors) {
    Job job{absl::StrCat("tensor ", jobs.size()),
            {{Op::kQuantize, parsed, tensor.dtype},
             Window::Whole(tensor.rows, tensor.columns),
             options}};
    QD_RETURN_IF_ERROR(About(job.name, job.cast.Check()));
    QuantizedTensor& output =
        outputs.emplace_back(parsed, options.scale_layout, tensor.rows, tensor.columns);
    output.data.resize(job.cast.ExtentOf(kData).bytes());
    output.scale.resize(job.cast.ExtentOf(kScale).bytes());
    job.places = {Place{InMemory{const_cast<void*>(tensor.values)}, tensor.pitch},
                  Place{InMemory{output.data.data()}}, Place{InMemory{output.scale.data()}}};
    jobs.push_back(std::move(job));
  }
  QD_RETURN_IF_ERROR(Run(jobs));
  for (size_t i = 0; i < jobs.size(); ++i) {
    outputs[i].global_scale = jobs[i].global_scale;
    outputs[i].nonfinite = jobs[i].nonfinite;
  }
  return outputs;
}

absl::StatusOr<std::vector<std::vector<uint8_t>>> Client::Dequantize(
    std::span<const QuantizedTensor> tensors, DType dtype) const {
  std::vector<std::vector<uint8_t>> outputs;
  std::vector<Job> jobs;
  for (const QuantizedTensor& tensor : tensors) {
    Job job{absl::StrCat("tensor ", jobs.size()),
            {{Op::kDequantize, tensor.format, dtype},
             Window::Whole(tensor.rows, tensor.columns),
             {.scale_layout = tensor.scale_layout}}};
    if (tensor.format->has_global_scale) job.cast.options.global_scale = tensor.global_scale;
    QD_RETURN_IF_ERROR(About(job.name, job.cast.Check()));
    if (std::ssize(tensor.data) != job.cast.ExtentOf(kData).bytes() ||
        std::ssize(tensor.scale) != job.cast.ExtentOf(kScale).bytes()) {
      return Invalid(job.name, ": the sizes of its data and scale do not suit its shape");
    }
    job.places = {Place{InMemory{outputs.emplace_back(job.cast.ExtentOf(kValues).bytes()).data()}},
                  Place{InMemory{const_cast<uint8_t*>(tensor.data.data())}},
                  Place{InMemory{const_cast<uint8_t*>(tensor.scale.data())}}};
    jobs.push_back(std::move(job));
  }
  QD_RETURN_IF_ERROR(Run(jobs));
  return outputs;
}

}  // namespace quantd
