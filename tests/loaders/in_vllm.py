"""vLLM's own model classes and `load_weights`, as on an H100. Only kernels are stand-ins."""

import importlib
import os
import pkgutil
import sys
from unittest.mock import MagicMock, patch

import torch

from tests.loaders.engine import Engine
from tests.loaders.stand_ins import Group, hopper_has, mock_packages

os.environ.update(VLLM_TARGET_DEVICE="cpu", VLLM_LOGGING_LEVEL="CRITICAL", VLLM_NO_USAGE_STATS="1")
mock_packages("cpuinfo cuda")

import vllm
from vllm.config import ModelConfig, SpeculativeConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.model_executor.layers import fused_moe, linear
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.oracle import fp8, int_wna16, mxfp4, nvfp4, unquantized
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn
from vllm.model_executor.layers.quantization.compressed_tensors import (
    compressed_tensors,
    compressed_tensors_embedding,
    compressed_tensors_moe,
)
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry
from vllm.model_executor.models.transformers import multimodal
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends import cpu_attn
from vllm.v1.attention.backends.mla.flashmla_sparse import FlashMLASparseBackend


class _AsIfCuda:
    def is_cuda_alike(self):
        return True

    def is_cpu(self):
        return False

    def __getattr__(self, name):
        return getattr(current_platform, name)


def _stand_in_for_the_platform():
    platform = type(current_platform)
    dense_attention = platform.get_attn_backend_cls

    def attention(backend, attn_selector_config, **options):
        # An H100 takes an FP8 cache, and most CPUs do not.
        settings = attn_selector_config._replace(kv_cache_dtype="auto")
        try:
            return dense_attention(backend, settings, **options)
        except NotImplementedError:
            return f"{FlashMLASparseBackend.__module__}.{FlashMLASparseBackend.__name__}"

    platform.get_attn_backend_cls = staticmethod(attention)
    platform.check_and_update_config = platform.verify_quantization = staticmethod(lambda _: None)
    cpu_attn._get_attn_isa = lambda *_, **__: "vec"
    sparse = MagicMock(return_value=MagicMock(dcp_world_size=1, pcp_world_size=1))
    FlashMLASparseBackend.get_impl_cls = staticmethod(lambda: sparse)
    fused_moe.config.current_platform = _AsIfCuda()
    qwen_gdn_linear_attn.current_platform = _AsIfCuda()
    # The tiny models have no processors. These answer that they take images.
    vllm.config.model.processor_has_attr = lambda *_, **__: False
    multimodal.MultiModalProcessingInfo.get_hf_processor = lambda *_, **__: MagicMock(
        spec=["image_processor"]
    )
    for activation in ("gelu_new", "gelu_fast", "gelu_quick"):
        setattr(torch.ops._C, activation, MagicMock())
    torch.accelerator.current_device_index = lambda: 0
    registry._run_in_subprocess = lambda function: function()
    compressed_tensors.CompressedTensorsConfig._check_scheme_supported = staticmethod(hopper_has)


def _stand_in_for_kernels():
    """Each module holds the choosers by name, so all must be imported first."""
    for name in ("fp8", "modelopt", "mxfp4"):
        importlib.import_module(f"vllm.model_executor.layers.quantization.{name}")
    for module in pkgutil.iter_modules(compressed_tensors_moe.__path__):
        if module.name.endswith(("a4_mxfp4", "a4_nvfp4", "w8a8_fp8", "w8a8_mxfp8", "wna16")):
            importlib.import_module(f"{compressed_tensors_moe.__name__}.{module.name}")

    def kernel(*_, **__):
        return MagicMock(**{"input_quant_key.return_value": None})

    choosers = {f"init_{name}_linear_kernel": kernel for name in _LINEAR_KERNELS.split()}
    choosers["choose_mp_linear_kernel"] = lambda *_, **__: MagicMock(__name__="kernel")
    for name, backend in {
        "wna16": int_wna16.WNA16MoEBackend.TRITON,
        "fp8": fp8.Fp8MoeBackend.TRITON,
        "mxfp8": fp8.Fp8MoeBackend.MARLIN,
        "mxfp4": mxfp4.Mxfp4MoeBackend.MARLIN,
        "nvfp4": nvfp4.NvFp4MoeBackend.MARLIN,
        "unquantized": unquantized.UnquantizedMoeBackend.TRITON,
    }.items():
        choosers[f"select_{name}_moe_backend"] = lambda *_, b=backend, **__: (b, TritonExperts)
    for name, module in list(sys.modules.items()):
        if name.startswith("vllm."):
            vars(module).update({k: v for k, v in choosers.items() if k in vars(module)})


_RAISE_WHEN_SERVED = ["phimoe"]
_LINEAR_KERNELS = "fp8 wfp8_a16 mxfp8 mxfp4 nvfp4"


class Loader(Engine):
    name, version = "vllm", vllm.__version__
    Linear, Experts = linear.LinearBase, fused_moe.RoutedExperts
    Quantization = compressed_tensors.CompressedTensorsConfig

    def __init__(self):
        _stand_in_for_the_platform()
        _stand_in_for_kernels()

    def build(self, folder, rank=0, ranks=1, draft=False):
        for name in ("_PP", "_DP", "_DCP", "_PCP"):
            setattr(parallel_state, name, Group())
        for name in ("_TP", "_EP", "_ETP", "_WORLD"):
            setattr(parallel_state, name, Group(rank, ranks))
        options = {"skip_tokenizer_init": True, "enforce_eager": True, "max_model_len": 64}
        model = ModelConfig(model=str(folder), dtype="bfloat16", **options)
        if model.hf_config.model_type in _RAISE_WHEN_SERVED:
            raise NotImplementedError("on a GPU, its first pass raises in an unquantized layer")
        config = VllmConfig(model_config=model)
        config.parallel_config.tensor_parallel_size = ranks
        model.verify_with_parallel_config(config.parallel_config)
        if draft:
            config.speculative_config = SpeculativeConfig(
                method="mtp",
                num_speculative_tokens=1,
                target_model_config=model,
                target_parallel_config=config.parallel_config,
            )
            model = config.speculative_config.draft_model_config
        with set_default_torch_dtype(torch.bfloat16), set_current_vllm_config(config):
            return initialize_model(config, model_config=model)

    def head_of(self, model):
        def take(_self, head, *_, **__):
            if isinstance(
                head.quant_method, compressed_tensors_embedding.CompressedTensorsEmbeddingWNA16Int
            ):
                head.quant_method.apply(head)
            heads.append(head)
            return torch.zeros(1, head.org_vocab_size)

        heads = []
        with patch.object(LogitsProcessor, "forward", take):
            model.compute_logits(torch.zeros(1, 1))
        return heads[0]

    def split_of(self, module):
        """Which of its sides the ranks share out."""
        if getattr(module, "disable_tp", False):
            return None
        if isinstance(module, linear.RowParallelLinear):
            return "columns"
        if isinstance(module, linear.QKVParallelLinear):
            return "heads"
        return "rows" if isinstance(module, linear.ColumnParallelLinear) else None
