"""Sums up what a run shows of each linear layer's inputs, and of each cache."""

from collections import Counter, defaultdict
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from quantd._errors import Error, InvalidArgumentError
from quantd._model import scratch
from quantd._model.layered import Matrix
from quantd._model.moments import Moments
from quantd._model.watching import Observer


class InputsDiffer(Error):
    """Modules that had the same input at first have had different ones since."""


class Gatherer(Observer):
    def __init__(self, work: Path, step: int, share: bool) -> None:
        """With `share`, modules that are given the very same tensor share their statistics."""
        self._work, self._step, self._share = work, step, share
        # Of the layer that is running.
        self._moments: dict[str, Moments] = {}
        self._of_experts: set[str] = set()
        # The file that has each earlier input's, so that they take no memory.
        self._files: dict[str, Path] = {}
        self._written = 0
        self._ranges: dict[str, Tensor] = {}
        # For each module, the key of its input, and how many tensors it has been given.
        self._keys: dict[str, str] = {}
        self._calls: Counter[str] = Counter()
        # The last input, its count of changes in place, and those that have had it, in order.
        self._last: tuple[Tensor, int, list[str]] | None = None

    def _add(self, key: str, x: Tensor, of_an_expert: bool) -> None:
        if x.numel() == 0:
            return
        if key not in self._moments:
            self._moments[key] = Moments(x, of_an_expert, self._step)
            if key in self._files:
                self._moments[key].resume(self._earlier(key, x.device))
        if of_an_expert:
            self._of_experts.add(key)
        self._moments[key].add(x.reshape(-1, x.shape[-1]))

    def _earlier(self, key: str, device: torch.device) -> dict[str, Tensor]:
        with safe_open(self._files[key], "pt") as file:
            names = (name for name in file.keys() if name.startswith(f"{key}/"))  # noqa: SIM118
            return {name.rpartition("/")[2]: file.get_tensor(name).to(device) for name in names}

    def _takers_of(self, x: Tensor) -> list[str]:
        if self._last is None or self._last[0] is not x or self._last[1] != x._version:
            self._last = x, x._version, []
        return self._last[2]

    def _add_to_experts(self, matrix: Matrix, x: Tensor) -> None:
        name, tensor = next(iter(matrix.stored.items()))
        side = "inner" if tensor["inner"] else "in"
        if matrix.is_stack and matrix.expert is None:
            # Every expert gets every token, and those that are not its own are zero.
            for expert, rows in enumerate(x):
                self._add(f"{tensor['experts']}.{expert}.{side}", rows[rows.any(-1)], True)
            return
        own = f"{tensor['experts']}.{matrix.expert}" if matrix.is_stack else name.rsplit(".", 2)[0]
        if f"{own}.{side}" not in (takers := self._takers_of(x)):
            takers.append(f"{own}.{side}")
            self._add(f"{own}.{side}", x, True)

    def on_input(self, matrix: Matrix, x: Tensor) -> Tensor:
        if next(iter(matrix.stored.values()))["experts"]:
            self._add_to_experts(matrix, x)
            return x
        takers = self._takers_of(x)
        for module in (name.removesuffix(".weight") for name in matrix.stored):
            if module in takers:
                continue
            takers.append(module)
            key = takers[0] if self._share and takers[0] not in self._of_experts else module
            if self._keys.setdefault(module, key) != key:
                raise InputsDiffer(module)
            self._calls[module] += 1
            if key == module:
                self._add(key, x, False)
        return x

    def on_cache(self, module: str, side: int, x: Tensor) -> Tensor:
        name = f"{module}.{('keys', 'values')[side]}/amax"
        amax = torch.linalg.vector_norm(x, torch.inf).float().reshape(1)
        self._ranges[name] = torch.maximum(self._ranges.get(name, amax), amax)
        return x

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
        found: dict[str, Tensor] = {}
        for key, moments in self._moments.items():
            if not moments.squares.isfinite().all():
                raise InvalidArgumentError(f"the inputs of {key} hold a NaN or an infinity")
            prior = priors.get(key.rsplit(".", 2)[0]) if key.endswith(".in") else None
            summary = moments.summary(None if prior is None else prior.float())
            summary["squares"] = moments.squares
            found |= {f"{key}/{part}": tensor for part, tensor in summary.items()}
        if found:
            self._written += 1
            path = self._work / f"{self._written}.safetensors"
            scratch.save(found, path)
            self._files |= dict.fromkeys(self._moments, path)
        self._moments, self._of_experts, self._last = {}, set(), None

    def shared(self) -> dict[str, str]:
        """For each module whose input is another's, that one."""
        for module, key in self._keys.items():
            if self._calls[module] != self._calls[key]:
                raise InputsDiffer(module)
        return {module: key for module, key in self._keys.items() if module != key}

    def tensors(self) -> dict[str, Tensor]:
        for name, amax in self._ranges.items():
            if not amax.isfinite():
                raise InvalidArgumentError(f"{name.partition('/')[0]} hold a NaN or an infinity")
        found = dict(self._ranges)
        for path in dict.fromkeys(self._files.values()):
            for name, tensor in load_file(path).items():
                key, _, part = name.rpartition("/")
                if self._files[key] == path and part != "squares":
                    found[name] = tensor
        return found
