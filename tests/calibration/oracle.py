"""Holds what `calibrate` stores and `evaluate` computes for one model to the plain model's."""

import json
import os
import re
import shutil
from collections import defaultdict

import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file

from quantd._errors import InvalidArgumentError
from quantd._model import calibrate, evaluate, lockstep
from quantd._model.forward import batches_of
from quantd._model.layered import LayeredModel
from quantd._model.request import Request, cause_of
from quantd._model.watching import Observer
from tests.calibration import gradients, plain
from tests.support.models import read_model
from tests.support.programs import quantctl
from tests.support.tiny import save_tokenizer
from tests.support.worker import request_of

# Two are alike in length, so that they share a batch.
LENGTHS = 60, 41, 60
_TOLERANCE = 2e-3
# This rounds keys and values to NVFP4 between the cache and attention, where quantd measures them.
ROUNDS_ITS_CACHE = {"kolibri1_1": 0.07}


def _write_text(path, source):
    """Returns its ids. BART's classifier wants each sequence to end with its one EOS."""
    config = transformers.AutoConfig.from_pretrained(source)
    generator, end = torch.Generator().manual_seed(0), getattr(config, "eos_token_id", None)
    rows = [torch.randint(8, 200, (n,), generator=generator).tolist() for n in LENGTHS]
    if config.is_encoder_decoder and isinstance(end, int) and end < 8:
        rows = [[*row[:-1], end] for row in rows]
    texts = [" ".join(map(str, row)) for row in rows]
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    return [tokenizer(text, return_tensors="pt").input_ids for text in texts]


def _differs(found, expected, tolerance=_TOLERANCE):
    found, expected = (torch.as_tensor(one).double() for one in (found, expected))
    return found.shape != expected.shape or not (
        (found - expected).norm() <= tolerance * expected.norm()
    )


def _expert_key(name, expert, holder):
    side = "inner" if re.search(r"down|[._]w2|\.wo\b|\.fc2|output_linear", name) else "in"
    return f"{name.rsplit('.', 2)[0] if expert is None else f'{holder}.{expert}'}.{side}"


def _check_inputs(seen, statistics, shared, listing):
    expected = {}
    for (name, expert), inputs in seen.inputs.items():
        tensor = listing.get(name)
        if tensor is None or not tensor["linear"] or len(x := torch.cat(inputs)) == 0:
            continue
        module = name.removesuffix(".weight")
        key = shared.get(module, module)
        if tensor["experts"]:
            key = _expert_key(name, expert, tensor["experts"])
        if f"{key}/tokens" not in statistics:
            yield f"{name} has no statistics"
        else:
            expected[key, name] = x
    siblings = defaultdict(dict)
    for (key, _), x in expected.items():
        if key.endswith(".in"):
            siblings[key.rsplit(".", 2)[0]][key] = x
    for (key, name), x in expected.items():
        if statistics[f"{key}/tokens"] != len(x):
            yield f"{name} saw {statistics[f'{key}/tokens'].item()} tokens, and not {len(x)}"
        elif _differs(statistics[f"{key}/amax"][0], x.abs().max()):
            yield f"{name} has another amax"
        elif len(x) >= 32:
            squares, trust = x.square().mean(0), len(x) / (len(x) + 256)
            others = siblings[key.rsplit(".", 2)[0]] if key.endswith(".in") else None
            prior = torch.cat([*others.values()]).square().mean(0) if others else squares.mean()
            if _differs(statistics[f"{key}/mean_squares"], trust * squares + (1 - trust) * prior):
                yield f"{name} has other mean squares"
    for name in statistics:
        if name.endswith("/tokens") and all(name != f"{key}/tokens" for key, _ in expected):
            yield f"{name} is of an input that the plain model does not have"


def _check_weights(seen, report):
    """Every weight that is quantized and has seen enough tokens is cast with statistics."""
    counts = {name: sum(map(len, x)) for (name, expert), x in seen.inputs.items() if expert is None}
    for row in report["tensors"]:
        name = row["name"]
        if row["action"] != "quantize" or row.get("statistics"):
            continue
        if name not in counts and (expert := re.fullmatch(r"(.*\.)\w+\.experts\.(\d+)\..*", name)):
            stacks = (
                sum(map(len, x))
                for (stack, number), x in seen.inputs.items()
                if stack.startswith(expert[1]) and number == int(expert[2])
            )
            counts[name] = min(stacks, default=0)
        if counts.get(name, 0) >= 32:
            yield f"{name} is cast with no statistics"


def _check_caches(seen, statistics, tensors, tolerance):
    """`tensors` are of a checkpoint with KV scales."""
    modules = {name.removesuffix(".k_scale") for name in tensors if name.endswith(".k_scale")}
    expected = defaultdict(lambda: torch.zeros(2))
    for used, *amaxes in seen.caches:
        parents = (name.rsplit(".", 2)[0] for name in reversed(used))
        if (module := next(parents, None)) in modules or (
            module := next(
                (one for one in modules if module and module.startswith(f"{one}.")), None
            )
        ):
            expected[module] = torch.maximum(expected[module], torch.tensor(amaxes))
    for module in modules:
        found = torch.stack([tensors[f"{module}.{side}_scale"].flatten()[0] for side in "kv"]) * 112
        ran = any(name.startswith(f"{module}.") for name, _ in seen.inputs)
        if f"{module}.kv_b_proj/amax" in statistics:
            # Engines keep the latent vector and the rotated part of the keys, under one scale.
            latent = statistics[f"{module}.kv_b_proj/amax"][0]
            if (found < torch.maximum(latent, expected[module][0]) * (1 - _TOLERANCE)).any():
                yield f"{module} has scales that clip its cache"
        elif module in expected:
            # A range of zero gives no scale.
            if _differs(found * (expected[module] > 0), expected[module], tolerance):
                yield f"{module} caches up to {expected[module].tolist()}, not {found.tolist()}"
        elif ran and f"{module}.keys/amax" not in statistics:
            yield f"{module} has no range for its cache"
        elif (
            ran
            and f"{module}.k_proj.weight_scale" not in tensors
            and any(name.endswith("k_proj.weight_scale") for name in tensors)
        ):
            # It reads another layer's, which is what it was seen to attend to.
            own = torch.cat([statistics[f"{module}.{side}/amax"] for side in ("keys", "values")])
            if (found - own).abs().max() > 0.2 * own.max():
                yield f"{module} lacks the scales of the cache that it reads"


def _logits_of(listing, sequences):
    model, found = LayeredModel(listing, torch.device("cpu"), torch.float32, False), {}
    batches = batches_of(model, [{"input_ids": ids} for ids in sequences], 0)

    def keep(number, output):
        found[tuple(batches[number]["input_ids"][0].tolist())] = output.logits()

    lockstep.run(model, batches, Observer(), lambda _: None, keep)
    return [found[tuple(ids[0].tolist())] for ids in sequences]


def _check_evaluate(work, source, sequences, seen, flags):
    out, wide = work / "weights-only", work / "wide"
    quantctl("quantize", source, out, "--format=int4-32", *flags)
    request = request_of("evaluate", out, "--against", source, "--text", work / "text.jsonl")
    request = Request(**request | {"work": str(work), "on_cpu": True})
    for found, expected in zip(_logits_of(request.original, sequences), seen.logits, strict=True):
        if _differs(found, expected):
            yield "the original's logits differ"
    quantctl("dequantize", out, wide, "--dtype=f32", *flags[1:])
    theirs = plain.run(wide, sequences, watch=False).logits
    for found, expected in zip(_logits_of(request.model, sequences), theirs, strict=True):
        if _differs(found, expected):
            yield "the checkpoint's logits differ"
    report, terms = evaluate.run(request), []
    for right, found, ids in zip(seen.logits, theirs, sequences, strict=True):
        right, found = (one.flatten(0, -2).log_softmax(-1) for one in (right, found))
        each = (right.exp() * (right - found)).where(right > -torch.inf, 0).sum(-1)
        # A causal model's last prediction is of no token of the text.
        terms += each[-ids.numel() : -1 if report["predictions"] == report["tokens"] - 3 else None]
    expected = torch.stack(terms).mean().item()
    if abs(report["kl_divergence"] - expected) > 0.02 * expected + 1e-6:
        yield f"the KL divergence is {report['kl_divergence']}, and not {expected}"


def check(folder, work, server):
    """What became of the model: its `outcome`, and `why`."""
    source = save_tokenizer(shutil.copytree(folder, work / "model", copy_function=os.link))
    flags = "--for=none", "--server", server
    taken = quantctl(
        "quantize", source, work / "a", "--format=nvfp4", "--dry-run", flags[0], code=None
    )
    if taken.returncode != 0:
        return {"outcome": "not quantized", "why": taken.stderr.splitlines()[-1]}
    sequences = _write_text(work / "text.jsonl", source)
    try:
        seen, fault = plain.run(source, sequences), None
    except Exception as error:
        seen, fault = None, cause_of(error)
    path = work / "statistics.safetensors"
    request = request_of("calibrate", source, path, "--text", work / "text.jsonl")
    request |= {"work": str(work), "statistics": str(path), "on_cpu": True}
    try:
        calibrate.run(Request(**request | {"no_backward": True}))
    except InvalidArgumentError as error:
        return {"outcome": "refused" if seen else "not run on text", "why": str(error)}
    if seen is None:
        return {"outcome": "unchecked", "why": fault}

    statistics = load_file(path)
    with safe_open(path, "pt") as file:
        shared = json.loads(file.metadata()["quantd.statistics"])["shared"]
    faults = list(_check_inputs(seen, statistics, shared, request["model"]["tensors"]))
    job = "quantize", source, work / "out", "--format=nvfp4", "--statistics", path, *flags, "--json"
    cached = quantctl(*job, "--kv-cache=fp8", code=None)
    faults += _check_weights(
        seen, json.loads((cached if cached.returncode == 0 else quantctl(*job)).stdout)
    )
    # For an engine, more kinds of stack are split into experts and quantized.
    planned = quantctl(
        *job[:2], work / "b", *job[3:6], "--for=vllm", "--dry-run", "--json", code=None
    )
    if planned.returncode == 0:
        faults += _check_weights(seen, json.loads(planned.stdout))
    tolerance = ROUNDS_ITS_CACHE.get(folder.name.partition("@")[0], _TOLERANCE)
    faults += _check_caches(seen, statistics, read_model(work / "out"), tolerance)
    compared = []
    faults += gradients.faults(Request(**request), source, sequences, compared)
    if seen.logits[0] is not None:
        faults += _check_evaluate(work, source, sequences, seen, flags)
    return {
        "outcome": "differs" if faults else "calibrated",
        "why": "; ".join(list(dict.fromkeys(faults))[:4]),
        "inputs": sum(name.endswith("/tokens") for name in statistics),
        "caches": sum(name.endswith(".keys/amax") for name in statistics),
        "gradients": len(compared),
        "evaluated": seen.logits[0] is not None,
    }
