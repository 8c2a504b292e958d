"""How a checkpoint job's time and memory grow with ten times the bytes, and the tensors.

python3 -m tests.performance.scale [--folder /dev/shm]
"""

import argparse
import json
import shutil
import statistics
import struct
import tempfile
import time
from pathlib import Path

import numpy as np

from tests.support.programs import QUANTCTL, Daemon, memory, peak_memory_of


def write_model(path, tensors, rows, columns):
    values = np.random.default_rng(0).standard_normal((rows, columns), "float32").astype("<f2")
    size = values.nbytes
    header = {
        f"layers.{i // 1000}.experts.{i % 1000}.w2.weight": {
            "dtype": "F16",
            "shape": [rows, columns],
            "data_offsets": [i * size, (i + 1) * size],
        }
        for i in range(tensors)
    }
    text = json.dumps(header).encode()
    with open(path, "wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for _ in range(tensors):
            file.write(values.data)


def measure(parent, tensors, rows, columns):
    with tempfile.TemporaryDirectory(dir=parent) as folder, Daemon("--data-root", folder) as daemon:
        source = Path(folder, "in.safetensors")
        write_model(source, tensors, rows, columns)
        out = Path(folder, "out")
        command = [QUANTCTL, "quantize", source, out, "--format=nvfp4:amax"]
        seconds, peaks = [], []
        for _ in range(3):
            start = time.perf_counter()
            peaks.append(peak_memory_of([*command, "--server", daemon.unix]))
            seconds.append(time.perf_counter() - start)
            shutil.rmtree(out)
        print(
            f"{tensors} tensors, {source.stat().st_size / 1e9:.2f} GB: "
            f"{statistics.median(seconds):.2f} s; MiB: client {max(peaks) >> 20}, "
            f"daemon {memory(daemon.process.pid, 'VmHWM') >> 20}",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default="/dev/shm")
    folder = parser.parse_args().folder
    for case in [(24, 4096, 4096), (240, 4096, 4096), (10_000, 32, 128), (100_000, 32, 128)]:
        measure(folder, *case)


if __name__ == "__main__":
    main()
