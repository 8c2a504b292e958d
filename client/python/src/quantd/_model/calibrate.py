"""Gathers the statistics of every linear layer's inputs. docs/calibration.md has the file."""

import json
from pathlib import Path
from typing import Any

import torch

from quantd._errors import InvalidArgumentError
from quantd._model import lockstep, scratch
from quantd._model.data import sample
from quantd._model.forward import Batch, CannotRun, batches_of
from quantd._model.gather import Gatherer, InputsDiffer
from quantd._model.layered import LayeredModel, device_for, name_of
from quantd._model.moments import sampling_step
from quantd._model.request import Request, say

_DEFAULT_TOKENS, _WINDOW = 32768, 2048
_TOKENS_OF_A_BATCH = {"cuda": 8 * _WINDOW, "cpu": _WINDOW}


def _gather(
    model: LayeredModel, batches: list[Batch], work: Path, step: int
) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """The file's tensors, and its `shared`."""
    done = 0.0

    def progress(share: float) -> None:
        nonlocal done
        done = max(done, share)
        say(share=done)

    def attempt(share: bool) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
        gatherer = Gatherer(work, step, share)
        lockstep.run(model, batches, gatherer, progress)
        return gatherer.tensors(), gatherer.shared()

    try:
        return attempt(share=True)
    except InputsDiffer:
        pass
    return attempt(share=False)


def run(request: Request) -> dict[str, Any]:
    device = device_for(request)
    # Most CPUs are slow in any other type.
    dtype = torch.float32 if device.type == "cpu" else None
    model = LayeredModel(request.model, device, dtype, request.trust_remote_code)
    count = request.tokens or _DEFAULT_TOKENS
    if request.text:
        data = sample.of_data(request, model, count, _WINDOW)
    else:
        data = sample.of_random_ids(model, count, _WINDOW, seed=0)
    if data.is_all and data.tokens < count:
        say(warning=f"{request.text} has only {data.tokens} of the {count} tokens")
    batches = batches_of(model, data.sequences, _TOKENS_OF_A_BATCH[device.type])
    step = sampling_step(data.tokens, data.window)
    try:
        tensors, shared = _gather(model, batches, Path(request.work), step)
    except CannotRun:
        if model.dtype == torch.float32:
            raise
        # Some code, such as xLSTM's, works in no other type.
        model = LayeredModel(request.model, device, torch.float32, request.trust_remote_code)
        tensors, shared = _gather(model, batches, Path(request.work), step)
    inputs = sum(name.endswith("/tokens") for name in tensors)
    if inputs == 0:
        raise InvalidArgumentError(
            f"running {type(model.model).__name__} reached no layer that can be quantized"
        )
    about = request.about | data.describe() | {"shared": shared}
    about["saved_config"] = model.saved_config
    scratch.save(tensors, Path(request.statistics), {"quantd.statistics": json.dumps(about)})
    return data.describe() | {"inputs": inputs, "device": name_of(device)}
