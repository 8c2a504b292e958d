"""Runs quantctl bench over the shapes that docs/performance.md reports, and prints its table.

    python3 -m tests.performance.casts [--json FILE]

Each cell is the traffic-only kernel's time over the cast's: the geometric mean over a set of
shapes, or for decode_1024 the worst. A kernel is given as quantize / dequantize.
"""

import argparse
import json
import statistics

from tests.support.programs import Daemon, quantctl_json

LARGE = {"16384x16384": ["--M=16384", "--K=16384"], "16384x5120": ["--M=16384", "--K=5120"]}
SETS = {name: ["--shapes", name] for name in ("llm_eval", "prefill_1024", "decode_1024")}
TRAINING = [
    *(
        "fp8-tensor+both",
        "fp8-group+both+column-major",
        "mxfp8+both+swizzled",
        "mxfp4+both+swizzled",
    ),
    *("nvfp4:training", "nvfp4-16x16+both", "fp8-group+silu-mul-backward"),
    *(
        f"nvfp4:training+both{more}"
        for more in ("", "+hadamard", "+hadamard+find-amax", "+hadamard+stochastic")
    ),
]


def kernels(formats):
    """Each kernel's name, whether it has an inverse to time, and its sets of shapes."""
    for name in formats:
        yield name, True, LARGE | SETS
    yield "mx4+f32", True, LARGE
    for name in ("nvfp4+find-amax", "nvfp4:search", "int4-32:search"):
        yield name, False, LARGE
    for name in ("mxfp8", "mxfp6-e2m3", "mxfp4", "nvfp4"):
        yield f"{name}+swizzled", True, LARGE
    for way in ("transposed", "both"):
        for name in ("fp8-group", "mxfp8", "mxfp4", "nvfp4"):
            yield f"{name}+{way}", False, LARGE
    for name in TRAINING:
        yield name, False, LARGE
    yield "fp8-group+column-major", False, LARGE
    yield "fp8-group+silu-mul+f16", False, LARGE
    for op in ("silu-mul", "silu-mul-backward", "rms-norm", "add-rms-norm"):
        swizzled = (f"{name}+swizzled" for name in ("mxfp8", "mxfp4", "nvfp4"))
        for name in ("fp8-row", "fp8-group+column-major", *swizzled):
            yield f"{name}+{op}", False, LARGE


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", help="where to write every row")
    parser.add_argument("--sets", default="llm_eval,prefill_1024,decode_1024", help="of shapes")
    arguments = parser.parse_args()
    for name in SETS.keys() - arguments.sets.split(","):
        del SETS[name]
    rows = []

    def cell(daemon, kernel, name, flags):
        found = quantctl_json(
            "bench", "--device=0", "--server", daemon.unix, "--kernels", kernel, *flags
        )["rows"]
        rows.extend(found)
        summary = min if name == "decode_1024" else statistics.geometric_mean
        return f"{summary(row['limit_ratio'] for row in found):.3f}"

    with Daemon() as daemon:
        (info,) = quantctl_json("info", "--server", daemon.unix)
        print(info["devices"][0]["model"])
        print("| Kernel |", " | ".join(LARGE | SETS), "|")
        for kernel, inverse, sets in kernels(info["formats"]):
            ways = [kernel, f"{kernel}+dequantize"][: 1 + inverse]
            cells = [" / ".join(cell(daemon, way, *one) for way in ways) for one in sets.items()]
            print(f"| `{kernel}` |", " | ".join(cells), "|", flush=True)
    if arguments.json:
        with open(arguments.json, "w") as file:
            json.dump(rows, file)


if __name__ == "__main__":
    main()
