"""Casts of PyTorch tensors in this process, with no daemon. docs/ops.md describes them.

On a GPU they run on the current stream and never wait, so CUDA graphs can capture them, and
torch.compile sees each as one operator. They have no gradients.
"""

from typing import Any, overload

import torch
from torch import Tensor

from quantd import _arrays, _launch, _operators
from quantd._errors import InvalidArgumentError
from quantd._fused import result_shape
from quantd._launch import OPERANDS, Options
from quantd._operators import is_traced
from quantd._quantized import Quantized

__all__ = [
    "amax",
    "dequantize",
    "quantize",
    "rms_norm_quantize",
    "silu_mul_backward_quantize",
    "silu_mul_quantize",
]

_NAMES = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32"}
_TYPES = {name: dtype for dtype, name in _NAMES.items()}
# Bit i is set if the Hadamard transform negates its input i.
_HADAMARD_NEGATED = 0xD7E8


def _check_input(x: Tensor) -> None:
    if not isinstance(x, Tensor) or x.dtype not in _NAMES:
        raise InvalidArgumentError("the input must be a tensor of bfloat16, float16 or float32")


def _detached(part: str, tensor: object) -> Tensor | None:
    if tensor is not None and not isinstance(tensor, Tensor):
        raise InvalidArgumentError(f"the {part} must be a tensor, not {type(tensor).__name__}")
    return None if tensor is None else tensor.detach()


def _split(given: Tensor | float | None) -> tuple[Tensor | None, Any]:
    """As a tensor, and as a number."""
    return (given, None) if given is None or isinstance(given, Tensor) else (None, given)


def _cast(
    x: Tensor,
    format: str,
    fused_op: str | None,
    operands: tuple[Tensor | None, Tensor | None, Tensor | None],
    of_op: tuple[float | None, float, float, float, bool],
    *,
    scale_layout: str = "plain",
    orientation: str = "rowwise",
    amax: Tensor | float | None = None,
    global_scale: Tensor | float | None = None,
    amax_cap: float | None = None,
    scale_rounding: str | None = None,
    stochastic_seed: Tensor | int | None = None,
    row_counts: Tensor | None = None,
    wide: bool = False,
    hadamard: bool = False,
    transposed_amax: float | None = None,
) -> tuple[Quantized, Tensor | None]:
    _check_input(x)
    scales, number = (None, None) if global_scale is None else _split(global_scale)
    amaxes, amax = (None, None) if amax is None else _split(amax)
    seeds, seed = (None, None) if stochastic_seed is None else _split(stochastic_seed)
    if seed is not None and seed >= 1 << 63:
        # The operator's integers are signed.
        seed -= 1 << 64
    weight, residual, gradient = operands
    tensors = weight, residual, scales, row_counts, gradient, amaxes, seeds
    hadamard = bool(hadamard)
    choices = format, fused_op, scale_layout, orientation, scale_rounding
    options = *choices, amax, number, amax_cap, seed, *of_op, wide, hadamard, transposed_amax
    if is_traced(x):
        detached = list(map(_detached, OPERANDS, tensors))
        outputs = torch.ops.quantd.quantize(x.detach(), *detached[:4], *options, *detached[4:])
        name, parts = _launch.names(Options(*options), scales is not None)
        found, shape = (
            dict(zip(parts, outputs, strict=True)),
            result_shape(tuple(x.shape), fused_op),
        )
    else:
        plan, found = _operators.run(x, tensors, options)
        name, shape = plan.name, plan.shape
    added = found.pop("sum", None)
    used: Any = found.setdefault("global_scale", global_scale)
    if hadamard:
        found["global_scale"], used = used[:1], used[1:]
    if orientation != "rowwise":
        found["transposed_global_scale"] = used
    q = Quantized(
        name,
        shape,
        dtype=_NAMES[x.dtype],
        scale_layout=scale_layout,
        _nonfinite=None,
        hadamard=hadamard,
        row_counts=row_counts,
        **found,
    )
    return q, added


def amax(x: Tensor, *, hadamard: bool = False) -> Tensor:
    """The largest magnitude in `x`, as a float32 tensor that `quantize` takes as its `amax`.

    With `hadamard` it has a second number: that of the transposed copy after its transform.
    """
    _check_input(x)
    found: Tensor = (torch.ops.quantd.amax if is_traced(x) else _operators.amax)(
        x.detach(), bool(hadamard)
    )
    return found


def quantize(x: Tensor, format: str, **options: Any) -> Quantized:
    """Casts `x`, seen as a matrix with its leading axes folded into rows.

    The options are those of Client.quantize. `amax` and `global_scale` may also be float32 tensors,
    and `stochastic_seed` an int64 one. With `row_counts`, an int32 for each expert, `x` is
    [experts, rows, columns], and rows past an expert's count are neither read nor written.
    """
    return _cast(x, format, None, (None, None, None), (None, 1.0, 0.0, 0.0, False), **options)[0]


def silu_mul_quantize(
    gate_up: Tensor,
    format: str,
    *,
    limit: float | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    **options: Any,
) -> Quantized:
    """Casts silu(gate) * up, where they are the halves of the last axis, in 16 bits.

    It takes the options of `quantize`, and `wide=True` to get that result as it is too.
    """
    of_op = limit, alpha, beta, 0.0, False
    return _cast(gate_up, format, "silu-mul", (None, None, None), of_op, **options)[0]


def silu_mul_backward_quantize(
    gradient: Tensor,
    gate_up: Tensor,
    format: str,
    *,
    limit: float | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    **options: Any,
) -> Quantized:
    """Casts the gradient of SiLU-mul's input, `gate_up`, from the `gradient` of its result.

    It takes the options of `silu_mul_quantize`.
    """
    if not isinstance(gradient, Tensor):
        raise InvalidArgumentError("the gradient must be a tensor")
    of_op = limit, alpha, beta, 0.0, False
    return _cast(gate_up, format, "silu-mul-backward", (None, None, gradient), of_op, **options)[0]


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

    It takes the options of `quantize`, and `wide=True` to get the norm as it is too.
    """
    if not isinstance(weight, Tensor):
        raise InvalidArgumentError("the weight must be a tensor")
    op = "rms-norm" if residual is None else "add-rms-norm"
    of_op = None, 1.0, 0.0, eps, weight_plus_one
    result, added = _cast(x, format, op, (weight, residual, None), of_op, **options)
    return result if added is None else (result, added)


def _untransformed(rows: Tensor) -> Tensor:
    """Undoes the Hadamard transform of each 16 values."""
    x = rows.reshape(-1, 2, 2, 2, 2)
    for axis in range(1, 5):
        first, other = x.unbind(axis)
        x = torch.stack((first + other, first - other), axis) / (2 if axis <= 2 else 1)
    negated = _HADAMARD_NEGATED >> torch.arange(16, device=rows.device) & 1
    return (x.reshape(-1, 16) * (1 - 2 * negated)).reshape(rows.shape)


def dequantize(q: Quantized, dtype: torch.dtype | str | None = None) -> Tensor:
    """Restores `q` to `dtype`, or to the type that it came from. The row-wise copy is preferred."""
    dtype = _TYPES[_arrays.wide_type(q.dtype if dtype is None else dtype)]
    if q.data is None and q.transposed_data is not None:
        columns = dequantize(q.transposed(), torch.float32 if q.hadamard else dtype)
        columns = _untransformed(columns).to(dtype) if q.hadamard else columns
        return columns.T.contiguous().reshape(q.shape)
    if not isinstance(q.data, Tensor):
        raise InvalidArgumentError("it has no row-wise data that is a tensor")
    scales, number = _split(q.global_scale)
    parts = q.data, _detached("scale", q.scale), _detached("global_scale", scales)
    operator = torch.ops.quantd.dequantize if is_traced(q.data) else _operators.dequantize
    values: Tensor = operator(
        *parts,
        q.shape,
        dtype,
        q.format,
        q.scale_layout,
        number,
        _detached("row_counts", q.row_counts),
    )
    return values
