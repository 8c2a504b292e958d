#include "client/checkpoint/steps/step.h"

#include <utility>

namespace quantd {
namespace {

template <class Visit>
void ForEachOutput(const Step& step, const Visit& visit) {
  const auto if_written = [&](const TensorEntry& entry) {
    if (!entry.dtype.empty()) visit(entry);
  };
  if (const auto* quantize = step.As<Quantize>()) {
    for (const TensorEntry& entry : quantize->to) if_written(entry);
    if_written(quantize->global_scale);
  } else if (const auto* pass = step.As<Pass>()) {
    for (const TensorEntry* entry : {&pass->data, &pass->scale, &pass->global_scale})
      if_written(*entry);
  } else if (step.As<Compare>() == nullptr && step.wide_output().offset == 0) {
    visit(step.wide_output().tensor);
  }
  for (const Constant& constant : step.constants) visit(constant.tensor);
}

}  // namespace

std::string_view TextOf(Reason reason) {
  switch (reason) {
    case Reason::kVector:
      return "norm, bias or other vector";
    case Reason::kNotFloat:
      return "not BF16, F16 or F32";
    case Reason::kNotLinear:
      return "not a linear layer's weight";
    case Reason::kEmbedding:
      return "embedding";
    case Reason::kHead:
      return "output head";
    case Reason::kTied:
      return "tied to another layer";
    case Reason::kNorm:
      return "norm";
    case Reason::kRouter:
      return "router";
    case Reason::kGate:
      return "small gate or projection";
    case Reason::kTower:
      return "vision or audio module";
    case Reason::kDraft:
      return "draft layer";
    case Reason::kConv1d:
      return "Conv1D layer, which loaders do not decompress";
    case Reason::kUnknownStack:
      return "stacked experts of a layout that quantd does not know";
    case Reason::kStackForEngines:
      return "stacked experts, which need --for vllm or sglang";
    case Reason::kOwnDialectOnly:
      return "gpt-oss experts, which need --dialect mxfp4";
    case Reason::kNotExperts:
      return "the mxfp4 dialect holds only experts";
    case Reason::kColumns16:
      return "columns are not a multiple of 16";
    case Reason::kColumns32:
      return "columns are not a multiple of 32";
    case Reason::kIntegersOnly:
      return "an embedding or a head takes only the integer schemes";
    case Reason::kBySize:
      return "as --size chose";
    case Reason::kColumns64:
      return "columns are not a multiple of 64";
    case Reason::kColumns128:
      return "columns are not a multiple of 128";
    case Reason::kSetToKeep:
      return "set to keep";
    case Reason::kAsStored:
      return "already in its format";
    case Reason::kSkipped:
      return "named by --skip";
    case Reason::kTooLossy:
      return "below --min-sqnr";
    case Reason::kFused:
      return "fused with a layer that is kept";
    case Reason::kForLoader:
      return "a loader would not take it quantized";
    case Reason::kNotQuantized:
      return "not quantized";
  }
  return "";
}

TensorEntry Entry(std::string name, std::string dtype, Shape shape) {
  const int64_t bytes = TensorBytes(dtype, shape).value();
  return {std::move(name), std::move(dtype), std::move(shape), 0, bytes};
}

Constant FloatConstant(std::string name, Shape shape, float value) {
  return {Entry(std::move(name), "F32", std::move(shape)),
          {reinterpret_cast<const char*>(&value), sizeof(value)}};
}

Step Step::Copying(const SourceTensor& tensor, std::optional<Reason> reason) {
  return {tensor->name, Copy{{tensor}, {*tensor.entry}}, reason};
}

const Cast* Step::cast() const {
  if (const auto* quantize = As<Quantize>()) return &quantize->cast;
  const QuantizedInput* input = quantized_input();
  return input == nullptr || As<Pass>() != nullptr ? nullptr : &input->cast;
}

const QuantizedInput* Step::quantized_input() const {
  if (const auto* quantize = As<Quantize>()) return std::get_if<QuantizedInput>(&quantize->from);
  if (const auto* dequantize = As<Dequantize>()) return &dequantize->from;
  if (const auto* pass = As<Pass>()) return &pass->from;
  const auto* compare = As<Compare>();
  return compare == nullptr ? nullptr : &compare->from;
}

const WideOutput& Step::wide_output() const {
  const auto* copy = As<Copy>();
  return copy == nullptr ? std::get<Dequantize>(action).to : copy->to;
}

WideOutput& Step::wide_output() {
  auto* copy = std::get_if<Copy>(&action);
  return copy == nullptr ? std::get<Dequantize>(action).to : copy->to;
}

std::string_view Step::fused_set() const {
  const auto* quantize = As<Quantize>();
  return quantize == nullptr ? std::string_view() : quantize->fused_set;
}

std::vector<SourceTensor> Step::Read() const {
  std::vector<SourceTensor> tensors;
  if (const QuantizedInput* input = quantized_input()) {
    tensors = {input->data, input->scale};
  } else if (const auto* quantize = As<Quantize>()) {
    tensors = {std::get<WideInput>(quantize->from).tensor};
  }
  if (const auto* copy = As<Copy>()) tensors.push_back(copy->from.tensor);
  if (const auto* compare = As<Compare>()) tensors.push_back(compare->original.tensor);
  std::erase_if(tensors, [](const SourceTensor& tensor) { return !tensor; });
  return tensors;
}

std::vector<TensorEntry> Step::Written() const {
  std::vector<TensorEntry> written;
  ForEachOutput(*this, [&](const TensorEntry& entry) { written.push_back(entry); });
  return written;
}

int64_t Step::InputBytes() const {
  int64_t bytes = 0;
  for (const SourceTensor& input : Read()) bytes += input->bytes;
  return bytes;
}

int64_t Step::OutputBytes() const {
  int64_t bytes = 0;
  ForEachOutput(*this, [&](const TensorEntry& entry) { bytes += entry.bytes; });
  return bytes;
}

}  // namespace quantd
