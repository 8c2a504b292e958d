"""A load whose every byte and call is known beforehand."""

import time

import grpc
import pytest
from safetensors.torch import save_file

from tests.support.models import weight
from tests.support.programs import quantctl, quantctl_json

ELEMENTS = 256 * 1024
# Bytes of a BF16 tensor, and of its elements and scales in each format.
WIDE = 2 * ELEMENTS
NARROW = {"mxfp8:rceil": ELEMENTS + ELEMENTS // 32, "mxfp4:floor": ELEMENTS // 2 + ELEMENTS // 32}


def moved(name):
    return WIDE + NARROW[name]


def cast(daemon, folder, name):
    """One Quantize call of one item. Gives the seconds taken."""
    files = [folder / "in.safetensors", folder / "out.safetensors"]
    save_file({"x": weight(256, ELEMENTS // 256)}, files[0])
    start = time.monotonic()
    quantctl("cast", *files, "--format", name, "--overwrite", "--server", daemon.tcp)
    return time.monotonic() - start


def fail(daemon, calls, items):
    """Quantize calls that are refused, and one whose items all fail. Gives the seconds taken."""
    start = time.monotonic()
    with grpc.insecure_channel(daemon.tcp) as channel:
        quantize = channel.unary_unary("/quantd.v1.QuantService/Quantize")
        empty_item, no_such_device = b"\x0a\x00", b"\x12\x01?"
        for _ in range(calls):
            with pytest.raises(grpc.RpcError):
                quantize(empty_item + no_such_device, timeout=60)
        quantize(empty_item * items, timeout=60)
    return time.monotonic() - start


def benchmark(daemon, device):
    """The row of one launch that is just large."""
    flags = ["--kernels=memcpy", "--M=8192", "--K=4096", "--num-iters=1", "--no-rotating-buffer"]
    (row,) = quantctl_json("bench", "--server", daemon.tcp, "--device", device, *flags)["rows"]
    return row
