"""What is done with each model type in one loader. Each stage takes a trial for each form."""

import json

from tests.loaders.engine import Engine
from tests.loaders.keys import config_of
from tests.loaders.learn import Learner, merged
from tests.loaders.models import has_odd_sizes
from tests.loaders.trace import trace
from tests.loaders.trial import EIGHT_BITS, ENDS, FOUR_BITS, OTHER_WIDTHS, RECIPES, Case


def trace_layers(trials, _):
    """A record with no faults, which takes every hope for true."""
    rows, stored = {}, set()
    for trial in trials:
        for place in trial.places():
            found, keys = trace(trial.loader, trial.folder, trial.wrappers, **place)
            rows |= {json.dumps(row): row for row in found}
            stored |= keys
    config = config_of(trials[0].folder)
    record = {"class": config["architectures"][0]}
    if text_model := (config.get("text_config") or {}).get("model_type"):
        record["text_model"] = text_model
    loader = trials[0].loader
    if isinstance(loader, Engine) and loader.needs_names(loader.build(trials[0].folder)):
        record["needs_names"] = True
    used = {key for row in rows.values() for key in row["members"]}
    layers = [rows[text] for text in sorted(rows)]
    return record | {
        "layers": layers,
        "unused": sorted(stored - used),
        "mixes": True,
        "recipes": True,
    }


def learn_faults(trials, record):
    # What odd sizes cause holds for those alone, and is for the general rules.
    learners = [Learner(trial) for trial in trials if not has_odd_sizes(trial.folder)]
    faults = merged([fault for learner in learners for fault in learner.learn()])
    record = record | {"mixes": all(learner.mixes() for learner in learners), "faults": faults}
    return {key: value for key, value in record.items() if value}


def learn_ends(trials, record):
    """The worst that any form gives."""
    found = [Learner(trial).ends() for trial in trials if not has_odd_sizes(trial.folder)]
    worst = sorted((one for ends in found for one in ends.items()), key=lambda one: one[1])
    record = record | {"ends": dict(sorted(dict(worst).items()))}
    return {key: value for key, value in record.items() if value != {}}


def _targets_of(trial):
    more = *OTHER_WIDTHS, *ENDS, "experts compressed-tensors", "experts modelopt"
    return [*trial.targets, *RECIPES, *more]


def cases_of(trial):
    """Each case's kind, and the case."""
    for target in _targets_of(trial):
        yield "promised", Case(target)
        yield "unasked", Case(target, promised=False)
        yield "no flag", Case(target, promised=False, guarded=True)
        if trial.places(ranks=2):
            yield "two ranks", Case(target, ranks=2)
    for target in (EIGHT_BITS[0], FOUR_BITS[0], "fp8-block fp8", "nvfp4 modelopt"):
        if report := trial.run(Case(target)).report:
            yield "skipping", trial.skipping_some(Case(target), report)
            if target == FOUR_BITS[0]:
                yield "mixed", trial.mixing(Case(target), Case(EIGHT_BITS[0]), report)
    yield "restored", Case(EIGHT_BITS[0], restored=True)


def _rows(trials, cases):
    """A row for each case: what quantctl said, and what the loader did."""
    rows = []
    for trial in trials:
        for kind, case in cases(trial):
            outcome = trial.run(case)
            row = {"model": trial.folder.name, "kind": kind, "target": case.target}
            row |= {"effect": outcome.effect, "evidence": outcome.evidence}
            if report := outcome.report:
                row["verdict"] = report["loaders"][trial.loader.name]["verdict"]
                row["size"] = report["output_bytes"] / report["input_bytes"]
            rows.append(row)
    return rows


def check_verdicts(trials, _):
    return _rows(trials, cases_of)


def check_integers(trials, _):
    """The part of `check_verdicts` that has integers of other than four bits."""

    def cases(trial):
        for target in (*OTHER_WIDTHS, *ENDS):
            yield "unasked", Case(target, promised=False)

    return _rows(trials, cases)


def check_defaults(trials, _):
    """The part of `check_verdicts` in which quantctl gets no --for."""

    def cases(trial):
        for target in _targets_of(trial):
            yield "no flag", Case(target, promised=False, guarded=True)

    return _rows(trials, cases)
