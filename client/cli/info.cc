#include <iostream>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/json.h"
#include "base/printable.h"
#include "base/status_macros.h"
#include "client/bench/sweep.h"
#include "client/cli/commands.h"
#include "client/cli/progress.h"

namespace quantd {
namespace {

std::string AsText(const std::string& address, const v1::GetInfoResponse& info) {
  std::string text =
      absl::StrFormat("quantd %s on %s (%s)\n", info.version(), info.host(), address);
  if (!info.cpu_reason().empty())
    absl::StrAppend(&text, "Serving from the CPU, because ", info.cpu_reason(), "\n");
  for (const v1::Device& device : info.devices()) {
    absl::StrAppendFormat(
        &text, "%s: %s (%s), %s, peak %.0f GB/s, copies %.0f GB/s%s\n", device.id(), device.model(),
        device.driver(), FormatBytes(static_cast<double>(device.memory_bytes())),
        device.peak_bytes_per_second() / 1e9, device.measured_bytes_per_second() / 1e9,
        device.software_conversions() ? ", converting in software" : "");
  }
  for (const v1::LostDevice& device : info.lost_devices())
    absl::StrAppend(&text, device.id(), ": ", device.model(), ", LOST: ", device.reason(), "\n");
  absl::StrAppendFormat(
      &text,
      "Formats: %s\nLimits: %d MiB a message, %d items a request, %d MiB in progress\nFile "
      "buffers: %s\n",
      absl::StrJoin(info.formats(), " ",
                    [](std::string* out, const auto& format) { out->append(format.name()); }),
      info.limits().message_bytes() >> 20, info.limits().items_per_request(),
      info.limits().queued_bytes() >> 20, info.file_buffers() ? "on" : "off");
  return text;
}

Config AsJson(const std::string& address, const v1::GetInfoResponse& info) {
  const v1::Limits& limits = info.limits();
  Config json = {{"address", address},
                 {"version", info.version()},
                 {"host", info.host()},
                 {"cpu_reason", info.cpu_reason()},
                 {"file_buffers", info.file_buffers()},
                 {"limits",
                  {{"message_bytes", limits.message_bytes()},
                   {"items_per_request", limits.items_per_request()},
                   {"rank", limits.rank()},
                   {"queued_bytes", limits.queued_bytes()},
                   {"regions_per_lease", limits.regions_per_lease()}}}};
  for (const v1::FormatDescription& format : info.formats()) {
    json["formats"][format.name()] =
        std::vector<std::string>(format.rules().begin(), format.rules().end());
  }
  for (const char* list : {"devices", "lost_devices"}) json[list] = Config::array();
  for (const v1::Device& device : info.devices())
    json["devices"].push_back(bench::DeviceJson(device));
  for (const v1::LostDevice& device : info.lost_devices()) {
    json["lost_devices"].push_back(
        {{"id", device.id()}, {"model", device.model()}, {"reason", device.reason()}});
  }
  return json;
}

}  // namespace

absl::Status RunInfo(const CommonFlags& common) {
  QD_ASSIGN_OR_RETURN(const Daemons daemons, Daemons::Open(common.daemons));
  for (const absl::Status& status : daemons.client.fleet().unreached()) Warn(status.message());
  Config json = Config::array();
  std::vector<std::string> texts;
  for (const auto& connection : daemons.client.fleet().connections()) {
    const std::string address = daemons.private_daemon ? "private" : connection->address();
    json.push_back(AsJson(address, connection->info()));
    texts.push_back(AsText(address, connection->info()));
  }
  std::cout << (common.json ? Dump(json) : absl::StrJoin(texts, "\n"));
  const size_t unreached = daemons.client.fleet().unreached().size();
  return unreached == 0
             ? absl::OkStatus()
             : absl::UnavailableError(absl::StrCat("daemons that did not answer: ", unreached));
}

}  // namespace quantd
