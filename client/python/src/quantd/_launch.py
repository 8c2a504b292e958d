"""Checks tensors, makes the outputs and launches a cast: the bodies of quantd.ops' operators."""

import ctypes
import functools
import math
import struct
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantd import _arrays, _library
from quantd._errors import Error, InvalidArgumentError
from quantd._layout import ORIENTATIONS, SCALE_LAYOUTS, SCALE_ROUNDINGS, Layout, Output
from quantd._library import FORMATS, PARTS, Format
from quantd._quantized import index_of, result_shape

_BUFFERS = struct.Struct(f"{2 * len(PARTS)}q")
_OTHER_BUFFERS = (0,) * (2 * len(PARTS) - 2)
_SLOT = {part: 2 * index for index, part in enumerate(PARTS)}


class Options(NamedTuple):
    format: str
    fused_op: str | None = None
    scale_layout: str = "plain"
    orientation: str = "rowwise"
    scale_rounding: str | None = None
    amax: float | None = None
    global_scale: float | None = None
    amax_cap: float | None = None
    seed: int | None = None
    limit: float | None = None
    alpha: float = 1.0
    beta: float = 0.0
    epsilon: float = 0.0
    weight_plus_one: bool = False
    wide: bool = False


def describe(name: str) -> Format:
    bare = name.split(":")[0]
    if bare not in FORMATS:
        raise InvalidArgumentError(f"unknown format {name!r}; there are {', '.join(FORMATS)}")
    return FORMATS[bare]


def layout_of(options: Options) -> Layout:
    index_of("scale_layout", options.scale_layout, SCALE_LAYOUTS)
    index_of("orientation", options.orientation, ORIENTATIONS)
    choices = options.scale_layout, options.orientation, options.fused_op, options.wide
    return Layout(describe(options.format), *choices)


def output_parts(options: Options, scale_in_memory: bool) -> list[str]:
    layout = layout_of(options)
    given = scale_in_memory or options.global_scale is not None
    return layout.parts + (["global_scale"] if layout.format.has_global_scale and not given else [])


def names(options: Options, scale_in_memory: bool) -> tuple[str, list[str]]:
    """The format's name with its rule, and the outputs' names."""
    rule = "" if ":" in options.format else describe(options.format).rule
    return options.format + (":" + rule if rule else ""), output_parts(options, scale_in_memory)


def outputs_of(
    shape: tuple[int, ...], options: Options, scale_in_memory: bool, experts: bool
) -> list[Output]:
    """The sizes may be symbolic."""
    layout, shape = layout_of(options), result_shape(shape, options.fused_op)
    return [
        Output("f32", (1,)) if part == "global_scale" else layout.output(part, shape, experts)
        for part in output_parts(options, scale_in_memory)
    ]


def _checked(
    shape: tuple[int, ...], dtype: object, options: Options, more: dict[str, Any]
) -> tuple[_library.Cast, dict[str, tuple[int, int]]]:
    """The library's description of a cast of `shape`, and the extent of each part."""
    in_memory = more.pop("global_scale_in_memory")
    numbers = ("amax", "global_scale", "amax_cap", "seed", "alpha", "beta", "epsilon")
    given = {name: value for name in numbers if (value := getattr(options, name)) is not None}
    flags = {*given, "gating", "global_scale_in_memory" * in_memory}
    flags |= {name for name in ("weight_plus_one", "wide") if getattr(options, name)}
    rows, columns = _arrays.matrix_shape(shape)
    cast = _library.Cast(
        size=ctypes.sizeof(_library.Cast),
        format=options.format.encode(),
        rows=rows,
        columns=columns,
        dtype=_library.DTYPES.index(_arrays.wide_type(dtype)),
        orientation=index_of("orientation", options.orientation, ORIENTATIONS),
        scale_layout=index_of("scale_layout", options.scale_layout, SCALE_LAYOUTS),
        scale_rounding=index_of("scale_rounding", options.scale_rounding, (None, *SCALE_ROUNDINGS)),
        fused_op=_library.FUSED_OPS.index(options.fused_op),
        flags=sum(1 << bit for bit, name in enumerate(_library.FLAGS) if name in flags),
        limit=math.inf if options.limit is None else options.limit,
        **given,
        **more,
    )
    extents = (ctypes.c_int64 * (2 * len(PARTS)))()
    if fault := _library.check(ctypes.addressof(cast), extents, len(PARTS)):
        raise InvalidArgumentError(fault.decode())
    return cast, {part: (extents[slot], extents[slot + 1]) for part, slot in _SLOT.items()}


class Plan(NamedTuple):
    """What holds for every quantize of one shape and type, with the same options."""

    cast: _library.Cast
    name: str
    shape: tuple[int, ...]
    # Each one's name, slot, type, shape and view.
    outputs: list[tuple[str, int, torch.dtype, tuple[int, ...], Any]]
    finds_amax: bool


@functools.lru_cache(maxsize=4096)
def plan_of(
    shape: tuple[int, ...],
    dtype: torch.dtype,
    chosen: tuple[Any, ...],
    in_memory: bool,
    experts: bool,
) -> Plan:
    """`chosen` has the fields of Options, which would cost an eager call a microsecond to build."""
    options = Options(*chosen)
    layout, result = layout_of(options), result_shape(tuple(shape), options.fused_op)
    if experts and (len(shape) != 3 or shape[0] == 0):
        raise InvalidArgumentError("with row_counts, the input is [experts, rows, columns]")
    more = {"global_scale_in_memory": in_memory, "experts": shape[0] if experts else 0}
    cast, _ = _checked(result[experts:], dtype, options, more)
    name, parts = names(options, in_memory)
    outputs = [
        (part, _SLOT[part], _arrays.torch_type(one.number_type), one.shape, one.view)
        for part, one in zip(
            parts, outputs_of(tuple(shape), options, in_memory, experts), strict=True
        )
    ]
    given = in_memory or options.amax is not None or options.global_scale is not None
    return Plan(cast, name, result, outputs, layout.uses_tensor_amax and not given)


def _pitch(part: str, tensor: Tensor) -> int:
    """The bytes from one row to the next, or zero if there is no gap."""
    if tensor.is_contiguous():
        return 0
    sizes, strides = tensor.shape, tensor.stride()
    outer = [(n, step) for n, step in zip(sizes[:-1], strides[:-1], strict=True) if n != 1]
    even = all(outer[i][1] == n * step for i, (n, step) in enumerate(outer[1:]))
    if not outer or not even or outer[-1][1] < sizes[-1] or (sizes[-1] > 1 and strides[-1] != 1):
        raise InvalidArgumentError(
            f"the {part} has strides {strides}; its rows must be contiguous and evenly spaced"
        )
    return outer[-1][1] * tensor.element_size()


def _address(
    part: str, tensor: Tensor, like: Tensor, dtype: torch.dtype, shape: tuple[int, ...] | None
) -> int:
    """A `shape` of None is that of one number."""
    if tensor.dtype != dtype or (tensor.numel() != 1 if shape is None else tensor.shape != shape):
        raise InvalidArgumentError(
            f"the {part} must be {dtype} of shape {shape or (1,)}, "
            f"not {tensor.dtype} of shape {tuple(tensor.shape)}"
        )
    if tensor.device != like.device:
        raise InvalidArgumentError(f"the {part} is on {tensor.device}, not on {like.device}")
    return tensor.data_ptr()


def _launch(cast: _library.Cast, buffers: list[int], like: Tensor, workspace: int) -> None:
    device, stream = _library.CPU, 0
    if like.is_cuda:
        device = like.get_device()
        stream = torch._C._cuda_getCurrentRawStream(device)
    elif not like.is_cpu:
        raise InvalidArgumentError(f"the tensor is on {like.device}, not on the CPU or a GPU")
    packed = _BUFFERS.pack(*buffers)
    if fault := _library.launch(
        ctypes.addressof(cast), packed, len(PARTS), workspace, device, stream
    ):
        raise Error(fault.decode())


def quantize(
    plan: Plan,
    x: Tensor,
    weight: Tensor | None,
    residual: Tensor | None,
    global_scale: Tensor | None,
    row_counts: Tensor | None,
) -> dict[str, Any]:
    """The outputs that `output_parts` names, in its order."""
    x = x.resolve_neg() if x.is_neg() else x
    buffers = [x.data_ptr(), _pitch("input", x), *_OTHER_BUFFERS]
    if weight is not None:
        buffers[_SLOT["weight"]] = _address("weight", weight, x, torch.bfloat16, plan.shape[-1:])
        _pitch("weight", weight)
    if residual is not None:
        buffers[_SLOT["residual"]] = _address("residual", residual, x, torch.bfloat16, plan.shape)
        buffers[_SLOT["residual"] + 1] = _pitch("residual", residual)
    each = None if row_counts is None else plan.shape[:1]
    if row_counts is not None:
        buffers[_SLOT["row_counts"]] = _address("row_counts", row_counts, x, torch.int32, each)
        _pitch("row_counts", row_counts)
    if global_scale is not None:
        if each is not None and global_scale.numel() == 1:
            global_scale = global_scale.reshape(1).repeat(each)
        buffers[_SLOT["global_scale"]] = _address(
            "global_scale", global_scale, x, torch.float32, each
        )
        _pitch("global_scale", global_scale)

    outputs = {}
    for part, slot, dtype, shape, view in plan.outputs:
        output = x.new_empty(size=shape, dtype=dtype)
        buffers[slot] = output.data_ptr()
        outputs[part] = output if view is None else output.as_strided(*view)
    workspace = (
        x.new_empty(_library.WORKSPACE_BYTES, dtype=torch.uint8) if plan.finds_amax else None
    )
    _launch(plan.cast, buffers, x, 0 if workspace is None else workspace.data_ptr())
    return outputs


@functools.lru_cache(maxsize=4096)
def _plan_to_restore(
    shape: tuple[int, ...], dtype: torch.dtype, options: Options, in_memory: bool
) -> tuple[_library.Cast, dict[str, tuple[int, int]]]:
    return _checked(shape, dtype, options, {"op": 1, "global_scale_in_memory": in_memory})


def _stored_pitch(part: str, tensor: Tensor | None, layout: Layout, rows: int, extent: Any) -> int:
    if tensor is None:
        raise InvalidArgumentError(f"it has no row-wise {part}")
    if part == "scale" and layout.by_column:
        fits = tensor.shape == (rows, extent[0]) and tensor.element_size() == 4
        pitch = 4 * tensor.stride(1) if fits and extent[0] > 1 else extent[1]
        if fits and (rows <= 1 or tensor.stride(0) == 1) and pitch >= extent[1]:
            return int(pitch)
    elif tensor.numel() * tensor.element_size() == math.prod(extent) and tensor.is_contiguous():
        return 0
    raise InvalidArgumentError(f"the size or the strides of its {part} do not suit its shape")


def dequantize(
    data: Tensor,
    scale: Tensor | None,
    global_scale: Tensor | None,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    options: Options,
) -> Tensor:
    layout, rows = layout_of(options), _arrays.matrix_shape(shape)[0]
    cast, extents = _plan_to_restore(shape, dtype, options, global_scale is not None)
    buffers = [0] * (2 * len(PARTS))
    for part, tensor in zip(layout.parts, (data, scale), strict=False):
        buffers[_SLOT[part] + 1] = _stored_pitch(part, tensor, layout, rows, extents[part])
        assert tensor is not None
        buffers[_SLOT[part]] = _address(part, tensor, data, tensor.dtype, tensor.shape)
    if global_scale is not None:
        buffers[_SLOT["global_scale"]] = _address(
            "global_scale", global_scale, data, torch.float32, None
        )
    values = data.new_empty(shape, dtype=dtype)
    buffers[0] = values.data_ptr()
    _launch(cast, buffers, data, 0)
    return values
