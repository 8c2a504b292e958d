"""Times quantd.ops' fused casts beside torch.compile's and the engines', and an eager call's cost.

    python3 -m tests.performance.fused [--vllm _C_stable_libtorch.abi3.so] [--sglang FOLDER]

It needs a GPU, and torchao for NVFP4. The library is the one in vLLM's wheel, and the folder
is SGLang's package.
"""

import argparse
import importlib.util
import statistics
import time
from pathlib import Path

import torch
from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize

from quantd import ops
from tests.performance.graphs import fp8_by_row, seconds_in_a_graph
from tests.support.fused import rms_norm, silu_mul


def randn(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def report(name, shape, ours, peers, *arguments):
    taken = seconds_in_a_graph(ours, *arguments)
    for peer, function in peers.items():
        theirs = seconds_in_a_graph(function, *arguments)
        figures = f"{taken * 1e6:.1f} | {theirs * 1e6:.1f} | {theirs / taken:.2f}"
        print(f"| {name} | {shape} | {peer} | {figures} |", flush=True)


def compiled(function):
    return {"torch.compile": torch.compile(function, dynamic=False)}


def beside_torch_compile():
    scale = torch.tensor(0.01, device="cuda")

    def norm_then(cast):
        return lambda x, residual, weight: (cast(rms_norm(h := x + residual, weight)), h)

    report(
        "SiLU-mul, `nvfp4`",
        "16384x14336",
        lambda x: ops.silu_mul_quantize(x, "nvfp4", global_scale=scale),
        compiled(lambda x: nvfp4_quantize(silu_mul(x), 16, scale)),
        randn(16384, 2 * 14336),
    )
    arguments = randn(16384, 8192), randn(16384, 8192), randn(8192)
    report(
        "add + norm, `nvfp4`",
        "16384x8192",
        lambda x, r, w: ops.rms_norm_quantize(x, w, "nvfp4", residual=r, global_scale=scale),
        compiled(norm_then(lambda y: nvfp4_quantize(y, 16, scale))),
        *arguments,
    )
    report(
        "add + norm, `fp8-row`",
        "16384x8192",
        lambda x, r, w: ops.rms_norm_quantize(x, w, "fp8-row", residual=r),
        compiled(norm_then(fp8_by_row)),
        *arguments,
    )


def vllm_casts(rows, columns):
    kernels = torch.ops._C

    def making(groups, launch):
        def cast(*arguments):
            data = torch.empty(rows, columns, device="cuda", dtype=torch.float8_e4m3fn)
            scale = torch.empty(groups, rows, device="cuda").T
            launch(data, scale, *arguments)
            return data, scale

        return cast

    def by_row(data, scale, x):
        kernels.dynamic_per_token_scaled_fp8_quant(data, x, scale, None)

    def by_group(data, scale, x):
        kernels.per_token_group_fp8_quant(x, data, scale, 128, 1e-10, -448, 448, False, True, False)

    def silu_by_group(data, scale, x):
        kernels.silu_and_mul_per_block_quant(data, x, scale, 128, None, True)

    def norm_by_row(data, scale, x, residual, weight):
        kernels.rms_norm_dynamic_per_token_quant(data, x, weight, scale, 1e-6, None, residual)

    def norm_by_group(data, scale, x, residual, weight):
        kernels.rms_norm_per_block_quant(data, x, weight, scale, 1e-6, None, residual, 128, True)

    return {
        "`fp8-row`": making(1, by_row),
        "`fp8-group`": making(columns // 128, by_group),
        "SiLU-mul, `fp8-group`": making(columns // 128, silu_by_group),
        "add + norm, `fp8-row`": making(1, norm_by_row),
        "add + norm, `fp8-group`": making(columns // 128, norm_by_group),
    }


def sglang_casts(folder):
    def load(path):
        spec = importlib.util.spec_from_file_location(Path(path).stem, Path(folder, path))
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module

    silu = load("kernels/ops/activation/silu_mul_fp8_group_quant.py").silu_mul_fp8_group_quant
    norm = load("kernels/ops/layernorm/rmsnorm_fp8_e8m0.py").rmsnorm_fp8_e8m0_quant
    return {
        "SiLU-mul, `fp8-group`": lambda x: silu(x, transpose_scale=True),
        "norm and BF16, `fp8-group`": lambda x, weight: norm(x, weight, 1e-6),
    }


def beside_engines(rows, columns, engines):
    """Scales of groups are by column, as these kernels write them."""
    x, weight = randn(rows, columns), randn(columns)
    added, groups = (x, randn(rows, columns), weight), {"scale_layout": "column-major"}
    for name, (ours, arguments) in {
        "`fp8-row`": (lambda x: ops.quantize(x, "fp8-row"), [x]),
        "`fp8-group`": (lambda x: ops.quantize(x, "fp8-group", **groups), [x]),
        "SiLU-mul, `fp8-group`": (
            lambda x: ops.silu_mul_quantize(x, "fp8-group", **groups),
            [randn(rows, 2 * columns)],
        ),
        "norm and BF16, `fp8-group`": (
            lambda x, w: ops.rms_norm_quantize(
                x, w, "fp8-group", wide=True, scale_layout="packed-ue8m0"
            ),
            [x, weight],
        ),
        "add + norm, `fp8-row`": (
            lambda x, r, w: ops.rms_norm_quantize(x, w, "fp8-row", residual=r),
            added,
        ),
        "add + norm, `fp8-group`": (
            lambda x, r, w: ops.rms_norm_quantize(x, w, "fp8-group", residual=r, **groups),
            added,
        ),
    }.items():
        if peers := {engine: casts[name] for engine, casts in engines.items() if name in casts}:
            report(name, f"{rows}x{columns}", ours, peers, *arguments)


def eager_seconds(function):
    samples = []
    for _ in range(9):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(300):
            function()
        torch.cuda.synchronize()
        samples.append((time.perf_counter() - start) / 300)
    return statistics.median(samples)


def eager_calls():
    x, weight, scale = randn(16, 5120), randn(5120), torch.tensor(0.01, device="cuda")
    bare = eager_seconds(lambda: x.to(torch.float8_e4m3fn))
    for name, call in {
        "`fp8-row`": lambda: ops.quantize(x, "fp8-row"),
        "`nvfp4`": lambda: ops.quantize(x, "nvfp4", global_scale=scale, scale_layout="swizzled"),
        "add + norm": lambda: ops.rms_norm_quantize(x, weight, "fp8-row", residual=x),
    }.items():
        taken = eager_seconds(call)
        print(f"eager {name}: {taken * 1e6:.1f} us, {taken / bare:.2f} times x.to(float8)")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm", help="its kernels' library")
    parser.add_argument("--sglang", help="its package's folder")
    arguments = parser.parse_args()
    print(torch.cuda.get_device_name())
    eager_calls()
    print("| Cast | Shape | Peer | quantd, µs | Peer, µs | Speed-up |")
    if arguments.vllm:
        torch.ops.load_library(arguments.vllm)
    sglang = sglang_casts(arguments.sglang) if arguments.sglang else {}
    for shape in ((16384, 8192), (1024, 5120), (16, 5120), (1, 5120)):
        vllm = vllm_casts(*shape) if arguments.vllm else {}
        beside_engines(*shape, {"vLLM": vllm, "SGLang": sglang})
    beside_torch_compile()


if __name__ == "__main__":
    main()
