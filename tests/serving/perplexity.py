"""Compares the perplexity that `evaluate --gpu` gives with the one that vLLM serves.

It needs a GPU, vLLM, and quantd's Python package.
"""

import argparse
import concurrent.futures
import functools
import math
import multiprocessing
import statistics
import sys
import tempfile
from pathlib import Path

from tests.serving import host
from tests.serving.forks import in_fork
from tests.support.programs import quantctl, quantctl_json
from tests.support.worker import request_of

SCHEMES = [f"--format {name}" for name in ("fp8-row", "fp8-block", "mxfp4", "int4-32")]
SCHEMES += ["--recipe nvfp4-mixed"]
_MOST_APART = 0.01


def _windows(options):
    """Those that `evaluate` runs."""
    import torch

    from quantd._model import evaluate
    from quantd._model.layered import LayeredModel
    from quantd._model.request import Request

    text = "--text", options.text, "--tokens", options.tokens
    request = Request(**request_of("evaluate", options.model, "--against", options.model, *text))
    model = LayeredModel(request.original, torch.device("cpu"), None, False)
    with tempfile.TemporaryDirectory() as request.work:
        return [one["input_ids"][0].tolist() for one in evaluate.data_for(request, model).sequences]


def _both(options, generation, windows, scheme):
    from tests.serving import engine

    with tempfile.TemporaryDirectory() as work:
        out, where = Path(work, "out"), ("--gpu", generation)
        quantctl("quantize", options.model, out, *scheme.split(), "--for", "vllm", *where)
        text = "--text", options.text, "--tokens", options.tokens
        report = quantctl_json("evaluate", out, "--against", options.model, *text, *where)
        losses, _ = in_fork(engine.losses, out, windows)
    return report["perplexity"], math.exp(statistics.fmean(losses))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a folder")
    parser.add_argument("text", type=Path)
    parser.add_argument("--tokens", type=int, default=16384)
    options, generation = parser.parse_args(), host.generation_or_skip()
    windows, _ = in_fork(_windows, options)
    print(f"{sum(map(len, windows))} tokens, on {generation}")
    failed = 0
    forks = multiprocessing.get_context("fork")
    with concurrent.futures.ProcessPoolExecutor(len(SCHEMES), forks) as pool:
        figures = pool.map(functools.partial(_both, options, generation, windows), SCHEMES)
        for scheme, (foretold, served) in zip(SCHEMES, figures, strict=True):
            apart = foretold / served - 1
            failed += not abs(apart) <= _MOST_APART
            print(
                f"{scheme}: evaluate {foretold:.3f}, served {served:.3f}, {apart:+.2%}", flush=True
            )
    print(f"{len(SCHEMES) - failed} passed, {failed} failed, 0 skipped")
    return failed > 0


if __name__ == "__main__":
    sys.exit(main())
