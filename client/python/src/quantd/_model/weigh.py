"""Sums up each linear layer's inputs again, weighted by the gradients at its output."""

import functools
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from quantd._model.gather import expert_key
from quantd._model.layered import LayeredModel, Matrix
from quantd._model.sums import Sums
from quantd._model.watching import Observer

# The errors of this many neighbouring tokens are taken to act together.
_RUN = 256
# Of each token's own weight, so that a run's matrix has a Cholesky factor.
_RIDGE = 0.1


@dataclass(eq=False)
class _Input:
    """One tensor that some modules were given."""

    x: Tensor
    # For each key of an expert's statistics, the weights of its tokens so far.
    weights: dict[str, Tensor] = field(default_factory=dict)


def _watched(y: Tensor) -> Tensor:
    """`y`, or a copy whose hooks are sure to be called."""
    if not y.requires_grad:
        return y.detach().requires_grad_().clone()
    return y.clone() if y._is_view() else y


def _sums_of_squares(gradient: Tensor, dim: int) -> Tensor:
    rows = gradient.reshape(-1, gradient.shape[-1])
    sums: Tensor = torch.linalg.vector_norm(rows, dim=dim, dtype=torch.float32).square()
    return sums


def _rows_of(x: Tensor) -> Tensor:
    """In a type with the range for weights."""
    return x.reshape(-1, x.shape[-1]).to(torch.bfloat16 if x.dtype == torch.float16 else x.dtype)


def _in_runs(rows: Tensor) -> Tensor:
    padded = torch.nn.functional.pad(rows, (0, 0, 0, -len(rows) % _RUN))
    return padded.reshape(-1, _RUN, rows.shape[1])


def mixed(x: Tensor, gradient: Tensor, weights: Tensor) -> Tensor:
    """Rows y with Σ y yᵀ = Σ (g_t·g_s) x_t x_sᵀ over the pairs in each run, but for the ridge."""
    x, root = _rows_of(x), weights.sqrt()[:, None]
    unit = _in_runs((_rows_of(gradient) / root).nan_to_num_(0, 0, 0))
    cosines = unit @ unit.mT / (1 + _RIDGE)
    cosines.diagonal(dim1=1, dim2=2).fill_(1)
    factor = torch.linalg.cholesky_ex(cosines).L * _in_runs(root)
    rows: Tensor = factor.mT.to(x.dtype) @ _in_runs(x)
    return rows.flatten(0, 1)[: len(x)]


class Weigher(Observer):
    def __init__(self, model: LayeredModel, work: Path) -> None:
        self._sums = Sums(work / "weighted", step=1)
        self._tables = {
            tuple(tensor["shape"]): name.removesuffix(".weight")
            for name, tensor in model.listing["tensors"].items()
            if tensor["role"] == "embedding"
        }
        self._last: tuple[Tensor, int, _Input] | None = None
        # Experts' inputs whose gradients have come since `flush`.
        self._reached: dict[_Input, None] = {}
        # For each output row, the sum of its squared gradients: of this layer, and of the others.
        self._rows: dict[str, Tensor] = {}
        self._earlier_rows: dict[str, Tensor] = {}

    def _add_rows(self, name: str, sums: Tensor) -> None:
        before = self._rows.get(name, sums.new_zeros(len(sums)))
        self._rows[name] = before + sums if len(before) == len(sums) else before + sums.mean()

    def _input_of(self, x: Tensor) -> _Input:
        if self._last is None or self._last[0] is not x or self._last[1] != x._version:
            self._last = x, x._version, _Input(x.detach().clone())
        return self._last[2]

    def _add(self, key: str, x: Tensor, weights: Tensor, of_an_expert: bool = False) -> None:
        x = _rows_of(x)
        self._sums.add(key, x * weights.sqrt().to(x.dtype)[:, None], of_an_expert, weights.sum())

    def _on_gradient(self, matrix: Matrix, given: _Input, gradient: Tensor) -> None:
        if matrix.is_stack and matrix.expert is None:
            # Every expert gets every token, and those that are not its own are zero.
            for expert, (x, its) in enumerate(zip(given.x, gradient, strict=True)):
                own = x.any(-1)
                self._on_gradient(Matrix(matrix.stored, True, expert), _Input(x[own]), its[own])
            return
        rows = _sums_of_squares(gradient, 0)
        if matrix.is_stack:
            self._add_rows(expert_key(matrix, matrix.expert), rows)
        weights = _sums_of_squares(gradient, 1)
        for name, tensor in matrix.stored.items() if not matrix.is_stack else ():
            module = name.removesuffix(".weight")
            # Where transformers splits or joins a weight on load, its rows count alike.
            whole = len(matrix.stored) == 1 and tensor["shape"][0] == len(rows)
            self._add_rows(module, rows if whole else rows.mean(0, keepdim=True))
            if tensor["role"] == "head":
                # An error in one token's logits reaches no other token.
                self._add(module, given.x, weights)
            elif not matrix.of_experts:
                self._sums.add(module, mixed(given.x, gradient, weights), False, weights.sum())
        if matrix.of_experts:
            key = expert_key(matrix, matrix.expert)
            given.weights[key] = weights + given.weights.get(key, 0)
            self._reached[given] = None

    def on_result(self, matrix: Matrix, x: Tensor, y: Tensor) -> Tensor:
        if not torch.is_grad_enabled() or y.numel() == 0:
            return y
        given, y = self._input_of(x), _watched(y)
        hook = functools.partial(self._on_gradient, matrix, given)
        y.register_hook(hook)  # type: ignore[no-untyped-call]
        return y

    def on_lookup(self, table: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
        """A row's error meets the gradient itself, so that takes the place of the input."""
        if not torch.is_grad_enabled() or (module := self._tables.get(table.shape)) is None:
            return rows
        size, rows = table.shape[0], _watched(rows)

        def on_gradient(gradient: Tensor) -> None:
            gradient = gradient.reshape(-1, gradient.shape[-1]).float()
            weights = gradient.square().mean(1)
            # index_add_ has no fixed order on a GPU.
            sums = torch.zeros(size).index_add_(0, ids.flatten().cpu(), weights.cpu())
            self._add_rows(module, sums)
            self._sums.add(module, gradient, False, weights.sum())

        rows.register_hook(on_gradient)  # type: ignore[no-untyped-call]
        return rows

    def flush(self) -> None:
        """Follows each backward pass through a layer, or a head."""
        for given in self._reached:
            for key, weights in given.weights.items():
                self._add(key, given.x, weights, of_an_expert=True)
            given.weights = {}
        self._reached, self._last = {}, None

    def after_layer(self) -> None:
        self.flush()
        self._sums.end_layer()
        rows, self._rows = self._rows, self._earlier_rows
        for name, sums in rows.items():
            self._add_rows(name, sums.cpu())
        self._rows = {}

    def tensors(self, predictions: int) -> dict[str, Tensor]:
        rows = self._earlier_rows.items()
        found = {f"{name}/row_weights": sums / predictions for name, sums in rows}
        if not all(one.isfinite().all() for one in found.values()):
            raise ArithmeticError("its gradients hold a NaN or an infinity")
        return found | self._sums.tensors()
