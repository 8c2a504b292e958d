"""Times a remote job beside a local one on shared files, and small casts during each.

    python3 -m tests.performance.remote [--layers 32] [--folder /dev/shm] [--calibrate]

The model is that of checkpoint.py. One daemon serves both jobs, in turn, and each time is the
median of five. The daemon's state is under $TMPDIR. A small cast is of 8 x 4096 values.
"""

import argparse
import filecmp
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy

from tests.performance.models import DEVICE, VOCABULARY, write_model
from tests.support.programs import Daemon, program, quantctl, quantctl_json

RUNS = 5
# With the least microseconds from one cast to the next.
LOADS = [("message", 0), ("message", 1000), ("ipc", 0)]


def span_of(work):
    start = time.monotonic()
    work()
    return start, time.monotonic()


def small_casts(daemon, transport, interval, spans):
    """The microseconds of those that began in each group of spans that `spans()` gives."""
    command = [program("tests/performance/load"), "paced", daemon.unix, transport, str(interval)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as load:
        time.sleep(2 if transport == "ipc" else 0.3)
        groups = spans()
        starts, seconds = numpy.loadtxt(load.communicate()[0].splitlines(), unpack=True)
    return {
        name: numpy.concatenate([seconds[(a <= starts) & (starts < b)] for a, b in group]) * 1e6
        for name, group in groups.items()
    }


def compare(daemon, folder, flags, runs):
    def job(where):
        shutil.rmtree(folder / where, ignore_errors=True)
        words = ["quantize", folder / "source", folder / where, *flags, "--server", daemon.tcp]
        return span_of(lambda: quantctl(*words, *["--remote"] * (where == "remote")))

    def in_turn():
        spans = {"idle": [], "local": [], "remote": []}
        for _ in range(runs):
            spans["idle"].append(span_of(lambda: time.sleep(1)))
            for where in ("local", "remote"):
                spans[where].append(job(where))
        return spans

    local, remote = (
        statistics.median(end - start for start, end in spans)
        for spans in list(in_turn().values())[1:]
    )
    names = os.listdir(folder / "local")
    same = filecmp.cmpfiles(folder / "local", folder / "remote", names, shallow=False)[0] == names
    print(f"{' '.join(flags)}: local {local:.2f} s, remote {remote:.2f} s, ", end="")
    print(f"{remote / local:.2f} times; the same bytes: {same}", flush=True)
    for transport, interval in LOADS[: min(runs, 2 + (DEVICE == "cuda"))]:
        found = small_casts(daemon, transport, interval, in_turn)
        idle = numpy.percentile(found["idle"], 99)
        for name, samples in found.items():
            median, tail = numpy.percentile(samples, [50, 99])
            print(
                f"  {len(samples)} casts by {transport}, {interval} us apart, {name}: "
                f"median {median:.0f} us, "
                f"99th percentile {tail:.0f} us, {tail / idle:.1f} times the idle one",
                flush=True,
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--folder", default="/dev/shm")
    parser.add_argument("--calibrate", action="store_true", help="one calibrated job instead")
    arguments = parser.parse_args()
    os.environ["QUANTD_PYTHON"] = sys.executable
    with (
        tempfile.TemporaryDirectory(dir=arguments.folder) as folder,
        tempfile.TemporaryDirectory() as state,
        Daemon("--data-root", folder, "--state-dir", state, "--insecure") as daemon,
    ):
        print(quantctl_json("info", "--server", daemon.unix)[0]["devices"][0]["model"])
        write_model(Path(folder, "source"), arguments.layers, VOCABULARY * arguments.layers // 32)
        flags = ["--format=nvfp4", *["--calibrate"] * arguments.calibrate]
        compare(daemon, Path(folder), flags, 1 if arguments.calibrate else RUNS)


if __name__ == "__main__":
    main()
