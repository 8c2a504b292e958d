"""What a whole model, loaded and called as transformers' docs say, multiplies and caches.

This shares nothing with the worker. It sees products at the level of ATen, and knows a weight by
its values, whatever the model calls it.
"""

import contextlib
import functools
import inspect
import json
from collections import defaultdict
from dataclasses import dataclass, field
from unittest import mock

import torch
import transformers
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
_FIRST_FACTOR = {aten.mm: 0, aten.bmm: 0, aten.addmm: 1, aten.baddbmm: 1}


def _hashes(rows):
    # With no exponents, since RWKV halves some weights as it starts.
    bits = torch.frexp(rows.float()).mantissa.contiguous().view(torch.int32).long()
    factors = torch.randint(1 << 20, bits.shape[-1:], generator=torch.Generator().manual_seed(0))
    return (bits * factors).sum(-1).tolist()


@dataclass
class Seen:
    # For each stored tensor's name and the number of its expert or None, each of its inputs.
    inputs: dict = field(default_factory=lambda: defaultdict(list))
    # For each update of a cache: the tensors that were used before it, and the two amaxes.
    caches: list = field(default_factory=list)
    logits: list = field(default_factory=list)


class _Products(TorchDispatchMode):
    def __init__(self, folder, seen):
        super().__init__()
        self.seen, self.used, self._last = seen, [], {}
        self._owners = defaultdict(set)
        for path in folder.glob("*.safetensors"):
            for name, tensor in load_file(path).items():
                if tensor.dim() in (2, 3) and tensor.is_floating_point() and tensor.numel():
                    for expert, one in enumerate(tensor) if tensor.dim() == 3 else [(None, tensor)]:
                        for row in {*_hashes(one), *_hashes(one.T)} - {0}:
                            self._owners[row].add((name, expert))

    def _note(self, x, weight, batched):
        """`weight` has a row for each output."""
        owners = {one for row in _hashes(weight) for one in self._owners.get(row, ())}
        for owner in owners:
            self.used.append(owner[0])
            # Where all experts get all tokens, those that are not theirs are zero.
            rows = x[x.any(-1)] if batched and owner[1] is not None else x
            # A weight that is used in pieces has each token once.
            last = self._last.get(owner)
            if last is None or last[0] != rows.data_ptr() or not torch.equal(last[1], rows):
                self.seen.inputs[owner].append(rows.clone())
            self._last[owner] = rows.data_ptr(), rows
        return owners

    def __torch_dispatch__(self, func, _, args=(), kwargs=None):
        if (first := _FIRST_FACTOR.get(func.overloadpacket)) is not None:
            left, right = args[first : first + 2]
            batched = left.dim() == 3
            for a, b in zip(left, right, strict=True) if batched else [(left, right)]:
                if a.numel() and not self._note(a, b.T, batched):
                    self._note(b.T, a, batched)
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def _watching_caches(products):
    update = transformers.Cache.update

    def watched(cache, keys, values, *args, **kwargs):
        amaxes = [one.abs().max().item() for one in (keys, values)]
        products.seen.caches.append((products.used[-16:], *amaxes))
        return update(cache, keys, values, *args, **kwargs)

    with mock.patch.object(transformers.Cache, "update", watched):
        yield


def _shifted(ids, config):
    start = getattr(config, "bos_token_id", None) or getattr(config, "pad_token_id", None) or 0
    return torch.cat([torch.tensor([[start]]), ids[:, :-1]], 1)


def _calls(model):
    """Ways to run it on text, of which the first that works is taken."""
    parts = [model] + [
        one
        for name, one in model.named_modules()
        if name.rpartition(".")[2] in ("language_model", "text_model", "thinker", "vlm")
    ]
    for part in parts:
        parameters = inspect.signature(part.forward).parameters
        decodes = "decoder_input_ids" in parameters and part.config.is_encoder_decoder
        for options in ({"use_cache": True}, {}, {"use_cache": False}):
            if decodes and "labels" in parameters and "Classification" not in type(part).__name__:
                yield lambda ids, p=part, o=options: p(input_ids=ids, labels=ids, **o)
            yield lambda ids, p=part, o=options: p(input_ids=ids, **o)
            if decodes:
                yield lambda ids, p=part, o=options: p(
                    input_ids=ids, decoder_input_ids=_shifted(ids, p.config), **o
                )


def load(folder):
    name = json.loads((folder / "config.json").read_text())["architectures"][0]
    options = {"dtype": torch.float32, "experts_implementation": "eager"}
    model, found = getattr(transformers, name).from_pretrained(
        folder, output_loading_info=True, **options
    )
    # It would run on random numbers in their place.
    if missing := [key for key in found["missing_keys"] if "vision" not in key]:
        raise ValueError(f"transformers loads no {min(missing)}")
    return model


@torch.no_grad()
def run(folder, sequences, watch=True):
    """Each sequence by itself. Raises if transformers cannot run the model on text."""
    errors = []
    for call in _calls(load(folder)):
        seen = Seen()
        with contextlib.ExitStack() as stack:
            if watch:
                stack.enter_context(_watching_caches(stack.enter_context(_Products(folder, seen))))
            try:
                seen.logits = [getattr(call(ids), "logits", None) for ids in sequences]
                return seen
            except Exception as error:
                errors.append(error)
    raise errors[0]


def gradients(folder, sequences):
    """Each linear module's inputs and its outputs' gradients, and the number of predictions.

    The loss is the sum of the logits' sines. A model with no logits has none.
    """
    model, seen = load(folder), defaultdict(list)

    def watch(name, _module, args, y):
        x, y = args[0].detach().flatten(0, -2).clone(), y.clone()
        if y.requires_grad:
            y.register_hook(lambda gradient: seen[name].append((x, gradient.flatten(0, -2))))
        return y

    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_hook(functools.partial(watch, name))
    for call in _calls(model):
        with contextlib.suppress(Exception):
            seen.clear()
            logits = [call(ids).logits for ids in sequences]
            sum(one.sin().sum() for one in logits).backward()
            joined = {
                k: [torch.cat(side) for side in zip(*v, strict=True)] for k, v in seen.items()
            }
            return joined, sum(one[..., 0].numel() for one in logits)
    return {}, 0
