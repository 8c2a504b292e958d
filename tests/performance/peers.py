"""Times quantd beside whichever of torchao, MSLK and FBGEMM are installed, in one run.

    python3 -m tests.performance.peers [--shapes 16384x16384,...] [--json FILE]

Peers are timed as the daemon times itself: standard normal input, inputs and outputs that rotate
over three times the L2 cache, launches replayed as one CUDA graph, and the median of ten replays.
With no GPU it compares the CPU back end with torchao's eager code, on the same cores.
"""

import argparse
import contextlib
import json
import math
import os
import statistics
import sys
import time
from dataclasses import dataclass, field
from functools import partial

import torch

from tests.performance.graphs import fp8_by_row, seconds_of_a_launch
from tests.support.programs import Daemon, quantctl_json


@dataclass
class Peer:
    kernel: str
    name: str
    run: object
    # Makes the arguments of `run` from the input.
    prepare: object = field(default=lambda x: (x,))


def torchao_peers(wrap, label):
    from torchao.prototype.mx_formats.config import ScaleCalculationMode as Mode
    from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx
    from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize

    def with_global_scale(x):
        return x, 16, x.abs().amax().float() / 2688

    def mx(element, mode):
        return partial(to_mx, elem_dtype=element, block_size=32, scaling_mode=mode)

    def fp8(x):
        scale = x.abs().amax().float().clamp(min=1e-12) / 448
        return (x.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale

    def restore(element):
        return lambda scale, data: to_dtype(data, scale, element, 32, torch.bfloat16)

    e4m3, e2m1 = torch.float8_e4m3fn, torch.float4_e2m1fn_x2
    mxfp8, mxfp4 = mx(e4m3, Mode.RCEIL), mx(e2m1, Mode.FLOOR)
    yield Peer("nvfp4", label, wrap(nvfp4_quantize), with_global_scale)
    yield Peer("mxfp8", label, wrap(lambda x: mxfp8(x)))
    if torch.cuda.is_available():
        yield Peer("mxfp4", label, wrap(lambda x: mxfp4(x)))
        yield Peer("mxfp8+transposed", label, wrap(lambda x: mxfp8(x.t().contiguous())))
        yield Peer("mxfp8+dequantize", label, wrap(restore(e4m3)), mxfp8)
        yield Peer("mxfp4+dequantize", label, wrap(restore(e2m1)), mxfp4)
        yield Peer("fp8-row", "PyTorch, compiled", wrap(fp8_by_row))
        yield Peer("fp8-tensor", "PyTorch, compiled", wrap(fp8))


def use_mslks_portable_rounding(*modules):
    """Its FP4 kernels need Blackwell's instruction, but it has another path for AMD's GPUs."""
    import triton
    import triton.language as tl
    from mslk.quantize.triton.fp4_primitives import packing

    globals().update(tl=tl, mslk_pack=packing.convert_fp32_to_fp4_packed)

    @triton.jit
    def portable(x_pairs, IS_GFX950: tl.constexpr, IS_ROCM: tl.constexpr):
        return mslk_pack(x_pairs, False, True)  # noqa: F821

    for module in modules:
        module.convert_fp32_to_fp4_packed = portable


def mslk_peers():
    os.environ.setdefault("MSLK_PYTHON_ONLY", "1")
    from mslk.quantize.triton import fp8_quantize as fp8
    from mslk.quantize.triton.quantize_kernels import mx4, nvfp4

    if torch.cuda.get_device_capability() < (10, 0):
        use_mslks_portable_rounding(mx4, nvfp4)
    block = partial(fp8.triton_quantize_fp8_block, block_m=128, block_k=128)
    yield Peer(
        "nvfp4+swizzled", "MSLK", nvfp4.quantize_nvfp4, lambda x: (x, 2688 / x.abs().amax().float())
    )
    yield Peer("mxfp4+swizzled", "MSLK", mx4.quantize_mx4)
    yield Peer("fp8-row", "MSLK", fp8.quantize_fp8_row)
    yield Peer("fp8-group", "MSLK", fp8.triton_quantize_fp8_group)
    yield Peer("fp8-block", "MSLK", block)
    yield Peer("fp8-tensor", "MSLK", fp8.triton_quantize_fp8_tensor)
    yield Peer("fp8-row+dequantize", "MSLK", fp8.dequantize_fp8_row, fp8.quantize_fp8_row)
    restore = partial(fp8.dequantize_fp8_block, block_m=128, block_k=128)
    yield Peer("fp8-block+dequantize", "MSLK", restore, block)


def fbgemm_peers():
    from fbgemm_gpu.triton.common import RoundingMode
    from fbgemm_gpu.triton.quantize import triton_dequantize_mx4, triton_quantize_mx4

    quantize = partial(triton_quantize_mx4, rounding_mode=RoundingMode.even)
    yield Peer("mx4+f32", "FBGEMM", quantize)
    yield Peer("mx4+f32+dequantize", "FBGEMM", triton_dequantize_mx4, lambda x: (quantize(x),))


def installed_peers():
    sources = [torchao_peers(lambda function: function, "torchao, eager")]
    if torch.cuda.is_available():
        torch._dynamo.config.recompile_limit = 1000
        compiled = torchao_peers(partial(torch.compile, dynamic=False), "torchao, compiled")
        sources = [compiled, mslk_peers(), fbgemm_peers()]
    peers = []
    for source in sources:
        try:
            peers += source
        except ImportError as error:
            print(f"left out: {error}", file=sys.stderr)
    return peers


def time_on_cpu(peer, values, _):
    arguments, samples = peer.prepare(values), []
    for _ in range(4):
        start = time.perf_counter()
        peer.run(*arguments)
        samples.append(time.perf_counter() - start)
    return statistics.median(samples[1:])


def time_on_gpu(peer, values, ours):
    copies = round(ours["footprint_bytes"] / ours["bytes"])
    inputs = [peer.prepare(values.clone()) for _ in range(copies)]
    return seconds_of_a_launch(peer.run, inputs, ours["launches_per_sample"])


def compare(daemon, peers, rows, columns):
    on_gpu = torch.cuda.is_available()
    kernels = list(dict.fromkeys(["memcpy", *(peer.kernel for peer in peers)]))
    flags = ["--kernels", ",".join(kernels), f"--M={rows}", f"--K={columns}"]
    measured = quantctl_json("bench", "--device=0", "--server", daemon.unix, *flags)["rows"]
    for kernel, ours in zip(kernels, measured, strict=True):
        dtype = torch.float32 if ours["dtype"] == "f32" else torch.bfloat16
        values = torch.randn(rows, columns, dtype=dtype, device="cuda" if on_gpu else "cpu")
        seconds = {"quantd": ours["seconds"]}
        for peer in (peer for peer in peers if peer.kernel == kernel):
            try:
                seconds[peer.name] = (time_on_gpu if on_gpu else time_on_cpu)(peer, values, ours)
            except Exception as error:
                print(f"{peer.name} failed at {kernel}: {str(error)[-300:]}", file=sys.stderr)
        rates = {name: ours["bytes"] / taken / 1e9 for name, taken in seconds.items()}
        best = max((rate for name, rate in rates.items() if name != "quantd"), default=math.nan)
        cells = ", ".join(f"{name} {rate:.4g}" for name, rate in rates.items())
        print(
            f"{kernel} {rows}x{columns}: {rates['quantd'] / best:.2f}x; GB/s: {cells}", flush=True
        )
        yield {"kernel": kernel, "M": rows, "K": columns, "model": ours["model"], "gb/s": rates}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", default="16384x16384,16384x5120,4096x4096,1024x5120")
    parser.add_argument("--kernels", help="only these, as quantctl bench names them")
    parser.add_argument("--json", help="where to write the rows, for chart.py")
    arguments = parser.parse_args()
    peers = installed_peers()
    if arguments.kernels:
        peers = [peer for peer in peers if peer.kernel in arguments.kernels.split(",")]
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    results = []
    with Daemon() as daemon, contextlib.suppress(KeyboardInterrupt):
        for shape in arguments.shapes.split(","):
            results += compare(daemon, peers, *map(int, shape.split("x")))
    if arguments.json:
        with open(arguments.json, "w") as file:
            json.dump(results, file)


if __name__ == "__main__":
    main()
