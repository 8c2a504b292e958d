"""Quantizes one tiny model, has one loader take the result, and compares what it then holds."""

import contextlib
import dataclasses
import hashlib
import json
import re
import subprocess
import tempfile
import traceback
from pathlib import Path

import torch

from tests.loaders import models
from tests.loaders.engine import NOT_FINITE, UNFILLED
from tests.loaders.keys import holder_of, wrappers_of
from tests.support.programs import QUANTCTL
from tools.architectures.names import key_of, pattern_of

_USUAL = "compressed-tensors"
EIGHT_BITS = [f"{one} {_USUAL}" for one in ("fp8-row", "fp8-tensor", "fp8-block", "mxfp8")]
FOUR_BITS = [f"{one} {_USUAL}" for one in ("nvfp4", "mxfp4")]
# Each is "SCHEME DIALECT", or "FEATURE DIALECT".
TARGETS = [*EIGHT_BITS, *FOUR_BITS, "fp8-block fp8", "nvfp4 modelopt"]
GPT_OSS = "mxfp4 mxfp4"
_BOTH = (_USUAL, "modelopt")
W4A4 = [f"nvfp4-w4a4 {dialect}" for dialect in _BOTH]
INT4 = [f"{one} {_USUAL}" for one in ("int4-32", "int4")]
OTHER_WIDTHS = [f"{one} {_USUAL}" for one in ("int8-64", "int5-32", "widths")]
ENDS = [f"{role} {_USUAL}" for role in ("embedding", "head")]
MIXED, KV_CACHE = ([f"{one} {dialect}" for dialect in _BOTH] for one in ("mixed", "kv-cache"))
BESIDE_W4A4 = ["fp8-row modelopt", "fp8-block modelopt"]
# What a record's "recipes" stands for.
RECIPES = [*W4A4, *INT4, *MIXED, *KV_CACHE, *BESIDE_W4A4]


def _flags_of(target):
    """A rule changes no name or shape, and `amax` is the quickest."""
    name, dialect = target.split()
    if target in BESIDE_W4A4:
        flags = f"--format nvfp4-w4a4:amax --set attention={name}"
    else:
        flags = {
            "mixed": "--recipe nvfp4-mixed",
            "experts": "--recipe nvfp4-experts",
            "widths": "--format int6-32:amax --set attention=int5-32:amax",
            "embedding": "--format int4-32:amax --set embedding=int8-32:amax",
            "head": "--format int4-32:amax --set head=int8-32:amax",
            "kv-cache": "--kv-cache fp8 --format " + ("fp8-row" if dialect == _USUAL else "nvfp4"),
        }.get(name, f"--format {name}" + ":amax" * name.startswith(("nvfp4", "int")))
    return [*flags.split(), "--dialect", dialect]


@dataclasses.dataclass(frozen=True)
class Case:
    target: str
    skip: tuple[str, ...] = ()
    ranks: int = 1
    # Whether quantctl is given --for, with the loader's name.
    promised: bool = True
    # If not, whether it is given no flag at all, or --for none.
    guarded: bool = False
    # A case whose output this one takes for its source.
    after: "Case | None" = None
    # Whether the output is dequantized again before it is loaded.
    restored: bool = False

    def but(self, **changes):
        return dataclasses.replace(self, **changes)


@dataclasses.dataclass
class Outcome:
    # "loads", "raises" or "wrong"; or "declined" if quantctl wrote nothing.
    effect: str
    evidence: str = ""
    report: dict | None = None

    @property
    def fails(self):
        return self.effect in ("raises", "wrong")


def where(error, package):
    frames = traceback.extract_tb(error.__traceback__)
    frame = ([one for one in frames if f"/{package}/" in one.filename] or frames)[-1]
    return f"{type(error).__name__} in {frame.name} of {Path(frame.filename).name}"


def _first_difference(reference, held, least_db):
    for name, right in reference.items():
        if name not in held:
            if right.dim() > 1:
                return name
            continue
        # Engines pad some parameters, and more so for some kernels.
        ours = held[name][tuple(slice(size) for size in right.shape)]
        if ours.shape != right.shape:
            return name
        if right.dtype == ours.dtype and torch.equal(right, ours):
            continue
        right = right.float()
        noise = (ours - right).masked_fill_(right.isnan(), 0).norm()
        if not noise <= right.nan_to_num().norm() * 10 ** (-least_db / 20):
            return name
    return None


class Trial:
    """`memo` holds outcomes by what was loaded, so that no checkpoint is loaded twice."""

    more_flags = ()

    def __init__(self, loader, folder, server, memo):
        self.loader, self.folder, self.server, self.memo = loader, folder, server, memo
        self.model_type, self.wrappers = models.type_of(folder), wrappers_of(folder)
        self.targets = TARGETS + [GPT_OSS] * (self.model_type == "gpt_oss")
        self._references = {}

    def reference(self, **place):
        """What the loader holds of the unquantized model. It raises unless that is all of it."""
        key = repr(place)
        if key not in self._references:
            held = self.loader.weights(self.folder, **place)
            if NOT_FINITE in held:
                raise ValueError("the unquantized model's outputs are not finite")
            for name, one in held.items():
                in_layer = re.search(r"\.\d+\.", name) and not re.search("vis|audio", name)
                if in_layer and one.dim() > 1 and one.numel() and one.isnan().all():
                    raise ValueError(f"it does not fill {name} from the unquantized model")
            self._references[key] = held
        return self._references[key]

    def takes(self, **place):
        """Whether the loader takes the unquantized model there."""
        key = f"{self.folder.name} {place}"
        if key not in self.memo:
            try:
                self.reference(**place)
                self.memo[key] = ["loads", ""]
            except Exception as error:
                self.memo[key] = ["raises", f"{where(error, self.loader.name)}: {error}"[:200]]
        return self.memo[key][0] == "loads"

    def places(self, ranks=1):
        """The ranks and draft models that a checkpoint is loaded as."""
        if self.loader.name == "transformers":
            return [{}] if ranks == 1 else []
        # The last rank is the one whose share starts farthest in.
        places = [{"rank": ranks - 1, "ranks": ranks}] if ranks > 1 else [{}]
        places += [{"draft": True}] * (ranks == 1 and self.model_type in models.DRAFTS)
        return [place for place in places if self.takes(**place)]

    def _quantctl(self, *arguments):
        command = [QUANTCTL, *map(str, arguments), "--server", self.server, "--json"]
        result = subprocess.run(command, capture_output=True, text=True, timeout=600)
        assert result.returncode in (0, 2), result.stderr
        return json.loads(result.stdout) if result.returncode == 0 else result.stderr

    @contextlib.contextmanager
    def written(self, case):
        """The output's folder, and quantctl's report or the text of its refusal."""
        with contextlib.ExitStack() as stack:
            source, folder = self.folder, Path(stack.enter_context(tempfile.TemporaryDirectory()))
            if case.after:
                source, _ = stack.enter_context(self.written(case.after))
            flags = [*_flags_of(case.target), "--tp", case.ranks, *self.more_flags]
            flags += [f"--skip={module}" for module in case.skip]
            if case.promised or not case.guarded:
                flags += ["--for", self.loader.name if case.promised else "none"]
            report = self._quantctl("quantize", source, folder / "out", *flags)
            if case.restored and isinstance(report, dict):
                yield folder / "wide", self._quantctl("dequantize", folder / "out", folder / "wide")
            else:
                yield folder / "out", report

    def _load(self, folder, least_db, places):
        for place in places:
            try:
                held = self.loader.weights(folder, **place)
            except Exception as error:
                return "raises", where(error, self.loader.name)
            if NOT_FINITE in held:
                return "wrong", "its outputs are not finite"
            unfilled = next((name for name in held if name.endswith(UNFILLED)), None)
            if name := unfilled or _first_difference(self.reference(**place), held, least_db):
                return "wrong", f"seen in {pattern_of(name)}"
        return "loads", ""

    def run(self, case):
        with self.written(case) as (folder, report):
            if isinstance(report, str):
                return Outcome("declined", report)
            rows = [(row["name"], row.get("format")) for row in report["tensors"]]
            described = (self.folder.name, case.ranks, (folder / "config.json").read_text(), rows)
            key = hashlib.sha256(repr((described, case.restored and case.target)).encode())
            if key.hexdigest() not in self.memo:
                four_bits = case.target not in [*EIGHT_BITS, "fp8-block fp8"] or case.after
                places = self.places(case.ranks)
                if case.target in ENDS:
                    places = [one | {"ends": True} for one in places if "draft" not in one]
                self.memo[key.hexdigest()] = self._load(folder, 15 if four_bits else 25, places)
            return Outcome(*self.memo[key.hexdigest()], report)

    def groups(self, report):
        """The quantized layers that are kept or not together: their modules, by their keys."""
        sets = {}
        for row in report["tensors"]:
            if row["action"] == "quantize":
                module = row["name"].removesuffix(".weight")
                routed = ".experts." in module
                layer = holder_of(module) if routed else module
                sets.setdefault(layer if routed else row.get("fused_set", layer), set()).add(layer)
        groups = {}
        for modules in sets.values():
            keys = tuple(sorted({key_of(module, self.wrappers) for module in modules}))
            groups.setdefault(keys, []).append(tuple(sorted(modules)))
        # Experts come first, as the likeliest cause of a fault.
        return dict(sorted(groups.items(), key=lambda one: not one[0][0].endswith(".experts")))

    def skipping_some(self, case, report):
        """One layer of each kind is kept, as long as some layer is left."""
        firsts = [sets[0] for sets in self.groups(report).values()]
        if all(len(sets) == 1 for sets in self.groups(report).values()):
            firsts.pop()
        return case.but(skip=case.skip + sum(firsts, ()))

    def mixing(self, four, eight, report):
        """The first group is in the format of `four`, and the rest in that of `eight`."""
        first = next(iter(self.groups(report).values()))
        return eight.but(after=four, skip=eight.skip + sum(first, ()))
