#include "client/checkpoint/steps/experts.h"

#include <algorithm>
#include <map>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "base/status_macros.h"
#include "client/checkpoint/model/names.h"

namespace quantd {
namespace {

// Whether a stack's shape suits a layout. Sizes that the config lacks are negative.
bool Fits(const Shape& shape, bool is_down, bool inputs_first, int64_t hidden, int64_t inner) {
  const int64_t inputs = shape[inputs_first ? 1 : 2], outputs = shape[inputs_first ? 2 : 1];
  if (!is_down && outputs % 2 != 0) return false;
  return (hidden < 0 || hidden == (is_down ? outputs : inputs)) &&
         (inner < 0 || inner == (is_down ? inputs : outputs / 2));
}

// The two stacks of a layer can agree on their sizes in one layout only.
bool LayerFits(const Model& model, const SourceTensor& gate_up, const SourceTensor& down,
               bool inputs_first) {
  int64_t hidden = Count(model.Setting("hidden_size")), inner = -1;
  if (gate_up) {
    if (!Fits(gate_up->shape, false, inputs_first, hidden, inner)) return false;
    hidden = gate_up->shape[inputs_first ? 1 : 2];
    inner = gate_up->shape[inputs_first ? 2 : 1] / 2;
  }
  return !down || Fits(down->shape, true, inputs_first, hidden, inner);
}

absl::StatusOr<bool> HasInputsFirst(const Model& model, const Architecture& architecture,
                                    const std::string& holder) {
  const auto find = [&](const char* name) {
    for (const char* suffix : {"", ".weight"}) {
      SourceTensor tensor = model.Find(architecture.StackName(holder, name) + suffix);
      if (tensor && tensor->shape.size() == 3) return tensor;
    }
    return SourceTensor{};
  };
  const Stacking stacking = architecture.stacking();
  if (stacking == Stacking::kUnknown || stacking == Stacking::kInterleaved) {
    return Invalid("quantd does not know how model_type \"", architecture.model_type(),
                   "\" lays out stacked experts");
  }
  const auto fits = [&](bool inputs_first, Stacking own) {
    return (stacking == own || stacking == Stacking::kEither) &&
           LayerFits(model, find("gate_up_proj"), find("down_proj"), inputs_first);
  };
  const bool inputs_first = fits(true, Stacking::kInputsFirst);
  if (inputs_first != fits(false, Stacking::kOutputsFirst)) return inputs_first;
  return Invalid("the layout of these experts is ambiguous: their shapes fit ",
                 inputs_first ? "both layouts" : "no layout", " of ", architecture.model_type(),
                 " and its hidden_size");
}

absl::StatusOr<std::vector<Step>> SplitStack(const Model& model, const Architecture& architecture,
                                             const SourceTensor& stack, const ModuleInfo& info) {
  const std::string holder = HolderOf(*stack.entry, info);
  const bool is_down = info.holds == "down_proj";
  if (info.holds.empty())
    return Invalid("quantd does not know the layout of stacked experts of this name");
  QD_ASSIGN_OR_RETURN(const bool inputs_first, HasInputsFirst(model, architecture, holder));

  const Shape& shape = stack->shape;
  const int64_t size = SizeOf(WideType(stack->dtype).value_or(DType::kF32));
  const int64_t columns = shape[inputs_first ? 1 : 2];
  const int64_t rows = shape[inputs_first ? 2 : 1] / (is_down ? 1 : 2);
  const auto names = is_down ? std::vector{"down_proj"} : std::vector{"gate_proj", "up_proj"};
  std::vector<Step> steps;
  for (int64_t expert = 0; expert < shape[0]; ++expert) {
    int64_t offset = stack->offset + expert * shape[1] * shape[2] * size;
    for (const char* name : names) {
      const auto part = std::make_shared<TensorEntry>(Entry(
          absl::StrCat(holder, ".", expert, ".", name, ".weight"), stack->dtype, {rows, columns}));
      part->offset = std::exchange(offset, offset + (inputs_first ? rows * size : part->bytes));
      Step& step = steps.emplace_back(Step::Copying({stack.shard, part.get(), part}));
      if (inputs_first) std::get<Copy>(step.action).from.strides = {shape[2] * size, rows};
    }
  }
  return steps;
}

// Makes one stack of `steps`, which write a layer's experts in the stack's order.
void Stack(const std::vector<Step*>& steps, const std::string& name, int64_t per_expert,
           bool inputs_first) {
  const TensorEntry part = steps[0]->wide_output().tensor;
  const int64_t size = SizeOf(WideType(part.dtype).value_or(DType::kF32));
  const int64_t rows = part.shape[0], outputs = rows * per_expert;
  Shape shape = {std::ssize(steps) / per_expert, outputs, part.shape[1]};
  if (inputs_first) std::swap(shape[1], shape[2]);
  for (int64_t i = 0; Step* step : steps) {
    WideOutput& output = step->wide_output();
    output.tensor = Entry(name, part.dtype, shape);
    output.offset = i / per_expert * per_expert * part.bytes +
                    i % per_expert * (inputs_first ? rows * size : part.bytes);
    if (inputs_first) output.strides = {outputs * size, rows};
    ++i;
  }
}

// The steps of a stack in its order, or none if they are not all there and alike.
std::vector<Step*> PartsOf(const std::map<std::string, Step*>& layer, const std::string& prefix,
                           const std::vector<const char*>& names) {
  std::vector<Step*> steps;
  for (size_t i = 0; i < layer.size() / 3 * names.size(); ++i) {
    const auto found = layer.find(
        absl::StrCat(prefix, ".", i / names.size(), ".", names[i % names.size()], ".weight"));
    if (found == layer.end()) return {};
    const TensorEntry& part = steps.emplace_back(found->second)->wide_output().tensor;
    const TensorEntry& first = steps[0]->wide_output().tensor;
    if (part.bytes == 0 || !WideType(part.dtype) || part.dtype != first.dtype ||
        part.shape != first.shape)
      return {};
  }
  return steps;
}

}  // namespace

std::vector<std::string> RestackExperts(const Architecture& architecture, Plan& plan) {
  std::vector<std::string> failed;
  if (!architecture.loads_only_stacks()) return failed;
  std::map<std::string, std::map<std::string, Step*>> layers;
  for (Step& step : plan.steps) {
    const std::string_view prefix = ExpertsOf(step.name);
    if (!prefix.empty() && step.name.ends_with(".weight") &&
        step.wide_output().tensor.shape.size() == 2)
      layers[std::string(prefix)][step.name] = &step;
  }
  for (const auto& [prefix, layer] : layers) {
    const std::vector<Step*> gate_up = PartsOf(layer, prefix, {"gate_proj", "up_proj"});
    const std::vector<Step*> down = PartsOf(layer, prefix, {"down_proj"});
    if (down.empty() || gate_up.size() + down.size() != layer.size()) {
      failed.push_back(prefix);
      continue;
    }
    // Where either layout may come, transformers tells them by shape, and leaves a square as it is.
    const Shape& sizes = down[0]->wide_output().tensor.shape;
    const bool square = sizes[0] == sizes[1] || sizes[0] == 2 * sizes[1];
    const bool inputs_first = architecture.stacking() == Stacking::kInputsFirst ||
                              (architecture.stacking() == Stacking::kEither && !square);
    Stack(gate_up, architecture.StackName(prefix, "gate_up_proj"), 2, inputs_first);
    Stack(down, architecture.StackName(prefix, "down_proj"), 1, inputs_first);
  }
  std::ranges::stable_sort(plan.steps, {}, [](const Step& step) {
    return std::tie(step.wide_output().tensor.name, step.wide_output().offset);
  });
  return failed;
}

bool IsExpertStack(const TensorEntry& tensor, const ModuleInfo& info) {
  return tensor.shape.size() == 3 && !HolderOf(tensor, info).empty();
}

std::string HolderOf(const TensorEntry& tensor, const ModuleInfo& info) {
  if (tensor.shape.size() < 2 || tensor.bytes == 0 || !WideType(tensor.dtype) ||
      absl::StrContains(LeafOf(tensor.name), "bias") || info.kind == Kind::kRouter)
    return "";
  const std::string_view experts = ExpertsOf(tensor.name);
  if (!experts.empty() || info.kind != Kind::kStack) return std::string(experts);
  return absl::StrCat(ModuleOf(absl::StripSuffix(tensor.name, ".weight")), ".experts");
}

absl::StatusOr<std::vector<Step>> SplitExperts(const Model& model, const Architecture& architecture,
                                               const SourceTensor& stack, const ModuleInfo& info) {
  absl::StatusOr<std::vector<Step>> steps = SplitStack(model, architecture, stack, info);
  if (steps.ok()) return steps;
  return Invalid("tensor ", stack->name, " ", ShapeText(stack->shape), ": ",
                 steps.status().message(),
                 "; to leave them unquantized, give --skip 're:.*experts'");
}

}  // namespace quantd
