#include "client/checkpoint/verify/originals.h"

#include <algorithm>
#include <cstring>
#include <map>

#include "base/status_macros.h"
#include "client/checkpoint/choose/layers.h"
#include "client/checkpoint/steps/experts.h"
#include "client/job.h"

namespace quantd {
namespace {

uint32_t Rounded(DType dtype, float value) {
  const uint32_t bits = BitsOf(value);
  return dtype == DType::kBf16 ? (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
                               : NarrowScalar(dtype, value);
}

// Whether `kept` is `original`, or where their types differ, what that rounds to.
absl::StatusOr<bool> SameValues(const SourceTensor& kept, const SourceTensor& original) {
  if (kept->shape != original->shape) return false;
  const std::optional<DType> to = WideType(kept->dtype), from = WideType(original->dtype);
  const bool alike = kept->dtype == original->dtype;
  if (!alike && !(to && from)) return false;
  const int64_t to_size = alike ? 1 : SizeOf(to.value_or(DType::kF32));
  const int64_t from_size = alike ? 1 : SizeOf(from.value_or(DType::kF32));
  constexpr int64_t kPiece = 1 << 20;
  const int64_t count = kept->bytes / to_size;
  std::vector<uint8_t> found, expected;
  for (int64_t done = 0; done < count && found == expected; done += kPiece) {
    const int64_t items = std::min(kPiece, count - done);
    found.resize(items * to_size);
    expected.resize(items * from_size);
    QD_RETURN_IF_ERROR(
        kept.shard->file.Read(kept->offset + done * to_size, items * to_size, found.data()));
    QD_RETURN_IF_ERROR(original.shard->file.Read(original->offset + done * from_size,
                                                 items * from_size, expected.data()));
    if (alike || !to || !from) continue;
    std::vector<uint8_t> rounded(found.size());
    for (int64_t i = 0; i < items; ++i) {
      uint32_t bits = 0;
      std::memcpy(&bits, &expected[i * from_size], from_size);
      bits = Rounded(*to, WidenScalar(*from, bits));
      std::memcpy(&rounded[i * to_size], &bits, to_size);
    }
    expected = std::move(rounded);
  }
  return found == expected;
}

// Tools that go through a loader drop the tensors that it makes for itself.
bool IsRemade(const std::string& name, const Model& originals) {
  return name.ends_with(".inv_freq") ||
         (name.ends_with("lm_head.weight") && originals.Setting("tie_word_embeddings") == true);
}

// The originals under the names that the checkpoint has: a stack may be there as its matrices.
std::map<std::string, WideInput> Originals(const Model& originals,
                                           const std::map<std::string_view, const Step*>& found) {
  const Architecture architecture(originals);
  std::map<std::string, WideInput> inputs;
  for (const auto& [name, tensor] : originals.tensors) {
    std::vector<Step> parts;
    if (tensor->shape.size() == 3 && !found.contains(name)) {
      const ModuleInfo info = InfoOf(architecture, *tensor.entry);
      parts = SplitExperts(originals, architecture, tensor, info).value_or(parts);
    }
    if (std::ranges::none_of(parts, [&](const Step& part) { return found.contains(part.name); }))
      parts = {Step::Copying(tensor)};
    for (const Step& part : parts) inputs[part.name] = part.As<Copy>()->from;
    // The checkpoint may store a head that was tied to this.
    if (const std::string head = absl::StrCat(kUsualHead, ".weight");
        found.contains(head) && !originals.Find(head) && architecture.tie() == Tie::kLoose &&
        InfoOf(architecture, *tensor.entry).role == Role::kEmbedding)
      inputs[head] = {tensor};
  }
  return inputs;
}

}  // namespace

absl::StatusOr<std::vector<Step>> MatchOriginals(const std::vector<Step>& steps,
                                                 const Model& originals,
                                                 const std::function<absl::Status()>& go_on,
                                                 std::vector<std::string>& faults) {
  std::map<std::string_view, const Step*> found;
  for (const Step& step : steps) found[step.name] = &step;
  const std::map<std::string, WideInput> inputs = Originals(originals, found);
  for (const auto& [name, original] : inputs) {
    const auto step = found.find(name);
    if (step == found.end()) {
      if (!IsRemade(name, originals)) faults.push_back(name + " is missing");
    } else if (const auto* copy = step->second->As<Copy>();
               copy != nullptr && original.strides.transposed_rows == 0) {
      QD_RETURN_IF_ERROR(go_on());
      QD_ASSIGN_OR_RETURN(const bool same, SameValues(copy->from.tensor, original.tensor));
      if (!same) faults.push_back(name + " is not quantized, and differs from its original");
    }
  }
  std::vector<Step> comparisons;
  for (const Step& step : steps) {
    const auto* dequantize = step.As<Dequantize>();
    if (dequantize == nullptr) continue;
    const auto input = inputs.find(step.name);
    const Shape& shape = dequantize->to.tensor.shape;
    const std::optional<DType> dtype =
        input == inputs.end() ? std::nullopt : WideType(input->second.tensor->dtype);
    if (!dtype || input->second.tensor->shape != shape) {
      faults.push_back(absl::StrCat(originals.path.native(), " has no unquantized ", step.name,
                                    " of shape ", ShapeText(shape)));
      continue;
    }
    Compare compare{dequantize->from, input->second};
    compare.from.cast.kernel.dtype = *dtype;
    if (shape.size() == 3) compare.original.strides = dequantize->to.strides;
    comparisons.push_back({step.name, compare});
  }
  return comparisons;
}

}  // namespace quantd
