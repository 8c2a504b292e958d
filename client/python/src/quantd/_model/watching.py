"""Shows an observer what a pass multiplies by the model's matrices, and what it would cache."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface

from quantd._model.layered import LayeredModel, Matrix

_F = torch.nn.functional
# For each product, the place of its first factor among the arguments.
_PRODUCTS: dict[Any, int] = {
    **dict.fromkeys([torch.matmul, torch.mm, torch.bmm], 0),
    **dict.fromkeys([Tensor.matmul, Tensor.__matmul__, Tensor.mm, Tensor.bmm], 0),
    **dict.fromkeys([torch.addmm, torch.baddbmm, Tensor.addmm, Tensor.baddbmm], 1),
}
_FACTORS = {"input": "weight", "mat1": "mat2", "batch1": "batch2"}
_COPIES = {Tensor.to, Tensor.float, Tensor.type, Tensor.type_as, Tensor.contiguous, Tensor.clone}


class Observer:
    def on_input(self, matrix: Matrix, x: Tensor) -> Tensor:
        """`x` has a token's values along its last axis. Returns what to multiply."""
        return x

    def on_result(self, matrix: Matrix, x: Tensor, y: Tensor) -> Tensor:
        """`y` is the product with `x`, laid out alike. Returns what the model is to get."""
        return y

    def on_lookup(self, table: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
        """The same for an embedding."""
        return rows

    def on_cache(self, module: str, side: int, x: Tensor) -> Tensor:
        """Side 0 is an attention module's keys, and 1 its values. Returns what to attend to."""
        return x

    def after_layer(self) -> None:
        """Every batch that was waiting at it has been through it."""


@dataclass
class _Attention:
    """A call of an attention module."""

    # As it is stored.
    name: str
    # How many of its keys and its values have been seen.
    seen: int = 0
    # Its code does not go through transformers' table of attention functions.
    by_hand: bool = False


class Watching(TorchFunctionMode):
    def __init__(self, model: LayeredModel, observer: Observer) -> None:
        super().__init__()
        self._model, self._observer = model, observer
        self._attention: _Attention | None = None
        # How many products with a matrix there have been.
        self.products = 0

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is _F.linear or func in _PRODUCTS:
            args, kwargs = list(args), dict(kwargs)
            first = _PRODUCTS.get(func, 0)
            for left, right in _FACTORS.items():
                if right in kwargs:
                    args += [kwargs.pop(name) for name in (left, right) if name in kwargs]
            if len(args) > first + 1:
                before, factors, after = args[:first], args[first : first + 2], args[first + 2 :]
                return self._on_product(
                    func, lambda *two: func(*before, *two, *after, **kwargs), *factors
                )
        elif func is _F.embedding and len(args) > 1:
            return self._observer.on_lookup(args[1], args[0], func(*args, **kwargs))
        elif func is _F.scaled_dot_product_attention and len(args) > 2 and self._is_by_hand():
            args = args[0], self._on_cache(args[1]), self._on_cache(args[2]), *args[3:]
        result = func(*args, **kwargs)
        if func in _COPIES and result is not args[0] and isinstance(result, Tensor):
            matrix = self._model.matrix_of(args[0])
            if matrix and not self._model.matrix_of(result):
                self._model.mark(result, matrix)
        return result

    def _on_product(
        self, func: Any, multiply: Callable[..., Tensor], left: Tensor, right: Tensor
    ) -> Tensor:
        of_left, of_right = self._model.matrix_of(left), self._model.matrix_of(right)
        self.products += bool(of_left or of_right)
        if of_right and not of_left:
            x = self._observer.on_input(of_right, left)
            return self._observer.on_result(of_right, x, multiply(x, right))
        if of_left and not of_right and right.dim() > 1:
            x = self._observer.on_input(of_left, right.mT)
            y = multiply(left, x.mT)
            return y if y.dim() < 2 else self._observer.on_result(of_left, x, y.mT).mT
        # Attention is two products of activations: by the keys, and then by the values.
        if func is not _F.linear and right.dim() > 2 and self._is_by_hand():
            return multiply(left, self._on_cache(right))
        return multiply(left, right)

    def _is_by_hand(self) -> bool:
        return self._attention is not None and self._attention.by_hand

    def _on_cache(self, x: Tensor) -> Tensor:
        call = self._attention
        if call is None or call.seen == 2:
            return x
        call.seen += 1
        return self._observer.on_cache(call.name, call.seen - 1, x)

    def _watched(self, attend: Callable[..., Any]) -> Callable[..., Any]:
        def watched(module: Any, query: Any, key: Any, value: Any, *rest: Any, **more: Any) -> Any:
            if self._attention is not None:
                self._attention.seen = 0
            return attend(module, query, self._on_cache(key), self._on_cache(value), *rest, **more)

        return watched

    def _attention_modules(self) -> dict[str, torch.nn.Module]:
        """The innermost module that holds all that is stored under each of the listing's."""
        caches = self._model.listing["caches"]
        found: dict[str, tuple[int, torch.nn.Module]] = {}
        for module in self._model.model.modules() if caches else ():
            if module._modules:
                parents = [name.rsplit(".", 2)[0] for name in self._model.stored_in(module)]
                for name in caches.keys() & parents:
                    if parents.count(name) >= found.get(name, (0,))[0]:
                        found[name] = parents.count(name), module
        return {name: module for name, (_, module) in found.items()}

    @contextlib.contextmanager
    def everything(self) -> Iterator[None]:
        def entering(name: str, module: torch.nn.Module) -> Callable[..., None]:
            by_hand = "ALL_ATTENTION_FUNCTIONS" not in vars(sys.modules[type(module).__module__])
            return lambda *_: setattr(self, "_attention", _Attention(name, by_hand=by_hand))

        def leave(*_: object) -> None:
            self._attention = None

        choose = AttentionInterface.get_interface
        with contextlib.ExitStack() as stack:
            for name, module in self._attention_modules().items():
                stack.enter_context(module.register_forward_pre_hook(entering(name, module)))
                stack.enter_context(module.register_forward_hook(leave))
            watched = lambda *args, **kwargs: self._watched(choose(*args, **kwargs))  # noqa: E731
            stack.enter_context(mock.patch.object(AttentionInterface, "get_interface", watched))
            stack.enter_context(self)
            yield
