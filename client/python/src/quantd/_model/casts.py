"""quantd's casts, on any device that PyTorch has."""

import functools
from typing import Any

import torch
from torch import Tensor

from quantd import ops
from quantd._errors import Error

_LARGEST_E4M3 = 448


@functools.cache
def device_near(device: torch.device) -> torch.device:
    """The CPU, which gives the same bytes, if this build of quantd has no code for the device."""
    try:
        ops.quantize(torch.zeros(1, 32, device=device), "mxfp8")
    except Error:
        return torch.device("cpu")
    return device


def through(x: Tensor, format: str, **options: Any) -> Tensor:
    """What is left of `x` after a cast to the format and back."""
    near = x.to(device_near(x.device)).contiguous()
    return ops.dequantize(ops.quantize(near, format, **options)).to(x.device)


def through_fp8(x: Tensor, scale: float) -> Tensor:
    scaled = (x / scale).clamp(-_LARGEST_E4M3, _LARGEST_E4M3)
    return scaled.to(torch.float8_e4m3fn).to(x.dtype) * scale
