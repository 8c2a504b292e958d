"""libquantd_ops.so, through its C interface. kernels/c/quantd.h has the meanings."""

import ctypes
from pathlib import Path
from typing import NamedTuple

PARTS = (
    *("values", "data", "scale", "transposed_data", "transposed_scale"),
    *("residual", "weight", "sum", "wide", "global_scale", "row_counts"),
    *("gradient", "amax", "seed"),
)
QUANTIZE, DEQUANTIZE, FIND_AMAX = range(3)
DTYPES = ("bf16", "f16", "f32")
FLAGS = (
    *("amax", "global_scale", "amax_cap", "seed", "gating"),
    *("global_scale_in_memory", "weight_plus_one", "wide"),
    *("hadamard", "amax_in_memory", "seed_in_memory", "f32_weight"),
)
CPU = -1
WORKSPACE_BYTES = 32


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Cast(ctypes.Structure):
    _fields_ = (
        ("size", ctypes.c_uint64),
        ("format", ctypes.c_char_p),
        *_fields(ctypes.c_int64, "rows columns"),
        *_fields(ctypes.c_int32, "op dtype orientation scale_layout scale_rounding fused_op"),
        *_fields(ctypes.c_uint32, "flags experts"),
        ("seed", ctypes.c_uint64),
        *_fields(ctypes.c_float, "amax global_scale amax_cap limit alpha beta epsilon"),
        ("transposed_amax", ctypes.c_float),
    )


class Format(NamedTuple):
    name: str
    rule: str
    element_type: str
    scale_type: str
    element_bits: int
    region_rows: int
    region_columns: int
    inline_scales: int
    has_global_scale: int


class _Format(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_char_p if kind is str else ctypes.c_int32)
        for name, kind in Format.__annotations__.items()
    )


_PATH = Path(__file__).absolute().with_name("libquantd_ops.so")
if not _PATH.exists():
    raise ImportError(f"quantd.ops needs {_PATH.name}, and this is the client alone")
_library = ctypes.CDLL(str(_PATH.resolve()))

check = _library.quantd_check
check.argtypes, check.restype = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int), ctypes.c_char_p
launch = _library.quantd_launch
launch.argtypes = (*check.argtypes, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)
launch.restype = ctypes.c_char_p


def _formats() -> dict[str, Format]:
    formats: dict[str, Format] = {}
    found = _Format()
    while _library.quantd_describe(len(formats), ctypes.byref(found)):
        values = (getattr(found, name) for name in Format._fields)
        one = Format._make(v.decode() if isinstance(v, bytes) else v for v in values)
        formats[one.name] = one
    return formats


FORMATS = _formats()
