"""Lets a backward pass hold one layer at a time.

On the way forward a layer keeps no graph, and its inputs go to a file. On the way back it is loaded
and run again. PyTorch goes back in the reverse of the order in which it went forward, so passes
that were in lockstep stay so.
"""

import contextlib
import functools
import itertools
from collections import UserDict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from quantd._model import scratch
from quantd._model.layered import LayeredModel

# Wraps each second run of a layer, with its backward pass.
Around = Callable[[torch.nn.Module], contextlib.AbstractContextManager[None]]


def _floats_in(leaves: list[Any]) -> list[int]:
    return [
        i for i, one in enumerate(leaves) if isinstance(one, Tensor) and one.is_floating_point()
    ]


def _is_shelf(argument: object) -> bool:
    """A layer may leave tensors there for later ones, as Gemma 4's do their keys and values."""
    return type(argument) is dict or isinstance(argument, UserDict)


class _Step(torch.autograd.Function):
    """Stands in the graph for one call of a layer."""

    @staticmethod
    def forward(ctx: Any, call: "_Call", *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.call = call
        ctx.set_materialize_grads(False)
        outputs, call.outputs = call.outputs, []
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.call.backward(gradients)


class _Call:
    def __init__(self, layer: torch.nn.Module, forward: Any, around: Around, path: Path) -> None:
        self._layer, self._forward, self._around, self._path = layer, forward, around, path
        self.outputs: list[Tensor] = []

    def _results(self, args: Any, kwargs: Any) -> tuple[Any, dict[str, Any]]:
        """What the layer returns, and what it puts on each shelf."""
        before = {name: dict(kwargs[name]) for name in self._shelves}
        returned = self._forward(*args, **kwargs)
        return returned, {
            name: {key: one for key, one in kwargs[name].items() if one is not had.get(key)}
            for name, had in before.items()
        }

    def run(self, args: Any, kwargs: Any) -> Any:
        self._shelves = {name: type(one) for name, one in kwargs.items() if _is_shelf(one)}
        opened = {name: dict(kwargs[name]) for name in self._shelves}
        self._leaves, self._shape = tree_flatten((args, kwargs | opened))
        inputs = {i: self._leaves[i] for i in _floats_in(self._leaves)}
        inputs = {i: one for i, one in inputs.items() if one.requires_grad}
        self._devices = {i: one.device for i, one in inputs.items()}
        copies = {str(i): one.detach().to("cpu", copy=True) for i, one in inputs.items()}
        scratch.save(copies, self._path)
        for i in inputs:
            self._leaves[i] = None
        with torch.no_grad():
            leaves, shape = tree_flatten(self._results(args, kwargs))
            self._places = _floats_in(leaves)
            # A layer may give back an input, and the model may then change that in place.
            self.outputs = [leaves[i].clone() for i in self._places]
        # With this, a layer is in the graph though none of its inputs is.
        anchor = torch.zeros((), requires_grad=True)
        outputs = _Step.apply(self, anchor, *inputs.values())  # type: ignore[no-untyped-call]
        for i, output in zip(self._places, outputs, strict=True):
            leaves[i] = output
        returned, shelved = tree_unflatten(leaves, shape)
        for name, its in shelved.items():
            kwargs[name].update(its)
        return returned

    def backward(self, gradients: tuple[Tensor | None, ...]) -> list[Tensor | None]:
        stored, leaves = load_file(self._path), list(self._leaves)
        inputs = {i: stored[str(i)].to(to).requires_grad_() for i, to in self._devices.items()}
        self._path.unlink()
        with torch.enable_grad(), self._around(self._layer):
            for i, one in inputs.items():
                leaves[i] = one.clone()
            args, kwargs = tree_unflatten(leaves, self._shape)
            kwargs |= {name: kind(kwargs[name]) for name, kind in self._shelves.items()}
            outputs, _ = tree_flatten(self._results(args, kwargs))
            pairs = [(outputs[i], one) for i, one in zip(self._places, gradients, strict=True)]
            if pairs := [pair for pair in pairs if pair[0].requires_grad and pair[1] is not None]:
                torch.autograd.backward([end for end, _ in pairs], [its for _, its in pairs])
        return [one.grad for one in inputs.values()]


@contextlib.contextmanager
def replaying(model: LayeredModel, work: Path, around: Around) -> Iterator[None]:
    """The body runs the model forward, and then backward."""
    paths = (work / f"inputs{number}.safetensors" for number in itertools.count())
    inside = False

    def call(layer: torch.nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if inside or not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        return _Call(layer, forward, again, next(paths)).run(args, kwargs)

    @contextlib.contextmanager
    def again(layer: torch.nn.Module) -> Iterator[None]:
        # One layer may call another.
        nonlocal inside
        inside = True
        with around(layer):
            yield
        inside = False

    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        for layer in model.layers:
            wrapped = functools.wraps(layer.forward)(functools.partial(call, layer, layer.forward))
            stack.enter_context(mock.patch.object(layer, "forward", wrapped))
        yield
