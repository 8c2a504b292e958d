"""Verdicts against the real loaders, for a sample. `run` beside this file does them all."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.loaders.results import is_untrue
from tests.loaders.sample import SAMPLE


def sweep(work, stage, models, *flags, packages=""):
    types = {model.partition("+")[0] for model in models}
    command = [sys.executable, "-m", "tests.loaders.sweep", work, stage, *flags, "--types", *types]
    path = os.pathsep.join(filter(None, [os.environ["PYTHONPATH"], packages]))
    subprocess.run(
        command,
        env=os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1", "TQDM_DISABLE": "1"},
        check=True,
    )


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    work = tmp_path_factory.mktemp("loaders")
    sweep(work, "models", [case[0] for cases in SAMPLE.values() for case in cases])

    @functools.cache
    def of(loader):
        packages = "" if loader == "transformers" else Path("../engines/path").read_text()
        models = [case[0] for case in SAMPLE[loader]]
        sweep(work, "sample", models, "--loader", loader, packages=packages)
        by_type = json.loads((work / f"{loader}-sample.json").read_text())
        return {int(index): row for rows in by_type.values() for index, row in rows.items()}

    return of


@pytest.mark.parametrize(
    ("loader", "index"),
    [(loader, index) for loader, cases in SAMPLE.items() for index in range(len(cases))],
)
def test_the_loader_does_as_foretold_and_a_promise_holds(results, loader, index):
    row, why = results(loader)[index], SAMPLE[loader][index][2]
    assert row["no flag"] != "wrong", row
    if why:
        assert row["verdict"] == "fails" and why in row["why"], row
        assert row["unasked"] in ("raises", "wrong") and row["promised"] in ("loads", "declined")
    else:
        assert row["verdict"] == row["unasked"] == row["promised"] == "loads", row


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    work = tmp_path_factory.mktemp("shapes")
    sweep(work, "models", ["llama", "qwen3_moe"])
    return work


@pytest.mark.parametrize("generation", ["Ampere", "Hopper", "Blackwell"])
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_the_kernels_take_what_is_foretold_with_those_activations(shapes, engine, generation):
    flags = "--loader", engine, "--gpu", generation, "--forms", r"llama\+(320x576|f16)|320x192"
    packages = Path("../engines/path").read_text()
    sweep(shapes, "shapes", ["llama", "qwen3_moe"], *flags, packages=packages)
    by_type = json.loads((shapes / f"{engine}-{generation}-shapes.json").read_text())
    rows = [row for rows in by_type.values() for row in rows]
    assert [row for row in rows if is_untrue(row)] == []
    assert sum(row["effect"] == "loads" for row in rows) > 50
    assert any(row["effect"] == "raises" and row["verdict"] == "fails" for row in rows)
