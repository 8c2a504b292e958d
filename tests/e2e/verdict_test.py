"""Verdicts and --for, from headers alone. tests/loaders shows that the loaders agree."""

import json
import re
import shlex

import pytest
import torch

from tests.support.layers import LAYER, llama, moe
from tests.support.models import read_model, weight, write_model
from tests.support.programs import quantctl, quantctl_json

LOADERS = ["vllm", "sglang", "transformers"]


def verdicts(report):
    return [report["loaders"][loader]["verdict"] for loader in LOADERS]


def kept(report):
    return {row["name"] for row in report["tensors"] if row["action"] == "keep"}


def fault(folder, loader, *flags):
    """The one that verify finds for this loader. Its other lines give every loader's verdict."""
    result = quantctl("verify", folder, "--for", loader, "--json", *flags, code=2)
    (found,) = json.loads(result.stdout)["faults"]
    assert found.startswith(loader)
    return found


def ignores(folder, module):
    entries = json.loads((folder / "config.json").read_text())["quantization_config"]["ignore"]
    return any(re.match(one[3:], module) if one[:3] == "re:" else one == module for one in entries)


def test_every_command_gives_each_loaders_verdict_and_version(tmp_path):
    job = ["quantize", llama(tmp_path), tmp_path / "out", "--format=nvfp4", "--dialect=modelopt"]
    for command in ([*job, "--dry-run"], [*job, "--overwrite"], ["verify", tmp_path / "out"]):
        report, text = quantctl_json(*command), quantctl(*command).stdout
        assert verdicts(report) == ["loads", "loads", "fails"]
        for loader, row in report["loaders"].items():
            assert f"{loader} {row['version']}: {row['verdict']}" in text
        assert "does not read the modelopt dialect" in report["loaders"]["transformers"]["why"]
    quantctl("verify", tmp_path / "out", "--for=vllm,sglang")
    assert "does not read the modelopt dialect" in fault(tmp_path / "out", "transformers")


@pytest.mark.parametrize(
    "flags",
    [
        "--format=nvfp4 --dialect=modelopt --for=vllm,transformers",
        "--format=mxfp8 --for=sglang",
        "--format=fp8-row --for=vllm --tp=3",
    ],
)
def test_a_broken_promise_is_refused_with_a_command_that_works(tmp_path, flags):
    source = llama(tmp_path)
    errors = quantctl("quantize", source, tmp_path / "out", *flags.split(), code=2).stderr
    assert list(tmp_path.iterdir()) == [source]
    nearest = shlex.split(errors.partition("the nearest that works is: quantctl ")[2])
    assert f"--for={nearest[nearest.index('--for') + 1]}" in flags.split()
    quantctl(*nearest)


def test_an_unknown_architecture_works_and_is_untested(tmp_path):
    job = ["quantize", llama(tmp_path, model_type="novel"), tmp_path / "out", "--format=fp8-row"]
    assert 'untested: model_type "novel"' in quantctl(*job, "--for=vllm", code=2).stderr
    assert verdicts(quantctl_json(*job)) == ["untested"] * 3
    assert "takes vllm, sglang and transformers" in quantctl(*job, "--for=tgi", code=2).stderr


def test_bytes_that_are_not_understood_are_warned_of_and_declared(tmp_path):
    stack = {f"{LAYER}.moe.w_in.weight": weight(1024, 256).reshape(4, 256, 256)}
    source = llama(tmp_path, model_type="novel", more=stack)
    errors = quantctl("quantize", source, tmp_path / "out", "--format=fp8-row").stderr
    assert "are kept because we do not understand them" in errors
    assert ignores(tmp_path / "out", f"{LAYER}.moe.w_in")


def in_format(report, name):
    return {row["name"] for row in report["tensors"] if row.get("format") == name}


def test_fused_parts_that_are_no_whole_blocks_get_row_scales_or_are_kept(tmp_path):
    job = ["quantize", llama(tmp_path, 384, 192), tmp_path / "out", "--format=fp8-block"]
    qkv = {f"{LAYER}.self_attn.{one}_proj.weight" for one in "qkv"}
    report = quantctl_json(*job, "--dry-run")
    assert in_format(report, "fp8-row") == qkv and verdicts(report) == ["loads"] * 3
    job.append("--dialect=fp8")
    assert kept(unasked := quantctl_json(*job, "--for=none")) == set()
    assert verdicts(unasked)[0] == "fails" and "vllm" in str(unasked["warnings"])
    assert "rows 192, not a multiple of 128" in fault(tmp_path / "out", "vllm")
    report = quantctl_json(*job, "--for=vllm", "--overwrite")
    assert kept(report) == qkv and "for vllm" in report["adaptations"][0]
    quantctl("verify", tmp_path / "out", "--for=vllm")


def test_each_ranks_share_is_checked(tmp_path):
    job = ["quantize", llama(tmp_path), tmp_path / "out", "--format=fp8-block", "--for=vllm"]
    report = quantctl_json(*job, "--tp=2")
    assert not kept(report) and not in_format(report, "fp8-row")
    assert "each rank's share" in fault(tmp_path / "out", "vllm", "--tp=4")
    attention = {f"{LAYER}.self_attn.{one}_proj.weight" for one in "qkvo"}
    assert in_format(quantctl_json(*job, "--tp=4", "--overwrite"), "fp8-row") == attention
    assert kept(quantctl_json(*job, "--tp=4", "--overwrite", "--dialect=fp8")) == attention


@pytest.mark.parametrize("flags", [[], ["--for=vllm,sglang"], ["--dialect=modelopt"]])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_the_config_gives_the_type_that_loaders_need(tmp_path, dtype, flags):
    source = llama(tmp_path, dtype=dtype)
    quantctl("quantize", source, tmp_path / "out", "--format=nvfp4", *flags)
    assert json.loads((tmp_path / "out/config.json").read_text())["dtype"] == "bfloat16"
    quantctl("dequantize", tmp_path / "out", tmp_path / "back")
    configs = [json.loads((one / "config.json").read_text()) for one in (source, tmp_path / "back")]
    assert configs[0] == configs[1]
    assert {one.dtype for one in read_model(tmp_path / "back").values()} == {dtype}


def test_granites_experts_are_quantized_only_for_the_engines(tmp_path):
    moe = f"{LAYER}.block_sparse_moe"
    tensors = {f"{moe}.input_linear.weight": weight(512, 128).reshape(2, 256, 128)}
    tensors[f"{moe}.output_linear.weight"] = weight(256, 128).reshape(2, 128, 128)
    other = {f"{LAYER}.self_attn.o_proj.weight": weight(128, 128)}
    source = write_model(tmp_path / "in", tensors | other, config={"model_type": "granitemoe"})
    report = quantctl_json("quantize", source, tmp_path / "all", "--format=fp8-row")
    assert kept(report) == tensors.keys() and verdicts(report) == ["loads"] * 3
    assert ignores(tmp_path / "all", f"{moe}.experts.0.gate_proj")
    assert not kept(
        quantctl_json("quantize", source, tmp_path / "vllm", "--format=nvfp4", "--for=vllm")
    )
    quantctl("dequantize", tmp_path / "vllm", tmp_path / "back")
    assert read_model(tmp_path / "back").keys() == (tensors | other).keys()


@pytest.mark.parametrize(
    ("model_type", "stored", "loaded"),
    [
        ("modernbert", None, "decoder"),
        ("phimoe", f"{LAYER}.block_sparse_moe.gate", f"{LAYER}.mlp.router"),
        ("internvl_chat", "mlp1.1", "mlp1.1"),
        ("deepseek_v32", f"{LAYER}.self_attn.indexer.wk", f"{LAYER}.self_attn.indexer.wk"),
    ],
)
def test_what_is_kept_is_declared_by_its_loaded_name(tmp_path, model_type, stored, loaded):
    other = "model.layers.0.attn.Wo" if stored is None else f"{LAYER}.self_attn.o_proj"
    other = f"language_model.{other}" if model_type == "internvl_chat" else other
    tensors = {f"{name}.weight": weight(128, 128) for name in (stored, other) if name}
    source = write_model(tmp_path / "in", tensors, config={"model_type": model_type})
    report = quantctl_json("quantize", source, tmp_path / "out", "--format=nvfp4")
    assert kept(report) == tensors.keys() - {f"{other}.weight"}
    assert ignores(tmp_path / "out", loaded) and not ignores(tmp_path / "out", other)


def test_kept_experts_beside_fp4_are_warned_of(tmp_path):
    job = [
        "quantize",
        moe(tmp_path),
        tmp_path / "out",
        "--format=mxfp4",
        "--skip",
        LAYER,
        "--for=none",
    ]
    assert re.search("warning: transformers .*: fails: it raises", quantctl(*job).stderr)


def test_a_part_of_a_layers_experts_is_warned_of_or_kept_whole(tmp_path):
    # Only an expert of zeros has no noise.
    job = ["quantize", moe(tmp_path, amax=float), tmp_path / "out", "--format=fp8-row"]
    assert "only a part of" in quantctl(*job, "--min-sqnr=60").stderr
    assert "only a part of" in fault(tmp_path / "out", "vllm")
    report = quantctl_json(*job, f"--skip={LAYER}.mlp.experts.1", "--for=vllm", "--overwrite")
    assert [name.startswith(f"{LAYER}.mlp.experts.") for name in kept(report)] == [True] * 6


def test_skipped_layers_of_a_quantized_source_stay_as_they_were(tmp_path):
    quantctl("quantize", llama(tmp_path), tmp_path / "fp4", "--format=nvfp4")
    job = ["quantize", tmp_path / "fp4", tmp_path / "out", "--skip=re:.*mlp"]
    quantctl(*job, "--format=fp8-row")
    quantctl("verify", tmp_path / "out", "--against", tmp_path / "in", "--for", ",".join(LOADERS))
    before, after = read_model(tmp_path / "fp4"), read_model(tmp_path / "out")
    skipped = [name for name in before if ".mlp." in name]
    assert len(skipped) == 9
    for name in skipped:
        assert torch.equal(before[name].view(torch.uint8), after[name].view(torch.uint8))
    errors = quantctl(
        *job, "--format=fp8-block", "--dialect=fp8", "--overwrite", "--for=none"
    ).stderr
    assert "grow back to BF16" in errors
