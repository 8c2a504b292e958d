"""The backward pass of a calibration. docs/calibration.md has the method."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quantd._model import lockstep
from quantd._model.forward import Batch, Forward, Output
from quantd._model.layered import LayeredModel, Matrix
from quantd._model.replay import replaying
from quantd._model.watching import Watching
from quantd._model.weigh import Weigher

_ROWS_AT_ONCE = 256
# Of the time that the pass takes.
_SHARE_FORWARD = 0.25
# An expert that the pass reached with fewer tokens keeps the statistics of all its tokens.
_ENOUGH_TOKENS = 256


def _signs(like: Tensor, generator: torch.Generator) -> Tensor:
    bits = torch.randint(2, like.shape, generator=generator, device=like.device, dtype=torch.int8)
    return bits * 2 - 1


def gradient_of_logits(logits: Tensor, generator: torch.Generator) -> Tensor:
    """A random one whose covariance is the curvature of the KL divergence, diag(p) - p pᵀ.

    The loss of a label drawn from p has such a gradient too, but with far more spread.
    """
    gradient = torch.empty(logits.shape, dtype=logits.dtype, device=logits.device)
    rows = (
        torch.split(one.reshape(-1, logits.shape[-1]), _ROWS_AT_ONCE) for one in (logits, gradient)
    )
    for some, into in zip(*rows, strict=True):
        # A lone score is the logit of a yes against a no.
        p = torch.nn.functional.pad(some.float(), (0, int(some.shape[1] == 1))).softmax(-1)
        noise = p.sqrt() * _signs(p, generator)
        into.copy_((noise - p * noise.sum(-1, keepdim=True))[:, : some.shape[1]])
    return gradient


class _Pass:
    def __init__(self, model: LayeredModel, weigher: Weigher, progress: Callable[[float], None]):
        self._model, self._weigher, self._progress = model, weigher, progress
        self._generator = torch.Generator(model.device).manual_seed(0)
        # Where the backward pass starts, and with what gradients.
        self._roots: list[tuple[Tensor, Tensor]] = []
        # The head's last input, and what it was given in its place.
        self._cut: tuple[Tensor, Tensor] | None = None
        self._layer: torch.nn.Module | None = None
        self._visited: set[torch.nn.Module] = set()
        self.predictions = 0

    def _before_head(self, _: object, args: Any) -> Any:
        """The logits of all batches would not fit, so each goes back through the head at once."""
        self._cut = args[0], args[0].detach().requires_grad_()
        return self._cut[1], *args[1:]

    def _after_head(self, head: Any, args: Any, logits: Tensor) -> Tensor:
        stored = self._model.stored_in(head)
        name = next((name for name in stored if stored[name]["role"] == "head"), "lm_head.weight")
        matrix = Matrix(
            {name: {"shape": head.weight.shape, "experts": "", "role": "head"}}, is_stack=False
        )
        return self._weigher.on_result(matrix, args[0], logits)

    def _on_output(self, _: int, output: Output) -> None:
        if output.has_logits():
            end = output.logits()
            gradient = gradient_of_logits(end.detach(), self._generator)
        else:
            end = output.states()
            lengths = end.detach().norm(dim=-1, keepdim=True)
            gradient = (_signs(end, self._generator) / lengths).where(lengths > 0, 0)
        self.predictions += end.numel() // end.shape[-1]
        if self._cut is not None:
            (x, given), self._cut = self._cut, None
            end, (gradient,) = x, torch.autograd.grad(end, given, gradient)
            self._weigher.flush()
        self._roots.append((end, gradient))

    @contextlib.contextmanager
    def _around(self, layer: torch.nn.Module) -> Iterator[None]:
        if layer is not self._layer:
            self._weigher.after_layer()
            with torch.no_grad():
                self._model.hold(layer)
            done = len(self._visited) / len(self._model.layers)
            self._progress(_SHARE_FORWARD + (1 - _SHARE_FORWARD) * done)
            self._layer = layer
            self._visited.add(layer)
        with Watching(self._model, self._weigher):
            yield
        self._weigher.flush()

    def run(self, batches: Sequence[Batch], work: Path) -> None:
        with contextlib.ExitStack() as stack:
            stack.enter_context(replaying(self._model, work, self._around))
            if head := Forward(self._model, int).head():
                stack.enter_context(head.register_forward_pre_hook(self._before_head))
                stack.enter_context(head.register_forward_hook(self._after_head))
            progress = lambda share: self._progress(share * _SHARE_FORWARD)  # noqa: E731
            lockstep.run(self._model, batches, self._weigher, progress, self._on_output, True)
            ends, gradients = zip(*self._roots, strict=True)
            torch.autograd.backward(ends, gradients)
        self._weigher.after_layer()


def weighted(
    plain: dict[str, Tensor],
    shared: dict[str, str],
    model: LayeredModel,
    batches: Sequence[Batch],
    work: Path,
    progress: Callable[[float], None],
) -> dict[str, Tensor]:
    """The tensors of the forward pass, with the moments weighted, and weights for the rows."""
    weigher = Weigher(model, work)
    (back := _Pass(model, weigher, progress)).run(batches, work)
    found, tensors = weigher.tensors(back.predictions), dict(plain)
    for name, tensor in found.items():
        key, _, part = name.rpartition("/")
        if part in ("mean_squares", "low_rank"):
            in_all = int(plain.get(f"{shared.get(key, key)}/tokens", 0))
            if found[f"{key}/tokens"] >= min(in_all, _ENOUGH_TOKENS):
                tensors[name] = tensor
        elif part == "row_weights":
            tensors[name] = tensor
    return tensors
