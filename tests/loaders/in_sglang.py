"""SGLang's own model classes and `load_weights`, as on an H100. Only kernels are stand-ins."""

import importlib.metadata
import logging
import types

import torch
import torch._dynamo.testing
import torch._inductor.compile_fx

from tests.loaders.engine import Engine
from tests.loaders.sglang_stand_ins import PACKAGES, take_place, take_tiny_configs
from tests.loaders.stand_ins import hopper_has, mock_packages

mock_packages(PACKAGES)
torch.compile = lambda function=None, **_: function or (lambda later: later)
logging.disable(logging.CRITICAL)

from sglang.srt import runtime_context

runtime_context.get_context().override_server_args(
    device="cpu", enable_multimodal=True, mm_attention_backend="sdpa"
).install()
take_place(0, 1)
torch.cuda.get_device_capability = lambda *_: (9, 0)
torch.cuda.current_device = lambda: "cpu"

import triton
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.layers import linear
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.quantization import modelopt_quant
from sglang.srt.layers.quantization.compressed_tensors import compressed_tensors
from sglang.srt.layers.quantization.compressed_tensors.schemes import (
    compressed_tensors_w4a4_nvfp4_moe as w4a4_experts,
)
from sglang.srt.layers.rotary_embedding import factory
from sglang.srt.model_loader import loader
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.models import transformers as fallback

_W4A4 = '"dynamic": "local"', '"NVFP4"'


class _Card:
    blackwell = False


class Loader(Engine):
    name, version = "sglang", importlib.metadata.version("sglang")
    Linear, Experts = linear.LinearBase, FusedMoE
    Quantization = compressed_tensors.CompressedTensorsConfig

    def __init__(self):
        card = {"major": 9, "minor": 0, "multi_processor_count": 132, "total_memory": 80 << 30}
        torch.cuda.get_device_properties = lambda *_: types.SimpleNamespace(name="H100", **card)
        torch.cuda.get_device_name = lambda *_: "H100"
        torch.get_device_module = lambda *_: torch.cuda
        loader.get_device_capability = modelopt_quant._worker_device_capability = lambda *_: (9, 0)
        fallback.get_device = lambda *_: "cpu"
        modelopt_quant.is_cuda = lambda: True
        self.Quantization._check_scheme_supported = staticmethod(
            lambda *arguments, **options: _Card.blackwell or hopper_has(*arguments, **options)
        )
        w4a4_experts.get_platform = lambda: types.SimpleNamespace(is_blackwell=_Card.blackwell)
        triton.runtime.driver.active.get_current_target.return_value.backend = "cuda"
        factory.get_rope_cpu = lambda *_, **__: torch.nn.Identity()
        take_tiny_configs()

    def build(self, folder, rank=0, ranks=1, draft=False):
        # It takes W4A4 only on Blackwell.
        _Card.blackwell = any(word in (folder / "config.json").read_text() for word in _W4A4)
        take_place(rank, ranks)
        model = ModelConfig(str(folder), False, dtype="bfloat16", is_draft_model=draft)
        load = LoadConfig()
        with set_default_torch_dtype(torch.bfloat16):
            return loader._initialize_model(
                model, load, loader._get_quantization_config(model, load)
            )

    def needs_names(self, model):
        """Its wrapper of transformers' models puts "model." before every target, even "Linear"."""
        return isinstance(model, fallback.TransformersBase)

    def copies(self, module):
        """MLA's absorbed matrices take one scale at most. Experts that a model packs take none."""
        scale = getattr(module, "w_scale", None)
        scale = scale if torch.is_tensor(scale) and scale.numel() == 1 else torch.nan
        found = {name: vars(module).get(name) for name in ("w_kc", "w_vc", "w1", "w2")}
        return {
            name: one if one.element_size() > 1 else one.float() * scale
            for name, one in found.items()
            if torch.is_tensor(one)
        }

    def head_of(self, model):
        """Its forward pass chooses, and needs a GPU. A model with no `lm_head` is not tried."""
        return model.lm_head

    def split_of(self, module):
        """Which of its sides the ranks share out."""
        if isinstance(module, linear.RowParallelLinear):
            return "columns"
        if isinstance(module, linear.QKVParallelLinear):
            return "heads"
        return "rows" if isinstance(module, linear.ColumnParallelLinear) else None
