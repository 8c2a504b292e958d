// Runs one checked cast at once, with no Device.
#pragma once

#include <string>

#include "kernels/cast.h"

namespace quantd {

// If `global_scale` is not null, it gets what WriteGlobalScales gives.
void RunOnCpu(const Cast& cast, const Task& task, float* global_scale);
// Returns CUDA's complaint, if it has one.
std::string EnqueueOnGpu(const Cast& cast, const Task& task, float* global_scale, int device,
                         void* stream);

}  // namespace quantd
