"""Writes checkpoints of random weights, in the shapes of Llama-3-8B and of Llama 4's experts."""

import json
from concurrent.futures import ThreadPoolExecutor

import torch
from safetensors.torch import save_file

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VOCABULARY = 128256
CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "dtype": "bfloat16",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
LAYER = {
    "self_attn.q_proj": (4096, 4096),
    "self_attn.k_proj": (1024, 4096),
    "self_attn.v_proj": (1024, 4096),
    "self_attn.o_proj": (4096, 4096),
    "mlp.gate_proj": (14336, 4096),
    "mlp.up_proj": (14336, 4096),
    "mlp.down_proj": (4096, 14336),
    "input_layernorm": (4096,),
    "post_attention_layernorm": (4096,),
}


def random_weight(shape):
    mean = 1 if len(shape) == 1 else 0
    return (torch.randn(shape, device=DEVICE) * 0.02 + mean).bfloat16().cpu()


def write_index(folder, files, config):
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps(config))


def write_model(folder, layers, vocabulary=VOCABULARY):
    shards = [{}, {}, {}, {}]
    shards[0]["model.embed_tokens"] = shards[3]["lm_head"] = (vocabulary, 4096)
    shards[3]["model.norm"] = (4096,)
    for layer in range(layers):
        for name, shape in LAYER.items():
            shards[layer * 4 // layers][f"model.layers.{layer}.{name}"] = shape

    def write(index):
        name = f"model-{index + 1:05}-of-00004.safetensors"
        tensors = {
            f"{module}.weight": random_weight(shape) for module, shape in shards[index].items()
        }
        save_file(tensors, folder / name, {"format": "pt"})
        return dict.fromkeys(tensors, name)

    folder.mkdir()
    with ThreadPoolExecutor(4) as pool:
        files = {key: name for one in pool.map(write, range(4)) for key, name in one.items()}
    config = CONFIG | {"num_hidden_layers": layers, "vocab_size": vocabulary}
    write_index(folder, files, config)


def write_stacks(folder, layers):
    """A quarter of Llama 4 Scout's experts in each layer, and about the dense model's bytes."""
    shapes = {"gate_up_proj": (4, 5120, 16384), "down_proj": (4, 8192, 5120)}
    folder.mkdir()
    files = {}
    for layer in range(max(layers // 2, 1)):
        tensors = {
            f"model.layers.{layer}.feed_forward.experts.{name}": random_weight(shape)
            for name, shape in shapes.items()
        }
        save_file(tensors, folder / f"{layer}.safetensors", {"format": "pt"})
        files |= dict.fromkeys(tensors, f"{layer}.safetensors")
    write_index(folder, files, {"model_type": "llama4_text"})
