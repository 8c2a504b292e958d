"""Casts of PyTorch tensors in this process, with no daemon. docs/ops.md describes them.

On a GPU they run on the current stream and never wait, so CUDA graphs can capture them, and
torch.compile sees each as one operator. They have no gradients.
"""

from collections.abc import Sequence
from typing import Any, overload

import torch
from torch import Tensor

from quantd import _arrays, _launch
from quantd._errors import InvalidArgumentError
from quantd._launch import Options
from quantd._quantized import Quantized, result_shape

__all__ = ["dequantize", "quantize", "rms_norm_quantize", "silu_mul_quantize"]

_NAMES = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32"}
_TYPES = {name: dtype for dtype, name in _NAMES.items()}

torch.library.define(
    "quantd::quantize",
    "(Tensor x, Tensor? weight, Tensor? residual, Tensor? global_scales, Tensor? row_counts, "
    "str format, str? fused_op, str scale_layout, str orientation, str? scale_rounding, "
    "float? amax, float? global_scale, float? amax_cap, int? seed, float? limit, float alpha, "
    "float beta, float epsilon, bool weight_plus_one, bool wide) -> Tensor[]",
)
torch.library.define(
    "quantd::dequantize",
    "(Tensor data, Tensor? scale, Tensor? global_scales, SymInt[] shape, ScalarType dtype, "
    "str format, str scale_layout, float? global_scale) -> Tensor",
)


def _quantize_operator(x: Tensor, *rest: Any) -> list[Tensor]:
    plan = _launch.plan_of(x.shape, x.dtype, rest[4:], rest[2] is not None, rest[3] is not None)
    return list(_launch.quantize(plan, x, *rest[:4]).values())


def _quantize_fake(x: Tensor, *rest: Any) -> list[Tensor]:
    options, in_memory, experts = Options(*rest[4:]), rest[2] is not None, rest[3] is not None
    outputs = []
    for one in _launch.outputs_of(tuple(x.shape), options, in_memory, experts):
        output = x.new_empty(one.shape, dtype=_arrays.torch_type(one.number_type))
        outputs.append(output if one.view is None else output.as_strided(*one.view))
    return outputs


def _dequantize_operator(
    data: Tensor,
    scale: Tensor | None,
    global_scales: Tensor | None,
    shape: Sequence[int],
    dtype: torch.dtype,
    format: str,
    scale_layout: str,
    global_scale: float | None,
) -> Tensor:
    options = Options(format, scale_layout=scale_layout, global_scale=global_scale)
    return _launch.dequantize(data, scale, global_scales, tuple(shape), dtype, options)


def _dequantize_fake(data: Tensor, *rest: Any) -> Tensor:
    return data.new_empty(rest[2], dtype=rest[3])


torch.library.impl("quantd::quantize", "default", _quantize_operator)
torch.library.register_fake("quantd::quantize", _quantize_fake)
torch.library.impl("quantd::dequantize", "default", _dequantize_operator)
torch.library.register_fake("quantd::dequantize", _dequantize_fake)


def _is_traced(x: Tensor) -> bool:
    """If not, the dispatcher would only add to the time of a call."""
    return torch.compiler.is_compiling() or type(x) is not Tensor or x.is_meta


def _detached(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.detach()


def _split(global_scale: Tensor | float | None) -> tuple[Tensor | None, float | None]:
    if global_scale is None or isinstance(global_scale, Tensor):
        return global_scale, None
    return None, global_scale


def _cast(
    x: Tensor,
    format: str,
    fused_op: str | None,
    weight: Tensor | None,
    residual: Tensor | None,
    of_op: tuple[float | None, float, float, float, bool],
    *,
    scale_layout: str = "plain",
    orientation: str = "rowwise",
    amax: float | None = None,
    global_scale: Tensor | float | None = None,
    amax_cap: float | None = None,
    scale_rounding: str | None = None,
    stochastic_seed: int | None = None,
    row_counts: Tensor | None = None,
    wide: bool = False,
) -> tuple[Quantized, Tensor | None]:
    if not isinstance(x, Tensor) or (dtype := x.dtype) not in _NAMES:
        raise InvalidArgumentError("the input must be a tensor of bfloat16, float16 or float32")
    if amax is not None and isinstance(amax, Tensor):
        raise InvalidArgumentError("amax must be a number; a global_scale may be a tensor")
    in_memory, number = _split(global_scale)
    choices = format, fused_op, scale_layout, orientation, scale_rounding
    options = *choices, amax, number, amax_cap, stochastic_seed, *of_op, wide
    if _is_traced(x):
        tensors = map(_detached, (x, weight, residual, in_memory, row_counts))
        outputs = torch.ops.quantd.quantize(*tensors, *options)
        name, parts = _launch.names(Options(*options), in_memory is not None)
        found, shape = (
            dict(zip(parts, outputs, strict=True)),
            result_shape(tuple(x.shape), fused_op),
        )
    else:
        plan = _launch.plan_of(
            x.shape, dtype, options, in_memory is not None, row_counts is not None
        )
        found = _launch.quantize(plan, x, weight, residual, in_memory, row_counts)
        name, shape = plan.name, plan.shape
    added = found.pop("sum", None)
    found.setdefault("global_scale", global_scale)
    return Quantized(name, shape, dtype=_NAMES[dtype], scale_layout=scale_layout, **found), added


def quantize(x: Tensor, format: str, **options: Any) -> Quantized:
    """Casts `x`, seen as a matrix with its leading axes folded into rows.

    The options are those of Client.quantize. `global_scale` may also be a float32 tensor. With
    `row_counts`, an int32 for each expert, `x` is [experts, rows, columns], and rows past an
    expert's count are neither read nor written.
    """
    return _cast(x, format, None, None, None, (None, 1.0, 0.0, 0.0, False), **options)[0]


def silu_mul_quantize(
    gate_up: Tensor,
    format: str,
    *,
    limit: float | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    **options: Any,
) -> Quantized:
    """Casts silu(gate) * up, where they are the halves of the last axis, in bfloat16.

    It takes the options of `quantize`, and `wide=True` to get that result in bfloat16 too.
    """
    of_op = limit, alpha, beta, 0.0, False
    return _cast(gate_up, format, "silu-mul", None, None, of_op, **options)[0]


@overload
def rms_norm_quantize(
    x: Tensor, weight: Tensor, format: str, *, residual: Tensor, **options: Any
) -> tuple[Quantized, Tensor]: ...
@overload
def rms_norm_quantize(
    x: Tensor, weight: Tensor, format: str, *, residual: None = None, **options: Any
) -> Quantized: ...
def rms_norm_quantize(
    x: Tensor,
    weight: Tensor,
    format: str,
    *,
    residual: Tensor | None = None,
    eps: float = 1e-6,
    weight_plus_one: bool = False,
    **options: Any,
) -> Quantized | tuple[Quantized, Tensor]:
    """Casts the RMSNorm of `x`, or with a residual that of their sum, which it returns too.

    It takes the options of `quantize`, and `wide=True` to get the norm in bfloat16 too.
    """
    if not isinstance(weight, Tensor):
        raise InvalidArgumentError("the weight must be a tensor")
    op = "rms-norm" if residual is None else "add-rms-norm"
    of_op = None, 1.0, 0.0, eps, weight_plus_one
    result, added = _cast(x, format, op, weight, residual, of_op, **options)
    return result if added is None else (result, added)


def dequantize(q: Quantized, dtype: torch.dtype | str | None = None) -> Tensor:
    """Restores `q` to `dtype`, or to the type that it came from."""
    if q.data is None:
        raise InvalidArgumentError("it has no row-wise data")
    if not isinstance(dtype, torch.dtype):
        dtype = _TYPES[_arrays.wide_type(q.dtype if dtype is None else dtype)]
    in_memory, number = _split(q.global_scale)
    operator = torch.ops.quantd.dequantize if _is_traced(q.data) else _dequantize_operator
    values: Tensor = operator(
        q.data, q.scale, _detached(in_memory), q.shape, dtype, q.format, q.scale_layout, number
    )
    return values
