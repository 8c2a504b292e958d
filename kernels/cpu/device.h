// The CPU back end.
#pragma once

#include <memory>
#include <string>

#include "kernels/device.h"

namespace quantd::cpu {

// A device whose streams share `threads` threads, and do their work as it is enqueued.
std::unique_ptr<Device> NewDevice(std::string id, int threads);

}  // namespace quantd::cpu
