"""Times calibration beside a bare forward pass, and llm-compressor's GPTQ if it is installed.

    python3 -m tests.performance.calibration [--layers 32] [--few-layers 2] [--windows 256]

The model has random weights in the shapes of Llama-3-8B, and a window has 2,048 random tokens.
quantd's times are those of whole commands on --layers. The bare pass and GPTQ run --few-layers,
with imports and loading left out, so the comparisons are of seconds a layer. Other flags, such as
--no-backward, go to `calibrate`.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

from tests.performance.checkpoint import free_gpu_bytes, quantd
from tests.performance.models import DEVICE, write_model
from tests.support.programs import QUANTCTL

WINDOW, WINDOWS_OF_A_BATCH = 2048, 8


def seconds_of(work):
    start = time.perf_counter()
    work()
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def calibrate(source, statistics, windows, flags):
    """The command's seconds, and the most MiB that it took of the GPU."""
    command = [QUANTCTL, "calibrate", source, statistics, f"--tokens={windows * WINDOW}", *flags]
    statistics.unlink(missing_ok=True)
    environment = os.environ | {"QUANTD_PYTHON": sys.executable}
    free = [free_gpu_bytes()]

    def run():
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, env=environment) as process:
            while process.poll() is None:
                free.append(free_gpu_bytes())
                time.sleep(0.02)
        assert process.returncode == 0

    return seconds_of(run), (free[0] - min(free)) >> 20


@torch.no_grad()
def bare_pass(model, tokens):
    def run(batches):
        for batch in batches:
            model(input_ids=batch.to(DEVICE), use_cache=False, logits_to_keep=1)

    batches = tokens.split(WINDOWS_OF_A_BATCH)
    run(batches[:1])
    return seconds_of(lambda: run(batches))


def gptq(model, tokens):
    try:
        from llmcompressor import oneshot
        from llmcompressor.modifiers.gptq import GPTQModifier
    except ImportError as error:
        print(f"left out: {error}", file=sys.stderr)
        return None
    recipe = GPTQModifier(targets="Linear", scheme="NVFP4A16", ignore=["lm_head"])
    data = torch.utils.data.DataLoader([{"input_ids": window} for window in tokens])
    # It asks for a tokenizer, and does not use it on tokens.
    return seconds_of(lambda: oneshot(model=model, processor=object(), dataset=data, recipe=recipe))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--few-layers", type=int, default=2)
    parser.add_argument("--windows", type=int, default=256)
    parser.add_argument("--folder", default="/dev/shm")
    arguments, flags = parser.parse_known_args()
    layers, few_layers = arguments.layers, arguments.few_layers
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        whole, few, out, statistics = (Path(folder, name) for name in ("a", "b", "out", "s"))
        write_model(few, few_layers)
        write_model(whole, layers)
        model = transformers.AutoModelForCausalLM.from_pretrained(few).to(DEVICE)
        tokens = torch.randint(model.config.vocab_size, (arguments.windows, WINDOW))
        bare = bare_pass(model, tokens) / few_layers
        seconds = {}
        for source, count in ((few, few_layers), (whole, layers)):
            seconds[count], mebibytes = calibrate(source, statistics, arguments.windows, flags)
            print(f"calibrate {count} layers: {seconds[count]:.1f} s, {mebibytes} MiB", flush=True)
        more = (seconds[layers] - seconds[few_layers]) / (layers - few_layers)
        print(
            f"calibrate: {seconds[layers] / layers / bare:.2f} times a bare pass ({bare:.2f} s a "
            f"layer), and each further layer {more / bare:.2f} times"
        )

        shared = ["--data-root", folder, "--insecure"]
        plain, _ = quantd(whole, out, "nvfp4", *shared)
        job, sizes = quantd(whole, out, "nvfp4", *shared, options=["--statistics", statistics])
        print(f"quantize: {job:.2f} s, {job / plain:.2f} times that with no statistics; {sizes}")
        if theirs := gptq(model, tokens):
            ours, peer = (seconds[layers] + job) / layers, theirs / few_layers
            print(f"both: {ours:.2f} s a layer, {peer / ours:.1f} times GPTQ's speed")


if __name__ == "__main__":
    main()
