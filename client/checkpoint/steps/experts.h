// A layer's experts, where a model stacks them in 3-D tensors.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "client/checkpoint/model/architecture.h"
#include "client/checkpoint/steps/plan.h"

namespace quantd {

// Whatever its layout, and in a draft layer or a tower too.
bool IsExpertStack(const TensorEntry& tensor, const ModuleInfo& info);
// The module that holds all the routed experts of this tensor's layer, as the engines name it.
// Empty if the tensor is no matrix of theirs.
std::string HolderOf(const TensorEntry& tensor, const ModuleInfo& info);

// Copies of `experts.N.gate_proj.weight` and the like, as [out, in] matrices. Loaders that are
// given a quantized stack take it without complaint, and compute nonsense. A layout that the
// model's type and sizes do not settle is an error.
absl::StatusOr<std::vector<Step>> SplitExperts(const Model& model, const Architecture& architecture,
                                               const SourceTensor& stack, const ModuleInfo& info);

// The reverse, among the steps that restore a model whose loaders know its unquantized experts only
// as stacks. They would start any others from random numbers. Returns the modules of those that it
// could not stack.
std::vector<std::string> RestackExperts(const Architecture& architecture, Plan& plan);

}  // namespace quantd
