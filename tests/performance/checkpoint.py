"""Times whole checkpoint jobs beside plain file I/O, and llm-compressor if it is installed.

    python3 -m tests.performance.checkpoint [--layers 32] [--folder /dev/shm]

The model has random weights in the shapes of Llama-3-8B. Each figure is the better of two runs,
with a daemon that is already running, and with llm-compressor's imports left out.
"""

import argparse
import os
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from tests.performance.models import DEVICE, VOCABULARY, write_model, write_stacks
from tests.support.programs import QUANTCTL, Daemon, memory, peak_memory_of

SCHEMES = {"nvfp4": "NVFP4A16", "fp8-block": "FP8_BLOCK"}
RECIPE = "nvfp4-mixed"
PIECE = 4 << 20
NO_ROOM = ["--max-retained-bytes", "1MiB"]


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def best_of_two(out, job):
    seconds = []
    for _ in range(2):
        shutil.rmtree(out, ignore_errors=True)
        start = time.perf_counter()
        job()
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def read_and_write(source, out, written):
    """Sixteen threads read the source once, and each writes its share to a file of its own."""
    files = [os.open(path, os.O_RDONLY) for path in source.glob("*.safetensors")]
    pieces = [(file, at) for file in files for at in range(0, os.fstat(file).st_size, PIECE)]
    out.mkdir()

    def share(index):
        buffer = memoryview(bytearray(PIECE))
        with open(out / str(index), "wb", buffering=0) as output:
            for file, at in pieces[index::16]:
                os.preadv(file, [buffer], at)
                output.write(buffer[: written // len(pieces)])

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(share, range(16)))
    for file in files:
        os.close(file)


def llm_compressor(source, out, form):
    try:
        from llmcompressor.entrypoints.model_free import model_free_ptq
    except ImportError:
        return float("nan")
    options = {"ignore": ["lm_head", "model.embed_tokens"], "max_workers": 8, "device": DEVICE}
    return best_of_two(out, lambda: model_free_ptq(source, out, SCHEMES[form], **options))


def free_gpu_bytes():
    return torch.cuda.mem_get_info()[0] if DEVICE == "cuda" else 0


def quantd(source, out, form, *flags, options=()):
    """The job's seconds, and a line on its memory. The flags are the daemon's."""
    free, peaks = free_gpu_bytes(), [0]

    def job():
        flag = "--recipe" if form == RECIPE else "--format"
        command = [QUANTCTL, "quantize", source, out, flag, form, "--server", daemon.tcp]
        peaks.append(peak_memory_of([*command, *options]))

    with Daemon(*flags) as daemon:
        seconds = best_of_two(out, job)
        sizes = [free - free_gpu_bytes(), memory(daemon.process.pid, "VmHWM"), max(peaks)]
    return seconds, "MiB: GPU {}, daemon {}, client {}".format(*(size >> 20 for size in sizes))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--folder", default="/dev/shm")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        source, out = Path(folder, "source"), Path(folder, "out")
        write_model(source, arguments.layers, VOCABULARY * arguments.layers // 32)
        shared = ["--data-root", folder, "--insecure"]
        for form in [*SCHEMES, RECIPE]:
            ways = {"files": quantd(source, out, form, *shared), "TCP": quantd(source, out, form)}
            if form == "nvfp4":
                ways["files, read twice"] = quantd(source, out, form, *shared, *NO_ROOM)
            written = size_of(out)
            alone = best_of_two(out, lambda size=written: read_and_write(source, out, size))
            peer = llm_compressor(source, out, form) if form in SCHEMES else float("nan")
            print(f"{form}: I/O alone {alone:.2f} s, llm-compressor {peer:.2f} s")
            for way, (seconds, sizes) in ways.items():
                print(
                    f"  {way}: {seconds:.2f} s, {seconds / alone:.2f} times the I/O, "
                    f"{peer / seconds:.1f} times llm-compressor's speed; {sizes}",
                    flush=True,
                )
        dense = size_of(source) / quantd(source, out, "nvfp4", *shared)[0]
        shutil.rmtree(source)
        write_stacks(source, arguments.layers)
        stacked = size_of(source) / quantd(source, out, "nvfp4", *shared)[0]
        print(f"Llama 4's stacks: {stacked / 1e9:.2f} GB/s, {stacked / dense:.2f} of the dense")


if __name__ == "__main__":
    main()
