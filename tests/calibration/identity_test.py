"""Statistics belong to one model."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from tests.calibration import sweep
from tests.support.models import read_files, read_model
from tests.support.programs import quantctl, quantctl_json, refusal
from tests.support.tiny import save_model

pytestmark = pytest.mark.usefixtures("installed")
FLAGS = "--format=nvfp4", "--for=vllm", "--devices=cpu"


@pytest.fixture(scope="module")
def calibrated(tmp_path_factory):
    """A model whose config is spelled as an older transformers did, and its statistics."""
    folder = tmp_path_factory.mktemp("identity")
    model = save_model(folder / "model", "qwen3_moe", mlp_only_layers=[0])
    edit_config(model, rope_parameters=None, rope_theta=5e4, transformers_version="4.50.0")
    quantctl("calibrate", model, folder / "s.safetensors", "--tokens=256", "--devices=cpu")
    return model, folder / "s.safetensors"


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    kept = {key: value for key, value in config.items() if changes.get(key, 0) is not None}
    (folder / "config.json").write_text(json.dumps(kept))


def edited(model, copy, edit):
    shutil.copytree(model, copy)
    for path in copy.glob("*.safetensors"):
        tensors = {name: one.clone() for name, one in load_file(path).items()}
        edit(tensors)
        save_file(tensors, path, {"format": "pt"})
    return copy


def last_bit_of(name):
    def edit(tensors):
        tensors[name].view(torch.uint8).view(-1)[-2] ^= 1

    return edit


@pytest.mark.parametrize(
    "name",
    [
        "model.embed_tokens.weight",
        "model.layers.0.input_layernorm.weight",
        "model.layers.0.mlp.up_proj.weight",
        "model.layers.1.mlp.experts.3.down_proj.weight",
        "model.layers.1.mlp.gate.weight",
    ],
)
def test_one_bit_of_any_tensor_is_refused_by_name(calibrated, tmp_path, name):
    other = edited(calibrated[0], tmp_path / "other", last_bit_of(name))
    job = "quantize", other, tmp_path / "out", *FLAGS, "--statistics", calibrated[1]
    for flags in ([], ["--min-sqnr=1"], ["--shard=0/1"], ["--overwrite"]):
        assert f"of another model, model: its {name} differs" in refusal(*job, *flags)
    assert list(tmp_path.iterdir()) == [other]


def test_a_job_in_parts_cannot_be_finished(calibrated, tmp_path):
    other = edited(calibrated[0], tmp_path / "other", last_bit_of("model.embed_tokens.weight"))
    job = "quantize", other, tmp_path / "out", *FLAGS, "--statistics", calibrated[1]
    parts = [quantctl(*job, "--max-file-bytes=50KB", f"--shard={i}/3", code=None) for i in range(3)]
    assert sorted(part.returncode for part in parts) == [0, 0, 2]
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"rope_theta": 1e6}, "rope_theta"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 2}}, "rope_scaling"),
        ({"norm_topk_prob": None}, "norm_topk_prob"),
    ],
)
def test_a_config_that_computes_otherwise_is_refused(calibrated, tmp_path, changes, words):
    edit_config(shutil.copytree(calibrated[0], tmp_path / "other"), **changes)
    job = "quantize", tmp_path / "other", tmp_path / "out", *FLAGS, "--statistics", calibrated[1]
    assert refusal(*job).endswith(f"its config differs in {words}")


@pytest.mark.parametrize(
    ("name", "key", "before", "after"),
    [("gemma2", "attn_logit_softcapping", None, None), ("roberta", "pad_token_id", 1, 0)],
)
def test_a_null_and_a_padding_token_can_matter(tmp_path, name, key, before, after):
    (model,) = sweep.save(tmp_path, name)
    edit_config(model, **{key: before})
    quantctl("calibrate", model, tmp_path / "s.safetensors", "--tokens=32", "--devices=cpu")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {key: after}))
    job = "quantize", model, tmp_path / "out", "--format=nvfp4", "--statistics"
    assert refusal(*job, tmp_path / "s.safetensors").endswith(f"differs in {key}")


def test_a_tensor_more_or_less_is_refused(calibrated, tmp_path):
    name, flags = "model.layers.0.self_attn.q_proj.bias", [*FLAGS, "--statistics", calibrated[1]]
    more = edited(calibrated[0], tmp_path / "more", lambda t: t.update({name: torch.ones(128)}))
    assert f"it has no {name}" in refusal("quantize", more, tmp_path / "out", *flags)
    less = edited(calibrated[0], tmp_path / "less", lambda t: t.pop("model.norm.weight"))
    assert "it has model.norm.weight" in refusal("quantize", less, tmp_path / "out", *flags)


def test_the_same_model_saved_again_in_other_files_is_taken(calibrated, tmp_path):
    model, flags = calibrated[0], [*FLAGS, "--statistics", calibrated[1]]
    whole = transformers.AutoModelForCausalLM.from_pretrained(model)
    whole.save_pretrained(tmp_path / "again", max_shard_size="100KB")
    assert "rope_parameters" in (tmp_path / "again/config.json").read_text()
    edit_config(tmp_path / "again", use_cache=False, eos_token_id=7)
    report = quantctl_json("quantize", tmp_path / "again", tmp_path / "a", *flags)
    assert report["calibration"]["tokens"] == 256
    quantctl("quantize", model, tmp_path / "b", *flags)
    torch.testing.assert_close(*(read_model(tmp_path / one) for one in "ab"), rtol=0, atol=0)


def test_a_quantized_copy_takes_only_its_own(calibrated, tmp_path):
    copy, own = tmp_path / "fp8", tmp_path / "own.safetensors"
    quantctl("quantize", calibrated[0], copy, "--format=fp8-row", "--for=vllm")
    job = "quantize", copy, tmp_path / "out", *FLAGS, "--statistics"
    assert "nothing shows that this quantized model is a copy" in refusal(*job, calibrated[1])
    quantctl("calibrate", copy, own, "--tokens=64", "--devices=cpu")
    quantctl(*job, own)
    name = "model.layers.0.mlp.up_proj.weight"
    other = edited(copy, tmp_path / "other", last_bit_of(name))
    assert f"its {name} differs" in refusal("quantize", other, tmp_path / "b", *job[3:], own)


@pytest.mark.parametrize("key", ["self_attn.keys", "mlp.down_proj"])
def test_a_range_that_no_scale_can_hold_is_refused(calibrated, tmp_path, key):
    name, spoilt = f"model.layers.0.{key}/amax", tmp_path / "s.safetensors"
    job = "quantize", calibrated[0], tmp_path / "out", "--format=nvfp4-w4a4", "--kv-cache=fp8"
    job += "--for=vllm", "--statistics", spoilt

    def spoil(amax):
        with safe_open(calibrated[1], "pt") as file:
            tensors = load_file(calibrated[1]) | {name: torch.tensor([amax])}
            save_file(tensors, spoilt, file.metadata())

    spoil(3e38)
    assert f"{name} is 3e+38" in refusal(*job) and read_files(tmp_path).keys() == {spoilt.name}
    for amax in (0.0, 1e-44, 2e-38, 1e18):
        spoil(amax)
        quantctl(*job, "--overwrite")
        quantctl("verify", tmp_path / "out")
