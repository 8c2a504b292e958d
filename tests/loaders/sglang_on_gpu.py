"""SGLang's own choice of kernels and `process_weights_after_loading`, on the GPU of $GENERATION."""

# ruff: noqa: E402 - a stand-in must be in place before the module that uses it is imported.
import logging
import os

import torch
import torch._dynamo.testing
import torch._inductor.compile_fx

from tests.loaders import gpus, kernel_limits, sglang_stand_ins
from tests.loaders.engine import tensors_of
from tests.loaders.kernel_limits import require
from tests.loaders.stand_ins import Kernel, mock_packages

CAPABILITY = gpus.pretend(os.environ["GENERATION"])
logging.disable(logging.CRITICAL)
mock_packages(f"{sglang_stand_ins.PACKAGES} cuda deep_gemm flashinfer triton_kernels")
kernel_limits.stand_in_for_libraries()
torch.cuda.is_available = torch.cuda.is_initialized = lambda: True
torch.cuda.device_count = lambda: 64
torch.version.cuda = "13.0"
torch.get_device_module = lambda *_: torch.cuda

import triton
from sglang.kernels.jit import utils as jit

triton.runtime.driver.active.get_current_target.return_value.backend = "cuda"
jit.load_jit = Kernel()

from sglang.kernels.ops.quantization import gptq_marlin_repack as marlin

marlin.gptq_marlin_repack = lambda b_q_weight, perm, size_k, size_n, num_bits: (
    kernel_limits.marlin_repack(size_k, size_n, num_bits)
)

from sglang.srt import runtime_context
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.layers import linear
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.moe.utils import initialize_moe_config
from sglang.srt.layers.quantization import fp4_utils, fp8_utils
from sglang.srt.model_loader import loader
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.server_args import ServerArgs


def _method_of(layer):
    method = getattr(layer, "scheme", None) or layer.quant_method
    return method, type(method).__name__.removeprefix("CompressedTensors")


def _fp8_activations(layer, method):
    blocks = getattr(method, "block_quant", None) or getattr(method, "weight_block_size", None)
    if blocks or "PbWo" in type(method).__name__:
        return "fp8-group"
    scales = (getattr(layer, name, None) for name in ("input_scale", "w13_input_scale"))
    return "fp8-row" if all(one is None for one in scales) else "fp8-tensor"


def _run_linear(layer):
    """The activations of a quantized layer, and None for another."""
    method, name = _method_of(layer)
    if name.startswith("Unquantized"):
        return None
    if "A16" in name or getattr(method, "use_marlin", False):
        return "unquantized"
    if "Fp4" in name:
        return "unquantized" if fp4_utils.get_fp4_gemm_runner_backend().is_marlin() else "nvfp4"
    activations = _fp8_activations(layer, method)
    if activations == "fp8-group":
        require(layer.weight.shape[1] % 128 == 0, "per_token_group_quant_fp8")
    return activations


def _check_runner(name, runner, settings):
    """What each runner of experts asserts as it is first called."""
    activation, gated = settings.activation, settings.is_gated
    if name == "WNA16MoE":
        require(gated and activation in ("silu", "gelu", "gelu_tanh"), "INT4 Marlin's activations")
    elif runner == "marlin":
        known = ("silu", "situ", "gelu", "gelu_tanh") if gated else ("silu", "relu2")
        require(activation in known, "Marlin's activations")
    elif runner.startswith("flashinfer_trtllm"):
        known = ("silu", "relu2") if "Fp8" in name else ("silu", "relu2", "gelu", "situ")
        require(activation in known, "TensorRT-LLM's activations")
    elif name == "W4A4Nvfp4MoE":
        require(not settings.apply_router_weight_on_input, "CUTLASS weights no expert's input")
    elif "Fp8" in name:
        require(CAPABILITY >= 89, "Triton has no FP8 before Ada")


def _run_experts(layer):
    method, name = _method_of(layer)
    if name.startswith("Unquantized"):
        return None
    runner = method.runner.runner_backend.value if getattr(method, "runner", None) else ""
    _check_runner(name, runner, layer.moe_runner_config)
    if "A16" in name or runner == "marlin":
        return "unquantized"
    if name.startswith("Mxfp4"):
        return "mxfp8" if method.use_flashinfer else "unquantized"
    if "fp4" in name.lower():
        return "nvfp4"
    by_tensor = getattr(getattr(method, "input_quant", None), "strategy", None) == "tensor"
    return "fp8-tensor" if by_tensor else _fp8_activations(layer, method)


class Server:
    name = "sglang"

    def __init__(self):
        sglang_stand_ins.take_tiny_configs()

    def start(self, folder, rank=0, ranks=1):
        """The activations that its quantized layers get. It raises if the engine would."""
        arguments = ServerArgs(
            model_path=str(folder),
            tp_size=ranks,
            skip_tokenizer_init=True,
            disable_radix_cache=True,
        )
        arguments.resolve_once()
        runtime_context.get_context().set_server_args(arguments)
        sglang_stand_ins.take_place(rank, ranks)
        initialize_moe_config()
        fp8_utils.initialize_fp8_gemm_config()
        fp4_utils.initialize_fp4_gemm_config()
        settings, load = ModelConfig.from_server_args(arguments), LoadConfig()
        with set_default_torch_dtype(settings.dtype), gpus.OnTheCpu(), torch.no_grad():
            quantization = loader._get_quantization_config(settings, load)
            model = loader._initialize_model(settings, load, quantization)
            loader.DefaultModelLoader.load_weights_and_postprocess(
                model, iter(sorted(tensors_of(folder).items())), torch.device("cpu")
            )
        found = set()
        for module in model.modules():
            if isinstance(module, linear.LinearBase) and module.quant_method:
                found.add(_run_linear(module))
            elif isinstance(module, FusedMoE):
                found.add(_run_experts(module))
        return sorted(found - {None})
