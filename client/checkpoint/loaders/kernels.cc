// The limits of the kernels that each engine chooses on each generation of GPU.

#include "absl/strings/str_cat.h"
#include "client/checkpoint/loaders/rules.h"

namespace quantd {
namespace {

using enum Generation;

constexpr int64_t kSmallTile = 64, kLargeTile = 128;

// One of the engine's quantized layers, as one rank holds it.
class Kernels {
 public:
  Kernels(Trial& trial, const Built& built, const Scheme& scheme)
      : trial_(trial),
        built_(built),
        first_(trial.layers[built.members[0]]),
        scheme_(scheme),
        format_(scheme.format),
        gpu_(trial.gpu.value()) {
    std::tie(rows_, columns_) = built.Share(trial.layers, trial.ranks);
  }

  void Check() {
    // per_token_group_quant_fp8, in both.
    if (format_.is<Fp8Block>() && !WeightsAlone())
      Require(columns_ % kLargeTile == 0, "FP8 in blocks needs columns in multiples of 128");
    if (trial_.Is(Loader::kVllm)) {
      first_.routed ? CheckExpertsInVllm() : CheckInVllm();
    } else {
      first_.routed ? CheckExpertsInSglang() : CheckInSglang();
    }
  }

 private:
  bool WeightsAlone() const {
    return !ActivationsOf({trial_.view.loader, gpu_}, *trial_.declared->dialect, first_).format;
  }

  void CheckInVllm() {
    // For other sizes, cutlass_scaled_mm calls a kernel that knows no blocks.
    if (format_.is<Fp8Block>() && !WeightsAlone())
      Require(rows_ % 16 == 0, "FP8 in blocks needs rows in multiples of 16");
    // CompressedTensorsW8A16Fp8 takes Humming, whose schema has no scales for a part of a block.
    if (format_.is<Fp8Block>() && gpu_ == kAmpere && trial_.In(kCompressedTensors))
      Require(rows_ % kLargeTile == 0,
              "Humming needs FP8 in blocks to have rows in multiples of 128");
    // FlashInferCuteDslNvFp4W4A16LinearKernel.
    if (gpu_ == kBlackwell && format_.is<NvFp4>() && !scheme_.w4a4() && trial_.dtype == DType::kF16)
      NeedsBf16();
  }

  void CheckExpertsInVllm() {
    if (trial_.In(kGptOss) || format_->integer) return;

    // On Hopper it prefers Humming, which pads every side, for all but MXFP4.
    const bool marlin = WeightsAlone() && (gpu_ != kHopper || format_.is<MxFp4>());
    if (marlin && format_.is<NvFp4>()) {
      // prepare_nvfp4_moe_layer_for_marlin pads the inner size to suit.
      Require(columns_ % kSmallTile == 0, "Marlin needs inputs in multiples of 64");
    } else if (marlin) {
      RequireTiles(format_.is<MxFp4>() ? rows_ : RoundUp(rows_, kSmallTile));
    } else if (format_.is<MxFp4>()) {
      Require(rows_ % kLargeTile == 0 && columns_ % kLargeTile == 0,
              "CUTLASS needs MXFP4 experts in multiples of 128");
    } else if (scheme_.w4a4() && gpu_ == kRtxBlackwell) {
      RequireInnerTiles();
    }
  }

  void CheckInSglang() {
    // prepare_mxfp4_layer_for_marlin. It runs an F32 model in F16.
    if (format_.is<MxFp4>() && trial_.dtype != DType::kBf16) NeedsBf16();
    // CompressedTensorsWNA16 pads the rows.
    if (format_->integer) RequireTiles(RoundUp(rows_, kSmallTile));
    if (gpu_ != kAmpere || !format_->fp8()) return;
    // CompressedTensorsW8A16Fp8.create_weights.
    if (format_.is<Fp8Block>() && trial_.In(kCompressedTensors))
      return Raise("blocks", "it has no kernel for this dialect's fp8-block");
    RequireTiles(rows_);
  }

  void CheckExpertsInSglang() {
    if (format_->fp8() && gpu_ == kAmpere) Raise("triton", "it has no kernel for FP8 experts");
    if (format_->integer && (gpu_ != kBlackwell || format_->element_bits != 4)) RequireTiles(rows_);
    // _deepseek_moe_quant_resolution gives the models with latent attention TensorRT-LLM's kernels.
    if (format_.is<IntegerFormat<4, 32>>() && gpu_ == kBlackwell &&
        trial_.model.Setting("kv_lora_rank").is_number()) {
      Require(rows_ % (2 * kLargeTile) == 0 && columns_ % (2 * kLargeTile) == 0,
              "TensorRT-LLM needs INT4 experts in multiples of 256");
    }
    if (!format_.is<NvFp4>()) return;
    if (!IsBlackwell(gpu_) || (trial_.In(kCompressedTensors) && !scheme_.w4a4())) {
      // CompressedTensorsW4A16Nvfp4MoE asks for more than its kernel does.
      if (trial_.In(kCompressedTensors))
        Require(columns_ % kLargeTile == 0, "NVFP4 experts need inputs in multiples of 128");
      RequireTiles(rows_);
    } else if (gpu_ == kRtxBlackwell || trial_.In(kCompressedTensors)) {
      RequireInnerTiles();
    }
  }

  void RequireTiles(int64_t rows) {
    Require(rows % kSmallTile == 0 && columns_ % kSmallTile == 0 &&
                (rows % kLargeTile == 0 || columns_ % kLargeTile == 0),
            "Marlin needs both sides in multiples of 64, and one in multiples of 128");
  }

  // FlashInfer's CUTLASS kernels cannot pad a gate and an up projection that are joined.
  void RequireInnerTiles() {
    Require(rows_ % kSmallTile == 0, "CUTLASS needs NVFP4 experts in multiples of 64");
  }

  void Require(bool holds, std::string_view limit) {
    if (holds) return;
    Raise(limit, absl::StrCat(limit, ", and ", trial_.ranks > 1 ? "each rank's share of " : "",
                              first_.module, built_.members.size() > 1 ? " with its fused set" : "",
                              " is ", rows_, " by ", columns_));
  }

  void Raise(std::string_view rule, std::string_view cause) {
    trial_.Add(Effect::kRaises, rule, absl::StrCat("it raises, since ", cause), built_.members);
  }

  void NeedsBf16() {
    trial_.Add(Effect::kRaises, "bf16",
               absl::StrCat("it raises, since its kernel for ", format_->name,
                            " needs bfloat16, and the config's dtype is another"));
  }

  Trial& trial_;
  const Built& built_;
  const Layer& first_;
  const Scheme scheme_;
  const Format format_;
  const Generation gpu_;
  // Of experts: one's inner size, and the size of its input.
  int64_t rows_ = 0, columns_ = 0;
};

}  // namespace

void CheckKernels(Trial& trial) {
  for (const Built& built : trial.view.built) {
    if (built.members.empty() || !built.name) continue;
    if (const std::optional<Scheme>& scheme = trial.layers[built.members[0]].scheme)
      Kernels(trial, built, *scheme).Check();
  }
}

}  // namespace quantd
