"""Compares a checkpoint's predictions with its original's, with an engine's activations."""

import math
from pathlib import Path
from typing import Any

import torch

from quantd import ops
from quantd._errors import InvalidArgumentError
from quantd._model import lockstep
from quantd._model.data import tokens
from quantd._model.layered import LayeredModel, Matrix, device_for, name_of
from quantd._model.request import Listing, Request, say

_DEFAULT_TOKENS, _WINDOW = 8192, 1024
_LARGEST_E4M3 = 448
_ROWS_AT_ONCE = 128


def _through_fp8(x: torch.Tensor, scale: float) -> torch.Tensor:
    scaled = (x / scale).clamp(-_LARGEST_E4M3, _LARGEST_E4M3)
    return scaled.to(torch.float8_e4m3fn).to(x.dtype) * scale


class _Original(lockstep.Observer):
    """Keeps each batch's logits in a file, where they take no memory."""

    def __init__(self, work: Path) -> None:
        self._work = work

    def on_logits(self, batch: int, logits: torch.Tensor) -> None:
        torch.save(logits[0, :-1].cpu(), self._work / f"{batch}.pt")


class _Quantized(lockstep.Observer):
    def __init__(self, listing: Listing, batches: list[torch.Tensor], work: Path) -> None:
        self._scales, self._batches, self._work = listing["caches"], batches, work
        self.uncached = {module for module, scales in self._scales.items() if scales}
        # Of the divergence, the agreement, and each side's loss.
        self.sums = torch.zeros(4, dtype=torch.float64)

    def on_input(self, matrix: Matrix, weight: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        pieces = [piece for tensor in matrix.stored.values() for piece in tensor["pieces"]]
        casts = [piece["activations"] for piece in pieces if piece.get("activations")]
        if not casts or x.numel() == 0:
            return x
        # Engines take the largest of those that they fuse.
        format, scale = casts[0]["format"], max(cast.get("scale", 0) for cast in casts)
        if format == "fp8-tensor" and scale:
            return _through_fp8(x, scale)
        return ops.dequantize(ops.quantize(x.contiguous(), format, global_scale=scale or None))

    def on_cache(
        self, module: str, keys: torch.Tensor, values: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if not (scales := self._scales[module]):
            return keys, values
        self.uncached.discard(module)
        return _through_fp8(keys, scales[0]), _through_fp8(values, scales[1])

    def on_logits(self, batch: int, logits: torch.Tensor) -> None:
        original = torch.load(self._work / f"{batch}.pt", mmap=True)
        if original.shape != logits[0, :-1].shape:
            raise InvalidArgumentError("the two models' vocabularies differ")
        sides = original, logits[0, :-1], self._batches[batch][0, 1:]
        for parts in zip(*(side.split(_ROWS_AT_ONCE) for side in sides), strict=True):
            right, found, following = (part.to(logits.device) for part in parts)
            right, found = right.log_softmax(-1), found.log_softmax(-1)
            sums = [
                (right.exp() * (right - found)).where(right > -math.inf, 0).sum(),
                (right.argmax(-1) == found.argmax(-1)).sum(),
                *(-side.gather(1, following[:, None]).sum() for side in (found, right)),
            ]
            self.sums += torch.stack([one.double() for one in sums]).cpu()


def _windows(request: Request, config: Any) -> tuple[list[list[int]], str]:
    """And what they are of."""
    folder, window = request.original["folder"], tokens.window_of(config, _WINDOW)
    count = request.tokens or _DEFAULT_TOKENS
    if request.text_name:
        path, name = Path(request.text), Path(request.text_name).name
    elif tokens.has_tokenizer(folder):
        path, name = Path(tokens.__file__).with_name("sample.txt"), "quantd's model-written sample"
    else:
        say(warning="the original has no tokenizer, so random ids stand in for text")
        return tokens.random_windows(config, count, window, seed=1), "random ids"
    return tokens.text_windows(request, folder, path, count, window), name


def run(request: Request) -> dict[str, Any]:
    device, work = device_for(request), Path(request.work)
    # In F32, so that all of the difference is the checkpoint's.
    settings = device, torch.float32, request.trust_remote_code
    model = LayeredModel(request.original, *settings)
    windows, text = _windows(request, model.config)
    batches = tokens.batches_of([window for window in windows if len(window) > 1], 1)
    lockstep.run(model, batches, _Original(work), lambda share: say(share=share / 2))
    model = LayeredModel(request.model, *settings)
    quantized = _Quantized(request.model, batches, work)
    lockstep.run(model, batches, quantized, lambda share: say(share=(1 + share) / 2))
    if quantized.uncached:
        say(warning=f"the FP8 KV cache of {min(quantized.uncached)} is not simulated")

    means = quantized.sums / sum(batch.numel() - 1 for batch in batches)
    figures = [means[0].clamp(min=0), means[1], *means[2:].exp()]
    names = "kl_divergence", "top1_agreement", "perplexity", "original_perplexity"
    found = {n: x.item() if x.isfinite() else None for n, x in zip(names, figures, strict=True)}
    count = sum(batch.numel() for batch in batches)
    return found | {"tokens": count, "text": text, "device": name_of(device)}
