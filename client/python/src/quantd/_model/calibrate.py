"""Gathers the statistics of every linear layer's inputs. docs/calibration.md has the file."""

import itertools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from quantd._errors import Error, InvalidArgumentError
from quantd._model import backward, lockstep, scratch
from quantd._model.data import default, sample
from quantd._model.forward import Batch, CannotRun, batches_of, tokens_in
from quantd._model.gather import Gatherer, InputsDiffer
from quantd._model.layered import LayeredModel, device_for, name_of
from quantd._model.moments import sampling_step
from quantd._model.request import Request, cause_of, say

_DEFAULT_TOKENS, _WINDOW = 32768, 2048
_TOKENS_OF_A_BATCH = {"cuda": 8 * _WINDOW, "cpu": _WINDOW}
# Every layer's inputs wait on disk for the backward pass, and a batch's logits are in memory.
_MOST_BACKWARD, _OF_A_BACKWARD_BATCH = 32768, {"cuda": 2 * _WINDOW, "cpu": _WINDOW}
# What a token costs in the backward pass, against one in the forward pass.
_BACKWARD_COST = 2.5

_Progress = Callable[[float], None]


def _between(start: float, end: float) -> _Progress:
    done = 0.0

    def progress(share: float) -> None:
        nonlocal done
        done = max(done, share)
        say(share=start + (end - start) * done)

    return progress


def _gather(
    model: LayeredModel, batches: list[Batch], work: Path, step: int, progress: _Progress
) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """The file's tensors, and its `shared`."""

    def attempt(share: bool) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
        gatherer = Gatherer(work, step, share)
        lockstep.run(model, batches, gatherer, progress)
        return gatherer.tensors(), gatherer.shared()

    try:
        return attempt(share=True)
    except InputsDiffer:
        pass
    return attempt(share=False)


def _for_backward(sequences: list[Batch]) -> list[Batch]:
    """Evenly spaced ones."""
    before = [0, *itertools.accumulate(map(tokens_in, sequences))]
    share = min(_MOST_BACKWARD / before[-1], 1)
    taken, chosen = 0, []
    for one, tokens in zip(sequences, before, strict=False):
        if taken <= tokens * share:
            taken += tokens_in(one)
            chosen.append(one)
    return chosen


def run(request: Request) -> dict[str, Any]:
    device = device_for(request)
    # Most CPUs are slow in any other type.
    dtype = torch.float32 if device.type == "cpu" else None
    model = LayeredModel(request.model, device, dtype, request.trust_remote_code)
    count = request.tokens or _DEFAULT_TOKENS
    if request.text:
        data = sample.of_data(request, model, count, _WINDOW)
    else:
        data = default.of_own_text(request, model, count, _WINDOW)
    if data.is_all and data.tokens < count:
        say(warning=f"{request.text} has only {data.tokens} of the {count} tokens")
    batches = batches_of(model, data.sequences, _TOKENS_OF_A_BATCH[device.type])
    step = sampling_step(data.tokens, data.window)
    work = Path(request.work)
    some = [] if request.no_backward else _for_backward(data.sequences[: data.of_text])
    backward_tokens = sum(map(tokens_in, some))
    midway = data.tokens / (data.tokens + _BACKWARD_COST * backward_tokens)
    progress = _between(0, midway)
    try:
        tensors, shared = _gather(model, batches, work, step, progress)
    except CannotRun:
        if model.dtype == torch.float32:
            raise
        # Some code, such as xLSTM's, works in no other type.
        model = LayeredModel(request.model, device, torch.float32, request.trust_remote_code)
        tensors, shared = _gather(model, batches, work, step, progress)
    inputs = sum(name.endswith("/tokens") for name in tensors)
    if inputs == 0:
        raise InvalidArgumentError(
            f"running {type(model.model).__name__} reached no layer that can be quantized"
        )
    try:
        if batches := batches_of(model, some, _OF_A_BACKWARD_BATCH[device.type]):
            tensors = backward.weighted(tensors, shared, model, batches, work, _between(midway, 1))
    except (MemoryError, OSError, torch.OutOfMemoryError, torch.AcceleratorError) as error:
        raise Error(f"{cause_of(error)}; --no-backward needs less memory") from error
    except Exception as error:
        if type(error) is Error:
            raise Error(f"{error}, or give --no-backward") from error
        name, backward_tokens = type(model.model).__name__, 0
        say(warning=f"{name} cannot be run backward, so all tokens count alike: {cause_of(error)}")
    say(share=1)
    described = data.describe() | {"backward_tokens": backward_tokens}
    about = request.about | described | {"shared": shared}
    about["saved_config"] = model.saved_config
    scratch.save(tensors, Path(request.statistics), {"quantd.statistics": json.dumps(about)})
    return described | {"inputs": inputs, "device": name_of(device)}
