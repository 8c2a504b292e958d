"""Casts PyTorch tensors and NumPy arrays through a quantd daemon.

with quantd.Client("unix:/run/quantd.sock") as client:
    (q,) = client.quantize([weight], "nvfp4")
    (restored,) = client.dequantize([q])
"""

from quantd._client import Client, Quantized
from quantd._errors import CopyWarning, Error, InvalidArgumentError, UnavailableError

__all__ = [
    "Client",
    "CopyWarning",
    "Error",
    "InvalidArgumentError",
    "Quantized",
    "UnavailableError",
]
