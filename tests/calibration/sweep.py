"""Runs the oracle over architectures: `./bazelw run //tests/calibration:sweep [TYPE...]`."""

import argparse
import functools
import json
import multiprocessing
import os
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

import torch
import transformers

from quantd._model.data import sources  # noqa: F401  It is then imported once for all.
from tests.calibration import oracle
from tests.loaders import models
from tests.support.programs import Daemon
from tools.architectures.shrink import tiny_configs

_SHARING = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "sliding_window": 8}
_SHARING["layer_types"] = ["sliding_attention", "full_attention"] * 2
_GEMMA_4 = _SHARING | {"per_layer_config": {"1": {"head_dim": 256}, "3": {"head_dim": 256}}}
# Kinds of model that the loaders' tests lack: a type, a class, and any other settings.
OTHERS = {
    "albert@masked": ("albert", "AlbertForMaskedLM", {"num_hidden_layers": 3}),
    "bart@classifier": ("bart", "BartForSequenceClassification", {}),
    "bart@generator": ("bart", "BartForConditionalGeneration", {}),
    "bert@classifier": ("bert", "BertForSequenceClassification", {}),
    "bert@embedder": ("bert", "BertModel", {}),
    "clip@both": ("clip", "CLIPModel", {}),
    "deberta-v2@tagger": ("deberta-v2", "DebertaV2ForTokenClassification", {}),
    "distilbert@masked": ("distilbert", "DistilBertForMaskedLM", {}),
    "gemma4_text@sharing": ("gemma4_text", "Gemma4ForCausalLM", _GEMMA_4),
    "gemma3n_text@sharing": ("gemma3n_text", "Gemma3nForCausalLM", _SHARING),
    "mistral_large4@sharing": (
        "mistral_large4",
        "MistralLarge4ForConditionalGeneration",
        {"text_config": {"kv_source_layers": [0, 1, 1, 3]}},
    ),
    "llama@classifier": ("llama", "LlamaForSequenceClassification", {}),
    "m2m_100@generator": ("m2m_100", "M2M100ForConditionalGeneration", {}),
    "marian@generator": ("marian", "MarianMTModel", {}),
    "mpnet@embedder": ("mpnet", "MPNetModel", {}),
    "qwen3@embedder": ("qwen3", "Qwen3Model", {}),
    "rwkv@rescaled": ("rwkv", "RwkvForCausalLM", {"rescale_every": 1}),
    "switch_transformers@generator": (
        "switch_transformers",
        "SwitchTransformersForConditionalGeneration",
        {"num_decoder_layers": 2, "num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
    ),
    "t5@encoder": ("t5", "T5EncoderModel", {}),
    "umt5@generator": ("umt5", "UMT5ForConditionalGeneration", {"num_decoder_layers": 2}),
}


def save(work, name):
    if name not in OTHERS:
        return models.save_forms(name, work)
    model_type, class_name, settings = OTHERS[name]
    *_, config = tiny_configs(model_type, [settings])
    return [models.save(model_type, config, work / name, class_name=class_name)]


def _check(server, name):
    # The worker says how far it is on its standard output.
    sys.__stdout__ = open(os.devnull, "w")  # noqa: SIM115
    results = {}
    with tempfile.TemporaryDirectory() as work:
        try:
            folders = save(Path(work, "models"), name)
        except Exception as error:
            return {name: {"outcome": "no tiny model", "why": repr(error)[:200]}}
        for folder in folders:
            try:
                results[folder.name] = oracle.check(folder, Path(work, folder.name), server)
            except Exception:
                results[folder.name] = {"outcome": "failed", "why": traceback.format_exc(-3)}
    return results


def sweep(names, jobs=None):
    """The result of each form of each model, as it comes."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    jobs = jobs or len(os.sched_getaffinity(0))
    with (
        Daemon("--devices", "cpu") as daemon,
        multiprocessing.get_context("fork").Pool(jobs, maxtasksperchild=8) as pool,
    ):
        for results in pool.imap_unordered(functools.partial(_check, daemon.unix), names):
            yield from results.items()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="model types; all, if none is given")
    parser.add_argument("--jobs", type=int)
    parser.add_argument("--json", type=Path, help="gets every result")
    options = parser.parse_args()
    results = {}
    for name, result in sweep(options.names or [*sorted(models.CLASSES), *OTHERS], options.jobs):
        results[name] = result
        if result["outcome"] != "calibrated":
            print(f"{name}: {result['outcome']}: {result['why']}", flush=True)
    if options.json:
        options.json.write_text(json.dumps(results))
    counts = Counter(result["outcome"] for result in results.values())
    for outcome, count in counts.most_common():
        print(f"{count} {outcome}")
    for what in ("inputs", "caches", "gradients", "evaluated"):
        print(f"{sum(result.get(what, 0) for result in results.values())} {what}")
    sys.exit(bool(counts.keys() & {"differs", "failed", "unchecked"}))


if __name__ == "__main__":
    main()
