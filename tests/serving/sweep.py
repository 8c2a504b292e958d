"""Serves tiny models in the real vLLM, in each scheme, and compares each with its dequantized copy.

It needs a GPU and vLLM. The control of each model has wrong scales, and must be caught.
"""

import argparse
import concurrent.futures
import fcntl
import hashlib
import json
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from safetensors.torch import load_file, save_file

from tests.serving import host, judge, models
from tests.serving.forks import ForkError, in_fork
from tests.support.programs import QUANTCTL

CONTROL = "control"
_FORMATS = "fp8-row fp8-tensor fp8-block mxfp8 mxfp4 nvfp4 nvfp4-w4a4 int4 int4-32"
_FORMATS += " int3-32 int5-64 int6 int8-32"
SCHEMES = [
    *(f"--format {name}" for name in _FORMATS.split()),
    "--recipe nvfp4-mixed",
    "--format int6-64 --set attention=int5-32 --set embedding=int8-64 --set head=int6-32",
    "--size 6.5bits --tokens 512",
    "--format fp8-row --kv-cache fp8",
    "--format fp8-block --dialect fp8",
    "--format mxfp4 --dialect mxfp4",
    "--recipe nvfp4-mixed --dialect modelopt",
    "--format nvfp4 --dialect modelopt",
    "--format nvfp4 --dialect modelopt --kv-cache fp8",
    "--format nvfp4-w4a4 --dialect modelopt",
    CONTROL,
]


def _quantctl(*arguments):
    command = [QUANTCTL, *map(str, arguments), "--json"]
    # A private daemon on the GPU would take longer to start than a tiny model takes on the CPU.
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(command, capture_output=True, text=True, env=hidden)


def misplace_scales(folder):
    """Each matrix of the first two layers gets its rows' scales in reverse."""
    for file in folder.glob("*.safetensors"):
        tensors = {name: one.clone() for name, one in load_file(file).items()}
        wrong = [name for name in tensors if re.search(r"layers\.[01]\..*weight_scale$", name)]
        save_file(tensors | {name: tensors[name].flip(0) for name in wrong}, file)


class Sweep:
    def __init__(self, work, generation, engine_options):
        self.work, self.generation, self.engine_options = work, generation, engine_options

    def _once(self, key, make):
        """A file that several cases need. The first of them makes it, and the others wait."""
        path = self.work / key
        with open(f"{path}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                make(Path(f"{path}.part"))
                os.rename(f"{path}.part", path)
        return path

    def _reference(self, restored):
        from tests.serving import engine

        files = sorted(restored.glob("*.safetensors"))
        digest = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()

        def serve(path):
            path.write_text(json.dumps(in_fork(engine.predictions, restored)[0]))

        return json.loads(self._once(digest, serve).read_text())

    def _try(self, model, scheme, folder):
        from tests.serving import engine

        source = self._once(model, lambda path: in_fork(models.save, model, path))
        flags = "--format fp8-row" if scheme == CONTROL else scheme
        flags = [*flags.split(), "--for", "vllm", "--gpu", self.generation]
        written = _quantctl("quantize", source, folder / "out", *flags)
        if written.returncode != 0:
            return {
                "result": "refused" if written.returncode == 2 else "failed",
                "log": written.stderr,
            }
        restoring = _quantctl("dequantize", folder / "out", folder / "wide")
        if restoring.returncode != 0:
            return {"result": "failed", "log": restoring.stderr}
        if scheme == CONTROL:
            in_fork(misplace_scales, folder / "out")
        report = json.loads(written.stdout)
        foretold = report["loaders"]["vllm"]["gpus"][self.generation]["activations"]
        limit = judge.limit_for(foretold.values(), "kv_cache" in report)
        served, log = in_fork(engine.predictions, folder / "out", **self.engine_options)
        errors, _ = in_fork(judge.errors, served, self._reference(folder / "wide"), engine.STEPS)
        right = min(errors) > limit if scheme == CONTROL else max(errors) <= limit
        result = "passed" if right else "failed"
        return {"result": result, "errors": errors, "limit": limit, "log": log}

    def run(self, model, scheme):
        with tempfile.TemporaryDirectory(dir=self.work) as folder:
            try:
                outcome = self._try(model, scheme, Path(folder))
            except ForkError as error:
                outcome = {"result": "failed", "log": str(error)}
        return {"model": model, "scheme": scheme} | outcome


def _describe(row):
    if "errors" in row:
        detail = "prompt {:.3f}, steps {:.3f}, limit {}".format(*row["errors"], row["limit"])
    else:
        detail = row["log"].strip().splitlines()[0 if row["result"] == "refused" else -1][:200]
    return f"{row['result']:8}{row['model']} {row['scheme']}: {detail}"


def _options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(models.MODELS), help="or model types")
    parser.add_argument("--only", default="", help="an expression to find in MODEL SCHEME")
    parser.add_argument("--jobs", type=int, default=min(len(os.sched_getaffinity(0)), 16))
    parser.add_argument("--results", type=Path, default=os.devnull, help="JSON Lines, with logs")
    parser.add_argument("--engine-options", type=json.loads, default={}, help="vllm.LLM's, in JSON")
    return parser.parse_args()


def main():
    options, generation = _options(), host.generation_or_skip()
    from tests.serving import engine

    engine.preload()
    # Each model's first case compiles its kernels, so those start together.
    cases = [
        (model, scheme)
        for scheme in SCHEMES
        for model in options.models
        if re.search(options.only, f"{model} {scheme}")
        and (model == "gpt_oss" or "--dialect mxfp4" not in scheme)
    ]
    print(f"{len(cases)} cases in vLLM {engine.vllm.__version__} on {generation}", flush=True)
    counts = dict.fromkeys(["passed", "failed", "refused"], 0)
    with (
        tempfile.TemporaryDirectory() as work,
        options.results.open("w") as results,
        concurrent.futures.ProcessPoolExecutor(
            options.jobs, multiprocessing.get_context("fork")
        ) as pool,
    ):
        sweep = Sweep(Path(work), generation, options.engine_options)
        for done in concurrent.futures.as_completed(
            [pool.submit(sweep.run, *one) for one in cases]
        ):
            row = done.result()
            counts[row["result"]] += 1
            print(json.dumps(row), file=results, flush=True)
            print(_describe(row), flush=True)
    print("What quantctl refused counts as skipped")
    print("{passed} passed, {failed} failed, {refused} skipped".format(**counts))
    return counts["failed"] > 0 or counts["passed"] == 0


if __name__ == "__main__":
    sys.exit(main())
