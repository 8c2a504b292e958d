"""Reads a checkpoint's tensors as they would be unquantized."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from quantd import ops
from quantd._model import casts
from quantd._quantized import Quantized

_TYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
    "F8_E8M0": torch.float8_e8m0fnu,
}
_PIECE_BYTES = 8 << 20
_READERS = ThreadPoolExecutor(8)


def _bytes(stored: dict[str, Any], device: torch.device) -> torch.Tensor:
    """A GPU is idle during this, so several threads read, into memory that stays pinned."""
    content = torch.empty(stored["bytes"], dtype=torch.uint8, device=device)

    def read_piece(start: int) -> None:
        place = content[start : start + _PIECE_BYTES]
        piece = place if place.is_cpu else torch.empty_like(place, device="cpu", pin_memory=True)
        with open(stored["file"], "rb") as file:
            file.seek(stored["offset"] + start)
            if file.readinto(memoryview(piece.numpy())) != len(piece):
                raise OSError(f"{stored['file']} changed while it was read")
        place.copy_(piece)

    list(_READERS.map(read_piece, range(0, len(content), _PIECE_BYTES)))
    return content


def _values(piece: dict[str, Any], device: torch.device) -> torch.Tensor:
    if "format" not in piece:
        stored = piece["data"]
        return _bytes(stored, device).view(_TYPES[stored["dtype"]]).view(stored["shape"])
    rows, columns = piece["shape"]
    data, scale = (_bytes(piece[part], casts.device_near(device)) for part in ("data", "scale"))
    if piece["format"].startswith(("fp8", "int")):
        scale = scale.view(_TYPES[piece["scale"]["dtype"]]).float()
    down = {"fp8-tensor": 1, "fp8-block": -(-rows // 128)}.get(piece["format"], rows)
    parts = data.view(rows, -1), scale.view(down, -1), piece.get("global_scale")
    values = ops.dequantize(Quantized(piece["format"], (rows, columns), *parts), torch.float32)
    if piece.get("cast_again"):
        values = casts.through(values, "fp8-block", scale_rounding="power_of_two")
    return values.to(device)


def read(tensor: dict[str, Any], device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """One of a listing's tensors. If it holds floats, they are of `dtype`."""
    shape, pieces = tensor["shape"], tensor["pieces"]
    if not (_TYPES[tensor["dtype"]].is_floating_point and dtype.is_floating_point):
        dtype = _TYPES[tensor["dtype"]]
    if 0 in shape:
        return torch.empty(shape, dtype=dtype, device=device)
    if len(pieces) == 1 and not pieces[0]["transposed_rows"]:
        return _values(pieces[0], device).to(dtype).view(shape)
    whole = torch.empty(shape, dtype=dtype, device=device)
    item = _TYPES[tensor["dtype"]].itemsize
    for piece in pieces:
        values, offset = _values(piece, device), piece["offset"] // item
        rows, columns = values.shape
        if run := piece["transposed_rows"]:
            pitch = piece["pitch"] // item or run
            place = (rows // run, run, columns), (columns * pitch, 1, pitch)
            whole.as_strided(*place, offset).copy_(values.view(place[0]))
        else:
            whole.as_strided((rows, columns), (columns, 1), offset).copy_(values)
    return whole
