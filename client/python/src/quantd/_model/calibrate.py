"""Gathers the statistics of every linear layer's inputs. docs/calibration.md has the file."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from quantd._errors import InvalidArgumentError
from quantd._model import lockstep
from quantd._model.data import tokens
from quantd._model.layered import LayeredModel, Matrix, device_for, name_of
from quantd._model.moments import Moments, sampling_step
from quantd._model.request import Request, say

_VERSION = 1
_DEFAULT_TOKENS, _WINDOW = 32768, 2048
_WINDOWS_OF_A_BATCH = {"cuda": 8, "cpu": 1}


class _Gatherer(lockstep.Observer):
    def __init__(self, work: Path, step: int) -> None:
        self._work, self._step = work, step
        self.files: list[Path] = []
        # For each module whose input is another's, that one's key.
        self.shared: dict[str, str] = {}
        self._moments: dict[str, Moments] = {}
        self._of_experts: set[str] = set()
        self._ranges: dict[str, torch.Tensor] = {}
        self._last: tuple[torch.Tensor, str] | None = None

    def _add(self, key: str, x: torch.Tensor, of_an_expert: bool) -> None:
        if x.numel() == 0:
            return
        if key not in self._moments:
            self._moments[key] = Moments(x, of_an_expert, self._step)
        if of_an_expert:
            self._of_experts.add(key)
        self._moments[key].add(x.reshape(-1, x.shape[-1]))

    def _add_to_experts(self, matrix: Matrix, weight: torch.Tensor, x: torch.Tensor) -> None:
        name, tensor = next(iter(matrix.stored.items()))
        side = "inner" if tensor["inner"] else "in"
        if matrix.parameter.dim() == 2:
            key = f"{name.rsplit('.', 2)[0]}.{side}"
            if not (self._last and self._last[0] is x and self._last[1] == key):
                self._add(key, x, True)
            self._last = x, key
        elif weight.dim() == 2:
            self._add(f"{tensor['experts']}.{matrix.expert_of(weight)}.{side}", x, True)
        else:
            # Every expert gets every token, and those that are not its own are zero.
            for expert, rows in enumerate(x if x.dim() == 3 else x.expand(len(weight), *x.shape)):
                self._add(f"{tensor['experts']}.{expert}.{side}", rows[rows.any(-1)], True)

    def on_input(self, matrix: Matrix, weight: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        if next(iter(matrix.stored.values()))["experts"]:
            self._add_to_experts(matrix, weight, x)
            return x
        modules = [name.removesuffix(".weight") for name in matrix.stored]
        if self._last is None or self._last[0] is not x or self._last[1] in self._of_experts:
            self._last = x, modules[0]
            self._add(modules[0], x, False)
        self.shared |= {module: self._last[1] for module in modules if module != self._last[1]}
        return x

    def on_cache(
        self, module: str, keys: torch.Tensor, values: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        for side, x in (("keys", keys), ("values", values)):
            amax, name = torch.linalg.vector_norm(x, torch.inf).float(), f"{module}.{side}/amax"
            self._ranges[name] = torch.maximum(self._ranges.get(name, amax), amax).reshape(1)
        return keys, values

    def after_layer(self) -> None:
        # A layer's experts draw their inputs from one stream of tokens.
        siblings = defaultdict(list)
        for key in sorted(self._of_experts):
            if key.endswith(".in"):
                siblings[key.rsplit(".", 2)[0]].append(self._moments[key])
        priors = {
            holder: torch.stack([m.squares for m in some]).sum(0) / sum(m.tokens for m in some)
            for holder, some in siblings.items()
        }
        found = self._ranges
        for key, moments in self._moments.items():
            if not moments.squares.isfinite().all():
                raise InvalidArgumentError(f"the inputs of {key} hold a NaN or an infinity")
            prior = priors.get(key.rsplit(".", 2)[0]) if key.endswith(".in") else None
            summary = moments.summary(None if prior is None else prior.float())
            found |= {f"{key}/{part}": tensor for part, tensor in summary.items()}
        self.files.append(self._work / f"{len(self.files)}.safetensors")
        save_file({name: one.cpu().contiguous() for name, one in found.items()}, self.files[-1])
        self._moments, self._of_experts, self._ranges, self._last = {}, set(), {}, None


def run(request: Request) -> dict[str, Any]:
    device, work = device_for(request), Path(request.work)
    # Most CPUs are slow in any other type.
    dtype = torch.float32 if device.type == "cpu" else None
    model = LayeredModel(request.model, device, dtype, request.trust_remote_code)
    count, window = request.tokens or _DEFAULT_TOKENS, tokens.window_of(model.config, _WINDOW)
    if request.text_name:
        windows = tokens.text_windows(
            request, request.model["folder"], Path(request.text), count, window
        )
    else:
        windows = tokens.random_windows(model.config, count, window, seed=0)
    found = sum(map(len, windows))
    if found < count:
        say(warning=f"{request.text_name} has only {found} of the {count} tokens")
    gatherer = _Gatherer(work, sampling_step(found, window))
    batches = tokens.batches_of(windows, _WINDOWS_OF_A_BATCH[device.type])
    lockstep.run(model, batches, gatherer, lambda share: say(share=share), last_logits_only=True)

    tensors = {name: one for file in gatherer.files for name, one in load_file(file).items()}
    text = Path(request.text_name).name or "random ids"
    about = {"version": _VERSION, "source": request.source, "text": text, "tokens": found}
    about |= {"identity": request.identity, "shared": gatherer.shared}
    save_file(tensors, request.statistics, {"quantd.statistics": json.dumps(about)})
    inputs = sum(name.endswith("/tokens") for name in tensors)
    return {"inputs": inputs, "tokens": found, "text": text, "device": name_of(device)}
