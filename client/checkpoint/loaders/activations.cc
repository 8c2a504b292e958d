#include "client/checkpoint/loaders/activations.h"

namespace quantd {
namespace {

using enum Generation;

// What FlashInfer's MXFP8 kernels turn down in vLLM: these everywhere, and those on RTX Blackwell.
bool IsNarrow(const Layer& layer) { return layer.rows < 128 || layer.columns < 128; }
bool IsUneven(const Layer& layer) { return layer.rows % 32 != 0; }

// The lists of kernels in model_executor/kernels/linear and layers/fused_moe/oracle. Where none
// takes the activations that are declared, Marlin or Humming runs the weights alone.
Activations InVllm(Generation gpu, const Dialect& dialect, const Layer& layer,
                   const Scheme& scheme) {
  const Format format = scheme.format;
  // CompressedTensorsW4A4Mxfp4 asks for MXFP4 activations whatever the config says.
  if (format.is<MxFp4>() && &dialect == &kCompressedTensors) {
    if (IsBlackwell(gpu)) return {FormatOf<MxFp4>()};
    return gpu == kHopper && !layer.routed ? Activations{FormatOf<Fp8Row>()} : Activations{};
  }
  bool follows = IsBlackwell(gpu);
  if (format.is<MxFp8>()) {
    follows &= layer.routed ? gpu == kBlackwell
                            : !IsNarrow(layer) && (gpu == kBlackwell || !IsUneven(layer));
  } else if (format->fp8()) {
    const bool dense_blocks = format.is<Fp8Block>() && !layer.routed;
    follows = gpu >= (dense_blocks ? kHopper : kAda) &&
              !(layer.routed && scheme.inputs == Inputs::kDynamicByTensor);
    // CompressedTensorsW8A8Fp8 knows no dynamic scale but one for each token.
    if (follows && scheme.inputs == Inputs::kDynamicByTensor) return {FormatOf<Fp8Row>()};
  }
  return follows ? DeclaredActivations(scheme) : Activations{};
}

Activations InSglang(Generation gpu, const Dialect& dialect, const Layer& layer,
                     const Scheme& scheme) {
  if (scheme.format->fp8()) {
    if (gpu == kAmpere) return {};
    if (!layer.routed && scheme.inputs == Inputs::kDynamicByTensor) return {FormatOf<Fp8Row>()};
    return DeclaredActivations(scheme);
  }
  if (!IsBlackwell(gpu)) return {};
  // Its runner flashinfer_mxfp4.
  if (&dialect == &kGptOss) return {FormatOf<MxFp8>()};
  // ModelOptNvFp4FusedMoEMethod._resolve_moe_runner_backend.
  if (&dialect == &kModelOpt && layer.routed && scheme.format.is<NvFp4>() && !scheme.w4a4())
    return {FormatOf<NvFp4>(), Activations::Scale::kOne};
  return DeclaredActivations(scheme);
}

}  // namespace

std::string_view KindOf(const Layer& layer) {
  if (layer.routed) return "experts";
  if (!layer.scheme.value().format.is<MxFp8>()) return "layers";
  if (IsNarrow(layer)) return "narrow layers";
  return IsUneven(layer) ? "uneven layers" : "layers";
}

Activations DeclaredActivations(const Scheme& scheme) {
  const Format own = scheme.format;
  switch (scheme.inputs) {
    case Inputs::kWide:
      return {};
    case Inputs::kDynamicByTensor:
      return {FormatOf<Fp8Tensor>()};
    case Inputs::kStatic:
      return {own.is<NvFp4>() ? FormatOf<NvFp4>() : FormatOf<Fp8Tensor>(),
              Activations::Scale::kStored};
    case Inputs::kDynamic:
      break;
  }
  if (own.is<MxFp4>() || own.is<MxFp8>())
    return {own.is<MxFp4>() ? FormatOf<MxFp4>() : FormatOf<MxFp8>()};
  return {own.is<Fp8Block>() ? FormatOf<Fp8Group>() : FormatOf<Fp8Row>()};
}

Activations ActivationsOf(const Server& server, const Dialect& dialect, const Layer& layer) {
  return (server.engine == Loader::kVllm ? InVllm : InSglang)(server.gpu, dialect, layer,
                                                              layer.scheme.value());
}

// should_use_deepgemm_for_fp8_linear and is_deep_gemm_e8m0_used in vLLM, and DEEPGEMM_SCALE_UE8M0
// in SGLang.
bool RoundsWeightsAgain(const Server& server, const Layer& layer, DType dtype) {
  return layer.scheme && layer.scheme->format.is<Fp8Block>() && !layer.routed &&
         dtype != DType::kF16 && layer.rows % 64 == 0 && layer.columns % 128 == 0 &&
         (IsBlackwell(server.gpu) || (server.gpu == kHopper && server.engine == Loader::kVllm));
}

}  // namespace quantd
