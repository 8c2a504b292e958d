#pragma once

#include "base/thread_pool.h"
#include "kernels/device.h"

namespace quantd::cpu {

// Cuts the tasks into tiles and runs them on `pool`. With `software`, no vector step encodes or
// decodes an element.
void Run(const Launch& launch, bool software, ThreadPool& pool);

}  // namespace quantd::cpu
