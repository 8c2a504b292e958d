"""real_ranges [MODEL...]: how much room the ranges that quantctl guesses leave on real models.

It runs each model in transformers on prose, chat and code, and compares the largest input of each
layer, and the largest key and value, with the range that is stored with no statistics.
"""

import inspect
import json
import re
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors import safe_open

from tests.support.programs import ROOT, quantctl

MODELS = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")]
MODELS += ["ibm-granite/granite-3.1-1b-a400m-instruct", "google/flan-t5-small"]
MODELS += ["sentence-transformers/all-MiniLM-L6-v2"]
_PROSE = (ROOT / "client/python/src/quantd/_model/data/sample.txt").read_text()
_CHAT = [
    {"role": "user", "content": "What is 17 times 23?"},
    {"role": "assistant", "content": "391."},
]
# The flags, and the largest value under a scale of one.
_JOBS = {
    "NVFP4": ("--format nvfp4-w4a4:amax --set re:.*=nvfp4-w4a4:amax", 2688),
    "FP8": ("--format nvfp4-w4a4:amax --set re:.*=fp8-tensor", 448),
}
_WINDOW = 512


def _batches(tokenizer):
    """A model parks its largest values on a text's first token, so the last has many of those."""
    texts = [_PROSE, (ROOT / "LICENSE").read_text(), inspect.getsource(json.decoder)]
    texts += ["The quick brown fox jumps over the lazy sleeping dog.", "def f(x):\n"]
    if tokenizer.chat_template:
        for chat in (_CHAT, [{"role": "user", "content": _PROSE[:1200]}]):
            texts.append(tokenizer.apply_chat_template(chat, tokenize=False))
    options = {"return_tensors": "pt", "truncation": True, "max_length": _WINDOW}
    return [tokenizer(text, **options).input_ids for text in texts] + [torch.arange(2048)[:, None]]


def _key(name):
    """The same for a stored matrix, and for the parameter that transformers holds it in."""
    name = name.removeprefix("model.")
    layer, is_expert, rest = re.sub(r"\.(mlp|block_sparse_moe)\.", ".", name).partition(".experts.")
    if not is_expert:
        return name.rpartition(".")[0]
    return f"{layer} experts {'inner' if re.search('down_proj|w2', rest) else 'outer'}"


class _Watch(torch.overrides.TorchFunctionMode):
    def __init__(self, model):
        super().__init__()
        self.names = {}
        for name, one in model.named_parameters():
            one.data = one.data.clone()
            self.names[one.untyped_storage().data_ptr()] = _key(name)
        self.largest = {}

    def see(self, key, values):
        if values.numel():
            self.largest[key] = max(self.largest.get(key, 0), values.abs().max().item())

    def __torch_function__(self, function, _, arguments=(), options=None):
        if function is torch.nn.functional.linear:
            self.see(self.names[arguments[1].untyped_storage().data_ptr()], arguments[0])
        return function(*arguments, **options or {})


def _measure(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    options = {"dtype": torch.float32, "experts_implementation": "eager"}
    model = transformers.AutoModel.from_pretrained(folder, **options)
    tokenizer, watch = transformers.AutoTokenizer.from_pretrained(folder), _Watch(model)
    for tokens in _batches(tokenizer):
        more = {"decoder_input_ids": tokens.roll(1, 1) * (torch.arange(tokens.shape[1]) > 0)}
        with watch, torch.no_grad():
            outputs = model(input_ids=tokens, **more if config.is_encoder_decoder else {})
        for number, layer in enumerate(getattr(outputs.get("past_key_values"), "layers", [])):
            watch.see(f"layers.{number}.self_attn.k_proj cache", layer.keys)
            watch.see(f"layers.{number}.self_attn.v_proj cache", layer.values)
    return watch.largest


def _ranges(folder, flags, top):
    ranges = {}
    with tempfile.TemporaryDirectory() as work:
        flags = [*flags.split(), "--dialect", "modelopt", "--for", "none"]
        quantctl("quantize", folder, f"{work}/out", *flags)
        for path in Path(work).glob("out/*.safetensors"):
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118
                    if name.endswith(".input_scale"):
                        ranges[_key(name)] = file.get_tensor(name).item() * top
                    elif name.endswith((".k_scale", ".v_scale")):
                        ranges[f"{_key(name)} cache"] = file.get_tensor(name).item() * 448
    return ranges


def main(names):
    clipped = False
    for name in names or MODELS:
        patterns = ["*.json", "model*.safetensors", "*.txt", "*.model", "*.jinja"]
        folder = snapshot_download(name, allow_patterns=patterns, ignore_patterns="*/*")
        largest = _measure(folder)
        cache = " --kv-cache fp8" * any(key.endswith("cache") for key in largest)
        for kind, (flags, top) in _JOBS.items():
            ranges = _ranges(folder, flags + cache, top)
            room = {key: ranges[key] / largest[key] for key in ranges if "pooler" not in key}
            least = min(room, key=room.get)
            print(
                f"{name}, {kind}: {len(room)} ranges, "
                f"the tightest {room[least]:.2f} times what {least} reaches"
            )
            clipped |= room[least] < 1
    return clipped


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
