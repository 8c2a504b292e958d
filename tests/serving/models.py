"""The tiny models that are served. Their widths leave the remainders that released models' do."""

import torch
from safetensors.torch import load_file, save_file

from tests.loaders import models
from tools.architectures.shrink import tiny_configs

_NAMES = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")


def _shape(*sizes, head_dim=128, experts=None, **more):
    """`experts` is their inner size."""
    optional = {"head_dim": head_dim, "moe_intermediate_size": experts}
    given = {name: size for name, size in optional.items() if size}
    return dict(zip(_NAMES, sizes or (512, 1024, 4, 2), strict=True)) | given | more


def _nested(settings):
    return {"text_config": settings}


def _latent(inner, experts, q_lora_rank):
    more = {"n_routed_experts": 8, "q_lora_rank": q_lora_rank}
    return _shape(512, inner, 16, 16, head_dim=None, experts=experts, **more)


def _delta_rule(**more):
    return _shape(head_dim=256, linear_num_key_heads=4, linear_num_value_heads=16, **more)


def _gemma4(inner, **more):
    return _nested(_shape(512, inner, 4, 2, head_dim=256, global_head_dim=512, **more))


# Granite's own multiplier makes attention so sharp that noise would hide an error.
_GRANITE = {"head_dim": None, "attention_multiplier": 0.1}
_GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2}
_GEMMA4_EXPERTS |= {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True}
# By model type, and after a plus, a name for the form.
MODELS = {
    "deepseek_v2": _latent(704, 1408, None),
    "deepseek_v3": _latent(1024, 512, 512),
    "gemma3": _nested(_shape(1152, 1792, 4, 1, head_dim=256)),
    "gemma4": _gemma4(1024),
    "gemma4+moe": _gemma4(576, experts=704, **_GEMMA4_EXPERTS),
    "glm4_moe": _shape(512, 704, 4, 2, experts=1408, n_routed_experts=8),
    "gpt_oss": _shape(832, 832, 8, 1, head_dim=64),
    "granitemoe": _shape(512, 512, 8, 2, **_GRANITE),
    "granitemoehybrid": _shape(512, 512, 4, 2, mamba_n_heads=16, **_GRANITE),
    "lfm2": {},
    "llama": _shape(),
    "llama+smol": _shape(576, 1536, 9, 3, head_dim=64, tie_word_embeddings=True),
    "llama4": _nested(_shape(512, 512, 4, 2, num_experts_per_tok=1)),
    "minimax_m2": _shape(512, 768, 4, 2),
    "mistral": _shape(),
    "mixtral": _shape(512, 512, 4, 2),
    "nemotron_h": _shape(640, 1024, 4, 2, experts=320, n_routed_experts=8, mamba_num_heads=16),
    "phi3": _shape(768, 1024, 8, 8, head_dim=None),
    "qwen2": _shape(896, 4864, 14, 2, head_dim=64),
    "qwen3": _shape(),
    "qwen3_5": _nested(_delta_rule()),
    "qwen3_5_moe": _nested(_delta_rule(experts=512)),
    "qwen3_moe": _shape(experts=768),
    "qwen3_next": _delta_rule(experts=512),
}


def _patchy(shape):
    """Keeps the size of its inputs, on average. Its patches differ, so that a wrong scale shows."""
    values = torch.randn(shape) * 0.7 / shape[-1] ** 0.5
    for side in (32, 128):
        octaves = torch.empty([size // side + 1 for size in shape[-2:]]).uniform_(-0.75, 0.75)
        patches = octaves.exp2().repeat_interleave(side, 0).repeat_interleave(side, 1)
        values *= patches[: shape[-2], : shape[-1]]
    return values


def _refilled(model_type, name, tensor):
    if tensor.dim() > 1 and tensor.is_floating_point():
        return _patchy(tensor.shape).to(tensor.dtype)
    if name.endswith("bias") and "dt_bias" not in name:
        return torch.randn_like(tensor) / 10
    # Gemma 4 does not scale its attention scores, which would be as sharp as Granite's.
    if model_type == "gemma4" and name.endswith("q_norm.weight"):
        return torch.full_like(tensor, 0.06)
    return tensor.clone()


def save(name, folder):
    """A name that is not in MODELS is a model type, at its usual tiny size."""
    model_type = name.partition("+")[0]
    *_, config = tiny_configs(model_type, [MODELS.get(name, {})])
    file = models.save(model_type, config, folder, most_parameters=10**9) / "model.safetensors"
    tensors = {key: _refilled(model_type, key, one) for key, one in load_file(file).items()}
    save_file(tensors, file, {"format": "pt"})
