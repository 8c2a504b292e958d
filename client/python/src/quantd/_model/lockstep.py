"""Takes every batch through one layer before any goes on to the next.

Each batch runs the model's own forward pass in a greenlet, which waits at the start of each layer.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from greenlet import GreenletExit, getcurrent, greenlet

from quantd._model.forward import Batch, Forward
from quantd._model.layered import LayeredModel
from quantd._model.watching import Observer, Watching


def _end_the_pass(*_: object) -> None:
    raise GreenletExit


def run(
    model: LayeredModel,
    batches: Sequence[Batch],
    observer: Observer,
    progress: Callable[[float], None],
    on_output: Callable[[int, Any], None] | None = None,
    gradients: bool = False,
) -> None:
    """`progress` is told the share that is done. `on_output` gets a batch's number and its output.

    With no `on_output`, a pass ends at the head. Asking the model for fewer logits would not do,
    since some then give their last layers fewer tokens too.
    """
    watching, scheduler = Watching(model, observer), getcurrent()
    forward = Forward(model, lambda: watching.products)
    # The layer that each pass waits at.
    waiting: dict[greenlet, torch.nn.Module] = {}

    def whole_pass(number: int) -> None:
        torch.set_grad_enabled(gradients)
        output = forward(batches[number])
        if on_output is not None:
            with torch._C.DisableTorchFunction():
                on_output(number, output)

    def wait_at(layer: torch.nn.Module, _: object) -> None:
        waiting[getcurrent()] = layer
        # The passes share one thread, and with it this setting.
        had = torch.is_grad_enabled()
        scheduler.switch()
        torch.set_grad_enabled(had)

    passes = [greenlet(functools.partial(whole_pass, number)) for number in range(len(batches))]
    with contextlib.ExitStack() as stack, torch.no_grad(), watching.everything():
        for layer in model.layers:
            stack.enter_context(layer.register_forward_pre_hook(wait_at, prepend=True))
        if on_output is None and (head := forward.head()):
            stack.enter_context(head.register_forward_pre_hook(_end_the_pass))
        for one in passes:
            stack.callback(one.throw)
            one.switch()
        visited: set[torch.nn.Module] = set()
        while waiting:
            layer = next(waiting[one] for one in passes if one in waiting)
            with torch._C.DisableTorchFunction():
                model.hold(layer)
            ready = [one for one in passes if waiting.get(one) is layer]
            for done, one in enumerate(ready, 1):
                del waiting[one]
                one.switch()
                if layer not in visited:
                    progress((len(visited) + done / len(ready)) / len(model.layers))
            visited.add(layer)
            observer.after_layer()
        observer.after_layer()
    progress(1)
