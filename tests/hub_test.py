"""Hugging Face ids through the real `hf` command, and the output's model card."""

import json
import os
import sys

import pytest
from huggingface_hub import ModelCard
from safetensors.torch import save_file

from tests.support.hub import ID, Hub
from tests.support.models import read_files, read_model, weight, write_model
from tests.support.programs import quantctl

COPIES = ["pytorch_model.bin", "consolidated.safetensors", "original/consolidated.00.pth"]
COPIES += ["optimizer.pt", "global_step9/states.pt"]
NEEDED = ["LICENSE", "2_Dense/pytorch_model.bin", "tokenizer.model", "model_parts/head.pt"]
CARD = '---\nlicense: other\nlanguage: ["no"]\ntags:\n- chat\nbase_model: older/one\n---\n# Ours\n'


@pytest.fixture
def hub(tmp_path):
    revisions = {
        name: write_model(tmp_path / name, {"a.weight": weight(rows, 64)})
        for name, rows in (("main", 64), ("v1", 32))
    }
    for name in [*COPIES, *NEEDED]:
        (tmp_path / "main" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "main" / name).write_text(name)
    (tmp_path / "main/README.md").write_bytes(CARD.replace("\n", "\r\n").encode("utf-8-sig"))
    with Hub(tmp_path / "home", revisions) as running:
        yield running


def quantize(hub, folder, *flags, code=0, source=ID, **settings):
    environment = hub.settings | {"PATH": os.path.dirname(sys.executable)} | settings
    job = "quantize", source, "out", "--format=mxfp8", "--json"
    return quantctl(*job, *flags, code=code, cwd=folder, env=environment)


def test_all_but_second_copies_is_fetched_and_the_card_names_its_source(hub, tmp_path):
    report = json.loads(quantize(hub, tmp_path).stdout)
    assert report["source"] == {"id": ID, "commit": hub.commits["main"]}
    assert not hub.fetched.keys() & set(COPIES)
    assert set(NEEDED) < read_files(tmp_path / "out").keys()
    card = ModelCard.load(tmp_path / "out/README.md")
    assert card.data.to_dict() == {
        "license": "other",
        "language": ["no"],
        "tags": ["chat", "quantd", "compressed-tensors", "mxfp8"],
        "base_model": ID,
        "base_model_relation": "quantized",
    }
    assert all(part in card.text for part in (hub.commits["main"], "--format mxfp8", "# Ours"))


@pytest.mark.parametrize("alone", [False, True])
def test_weights_with_a_second_copys_name_are_fetched(tmp_path, alone):
    source = write_model(tmp_path / "main", {"right.weight": weight(64, 64)})
    (source / "model.safetensors").rename(source / "consolidated.safetensors")
    if not alone:
        save_file({"wrong.weight": weight(64, 64)}, source / "model.safetensors")
        (source / "config.json").write_text('{"transformers_weights": "consolidated.safetensors"}')
    with Hub(tmp_path / "home", {"main": source}) as hub:
        quantize(hub, tmp_path)
    assert set(read_model(tmp_path / "out")) == {"right.weight", "right.weight_scale"}


def test_a_revision_is_resolved(hub, tmp_path):
    errors = quantize(hub, tmp_path, "--revision=v2", code=2).stderr
    assert "revision v2" in errors and "offline" not in errors
    report = json.loads(quantize(hub, tmp_path, "--revision=v1").stdout)
    assert report["source"]["commit"] == hub.commits["v1"]
    assert read_model(tmp_path / "out")["a.weight"].shape == (32, 64)
    assert ModelCard.load(tmp_path / "out/README.md").data.base_model == ID


def test_a_dry_run_reads_only_headers_and_plans_the_same(hub, tmp_path):
    planned = json.loads(quantize(hub, tmp_path, "--dry-run").stdout)
    length = int.from_bytes((tmp_path / "main/model.safetensors").read_bytes()[:8], "little")
    assert length < hub.fetched["model.safetensors"] <= length + 32
    small = {None, "config.json", "README.md", "model_parts/head.pt"}
    assert set(hub.fetched) == {"model.safetensors", *small}
    assert not (tmp_path / "home").exists()
    done = json.loads(quantize(hub, tmp_path).stdout)
    assert all(
        planned[key] == done[key] for key in ("source", "output_bytes", "copied", "left_out")
    )
    offline = quantize(hub, tmp_path, "--dry-run", HF_HUB_OFFLINE="1")
    assert json.loads(offline.stdout)["source"] == done["source"]


@pytest.mark.parametrize("flags", [[], ["--dry-run"]])
def test_a_repository_that_is_gated_or_missing_is_the_users_to_mend(hub, tmp_path, flags):
    assert "no such model" in quantize(hub, tmp_path, *flags, source="some/other", code=2).stderr
    hub.token = "hf_right"
    assert "hf auth login" in quantize(hub, tmp_path, *flags, code=2, HF_TOKEN="hf_wrong").stderr
    (tmp_path / "home").mkdir(exist_ok=True)
    (tmp_path / "home/token").write_text("hf_right\n")
    quantize(hub, tmp_path, *flags)


def test_a_hub_that_is_out_of_reach_is_worth_a_retry(hub, tmp_path):
    for flags in ([], ["--dry-run"]):
        assert ID in quantize(hub, tmp_path, *flags, code=1, HF_HUB_OFFLINE="1").stderr


def test_nothing_is_fetched_for_a_job_that_will_be_refused(hub, tmp_path):
    (tmp_path / "hf").write_text("#!/bin/sh\necho huggingface_hub version: 0.36.0\n")
    (tmp_path / "hf").chmod(0o755)
    assert "0.36.0, which is too old" in quantize(hub, tmp_path, code=2, PATH=tmp_path).stderr
    write_model(tmp_path / "out", {"a.weight": weight(4, 4)})
    assert "out exists" in quantize(hub, tmp_path, code=2).stderr and not hub.fetched
