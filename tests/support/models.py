"""Small checkpoints, and a decoder for them that shares nothing with quantd."""

import json

import torch
from safetensors.torch import load_file, save_file

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def weight(rows, columns, amax=1.0, dtype=torch.bfloat16):
    values = torch.randn(rows, columns, generator=torch.Generator().manual_seed(rows + columns))
    return (values / values.abs().max() * amax).to(dtype)


def write_model(folder, *shards, config=None):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config or {"model_type": "llama"}))
    if len(shards) == 1:
        save_file(shards[0], folder / "model.safetensors")
        return folder
    weight_map = {}
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        save_file(shard, folder / name)
        weight_map |= dict.fromkeys(shard, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder


def read_model(folder):
    """Every tensor. Checks the index against the files on the way."""
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    tensors, weight_map = {}, {}
    for path in folder.glob("*.safetensors"):
        shard = load_file(path)
        tensors |= shard
        weight_map |= dict.fromkeys(shard, path.name)
    assert index["weight_map"] == weight_map
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in tensors.values())
    return tensors


def read_files(folder):
    assert folder.is_dir(), folder
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def decode_nvfp4(tensors, module):
    packed = tensors[f"{module}.weight_packed"].long()
    codes = torch.stack([packed & 15, packed >> 4], dim=-1).flatten(1)
    scale = tensors[f"{module}.weight_scale"].float() / tensors[f"{module}.weight_global_scale"]
    return E2M1[codes] * scale.repeat_interleave(16, dim=1)


def sqnr(original, restored):
    original, restored = original.double(), restored.double()
    return float(10 * torch.log10(original.square().sum() / (original - restored).square().sum()))


def same_bytes(found, expected):
    def as_bytes(tensor):
        return tensor.cpu().contiguous().flatten().view(torch.uint8)

    return found.nbytes == expected.nbytes and (
        found.nbytes == 0 or torch.equal(as_bytes(found), as_bytes(expected))
    )


def integers_in(words, bits):
    """Codes fill each row's 32-bit words with no gaps, the first lowest, offset to be unsigned."""
    stream = (words[..., None] >> torch.arange(32) & 1).flatten(-2)
    return (stream.unflatten(-1, (-1, bits)) << torch.arange(bits)).sum(-1) - (1 << bits - 1)
