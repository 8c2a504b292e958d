"""What a model holds in place of a parameter that is not loaded."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

_PROPERTIES = "dtype device shape ndim is_meta is_cuda is_cpu requires_grad grad_fn is_leaf layout"
_DESCRIBING = {getattr(torch.Tensor, name).__get__ for name in _PROPERTIES.split()}
_DESCRIBING |= {torch.Tensor.size, torch.Tensor.dim, torch.Tensor.numel}
_DESCRIBING |= {torch.Tensor.is_floating_point, torch.Tensor.element_size}


class Absent(torch.Tensor):
    """It has the parameter's shape, type and device. Any other use loads the parameter."""

    load: Callable[[], torch.Tensor]
    _is_param = True

    @classmethod
    def like(
        cls, parameter: torch.Tensor, device: torch.device, load: Callable[[], torch.Tensor]
    ) -> "Absent":
        # Code that reads it unseen gets no plausible numbers.
        value = math.nan if parameter.is_floating_point() else 0
        one = torch.full((), value, dtype=parameter.dtype, device=device)
        self = one.expand(parameter.shape).as_subclass(cls)
        self.load = load
        return self

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _DESCRIBING:
            args, kwargs = tree_map_only(cls, lambda one: one.load(), (args, kwargs))
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))
