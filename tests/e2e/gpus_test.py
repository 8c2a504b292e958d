"""Verdicts for each generation of GPU. tests/loaders shows that the engines' kernels agree."""

import json
import shlex

import pytest
import torch

from tests.support.layers import LAYER, llama, moe
from tests.support.models import weight, write_model
from tests.support.programs import quantctl, quantctl_json, refusal
from tests.support.tiny import save_model, save_tokenizer

GENERATIONS = ["Ampere", "Ada", "Hopper", "Blackwell", "RTX Blackwell"]


def loads_on(report, engine):
    gpus = report["loaders"][engine]["gpus"]
    return [name for name, there in gpus.items() if there["verdict"] == "loads"]


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("flag", "layers", "activations"),
    [
        ("--format=mxfp4", "mxfp4 layers", "unquantized unquantized fp8-row mxfp4 mxfp4"),
        ("--recipe=nvfp4-mixed", "nvfp4-w4a4 layers", "unquantized " * 3 + "nvfp4 nvfp4"),
        ("--format=fp8-block", "fp8-block layers", "unquantized " * 2 + "fp8-group " * 3),
    ],
)
def test_a_verdict_has_the_activations_of_each_generation(tmp_path, flag, layers, activations):
    gpus = quantctl_json("quantize", llama(tmp_path), tmp_path / "out", flag)["loaders"]["vllm"][
        "gpus"
    ]
    assert list(gpus) == GENERATIONS
    assert [there["activations"][layers] for there in gpus.values()] == activations.split()
    assert "on Ampere" in quantctl("verify", tmp_path / "out").stdout


@pytest.mark.parametrize(
    ("names", "generations"),
    [
        (["H200"], ["Hopper"]),
        (["b200,NVIDIA H100 80GB HBM3", "A100"], ["Ampere", "Hopper", "Blackwell"]),
        (["RTX 5090, ada"], ["Ada", "RTX Blackwell"]),
    ],
)
def test_gpus_are_named_as_people_name_them(tmp_path, names, generations):
    job = "quantize", llama(tmp_path), tmp_path / "out", "--format=nvfp4", "--dry-run"
    assert loads_on(quantctl_json(*job, *(f"--gpu={one}" for one in names)), "vllm") == generations
    assert 'unknown GPU "H10"' in refusal(*job, "--gpu=H10")
    assert "untested: on AMD" in quantctl(*job, "--gpu=MI300X", "--for=vllm", code=2).stderr


def test_a_promise_holds_on_hopper_and_on_the_gpus_that_are_named(tmp_path):
    job = "quantize", moe(tmp_path, inner=704), tmp_path / "out", "--format=mxfp4", "--for=vllm"
    assert "multiples of 128" in quantctl(*job, "--gpu=H100,B200", code=2).stderr
    assert loads_on(quantctl_json(*job), "vllm") == GENERATIONS[:3]
    quantctl("verify", tmp_path / "out", "--for=vllm")
    assert (
        "on Blackwell it raises"
        in quantctl("verify", job[2], "--for=vllm", "--gpu=B200", code=2).stdout
    )


def test_llama_4_is_refused_for_hopper_with_the_ways_out(tmp_path):
    experts = f"{LAYER}.feed_forward.experts"
    tensors = {f"{experts}.gate_up_proj": weight(512, 256).view(2, 256, 256)}
    tensors[f"{experts}.down_proj"] = weight(256, 256).view(2, 128, 256)
    source = write_model(tmp_path / "in", tensors, config={"model_type": "llama4_text"})
    job = "quantize", source, tmp_path / "out", "--format=nvfp4", "--for=vllm"
    errors = quantctl(*job, code=2).stderr
    assert "on Hopper it raises" in errors and "--moe-backend marlin" in errors
    command = errors.partition("on Blackwell, this works: quantctl ")[2].splitlines()[0]
    assert loads_on(quantctl_json(*shlex.split(command)), "vllm") == ["Blackwell"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--format=nvfp4 --for=sglang --tp=8", "is 96 by 128"),
        ("--format=fp8-row --for=vllm --tp=4", "4 ranks cannot share 2 experts"),
        ("--format=fp8-row --for=sglang --gpu=A100", "no kernel for FP8 experts"),
    ],
)
def test_experts_must_fit_the_kernels(tmp_path, flags, cause):
    source = moe(tmp_path, inner=768, num_experts=2 if "ranks" in cause else 8)
    assert cause in quantctl("quantize", source, tmp_path / "out", *flags.split(), code=2).stderr


def test_inputs_that_are_no_whole_blocks_get_row_scales(tmp_path):
    job = "quantize", llama(tmp_path, 576, 192), tmp_path / "out"
    report = quantctl_json(*job, "--format=fp8-block", "--for=vllm,sglang,transformers")
    formats = {row["name"].split(".")[-2]: row["format"] for row in report["tensors"]}
    assert formats.pop("down_proj") == "fp8-block" and set(formats.values()) == {"fp8-row"}
    report = quantctl_json(*job, "--format=int4-32", "--for=sglang", "--overwrite")
    assert "Marlin needs" in report["adaptations"][0]


def test_outputs_that_are_no_whole_blocks_get_row_scales_for_ampere(tmp_path):
    job = "quantize", llama(tmp_path, 576, 192), tmp_path / "out", "--format=fp8-block"
    assert loads_on(quantctl_json(*job, "--for=vllm"), "vllm") == GENERATIONS[1:]
    report = quantctl_json(*job, "--for=vllm", "--gpu=A100", "--overwrite")
    assert loads_on(report, "vllm") == ["Ampere"]
    assert {row["format"] for row in report["tensors"]} == {"fp8-row"}


@pytest.mark.parametrize(
    ("inner", "ranks", "kind", "activations"),
    [
        (96, 1, "layers", ["mxfp8", "mxfp8"]),
        (96, 2, "narrow layers", ["unquantized", "unquantized"]),
        (520, 1, "uneven layers", ["mxfp8", "unquantized"]),
    ],
)
def test_activations_follow_a_rank_s_share_of_a_fused_set(
    tmp_path, inner, ranks, kind, activations
):
    tensors = {f"{LAYER}.mlp.{one}_proj.weight": weight(inner, 256) for one in ("gate", "up")}
    source = write_model(tmp_path / "in", tensors, config={"model_type": "llama"})
    flags = "--format=mxfp8", "--for=vllm", "--gpu=B200,RTX 5090", f"--tp={ranks}"
    gpus = quantctl_json("quantize", source, tmp_path / "out", *flags)["loaders"]["vllm"]["gpus"]
    assert [there["activations"] for there in gpus.values()] == [
        {f"mxfp8 {kind}": one} for one in activations
    ]


def test_what_an_earlier_release_promised_is_found_to_fail(tmp_path):
    def leave_activations(config):
        config["quantization_config"]["config_groups"]["group_0"]["input_activations"] = None

    source, out = llama(tmp_path, dtype=torch.float16), tmp_path / "out"
    quantctl("quantize", source, out, "--format=fp8-block")
    edit_config(out, leave_activations)
    assert loads_on(quantctl_json("verify", out), "vllm") == []
    for name, engine, good in (("mxfp4", "sglang", 0), ("nvfp4", "vllm", 4)):
        quantctl("quantize", source, out, "--format", name, "--overwrite")
        edit_config(out, lambda config: config.update(dtype="float16"))
        assert len(loads_on(quantctl_json("verify", out), engine)) == good


@pytest.mark.usefixtures("installed")
def test_evaluate_follows_the_gpu(tmp_path):
    source, out = save_tokenizer(save_model(tmp_path / "in")), tmp_path / "out"
    (tmp_path / "text").write_text(" ".join(str(i * 37 % 320) for i in range(256)))
    quantctl("quantize", source, out, "--format=mxfp4")
    job = "evaluate", out, "--against", source, "--text", tmp_path / "text"
    report = quantctl_json(*job, "--gpu=A100,H100,B200")
    wide, fp8, fp4 = (
        report["gpus"][name]["kl_divergence"] for name in ("Ampere", "Hopper", "Blackwell")
    )
    assert wide < fp8 < 1.2 * wide < fp4 == report["kl_divergence"]
    assert quantctl_json(*job, "--gpu=B200", "--for=sglang")["kl_divergence"] == wide
    assert "vllm gives others on Hopper, Blackwell and RTX Blackwell" in quantctl(*job).stdout
    assert "needs --gpu" in refusal(*job, "--for=sglang")
    quantctl("quantize", source, out, "--format=mxfp8", "--overwrite")
    assert "it raises for mxfp8" in refusal(*job, "--for=sglang", "--gpu=H100")
