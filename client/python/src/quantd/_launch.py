"""Checks tensors, makes the outputs and launches a cast: the bodies of quantd.ops' operators."""

import ctypes
import functools
import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantd import _arrays, _library
from quantd._errors import Error, InvalidArgumentError
from quantd._fused import FUSED_OPS, operand_shape, result_shape
from quantd._layout import ORIENTATIONS, SCALE_LAYOUTS, SCALE_ROUNDINGS, Layout, Output
from quantd._library import FORMATS, PARTS, Format
from quantd._quantized import index_of
from quantd._tensors import buffer_of, check_device, check_storage, operand

# The tensors that a quantize may have beside its input.
OPERANDS = ("weight", "residual", "global_scale", "row_counts", "gradient", "amax", "seed")
# The type of each of those, or None.
Given = tuple[torch.dtype | None, ...]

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
    hadamard: bool = False
    transposed_amax: float | None = None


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
    shape: tuple[int, ...], dtype: torch.dtype, options: Options, given: dict[str, torch.dtype]
) -> list[Output]:
    """The sizes may be symbolic."""
    layout, shape = layout_of(options), result_shape(shape, options.fused_op)
    return [
        Output("f32", (1 + options.hadamard,))
        if part == "global_scale"
        else layout.output(part, shape, _arrays.wide_type(dtype), "row_counts" in given)
        for part in output_parts(options, "global_scale" in given)
    ]


def kinds_of(tensors: Sequence[Any]) -> Given:
    return tuple([None if one is None else one.dtype for one in tensors])


def by_name(given: Given) -> dict[str, torch.dtype]:
    return {part: kind for part, kind in zip(OPERANDS, given, strict=True) if kind is not None}


def _checked(
    op: int,
    shape: tuple[int, ...],
    dtype: object,
    options: Options,
    tensors: dict[str, torch.dtype],
) -> _library.Cast:
    """The library's description of a cast of `shape`."""
    experts = 0
    if "row_counts" in tensors:
        if len(shape) != 3 or shape[0] == 0:
            raise InvalidArgumentError(
                f"with row_counts, a tensor is [experts, rows, columns], and not {shape}"
            )
        experts, shape = shape[0], shape[1:]
    if (options.transposed_amax is not None) != (options.hadamard and options.amax is not None):
        raise InvalidArgumentError(
            "with hadamard, give amax and transposed_amax as numbers, or as amax the tensor "
            "that ops.amax(x, hadamard=True) gives. Without it there is no transposed_amax"
        )
    numbers = (
        "amax",
        "transposed_amax",
        "global_scale",
        "amax_cap",
        "seed",
        "alpha",
        "beta",
        "epsilon",
    )
    given = {name: value for name in numbers if (value := getattr(options, name)) is not None}
    flags = {*given, "gating", *(part + "_in_memory" for part in tensors)}
    flags |= {name for name in ("weight_plus_one", "wide", "hadamard") if getattr(options, name)}
    flags |= {"f32_weight"} if tensors.get("weight") == torch.float32 else set()
    rows, columns = _arrays.matrix_shape(shape)
    cast = _library.Cast(
        size=ctypes.sizeof(_library.Cast),
        format=options.format.encode(),
        rows=rows,
        columns=columns,
        op=op,
        experts=experts,
        dtype=_library.DTYPES.index(_arrays.wide_type(dtype)),
        orientation=index_of("orientation", options.orientation, ORIENTATIONS),
        scale_layout=index_of("scale_layout", options.scale_layout, SCALE_LAYOUTS),
        scale_rounding=index_of("scale_rounding", options.scale_rounding, (None, *SCALE_ROUNDINGS)),
        fused_op=list(FUSED_OPS).index(options.fused_op),
        flags=sum(1 << bit for bit, name in enumerate(_library.FLAGS) if name in flags),
        limit=math.inf if options.limit is None else options.limit,
        **given,
    )
    if fault := _library.check(ctypes.addressof(cast), None, 0):
        raise InvalidArgumentError(fault.decode())
    return cast


class Plan(NamedTuple):
    """What holds for every quantize of one shape and type, with the same options."""

    cast: _library.Cast
    options: Options
    name: str
    shape: tuple[int, ...]
    # Each one's place in OPERANDS, name, slot, type and shape.
    operands: list[tuple[int, str, int, torch.dtype, tuple[int, ...] | None]]
    # Each one's name, slot, type, shape and view.
    outputs: list[tuple[str, int, torch.dtype, tuple[int, ...], Any]]
    finds_amax: bool


@functools.lru_cache(maxsize=4096)
def plan_of(
    shape: tuple[int, ...], dtype: torch.dtype, chosen: tuple[Any, ...], kinds: Given
) -> Plan:
    """`chosen` has the fields of Options, which would cost an eager call a microsecond to build."""
    options, given = Options(*chosen), by_name(kinds)
    layout, result = layout_of(options), result_shape(tuple(shape), options.fused_op)
    cast = _checked(_library.QUANTIZE, result, dtype, options, given)
    each = result[:1] if "row_counts" in given else None
    needs = {
        "global_scale": (torch.float32, each),
        "row_counts": (torch.int32, each),
        "amax": (torch.float32, (2,) if options.hadamard else None),
        "seed": (torch.int64, None),
    }
    for part in FUSED_OPS[options.fused_op].operands:
        wide = part == "weight" and given.get(part) == torch.float32
        needs[part] = (
            torch.float32 if wide else dtype,
            operand_shape(part, result, options.fused_op),
        )
    operands = [(OPERANDS.index(part), part, _SLOT[part], *needs[part]) for part in given]
    name, parts = names(options, "global_scale" in given)
    outputs = [
        (part, _SLOT[part], _arrays.torch_type(one.number_type), one.shape, one.view)
        for part, one in zip(parts, outputs_of(tuple(shape), dtype, options, given), strict=True)
    ]
    knows = any(
        part in given or getattr(options, part) is not None for part in ("amax", "global_scale")
    )
    return Plan(
        cast, options, name, result, operands, outputs, layout.uses_tensor_amax and not knows
    )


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


def _for_each_expert(global_scale: Tensor, shape: tuple[int, ...] | None) -> Tensor:
    if shape is None or global_scale.numel() != 1:
        return global_scale
    check_storage("global_scale", global_scale)
    return global_scale.reshape(1).repeat(shape)


def quantize(plan: Plan, x: Tensor, tensors: Sequence[Any]) -> dict[str, Any]:
    """`tensors` are the OPERANDS. Returns the outputs that `output_parts` names, in its order."""
    x = x.resolve_neg() if x.is_neg() else x
    buffers = [*buffer_of("input", x), *_OTHER_BUFFERS]
    for index, part, slot, dtype, needed in plan.operands:
        tensor = tensors[index]
        if part == "global_scale":
            # Its name keeps it alive until the launch.
            tensor = _global_scale = _for_each_expert(tensor, needed)
        buffers[slot : slot + 2] = operand(part, tensor, x, dtype, needed)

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
def _plan(
    op: int, shape: tuple[int, ...], dtype: torch.dtype, options: Options, *given: str
) -> _library.Cast:
    return _checked(op, shape, dtype, options, dict.fromkeys(given, dtype))


def amax(x: Tensor, hadamard: bool) -> Tensor:
    x = x.resolve_neg()
    cast = _plan(_library.FIND_AMAX, tuple(x.shape), x.dtype, Options("", hadamard=hadamard))
    buffers = [*buffer_of("input", x), *_OTHER_BUFFERS]
    found = x.new_empty(1 + hadamard, dtype=torch.float32)
    buffers[_SLOT["amax"]] = found.data_ptr()
    _launch(cast, buffers, x, 0)
    return found


def _stored(part: str, tensor: Tensor, wanted: Output, any_shape: bool) -> tuple[int, int]:
    """The buffer of a part that a quantize gives as `wanted`. Its leading axes may be folded."""
    kind = _arrays.torch_type(wanted.number_type)
    others = (torch.uint8,) * (kind.itemsize == 1) + (torch.float4_e2m1fn_x2,) * (
        wanted.number_type == "e2m1"
    )
    if tensor.dtype != kind and tensor.dtype not in others:
        raise InvalidArgumentError(f"its {part} must be {kind}, not {tensor.dtype}")
    check_storage(part, tensor)
    shape = wanted.shape if wanted.view is None else wanted.view[0]
    if wanted.view is None:
        folded = any_shape or tensor.dim() <= 1 or tensor.shape[-1] == shape[-1]
        if folded and tensor.numel() == math.prod(shape) and tensor.is_contiguous():
            return tensor.data_ptr(), 0
    elif tensor.shape == shape:
        # The kernels see a row for each column, and the experts' one after another.
        address, pitch = buffer_of(part, tensor.mT)
        if math.prod(wanted.shape[:-1]) <= 1 or tensor.numel() == 0:
            return address, 0
        if (pitch or 4 * shape[-2]) >= 4 * wanted.shape[-1]:
            return address, pitch
    raise InvalidArgumentError(
        f"the size or the strides of its {part} do not suit its shape: it is {tuple(tensor.shape)} "
        f"with strides {tensor.stride()}, where a quantize gives {shape}"
    )


def _is_by_expert(scale: Tensor, shape: tuple[int, ...], layout: Layout) -> bool:
    """Whether scales that span 128 rows are laid out by expert, where that matters."""
    spans = layout.scale_layout == "swizzled" or layout.format.region_rows > 1
    if not spans or len(shape) != 3 or shape[0] <= 1 or shape[1] % 128 == 0:
        return False
    return scale.shape == layout.output("scale", shape, "", experts=True).shape


def dequantize(
    data: Tensor,
    scale: Tensor | None,
    global_scale: Tensor | None,
    row_counts: Tensor | None,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    options: Options,
) -> Tensor:
    layout, experts = layout_of(options), row_counts is not None
    given = ["global_scale"] * (global_scale is not None) + ["row_counts"] * experts
    cast = _plan(_library.DEQUANTIZE, shape, dtype, options, *given)
    if scale is not None and layout.format.inline_scales:
        raise InvalidArgumentError(
            f"{options.format} has its scales in its data, and takes no others"
        )
    buffers = [0] * (2 * len(PARTS))
    for part, tensor in zip(layout.parts, (data, scale), strict=False):
        if tensor is None:
            raise InvalidArgumentError(f"it has no row-wise {part}")
        check_device(part, tensor, data)
        wanted = layout.output(part, shape, "", experts)
        tiled = part == "scale" and options.scale_layout == "swizzled"
        if part == "scale" and not experts and _is_by_expert(tensor, shape, layout):
            raise InvalidArgumentError(
                "its scales are each expert's own, and do not suit a tensor with no row_counts"
            )
        # Engines view swizzled scales in many shapes.
        buffers[_SLOT[part] : _SLOT[part] + 2] = _stored(
            part, tensor, wanted, tiled and not experts
        )
    each = shape[:1] if experts else None
    if global_scale is not None:
        global_scale = _for_each_expert(global_scale, each)
        buffers[_SLOT["global_scale"]], _ = operand(
            "global_scale", global_scale, data, torch.float32, each
        )
    if row_counts is not None:
        buffers[_SLOT["row_counts"]], _ = operand("row_counts", row_counts, data, torch.int32, each)
    values = (data.new_zeros if experts else data.new_empty)(shape, dtype=dtype)
    buffers[0] = values.data_ptr()
    _launch(cast, buffers, data, 0)
    return values
