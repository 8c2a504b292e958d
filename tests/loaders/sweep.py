"""Runs one stage for one loader, over model types. `run` beside this file is the usual way in.

WORK keeps the tiny models, what each load gave, and each stage's results.
"""

import argparse
import functools
import gc
import importlib
import json
import logging
import multiprocessing
import os
import re
import shutil
import sys
import traceback
import warnings
from pathlib import Path

import torch
import transformers

from tests.loaders import kernels, models, sample, stages
from tests.loaders.gpus import GPUS
from tests.loaders.trial import Trial
from tests.support.programs import ROOT, Daemon
from tools.architectures.table import read_table, write_table

STAGES = {"trace": stages.trace_layers, "learn": stages.learn_faults, "ends": stages.learn_ends}
STAGES |= {"check": stages.check_verdicts, "defaults": stages.check_defaults}
STAGES |= {"integers": stages.check_integers, "sample": sample.run_sample}
# These need --gpu.
STAGES |= {"kernels": kernels.learn_faults, "shapes": kernels.check_shapes}
_loader = None


def _save(work, model_type):
    kernels.save_shapes(model_type, work / "shapes")
    if not (work / "models" / model_type).exists():
        try:
            models.save_forms(model_type, work / "models")
        except Exception as error:
            shutil.rmtree(work / "models" / model_type, ignore_errors=True)
            print(f"{model_type}: no tiny model: {error!r}"[:200], file=sys.stderr)


def _name_of(options):
    return "-".join([options.loader, *(options.gpu or "").split()])


def _run(options, server, records, model_type):
    """None if the loader does not take the model even unquantized."""
    gc.disable()
    stage, work = options.stage, options.work
    path = work / "loads" / _name_of(options) / f"{model_type}.json"
    memo = json.loads(path.read_text()) if path.exists() else {}
    folders = sorted(work.glob("shapes/*" if stage == "shapes" else "models/*"))
    forms = [one for one in folders if models.type_of(one) == model_type]
    forms = [one for one in forms if re.search(options.forms, one.name)]
    kind = functools.partial(kernels.GpuTrial, options.gpu) if options.gpu else Trial
    trials = [kind(_loader, folder, server, memo) for folder in forms]
    try:
        trials = [trial for trial in trials if trial.takes()]
        if trials and (stage not in ("learn", "ends") or model_type in records):
            return STAGES[stage](trials, records.get(model_type))
    except Exception:
        if stage != "trace":
            raise
        print(f"{model_type}: cannot be traced: {traceback.format_exc(-1)}", file=sys.stderr)
    finally:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(memo))
    return None


def _for_each(function, types, jobs):
    """Each in a process of its own, since the engines keep state from one model to the next."""
    with multiprocessing.get_context("fork").Pool(jobs, maxtasksperchild=1) as pool:
        return dict(zip(types, pool.map(function, types, chunksize=1), strict=True))


def _over(earlier, results):
    return {model_type: one for model_type, one in (earlier | results).items() if one}


def main():
    global _loader
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("stage", choices=["models", *STAGES])
    parser.add_argument("--loader", choices=["vllm", "sglang", "transformers"])
    parser.add_argument("--gpu", choices=GPUS, help="runs the engine's choice of kernels for it")
    parser.add_argument("--forms", default="", help="an expression to find in the models' names")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--types", nargs="*", default=[], help="all, if none is given")
    options = parser.parse_args()
    work, types = options.work, options.types or sorted(models.CLASSES)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    if options.stage == "models":
        with multiprocessing.get_context("fork").Pool(options.jobs) as pool:
            pool.map(functools.partial(_save, work), {*types, "llama"}, chunksize=1)
        return

    table = ROOT / f"client/checkpoint/loaders/{options.loader}.json"
    # What a first load imports is then imported once for all.
    if options.gpu:
        os.environ["GENERATION"] = options.gpu
        _loader = importlib.import_module(f"tests.loaders.{options.loader}_on_gpu").Server()
        _loader.start(work / "models/llama")
        types = sorted(read_table(table).keys() & types)
    else:
        _loader = importlib.import_module(f"tests.loaders.in_{options.loader}").Loader()
        logging.disable(logging.CRITICAL)
        _loader.weights(work / "models/llama")
    gc.freeze()
    traced = work / f"{_loader.name}-trace.json"
    records = json.loads(traced.read_text()) if options.stage == "learn" else {}
    records = read_table(table) if options.stage == "ends" else records
    with Daemon("--devices", "cpu") as daemon:
        run = functools.partial(_run, options, daemon.unix, records)
        results = _for_each(run, types, options.jobs)
    path = work / f"{_name_of(options)}-{options.stage}.json"
    path.write_text(
        json.dumps(_over(json.loads(path.read_text()) if path.exists() else {}, results))
    )
    if options.stage in ("trace", "learn", "ends"):
        write_table(table, {"loader": _loader.version}, _over(read_table(table), results))
    if options.stage == "kernels":
        records = kernels.with_faults(read_table(table), results, options.gpu)
        write_table(table, {"loader": json.loads(table.read_text())["loader"]}, records)
        for model_type in sorted(one for one in results if results[one] is None):
            print(f"{model_type}: cannot be started on {options.gpu}", file=sys.stderr)


if __name__ == "__main__":
    main()
