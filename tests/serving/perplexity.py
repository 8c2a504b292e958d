"""Compares the perplexity that `evaluate --gpu` gives with the one that vLLM serves, and times it.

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
SCHEMES += ["--recipe nvfp4-mixed", "--size 6.5bits"]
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


def _both(options, generation, windows, scheme, out):
    from tests.serving import engine

    where = "--gpu", generation
    quantctl("quantize", options.model, out, *scheme.split(), "--for", "vllm", *where)
    text = "--text", options.text, "--tokens", options.tokens
    report = quantctl_json("evaluate", out, "--against", options.model, *text, *where)
    losses, _ = in_fork(engine.losses, out, windows)
    return report["perplexity"], math.exp(statistics.fmean(losses))


def _speed(out):
    from tests.serving import engine

    return in_fork(engine.tokens_a_second, out)[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a folder")
    parser.add_argument("text", type=Path)
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--scheme", action="append", help="flags of `quantize`; may be repeated")
    options, generation = parser.parse_args(), host.generation_or_skip()
    windows, _ = in_fork(_windows, options)
    print(f"{sum(map(len, windows))} tokens, on {generation}")
    failed, schemes = 0, options.scheme or SCHEMES
    forks = multiprocessing.get_context("fork")
    with (
        tempfile.TemporaryDirectory() as work,
        concurrent.futures.ProcessPoolExecutor(len(schemes), forks) as pool,
    ):
        outs = [Path(work, str(number)) for number in range(len(schemes))]
        both = functools.partial(_both, options, generation, windows)
        figures = list(pool.map(both, schemes, outs))
        for scheme, out, (foretold, served) in zip(schemes, outs, figures, strict=True):
            apart = foretold / served - 1
            failed += not abs(apart) <= _MOST_APART
            print(f"{scheme}: evaluate {foretold:.3f}, served {served:.3f}, {apart:+.2%}", end="")
            print(f", {pool.submit(_speed, out).result():.0f} tokens a second", flush=True)
    print(f"{len(schemes) - failed} passed, {failed} failed, 0 skipped")
    return failed > 0


if __name__ == "__main__":
    sys.exit(main())
