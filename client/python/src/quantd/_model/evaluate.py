"""Compares a checkpoint's predictions with its original's, with an engine's activations."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from quantd._errors import InvalidArgumentError
from quantd._model import casts, lockstep, scratch
from quantd._model.data import sample, tokens
from quantd._model.forward import Output, batches_of
from quantd._model.intervals import mean_and_margin
from quantd._model.layered import LayeredModel, Matrix, device_for, name_of
from quantd._model.request import Listing, Request, say
from quantd._model.watching import Observer

_DEFAULT_TOKENS, _WINDOW = 8192, 1024
_ROWS_AT_ONCE = 128


def _exp(x: float) -> float:
    return torch.tensor(x, dtype=torch.float64).exp().item()


# Each figure, from the mean of its value at each prediction.
_FIGURES: dict[str, Callable[[float], float]] = {
    "kl_divergence": lambda mean: max(mean, 0),
    "top1_agreement": lambda mean: min(max(mean, 0), 1),
    "perplexity": _exp,
    "original_perplexity": _exp,
    "perplexity_ratio": _exp,
}


class _Quantizing(Observer):
    """Gives layers the activations and the caches that the listing says."""

    def __init__(self, listing: Listing) -> None:
        self._scales = listing["caches"]
        self.uncached = {module for module, scales in self._scales.items() if scales}

    def on_input(self, matrix: Matrix, x: Tensor) -> Tensor:
        pieces = [piece for tensor in matrix.stored.values() for piece in tensor["pieces"]]
        each = [piece["activations"] for piece in pieces if piece.get("activations")]
        if not each or x.numel() == 0:
            return x
        # Engines take the largest of those that they fuse.
        format, scale = each[0]["format"], max(cast.get("scale", 0) for cast in each)
        if format == "fp8-tensor" and scale:
            return casts.through_fp8(x, scale)
        return casts.through(x, format, global_scale=scale or None)

    def on_cache(self, module: str, side: int, x: Tensor) -> Tensor:
        self.uncached.discard(module)
        return casts.through_fp8(x, scales[side]) if (scales := self._scales[module]) else x


class _Comparison:
    def __init__(self, work: Path) -> None:
        self._work = work
        # For each figure and each batch, its value at each prediction.
        self._values: dict[str, dict[int, Tensor]] = defaultdict(dict)

    def on_original(self, batch: int, output: Output) -> None:
        """In a file, the logits take no memory."""
        scratch.save({"logits": output.predictions()[0]}, self._work / f"{batch}.safetensors")

    def on_quantized(self, batch: int, output: Output) -> None:
        original = load_file(self._work / f"{batch}.safetensors")["logits"]
        logits, answers = output.predictions()
        if original.shape != logits.shape:
            raise InvalidArgumentError("the two models' vocabularies or classes differ")
        parts = defaultdict(list)
        for first in range(0, len(logits), _ROWS_AT_ONCE):
            rows = slice(first, first + _ROWS_AT_ONCE)
            right = original[rows].to(logits.device).float().log_softmax(-1)
            found = logits[rows].float().log_softmax(-1)
            terms = (right.exp() * (right - found)).where(right != -math.inf, 0)
            parts["kl_divergence"].append(terms.sum(-1))
            parts["top1_agreement"].append(right.argmax(-1) == found.argmax(-1))
            if answers is not None:
                losses = [-side.gather(1, answers[rows, None])[:, 0] for side in (found, right)]
                parts["perplexity"].append(losses[0])
                parts["original_perplexity"].append(losses[1])
                parts["perplexity_ratio"].append(losses[0] - losses[1])
        for name, values in parts.items():
            self._values[name][batch] = torch.cat(values).cpu()

    def figures(self) -> dict[str, Any]:
        """A figure is None if it is no number, and is left out if the model has no such thing."""
        count = sum(map(len, self._values["kl_divergence"].values()))
        if count == 0:
            raise InvalidArgumentError("the text is too short to predict anything in it")
        found: dict[str, Any] = {"predictions": count, "intervals": {}}
        for name, values in self._values.items():
            mean, margin = mean_and_margin([values[batch] for batch in sorted(values)])
            found[name] = figure if math.isfinite(figure := _FIGURES[name](mean)) else None
            ends = [] if margin is None else [_FIGURES[name](mean + s * margin) for s in (-1, 1)]
            if name == "top1_agreement" and ends:
                # Predictions that all agree have no spread. The rule of three bounds the rest.
                ends = [min(ends[0], max(1 - 3 / count, 0)), max(ends[1], min(3 / count, 1))]
            found["intervals"][name] = ends if ends and all(map(math.isfinite, ends)) else None
        return found


def data_for(request: Request, model: LayeredModel) -> sample.Sample:
    count = request.tokens or _DEFAULT_TOKENS
    if request.text:
        return sample.of_data(request, model, count, _WINDOW, held_out=True)
    if not tokens.has_tokenizer(model.listing["folder"]):
        say(warning="the original has no tokenizer, so random ids stand in for text")
        return sample.of_random_ids(model, count, _WINDOW, seed=1)
    request = dataclasses.replace(request, text=str(Path(sample.__file__).with_suffix(".txt")))
    data = sample.of_data(request, model, count, _WINDOW, held_out=True)
    return dataclasses.replace(data, name="quantd's model-written sample")


def run(request: Request) -> dict[str, Any]:
    device = device_for(request)
    # In F32, so that all of the difference is the checkpoint's.
    settings = device, torch.float32, request.trust_remote_code
    model = LayeredModel(request.original, *settings)
    data = data_for(request, model)
    if data.is_all and data.tokens < request.tokens:
        name = request.text or data.name
        say(warning=f"{name} has only {data.tokens} of the {request.tokens} tokens")
    batches = batches_of(model, data.sequences, 0)
    comparison, quantizing = _Comparison(Path(request.work)), _Quantizing(request.model)
    lockstep.run(model, batches, Observer(), lambda s: say(share=s / 2), comparison.on_original)
    model = LayeredModel(request.model, *settings)
    lockstep.run(
        model, batches, quantizing, lambda s: say(share=(1 + s) / 2), comparison.on_quantized
    )
    if quantizing.uncached:
        say(warning=f"the FP8 KV cache of {min(quantizing.uncached)} is not simulated")
    return comparison.figures() | data.describe() | {"device": name_of(device)}
