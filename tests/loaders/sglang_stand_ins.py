"""What SGLang needs to build a model with no server around it."""

import transformers

from tests.loaders.stand_ins import Group

PACKAGES = (
    "IPython datasets decord dill distro gguf interegular meteorjson modelscope outlines "
    "sgl_kernel soundfile torchao torchcodec triton uvicorn"
)


def take_place(rank, ranks):
    """Attention and experts are both split by tensor, and nothing is split in any other way."""
    from sglang.srt import runtime_context

    stamp = runtime_context.get_parallel()._stamp
    for field in runtime_context._parallel_fields():
        group, _, kind = field.rpartition("_")
        split = group in ("tp", "attn_tp", "moe_tp", "world")
        if kind == "size" and split:
            stamp[field] = ranks
        elif kind in ("group", "rank") and field not in runtime_context._parallel_config_leaves():
            place = Group(rank, ranks) if split else Group()
            stamp[field] = place if kind == "group" else place.rank


def take_tiny_configs():
    from sglang.srt.configs.model_config import ModelConfig

    ModelConfig._verify_transformers_version = lambda _: None
    # SGLang reads these from released configs, and transformers drops or lacks them.
    transformers.PreTrainedConfig.moe_layer_freq = 1
    for config in (transformers.PhiConfig, transformers.PersimmonConfig):
        config.partial_rotary_factor = 0.5
