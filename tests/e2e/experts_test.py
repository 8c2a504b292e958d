"""Experts that are stacked in 3-D tensors, and gpt-oss's dialect."""

import json

import pytest
import torch

from tests.support.models import E2M1, decode_nvfp4, read_files, read_model, weight, write_model
from tests.support.programs import Daemon, quantctl, quantctl_json, refusal

EXPERTS = "model.layers.0.mlp.experts"


def stacks(gate, up, down, inputs_first=False):
    both = {"gate_up_proj": torch.cat([gate, up], dim=1), "down_proj": down}
    return {
        f"{EXPERTS}.{name}": (tensor.mT if inputs_first else tensor).contiguous()
        for name, tensor in both.items()
    }


def projections(inner=96, hidden=128):
    gate = weight(2 * inner, hidden).reshape(2, inner, hidden)
    down = weight(2 * hidden, inner, amax=3).reshape(2, hidden, inner)
    return gate, gate.flip(1) * torch.tensor([-2, 0.1]).reshape(2, 1, 1).bfloat16(), down


@pytest.mark.parametrize("name", ["nvfp4", "fp8-block"])
@pytest.mark.parametrize(
    ("model_type", "inputs_first", "sizes"),
    [
        ("qwen3_5_moe", False, (64, 128)),
        ("llama4", True, (64, 128)),
        ("llama4", True, (2304, 2048)),
        ("qwen3_vl_moe", True, (128, 128)),
        ("qwen3_vl_moe", False, (64, 128)),
    ],
)
def test_stacks_give_the_bytes_of_separate_experts(tmp_path, name, model_type, inputs_first, sizes):
    matrices = projections(*sizes)
    separate = {
        f"{EXPERTS}.{expert}.{projection}_proj.weight": tensor[expert].clone()
        for projection, tensor in zip(("gate", "up", "down"), matrices, strict=True)
        for expert in range(2)
    }
    for label, tensors in (("stacked", stacks(*matrices, inputs_first)), ("separate", separate)):
        source = write_model(tmp_path / label, tensors, config={"model_type": model_type})
        quantctl("quantize", source, tmp_path / f"{label}-out", "--format", name, "--for=none")
    assert read_files(tmp_path / "stacked-out") == read_files(tmp_path / "separate-out")
    verdict = quantctl_json("verify", tmp_path / "stacked-out", "--against", tmp_path / "stacked")
    assert len(verdict["tensors"]) == 6 and min(row["sqnr_db"] for row in verdict["tensors"]) > 19


@pytest.mark.parametrize("inputs_first", [None, False, True])
@pytest.mark.parametrize(("gain", "amax"), [(0.25, 1024), (0.5, 2688), (2, 16384)])
def test_the_range_of_the_experts_inner_values_follows_their_gain(
    tmp_path, inputs_first, gain, amax
):
    gate, up, down = projections(inner=64, hidden=256)
    gate, up = gate.sign() * gain / 16, up.sign() * gain / 64
    tensors = stacks(gate, up, down, inputs_first)
    if inputs_first is None:
        tensors = {
            f"{EXPERTS}.{expert}.{name}_proj.weight": tensor[expert].clone()
            for name, tensor in {"gate": gate, "up": up, "down": down}.items()
            for expert in range(2)
        }
    for name, value in {"input": 1, "post_attention": 2}.items():
        tensors[f"model.layers.0.{name}_layernorm.weight"] = torch.full([256], value).bfloat16()
    config = {"model_type": "qwen3_vl_moe"}
    source = write_model(tmp_path / "in", tensors, config=config)
    quantctl("quantize", source, tmp_path / "out", "--format=nvfp4-w4a4", "--for=none")
    written = read_model(tmp_path / "out")
    for expert in range(2):
        scale = written[f"{EXPERTS}.{expert}.down_proj.input_global_scale"].item()
        assert 2688 / scale == pytest.approx(amax)


def test_stacks_in_shared_files_do_not_travel(tmp_path):
    tensors = stacks(*projections(512, 512), inputs_first=True)
    source = write_model(tmp_path / "in", tensors, config={"model_type": "llama4"})
    size, sent = sum(tensor.nbytes for tensor in tensors.values()), []
    for name, flags in {"shared": ["--data-root", tmp_path], "sent": []}.items():
        with Daemon(*flags) as daemon:
            quantctl("quantize", source, tmp_path / name, "--format=nvfp4", "--server", daemon.unix)
            labels = {"transport": "message", "direction": "in"}
            sent.append(daemon.metric("quantd_transfer_bytes_total", **labels))
    assert sent[0] < size / 100 and sent[1] >= size
    assert read_files(tmp_path / "shared") == read_files(tmp_path / "sent")


def test_a_layers_experts_share_one_fp8_tensor_scale(tmp_path):
    config = {"model_type": "qwen3_5_moe"}
    source = write_model(tmp_path / "in", stacks(*projections()), config=config)
    quantctl("quantize", source, tmp_path / "out", "--format=fp8-tensor")
    scales = [one.item() for name, one in read_model(tmp_path / "out").items() if "scale" in name]
    assert len(scales) == 6 and len(set(scales)) == 1


@pytest.mark.parametrize(("model_type", "axis"), [("qwen3_5_moe", 1), ("llama4", 2)])
def test_the_gate_is_the_first_half(tmp_path, model_type, axis):
    ones = torch.ones(2, 128, 128, dtype=torch.bfloat16)
    tensors = {f"{EXPERTS}.gate_up_proj": torch.cat([ones, -2 * ones], dim=axis)}
    config = {"model_type": model_type, "text_config": {"hidden_size": 128}}
    source = write_model(tmp_path / "in", tensors, config=config)
    quantctl("quantize", source, tmp_path / "out", "--format=nvfp4", "--for=none")
    stored = read_model(tmp_path / "out")
    for name, value in (("gate", 1.0), ("up", -2.0)):
        restored = decode_nvfp4(stored, f"{EXPERTS}.1.{name}_proj")
        torch.testing.assert_close(restored, torch.full((128, 128), value))


@pytest.mark.parametrize(
    ("config", "drop", "cause"),
    [
        ({"model_type": "llama4"}, "", "fit no layout"),
        ({"model_type": "qwen3_5_moe", "hidden_size": 64}, "", "fit no layout"),
        ({"model_type": "qwen3_vl_moe", "hidden_size": 128}, "down_proj", "fit both layouts"),
    ],
)
def test_a_layout_that_is_not_certain_is_refused(tmp_path, config, drop, cause):
    tensors = stacks(*projections(64, 128)) | {"model.layers.0.o_proj.weight": weight(32, 32)}
    tensors.pop(f"{EXPERTS}.{drop}", None)
    job = ["quantize", write_model(tmp_path / "in", tensors, config=config), tmp_path / "out"]
    job.append("--for=none")
    assert cause in quantctl(*job, "--format=mxfp4", code=2).stderr
    assert "named by --skip" in quantctl(*job, "--format=mxfp4", "--skip=re:.*experts").stdout


def test_a_layers_stacks_are_kept_together_and_listed(tmp_path):
    tensors = stacks(*projections(40, 128)) | {"model.layers.0.o_proj.weight": weight(32, 32)}
    source = write_model(tmp_path / "in", tensors, config={"model_type": "qwen3_5_moe"})
    report = quantctl_json("quantize", source, tmp_path / "out", "--format=nvfp4")
    reasons = [row.get("reason") for row in report["tensors"]]
    assert reasons == ["columns are not a multiple of 16"] * 2 + [None]
    name = f"{EXPERTS}.gate_up_proj"
    assert torch.equal(read_model(tmp_path / "out")[name], tensors[name])
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert EXPERTS in config["quantization_config"]["ignore"]


@pytest.fixture(params=[(2, 64), (3, 1440)], ids=["tiny", "slabs_cross_experts"])
def gpt_oss(request, tmp_path):
    """A release in the mxfp4 dialect, and the values that it holds."""
    experts, size = request.param
    torch.manual_seed(0)
    tensors = {"model.layers.0.self_attn.q_proj.weight": weight(64, 64)}
    values = dict(tensors)
    for name, outputs in ((f"{EXPERTS}.gate_up_proj", 2 * size), (f"{EXPERTS}.down_proj", size)):
        blocks = torch.randint(256, (experts, outputs, size // 32, 16), dtype=torch.uint8)
        scales = torch.randint(118, 130, blocks.shape[:3], dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        tensors[f"{name}_bias"] = values[f"{name}_bias"] = weight(experts, outputs)
        codes = torch.stack([blocks & 15, blocks >> 4], dim=-1).flatten(3).long()
        values[name] = (E2M1[codes] * 2 ** (scales[..., None] - 127.0)).flatten(2).mT.bfloat16()
    config = {"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}}
    return write_model(tmp_path / "in", tensors, config=config), tensors, values


def test_gpt_oss_goes_round(gpt_oss, tmp_path):
    source, tensors, values = gpt_oss
    flags = ["--format=mxfp4", "--dialect=mxfp4"]
    quantctl("dequantize", source, tmp_path / "wide")
    quantctl("quantize", tmp_path / "wide", tmp_path / "again", *flags)
    quantctl("quantize", source, tmp_path / "direct", *flags)
    quantctl("dequantize", tmp_path / "again", tmp_path / "back")
    for folder in ("wide", "back"):
        torch.testing.assert_close(read_model(tmp_path / folder), values, rtol=0, atol=0)
    layout = {name: tensor.shape for name, tensor in read_model(tmp_path / "again").items()}
    assert layout == {name: tensor.shape for name, tensor in tensors.items()}
    torch.testing.assert_close(read_model(tmp_path / "direct"), tensors, rtol=0, atol=0)
    verdict = quantctl_json("verify", source, "--against", tmp_path / "wide")
    assert [row["worst_error"] for row in verdict["tensors"]] == [0, 0]

    other = quantctl("quantize", source, tmp_path / "other", "--format=fp8-row", "--for=none")
    assert "--dialect mxfp4" in other.stderr
    name = f"{EXPERTS}.down_proj"
    assert torch.equal(read_model(tmp_path / "other")[name], values[name])


def test_the_gpt_oss_dialect_refuses_other_models(tmp_path):
    source = write_model(tmp_path / "in", stacks(*projections()), config={"model_type": "llama4"})
    flags = ["--format=mxfp4", "--dialect=mxfp4"]
    assert "is for model_type gpt_oss" in refusal("quantize", source, tmp_path / "out", *flags)


@pytest.mark.parametrize(("model_type", "inputs_first"), [("llama4", True), ("gemma4", False)])
def test_dequantize_stacks_experts_again_for_loaders_that_need_it(
    tmp_path, model_type, inputs_first
):
    torch.manual_seed(0)
    exact = [
        torch.randint(-8, 9, shape).bfloat16() for shape in [(11, 96, 64)] * 2 + [(11, 64, 96)]
    ]
    tensors = stacks(*exact, inputs_first) | {"norm.weight": torch.ones(64)}
    source = write_model(tmp_path / "in", tensors, config={"model_type": model_type})
    errors = quantctl("quantize", source, tmp_path / "out", "--format=mxfp8", "--for=none").stderr
    assert ("RANDOM" in errors) == (model_type == "gemma4")
    quantctl("dequantize", tmp_path / "out", tmp_path / "back", "--max-file-bytes=1000")
    torch.testing.assert_close(read_model(tmp_path / "back"), tensors, rtol=0, atol=0)


def test_llama_4s_kept_experts_are_split_too_and_come_back(tmp_path):
    tensors = stacks(*projections(2304, 2048), inputs_first=True)
    config = {"model_type": "llama4"}
    source = write_model(tmp_path / "in", tensors | {"o.weight": weight(32, 32)}, config=config)
    quantctl("quantize", source, tmp_path / "out", "--format=mxfp8", "--skip=re:.*experts")
    quantctl("verify", tmp_path / "out", "--against", source)
    up = tensors[f"{EXPERTS}.gate_up_proj"][1, :, 2304:].T
    assert torch.equal(read_model(tmp_path / "out")[f"{EXPERTS}.1.up_proj.weight"], up)
    quantctl("dequantize", tmp_path / "out", tmp_path / "back")
    restored = read_model(tmp_path / "back")
    assert all(torch.equal(restored[name], tensor) for name, tensor in tensors.items())


def test_a_draft_layers_kept_stack_does_not_hide_the_models_experts(tmp_path):
    own = stacks(*projections())
    draft = {name.replace("model.", "mtp."): tensor.clone() for name, tensor in own.items()}
    source = write_model(tmp_path / "in", own | draft, config={"model_type": "qwen3_5_moe"})
    quantctl("quantize", source, tmp_path / "out", "--format=fp8-row")
    assert len(quantctl_json("verify", tmp_path / "out", "--against", source)["tensors"]) == 6
