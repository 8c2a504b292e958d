"""Checkpoints of a layer or two, which have real names and nothing else of a model."""

import torch

from tests.support.models import weight, write_model

LAYER = "model.layers.0"


def llama(folder, hidden=256, keys=256, dtype=torch.bfloat16, model_type="llama", more=None):
    shapes = {"self_attn.q_proj": (hidden, hidden), "self_attn.o_proj": (hidden, hidden)}
    shapes |= {f"self_attn.{one}_proj": (keys, hidden) for one in "kv"}
    shapes |= {f"mlp.{one}_proj": (1024, hidden) for one in ("gate", "up")}
    shapes["mlp.down_proj"] = (hidden, 1024)
    tensors = {f"{LAYER}.{k}.weight": weight(*shape, dtype=dtype) for k, shape in shapes.items()}
    config = {"model_type": model_type, "hidden_size": hidden, "head_dim": 64}
    config |= {"num_attention_heads": hidden // 64, "num_key_value_heads": keys // 64}
    config["dtype"] = str(dtype).removeprefix("torch.")
    return write_model(folder / "in", tensors | (more or {}), config=config)


def moe(folder, amax=lambda *_: 1, inner=128, **config):
    tensors = {
        f"model.layers.{layer}.mlp.experts.{expert}.{name}_proj.weight": amax(expert)
        * weight(*(128, inner)[:: 1 if name == "down" else -1])
        for layer in range(2)
        for expert in range(2)
        for name in ("gate", "up", "down")
    }
    return write_model(folder / "in", tensors, config={"model_type": "qwen3_moe"} | config)
