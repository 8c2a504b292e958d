"""Checkpoints of integers, and of a quantized embedding or head."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.models import integers_in, read_model, same_bytes, sqnr
from tests.support.programs import quantctl, quantctl_json, refusal
from tests.support.tiny import save_model

EMBEDDING = "model.embed_tokens"


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("dense"))


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("tied"), tie_word_embeddings=True)


def restored(folder):
    quantctl("dequantize", folder, f"{folder}-wide", "--dtype=f32")
    return read_model(folder.with_name(f"{folder.name}-wide"))


def decoded(tensors, module, bits, group):
    packed = tensors[f"{module}.weight_packed"]
    assert packed.dtype == torch.int32
    scales = tensors[f"{module}.weight_scale"].float().repeat_interleave(group, 1)
    assert tensors[f"{module}.weight_shape"].tolist() == list(scales.shape)
    return integers_in(packed, bits) * scales


@pytest.mark.parametrize("group", [128, 64, 32])
@pytest.mark.parametrize("bits", [3, 4, 5, 6, 8])
def test_codes_fill_words_from_the_low_bit_with_no_gaps(dense, tmp_path, bits, group):
    name = f"int{bits}" + f"-{group}" * (group != 128)
    module, errors = "model.layers.0.mlp.down_proj", []
    original = load_file(dense / "model.safetensors")[f"{module}.weight"]
    for out in (tmp_path / name, tmp_path / f"{name}:amax"):
        quantctl("quantize", dense, out, "--format", out.name)
        values = decoded(read_model(out), module, bits, group)
        assert torch.equal(values, restored(out)[f"{module}.weight"])
        errors.append(sqnr(original, values))
    assert errors[0] > errors[1] + 0.3 > 6 * bits - 6
    rows = quantctl_json("verify", out, "--against", dense)["tensors"]
    (row,) = [row for row in rows if row["name"].startswith(module)]
    assert row["sqnr_db"] == pytest.approx(errors[1], abs=0.02)


@pytest.mark.parametrize(
    ("embedding", "head"), [("int8-64", "int6-32"), ("int4-32", "keep"), ("keep", "int5-32")]
)
def test_a_tied_pair_is_stored_apart(tied, tmp_path, embedding, head):
    out, flags = tmp_path / "out", (f"--set=embedding={embedding}", f"--set=head={head}")
    report = quantctl_json("quantize", tied, out, "--format=int4-32", *flags, "--for=vllm")
    assert json.loads((out / "config.json").read_text())["tie_word_embeddings"] is False
    assert report["input_bytes"] == sum(
        one.nbytes for one in load_file(tied / "model.safetensors").values()
    )
    original, wide = load_file(tied / "model.safetensors")[f"{EMBEDDING}.weight"], restored(out)
    for module, name in ((EMBEDDING, embedding), ("lm_head", head)):
        if name == "keep":
            assert same_bytes(read_model(out)[f"{module}.weight"], original)
            continue
        values = decoded(read_model(out), module, int(name[3]), int(name[5:]))
        assert torch.equal(values, wide[f"{module}.weight"])
        assert sqnr(original, values) > 6 * int(name[3]) - 5
    quantctl("verify", out, "--against", tied)


def test_a_pair_that_is_stored_under_the_heads_name_stays_tied(tied, tmp_path):
    source, tensors = (
        shutil.copytree(tied, tmp_path / "source"),
        load_file(tied / "model.safetensors"),
    )
    tensors["lm_head.weight"] = tensors.pop(f"{EMBEDDING}.weight")
    save_file(tensors, source / "model.safetensors")
    job = "quantize", source, tmp_path / "out", "--for=transformers"
    assert "tied to another layer" in refusal(*job, "--format=int8", "--set=head=int8")
    report = quantctl_json(*job, "--size=7bits", "--dry-run")
    assert [row["action"] for row in report["tensors"] if "lm_head" in row["name"]] == ["keep"]


def test_a_pattern_never_reaches_the_ends(dense, tmp_path):
    quantctl("quantize", dense, tmp_path / "out", "--format=nvfp4", "--set=re:.*=int8")
    assert {f"{EMBEDDING}.weight", "lm_head.weight"} <= read_model(tmp_path / "out").keys()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--set=embedding=int5-32 --for=vllm", "only in 4 or 8 bits"),
        ("--set=head=nvfp4 --for=vllm", "only the integer schemes"),
        ("--set=embedding=int8 --for=transformers", "embedding is quantized"),
        ("--set=embedding=int8", "WRONG"),
        ("--set=lm_head=int8", "by its role, which is head"),
        ("--set=mlp=int5 --for=sglang", "4 or 8 bits"),
    ],
)
def test_what_a_loader_would_mistake_is_refused(dense, tmp_path, flags, words):
    job = "quantize", dense, tmp_path / "out", "--format=int4-32", *flags.split()
    assert words in quantctl(*job, code=2).stderr and not list(tmp_path.iterdir())


def test_a_width_that_there_is_not_is_refused_with_those_that_there_are():
    assert "int3, int4, int5, int6 and int8" in refusal("quantize", "in", "out", "--format=int7")
