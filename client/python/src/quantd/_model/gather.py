"""Sums up what a run shows of each linear layer's inputs, and of each cache."""

from collections import Counter
from pathlib import Path

import torch
from torch import Tensor

from quantd._errors import Error, InvalidArgumentError
from quantd._model.layered import Matrix
from quantd._model.sums import Sums
from quantd._model.watching import Observer


class InputsDiffer(Error):
    """Modules that had the same input at first have had different ones since."""


def expert_key(matrix: Matrix, expert: int | None) -> str:
    """Of the input of one expert's matrix. Only a stack needs the expert's number."""
    name, tensor = next(iter(matrix.stored.items()))
    own = f"{tensor['experts']}.{expert}" if matrix.is_stack else name.rsplit(".", 2)[0]
    return f"{own}.{'inner' if tensor['inner'] else 'in'}"


class Gatherer(Observer):
    def __init__(self, work: Path, step: int, share: bool) -> None:
        """With `share`, modules that are given the very same tensor share their statistics."""
        self._sums, self._share = Sums(work / "plain", step), share
        self._ranges: dict[str, Tensor] = {}
        # For each module, the key of its input, and how many tensors it has been given.
        self._keys: dict[str, str] = {}
        self._calls: Counter[str] = Counter()
        # The last input, its count of changes in place, and those that have had it, in order.
        self._last: tuple[Tensor, int, list[str]] | None = None

    def _takers_of(self, x: Tensor) -> list[str]:
        if self._last is None or self._last[0] is not x or self._last[1] != x._version:
            self._last = x, x._version, []
        return self._last[2]

    def _add_to_experts(self, matrix: Matrix, x: Tensor) -> None:
        if matrix.is_stack and matrix.expert is None:
            # Every expert gets every token, and those that are not its own are zero.
            for expert, rows in enumerate(x):
                self._sums.add(expert_key(matrix, expert), rows[rows.any(-1)], True)
        elif (key := expert_key(matrix, matrix.expert)) not in (takers := self._takers_of(x)):
            takers.append(key)
            self._sums.add(key, x, True)

    def on_input(self, matrix: Matrix, x: Tensor) -> Tensor:
        if matrix.of_experts:
            self._add_to_experts(matrix, x)
            return x
        takers = self._takers_of(x)
        for module in (name.removesuffix(".weight") for name in matrix.stored):
            if module in takers:
                continue
            takers.append(module)
            key = takers[0] if self._share and takers[0] not in self._sums.of_experts else module
            if self._keys.setdefault(module, key) != key:
                raise InputsDiffer(module)
            self._calls[module] += 1
            if key == module:
                self._sums.add(key, x, False)
        return x

    def on_cache(self, module: str, side: int, x: Tensor) -> Tensor:
        name = f"{module}.{('keys', 'values')[side]}/amax"
        amax = torch.linalg.vector_norm(x, torch.inf).float().reshape(1)
        self._ranges[name] = torch.maximum(self._ranges.get(name, amax), amax)
        return x

    def after_layer(self) -> None:
        self._sums.end_layer()
        self._last = None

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
        return self._ranges | self._sums.tensors()
