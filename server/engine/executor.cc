#include "server/engine/executor.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <new>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "base/status_macros.h"
#include "kernels/cross_check.h"
#include "kernels/launch_list.h"
#include "server/engine/host_io.h"

namespace quantd {
namespace {

// The staged bytes, and room for results; on the device, room for scratch too.
constexpr int64_t kKeptHostBytes = kStagingBytes + (1 << 20);
constexpr int64_t kKeptDeviceBytes = 4 * kStagingBytes;

// Memory that is kept grows in powers of two, up to `most`.
int64_t KeptSize(int64_t bytes, int64_t most) {
  return std::min<int64_t>(std::bit_ceil<uint64_t>(std::max<int64_t>(bytes, 1 << 20)), most);
}

// With its batch. The factors of statistics are on the device before that.
bool IsCopied(const Buffer& buffer) { return buffer.staged() && !buffer.is<StatisticsBytes>(); }

}  // namespace

bool PinnedAllowance::Take(int64_t bytes) {
  for (int64_t left = left_; left >= bytes;) {
    if (left_.compare_exchange_weak(left, left - bytes)) return true;
  }
  return false;
}

// A batch's memory is: inputs, results, outputs, scratch. So one copy takes the inputs and the
// zeroed results in, and one brings the results and the outputs back. Before all that come the
// inputs that are on their way to retained memory.
class Executor::Layout {
 public:
  explicit Layout(std::span<Item* const> items) {
    const auto place = [&](const auto& chosen) {
      for (const Item* item : items) {
        Item::ForEachBuffer(*item, [&](const Buffer& buffer) {
          if (buffer.extent.bytes() > 0 && chosen(buffer))
            offsets_[&buffer] = Take(buffer.extent.bytes());
        });
      }
    };
    const auto own = [](const Buffer& buffer) { return buffer.retained.size == 0; };
    place([&](const Buffer& buffer) { return IsCopied(buffer) && !own(buffer); });
    inputs = end;
    place([&](const Buffer& buffer) { return IsCopied(buffer) && !buffer.output && own(buffer); });
    results = Take(std::ssize(items) * int64_t{sizeof(TaskResult)});
    outputs = end;
    place([](const Buffer& buffer) { return IsCopied(buffer) && buffer.output; });
    scratch = end;
    place([&](const Buffer& buffer) { return buffer.is<Scratch>() && own(buffer); });
    for (const Item* item : items) restored.push_back(Take(item->MeasureBytes()));
  }

  Plane PlaneOf(const Buffer& buffer, uint8_t* base) const {
    if (const auto* region = std::get_if<RegionBytes>(&buffer.location))
      return {region->mapping.data() + region->offset, buffer.pitch};
    return {buffer.retained.size > 0 ? buffer.retained.data() : Find(buffer, base),
            buffer.extent.row_bytes};
  }

  uint8_t* Find(const Buffer& buffer, uint8_t* base) const {
    const auto found = offsets_.find(&buffer);
    return base + (found == offsets_.end() ? 0 : found->second);
  }

  TaskResult* Results(uint8_t* base) const { return reinterpret_cast<TaskResult*>(base + results); }

  int64_t inputs = 0, results = 0, outputs = 0, scratch = 0, end = 0;
  std::vector<int64_t> restored;

 private:
  int64_t Take(int64_t bytes) { return std::exchange(end, end + RoundUp<int64_t>(bytes, 256)); }

  absl::flat_hash_map<const Buffer*, int64_t> offsets_;
};

absl::StatusOr<Memory> Executor::HostMemory(int64_t bytes) {
  if (bytes <= staging_.size) return staging_;
  const int64_t size = KeptSize(bytes, kKeptHostBytes);
  if (bytes <= size && pinned_.Take(size - allowed_)) {
    allowed_ = size;
    staging_ = {};
    QD_ASSIGN_OR_RETURN(staging_, device_.AllocateStaging(size));
    return staging_;
  }
  // Pinning for one batch would take longer than it saves.
  const std::shared_ptr<uint8_t[]> pageable(new (std::nothrow) uint8_t[bytes]);
  if (pageable == nullptr) return absl::ResourceExhaustedError("out of host memory");
  return Memory{{pageable, pageable.get()}, bytes};
}

absl::StatusOr<Memory> Executor::DeviceMemory(int64_t bytes) {
  if (bytes > kKeptDeviceBytes) return device_.Allocate(bytes);
  if (arena_.size < bytes) {
    arena_ = {};
    QD_ASSIGN_OR_RETURN(arena_, device_.Allocate(KeptSize(bytes, kKeptDeviceBytes)));
  }
  return arena_;
}

absl::Status Executor::CopyIn(std::span<Item* const> items, const Layout& layout, uint8_t* host,
                              uint8_t* device) {
  for (const Item* item : items) {
    const Buffer& values = item->buffers[kValues];
    if (values.staged() && values.retained.size > 0)
      QD_RETURN_IF_ERROR(stream_->CopyBytes(values.retained.data(), layout.Find(values, host),
                                            values.extent.bytes()));
  }
  return stream_->CopyBytes(device + layout.inputs, host + layout.inputs,
                            layout.outputs - layout.inputs);
}

absl::Status Executor::RunOnDevice(std::span<Item* const> items, const Layout& layout,
                                   uint8_t* host, uint8_t* device) {
  LaunchList list;
  for (size_t i = 0; i < items.size(); ++i) {
    const Item& item = *items[i];
    if (!item.status.ok()) continue;
    PerPart<Plane> planes;
    for (const Part part : kParts) planes[part] = layout.PlaneOf(item.buffers[part], device);
    TaskResult* result = layout.Results(device) + i;
    if (item.source)
      list.Add(*item.source,
               {planes[kValues], layout.PlaneOf(item.source_data, device),
                layout.PlaneOf(item.source_scale, device)},
               result, 0);
    if (item.measure != Measure::kInsteadOfCast) list.Add(item.cast, planes, result, 1);
    if (item.measure != Measure::kNothing)
      list.AddErrorMeasurement(item.cast, planes, device + layout.restored[i], result, 2);
  }
  const std::shared_ptr<void> watch = observer_.watch();
  absl::Status status;
  if (host != device) status = CopyIn(items, layout, host, device);
  if (status.ok()) status = list.Enqueue(*stream_);
  if (status.ok() && host != device)
    status = stream_->CopyBytes(host + layout.results, device + layout.results,
                                layout.scratch - layout.results);
  // Whatever was enqueued uses the memory, so this waits also after a failure.
  const absl::StatusOr<std::vector<double>> seconds = stream_->Finish();
  QD_RETURN_IF_ERROR(seconds.status());
  QD_RETURN_IF_ERROR(status);
  for (size_t i = 0; i < seconds->size(); ++i) {
    observer_.launched(list.launches()[i], (*seconds)[i]);
    timings_.push_back({list.launches()[i].kernel, list.launches()[i].bytes, (*seconds)[i]});
  }
  return absl::OkStatus();
}

// Few daemons need these kernels, so they are checked at their first use, and one that is wrong
// does not cost the device.
absl::Status Executor::CheckCalibrated(DType dtype) {
  if (checked_.contains(dtype)) return absl::OkStatus();
  const std::shared_ptr<void> watch = observer_.watch();
  QD_ASSIGN_OR_RETURN(CrossCheck check, CrossCheck::Create(device_));
  const absl::Status status = check.CompareCalibratedKernels(dtype);
  if (status.ok()) checked_.insert(dtype);
  if (!absl::IsInternal(status) || IsDeviceLost(status)) return status;
  return absl::FailedPreconditionError(
      absl::StrCat("casts with statistics fail their check, so use a daemon with --devices cpu: ",
                   status.message()));
}

absl::Status Executor::PlaceFactors(Item& item) {
  Buffer& buffer = item.buffers[kStatistics];
  const auto* bytes = std::get_if<StatisticsBytes>(&buffer.location);
  if (bytes == nullptr) return absl::OkStatus();
  absl::StatusOr<InputStatistics> statistics = ReadStatistics(*bytes);
  item.status.Update(statistics.status());
  if (!statistics.ok() || statistics->mean_squares.empty()) return absl::OkStatus();
  const auto upload = [&](uint8_t* to, void* from, int64_t size) {
    const std::shared_ptr<void> watch = observer_.watch();
    absl::Status copied = stream_->CopyBytes(to, from, size);
    QD_RETURN_IF_ERROR(stream_->Finish().status());
    return copied;
  };
  QD_ASSIGN_OR_RETURN(buffer.retained, factors_.Find(*std::move(statistics), bytes->block, upload));
  return absl::OkStatus();
}

absl::Status Executor::RunTogether(std::span<Item* const> items) {
  for (const Item* item : items) {
    if (item->cast.kernel.calibrated) QD_RETURN_IF_ERROR(CheckCalibrated(item->cast.kernel.dtype));
  }
  if (stream_ == nullptr) {
    QD_ASSIGN_OR_RETURN(stream_, device_.NewStream());
  }
  for (Item* item : items) {
    Buffer& values = item->buffers[kValues];
    if (item->retain) values.retained = retained_.Take(values.extent.bytes());
    QD_RETURN_IF_ERROR(PlaceFactors(*item));
  }
  const Layout layout(items);
  QD_ASSIGN_OR_RETURN(const Memory device, DeviceMemory(layout.end));
  QD_ASSIGN_OR_RETURN(const Memory host,
                      device_.info().is_gpu ? HostMemory(layout.scratch) : device);
  const auto copy = [&](bool outputs) {
    for (Item* item : items) {
      Item::ForEachBuffer(*item, [&](Buffer& buffer) {
        if (!item->status.ok() || buffer.output != outputs || buffer.is<Scratch>()) return;
        uint8_t* bytes = device_.info().is_gpu ? layout.Find(buffer, host.data())
                                               : layout.PlaneOf(buffer, host.data()).bytes;
        if (IsCopied(buffer))
          item->status =
              outputs ? WriteBuffer(buffer, roots_, bytes) : ReadBuffer(buffer, roots_, bytes);
        if (item->status.ok()) observer_.moved(buffer);
      });
    }
  };
  const bool has_files = device_.info().is_gpu && std::ranges::any_of(items, &Item::UsesFiles);
  const auto move = [&](bool outputs) {
    has_files ? observer_.copy_files([&] { copy(outputs); }) : copy(outputs);
  };
  move(/*outputs=*/false);
  std::memset(layout.Results(host.data()), 0, items.size() * sizeof(TaskResult));
  QD_RETURN_IF_ERROR(RunOnDevice(items, layout, host.data(), device.data()));
  for (size_t i = 0; i < items.size(); ++i) items[i]->result = layout.Results(host.data())[i];
  move(/*outputs=*/true);
  return absl::OkStatus();
}

absl::Status Executor::Run(std::span<Item* const> items) {
  absl::Status status = RunTogether(items);
  if (absl::IsResourceExhausted(status) && items.size() > 1) {
    // Only the item that does not fit should fail.
    for (Item* const& item : items) {
      if (const absl::Status alone = Run({&item, 1}); !IsDeviceLost(status)) status = alone;
    }
    return status;
  }
  // The item can go to another device, or to another daemon.
  const absl::Status told =
      IsDeviceLost(status)
          ? absl::UnavailableError(absl::StrCat("the device failed: ", status.message()))
          : status;
  for (Item* item : items) item->status.Update(told);
  return status;
}

}  // namespace quantd
