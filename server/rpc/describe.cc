#include "server/rpc/describe.h"

#include <unistd.h>

#include <array>

#include "base/version.h"
#include "kernels/names.h"

namespace quantd {
namespace {

void Describe(const FormatInfo& format, v1::FormatDescription& description) {
  description.set_name(format.name);
  for (const Rule rule : format.rules) {
    if (rule != Rule::kNone) description.add_rules(NameOf(rule));
  }
  description.set_element_type(format.element_type);
  description.set_element_bits(format.element_bits);
  description.set_scale_type(format.scale_type);
  description.set_region_rows(format.region_rows);
  description.set_region_columns(format.region_columns);
  description.set_ragged(format.ragged);
  description.set_transposes(format.transposes);
  description.set_inline_scales(format.inline_scales);
  description.set_has_global_scale(format.has_global_scale);
  description.set_block_rows(format.block_rows);
}

void Describe(const DeviceInfo& device, const absl::Status& loss, v1::LostDevice& description) {
  description.set_id(device.id);
  description.set_model(device.model);
  description.set_reason(loss.message());
}

}  // namespace

v1::GetInfoResponse Describe(const Engine& engine) {
  v1::GetInfoResponse info;
  info.set_version(kVersion);
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  info.set_host(host.data());
  for (const FailedDevice& failed : engine.devices().failed)
    Describe(failed.info, failed.why, *info.add_lost_devices());
  for (size_t index = 0; const ReadyDevice& ready : engine.devices().devices) {
    if (const absl::Status loss = engine.LossOf(index++); !loss.ok()) {
      Describe(ready.info(), loss, *info.add_lost_devices());
      continue;
    }
    v1::Device& device = *info.add_devices();
    device.set_id(ready.info().id);
    device.set_model(ready.info().model);
    device.set_driver(ready.info().driver);
    device.set_is_gpu(ready.info().is_gpu);
    device.set_compute_capability(ready.info().compute_capability);
    device.set_memory_bytes(ready.info().memory_bytes);
    device.set_cache_bytes(ready.info().cache_bytes);
    device.set_peak_bytes_per_second(ready.peak_bytes_per_second());
    device.set_measured_bytes_per_second(ready.measured_bytes_per_second);
    device.set_software_conversions(ready.software_conversions);
  }
  for (const FormatInfo& format : kFormats) Describe(format, *info.add_formats());
  v1::Limits& limits = *info.mutable_limits();
  limits.set_message_bytes(engine.limits().max_message_bytes);
  limits.set_items_per_request(engine.limits().max_items);
  limits.set_rank(engine.limits().max_rank);
  limits.set_queued_bytes(engine.limits().max_queued_bytes);
  limits.set_regions_per_lease(engine.limits().max_regions);
  limits.set_retained_bytes(engine.retained_bytes());
  info.set_cpu_reason(engine.devices().cpu_reason);
  info.set_file_buffers(!engine.roots().empty());
  info.set_transposed_files(true);
  return info;
}

}  // namespace quantd
