"""vLLM's own choice of kernels and `process_weights_after_loading`, on the GPU of $GENERATION."""

# ruff: noqa: E402 - a stand-in must be in place before the module that uses it is imported.
import logging
import os
import sys
import types
from unittest.mock import MagicMock

import torch

from tests.loaders import gpus, kernel_limits
from tests.loaders.engine import tensors_of
from tests.loaders.kernel_limits import require
from tests.loaders.stand_ins import Group, Kernel, mock_packages

CAPABILITY = gpus.pretend(os.environ["GENERATION"])
os.environ["VLLM_NO_USAGE_STATS"] = "1"
logging.disable(logging.CRITICAL)
mock_packages("cpuinfo cuda deep_gemm flashinfer flashinfer_cubin triton_kernels")
kernel_limits.stand_in_for_libraries()
for name in ("_C_stable_libtorch", "_flashkda_C", "_moe_C_stable_libtorch", "vllm_flash_attn"):
    sys.modules[f"vllm.{name}"] = MagicMock()
sys.modules["humming.ops"] = types.ModuleType("humming.ops")

import vllm.platforms
from vllm.platforms.cuda import NonNvmlCudaPlatform


class _Platform(NonNvmlCudaPlatform):
    device_type, dispatch_key = "cpu", "CPU"
    get_attn_backend_cls = staticmethod(lambda *_, **__: f"{__name__}.Attention")
    check_and_update_config = staticmethod(lambda _: None)
    device_count = staticmethod(lambda: 64)
    is_pin_memory_available = staticmethod(lambda: False)


vllm.platforms._current_platform = _Platform()

# They must find no operators as they are imported.
import vllm._cpu_ops
import vllm._custom_ops


class _Operators(types.SimpleNamespace):
    def __getattr__(self, name):
        return Kernel()


# As in a wheel that is built for every generation.
torch.ops._C = torch.ops._moe_C = _Operators(
    cutlass_scaled_mm_supports_fp8=lambda capability: capability >= 89,
    cutlass_scaled_mm_supports_block_fp8=lambda capability: capability >= 90,
    cutlass_scaled_mm_supports_fp4=lambda capability: capability >= 100,
    mxfp4_experts_quant_supported=lambda capability: capability >= 100,
    cutlass_group_gemm_supported=lambda capability: capability in (90, 100),
    gptq_marlin_repack=lambda _, *sizes: kernel_limits.marlin_repack(*sizes[:3]),
)

torch.ops._flashkda_C = _Operators(get_workspace_size=lambda *_: 0)

import humming.device
import humming.ops
import humming.transform
import humming.tune
from vllm.config import ModelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.model_executor.kernels.linear import LinearKernel
from vllm.model_executor.layers import fused_moe, linear
from vllm.model_executor.layers.quantization.utils import quant_utils
from vllm.model_executor.model_loader import utils as loading
from vllm.model_executor.models import registry
from vllm.model_executor.models.transformers import multimodal
from vllm.triton_utils import triton
from vllm.utils import deep_gemm
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend
from vllm.v1.attention.ops import cp_common


class Attention(TritonAttentionBackend):
    """Attention's own kernels are not simulated."""

    @staticmethod
    def get_impl_cls():
        return MagicMock(return_value=MagicMock(dcp_world_size=1, pcp_world_size=1))


def _stand_in_for_humming():
    card = types.SimpleNamespace(sm_version=CAPABILITY, sm_major=CAPABILITY // 10, is_ppu=False)
    humming.device.DeviceInfo._get_value = lambda _: card
    humming.device.DeviceInfo.__new__ = lambda kind, *_: object.__new__(kind)
    sys.modules["humming.ops"].convert_weight = lambda *_, **__: torch.tensor(False)
    humming.tune.get_heuristics_config = lambda **_: []
    pad = humming.transform.check_and_pad_tensors
    humming.transform.transform_humming_tensors = lambda config, tensors, **_: pad(config, tensors)


_ACTIVATIONS = {
    None: "unquantized",
    quant_utils.kFp8DynamicTokenSym: "fp8-row",
    quant_utils.kFp8Dynamic128Sym: "fp8-group",
    quant_utils.kFp8DynamicTensorSym: "fp8-tensor",
    quant_utils.kFp8StaticTensorSym: "fp8-tensor",
    quant_utils.kMxfp8Dynamic: "mxfp8",
    quant_utils.kMxfp4Dynamic: "mxfp4",
    quant_utils.kNvfp4Dynamic: "nvfp4",
}


def _run_linear(layer):
    """The activations of a quantized layer, and None for another."""
    holder = getattr(layer, "scheme", None) or layer.quant_method
    kernel = next((one for one in vars(holder).values() if isinstance(one, LinearKernel)), None)
    if kernel is None:
        return None
    name = type(kernel).__name__
    asked = getattr(kernel.config, "activation_quant_key", None)
    if "NvFp4" in name:
        asked = quant_utils.kNvfp4Dynamic
    if name == "FlashInferCuteDslNvFp4W4A16LinearKernel":
        require(layer.params_dtype == torch.bfloat16, "FlashInfer's W4A16 takes BF16")
    # They pick their activations as they prepare the weights.
    if name.startswith("Humming"):
        config = getattr(kernel, "layer_config", None)
        if config is not None and config.a_dtype.num_bits == 16:
            asked = None
    activations = _ACTIVATIONS[asked and kernel.executed_activation_key(asked)]
    if name == "CutlassFp8BlockScaledMMKernel":
        require(len(layer.weight) % 16 == 0, "cutlass_scaled_mm")
    if activations == "fp8-group":
        require(
            getattr(layer, "input_size_per_partition", layer.input_size) % 128 == 0,
            "per_token_group_quant_fp8",
        )
    return activations


def _run_experts(layer):
    method = layer.quant_method
    if isinstance(method, fused_moe.UnquantizedFusedMoEMethod):
        return None
    name, config = type(method.moe_kernel.fused_experts).__name__, method.moe_quant_config
    if name.startswith("Humming"):
        require(
            not layer.apply_router_weight_on_input,
            "Humming weights no expert's input, and --moe-backend marlin avoids it",
        )
    if name == "TrtLlmFp8ExpertsMonolithic" and config.block_shape:
        require(not layer.apply_router_weight_on_input, "TensorRT-LLM weights no expert's input")
    if config.quant_dtype is None or name.startswith("Marlin"):
        return "unquantized"
    if isinstance(config.quant_dtype, str):
        return config.quant_dtype
    if config.block_shape:
        return "mxfp8" if config.block_shape[1] == 32 else "fp8-group"
    return "fp8-row" if config.per_act_token_quant else "fp8-tensor"


class Server:
    name = "vllm"

    def __init__(self):
        _stand_in_for_humming()
        deep_gemm._deep_gemm_nvcc_path, deep_gemm._nvcc_version = lambda: "nvcc", lambda _: (13, 0)
        triton.Config = lambda kwargs, **more: MagicMock(kwargs=kwargs, **more)
        cp_common.get_symmetric_memory_topology = MagicMock()
        registry._run_in_subprocess = lambda function: function()
        loading.finalize_model_weights = lambda *_: None
        vllm.config.model.processor_has_attr = lambda *_, **__: False
        multimodal.MultiModalProcessingInfo.get_hf_processor = lambda *_, **__: MagicMock(
            spec=["image_processor"]
        )

    def start(self, folder, rank=0, ranks=1):
        """The activations that its quantized layers get. It raises if the engine would."""
        for name in ("_PP", "_DP", "_DCP", "_PCP"):
            setattr(parallel_state, name, Group())
        for name in ("_TP", "_EP", "_ETP", "_WORLD"):
            setattr(parallel_state, name, Group(rank, ranks))
        options = {"skip_tokenizer_init": True, "enforce_eager": True, "max_model_len": 64}
        settings = ModelConfig(model=str(folder), **options)
        config = VllmConfig(model_config=settings)
        config.parallel_config.tensor_parallel_size = ranks
        settings.verify_with_parallel_config(config.parallel_config)
        with set_default_torch_dtype(settings.dtype), set_current_vllm_config(config):
            with gpus.OnTheCpu(), torch.no_grad():
                model = loading.initialize_model(config, model_config=settings)
                model.load_weights(iter(sorted(tensors_of(folder).items())))
                loading.process_weights_after_loading(model, settings, torch.device("cpu"))
            found = set()
            for module in model.modules():
                if isinstance(module, linear.LinearBase) and module.quant_method:
                    found.add(_run_linear(module))
                elif isinstance(module, fused_moe.RoutedExperts):
                    found.add(_run_experts(module))
        return sorted(found - {None})
