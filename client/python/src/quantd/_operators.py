"""The PyTorch operators behind quantd.ops, and what an eager call runs in their place."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from quantd import _arrays, _first_use, _launch
from quantd._errors import Error
from quantd._first_use import trusted
from quantd._launch import OPERANDS, Options

# Exported programs hold these schemas, so a new argument goes last, with a default.
torch.library.define(
    "quantd::quantize",
    "(Tensor x, Tensor? weight, Tensor? residual, Tensor? global_scales, Tensor? row_counts, "
    "str format, str? fused_op, str scale_layout, str orientation, str? scale_rounding, "
    "float? amax, float? global_scale, float? amax_cap, int? seed, float? limit, float alpha, "
    "float beta, float epsilon, bool weight_plus_one, bool wide, bool hadamard=False, "
    "float? transposed_amax=None, Tensor? gradient=None, Tensor? amaxes=None, Tensor? seeds=None) "
    "-> Tensor[]",
)
torch.library.define(
    "quantd::dequantize",
    "(Tensor data, Tensor? scale, Tensor? global_scales, SymInt[] shape, ScalarType dtype, "
    "str format, str scale_layout, float? global_scale, Tensor? row_counts=None) -> Tensor",
)
torch.library.define("quantd::amax", "(Tensor x, bool hadamard) -> Tensor")


def run(
    x: Tensor, tensors: Sequence[Any], options: tuple[Any, ...]
) -> tuple[_launch.Plan, dict[str, Any]]:
    plan = _launch.plan_of(x.shape, x.dtype, options, _launch.kinds_of(tensors))
    if x.get_device() not in trusted:
        _first_use.check(x, x.dtype, plan.options, stochastic=tensors[-1] is not None)
    return plan, _launch.quantize(plan, x, tensors)


def _sorted(rest: tuple[Any, ...]) -> tuple[tuple[Any, ...], Options]:
    """The operator's arguments after `x`, of which PyTorch drops the last if they are defaults."""
    end = 4 + len(Options._fields)
    return (*rest[:4], *rest[end:], None, None, None)[: len(OPERANDS)], Options(*rest[4:end])


def _quantize_operator(x: Tensor, *rest: Any) -> list[Tensor]:
    return list(run(x, *_sorted(rest))[1].values())


def _quantize_fake(x: Tensor, *rest: Any) -> list[Tensor]:
    tensors, options = _sorted(rest)
    given = _launch.by_name(_launch.kinds_of(tensors))
    outputs = []
    for one in _launch.outputs_of(tuple(x.shape), x.dtype, options, given):
        output = x.new_empty(one.shape, dtype=_arrays.torch_type(one.number_type))
        outputs.append(output if one.view is None else output.as_strided(*one.view))
    return outputs


def dequantize(
    data: Tensor,
    scale: Tensor | None,
    global_scales: Tensor | None,
    shape: Sequence[int],
    dtype: torch.dtype,
    format: str,
    scale_layout: str,
    global_scale: float | None,
    row_counts: Tensor | None = None,
) -> Tensor:
    options = Options(format, scale_layout=scale_layout, global_scale=global_scale)
    if data.get_device() not in trusted:
        _first_use.check(data, dtype, options)
    return _launch.dequantize(data, scale, global_scales, row_counts, tuple(shape), dtype, options)


def _dequantize_fake(data: Tensor, *rest: Any) -> Tensor:
    return data.new_empty(rest[2], dtype=rest[3])


def amax(x: Tensor, hadamard: bool) -> Tensor:
    if x.get_device() not in trusted:
        _first_use.check(
            x, x.dtype, Options("nvfp4:training", orientation="both", hadamard=hadamard)
        )
    return _launch.amax(x, hadamard)


def _amax_fake(x: Tensor, hadamard: bool) -> Tensor:
    return x.new_empty(1 + hadamard, dtype=torch.float32)


for _name, _operator, _fake in (
    ("quantd::quantize", _quantize_operator, _quantize_fake),
    ("quantd::dequantize", dequantize, _dequantize_fake),
    ("quantd::amax", amax, _amax_fake),
):
    torch.library.impl(_name, "default", _operator)
    torch.library.register_fake(_name, _fake)


def is_traced(x: Tensor) -> bool:
    """Whether anything may record the call. If not, the dispatcher would only add to its time."""
    if torch.compiler.is_compiling():
        return True
    if torch._C._is_tracing():
        raise Error("torch.jit.trace cannot record quantd.ops; use torch.export or torch.compile")
    return (
        type(x) is not Tensor
        or x.is_meta
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
    )
