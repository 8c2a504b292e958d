"""Measures what a call costs around its kernel, each figure beside its baseline in one run.

python3 -m tests.performance.service
"""

import statistics
import subprocess
import time

import torch

import quantd
from tests.support.programs import Daemon, memory, program, quantctl_json

LOAD = program("tests/performance/load")


def load(*arguments):
    return float(subprocess.check_output([LOAD, *map(str, arguments)], timeout=300))


def counted(daemon, *arguments):
    """A load's figure, and what it added to the daemon's counters."""
    names = ["kernel_seconds", "kernel_bytes", "kernel_launches", "requests"]
    before = {name: daemon.metric(f"quantd_{name}_total") for name in names}
    figure = load(*arguments)
    return figure, {name: daemon.metric(f"quantd_{name}_total") - before[name] for name in names}


def against_echo(daemon):
    command = [LOAD, "echo", "127.0.0.1:0"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as echo:
        address = f"127.0.0.1:{int(echo.stdout.readline())}"
        load("calls", daemon.tcp, 24, 8, 256)
        for clients, connections, rows in [(1, 1, 1), (8, 8, 1), (64, 64, 1), (24, 8, 256)]:
            bare = load("calls", address, clients, connections, rows)
            rate, added = counted(daemon, "calls", daemon.tcp, clients, connections, rows)
            print(
                f"{clients} clients, {rows}x4096: {rate:.0f} calls/s, {rate * rows * 8192e-9:.2f} "
                f"GB/s in, {rate / bare:.2f} of the echo's {bare:.0f}; "
                f"{added['kernel_launches'] / added['requests']:.2f} launches a request"
            )


def ipc_from_cpp(daemon):
    for mode in ("idle", "busy", "mixed"):
        call, added = counted(daemon, "ipc", daemon.unix, mode)
        kernel = added["kernel_seconds"] / added["kernel_launches"]
        print(f"C++ IPC, {mode}: call {call * 1e6:.0f} us, kernel {kernel * 1e6:.0f} us")
    rows = round(added["kernel_bytes"] / added["kernel_launches"] / 2.5625 / 4096)
    flags = ["--server", daemon.unix, "--kernels=nvfp4", f"--M={rows}", "--K=4096"]
    (row,) = quantctl_json("bench", "--device=0", *flags)["rows"]
    # A request's events also time its launch, which the benchmark's graph hides. One tensor of the
    # same size, timed both ways, shows how much that is.
    _, added = counted(daemon, "ipc", daemon.unix, rows)
    launch = added["kernel_seconds"] / added["kernel_launches"] - row["seconds"]
    limit = row["traffic_seconds"]
    print(
        f"256 tensors, {row['bytes'] / 2**20:.0f} MiB moved: {limit / kernel:.2f} of the limit, "
        f"or {limit / (kernel - launch):.2f} without the launch's {launch * 1e6:.0f} us"
    )


def median_microseconds(function):
    samples = []
    for _ in range(101):
        start = time.perf_counter()
        function()
        torch.cuda.synchronize()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples) * 1e6


def ipc_from_python(daemon):
    values = torch.randn(16384, 16384, dtype=torch.bfloat16, device="cuda")
    with quantd.Client(daemon.unix) as client:
        ours = median_microseconds(lambda: client.quantize([values], "nvfp4"))
        (q,) = client.quantize([values], "nvfp4")
    print(f"Python nvfp4, finding its amax: {ours:.0f} us")
    try:
        from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize
    except ImportError:
        return
    compiled = torch.compile(lambda x: nvfp4_quantize(x, 16, x.abs().amax().float() / 2688))
    print(f"torchao, compiled, the same: {median_microseconds(lambda: compiled(values)):.0f} us")
    # The reference is torchao on the CPU: on a GPU, PyTorch divides by a constant inexactly.
    scale, data = nvfp4_quantize(values[:512].cpu(), 16, q.global_scale.cpu()[0])
    pairs = [(scale, q.scale), (data, q.data)]
    same = all(torch.equal(a.view(torch.uint8), b[:512].cpu().view(torch.uint8)) for a, b in pairs)
    print(f"the first 512 rows equal torchao's: {same}")


def cycles(daemon):
    load("cycles", daemon.unix, 500)
    before = memory(daemon.process.pid, "VmRSS")
    lost = load("cycles", daemon.unix, 10_000)
    grown = memory(daemon.process.pid, "VmRSS") - before
    print(f"10,000 cycles: GPU memory {lost / 2**20:+.1f} MiB, host {grown / 2**20:+.1f} MiB")


def main():
    with Daemon() as daemon:
        device = quantctl_json("info", "--server", daemon.unix)[0]["devices"][0]
        print(device["model"])
        against_echo(daemon)
        if device["is_gpu"]:
            ipc_from_cpp(daemon)
            ipc_from_python(daemon)
            cycles(daemon)


if __name__ == "__main__":
    main()
