"""The other dialects, quantized sources, --min-sqnr and verify."""

import json

import pytest
import torch

from tests.support.models import E2M1, read_files, read_model, sqnr, weight, write_model
from tests.support.programs import quantctl, quantctl_json, refusal

WEIGHTS = {
    "l.0.gate_proj.weight": weight(576, 256, amax=1),
    "l.0.up_proj.weight": weight(192, 256, amax=4),
    "l.0.down_proj.weight": weight(200, 16384),
    "l.0.o_proj.weight": weight(256, 128),
    "lm_head.weight": weight(10, 256),
}


@pytest.fixture
def quantize(tmp_path):
    source = write_model(tmp_path / "in", WEIGHTS)

    def run(name, *flags):
        quantctl("quantize", source, tmp_path / name, "--for=none", *flags)
        return tmp_path / name

    return run


def resave(folder, target, spoil):
    """A copy in two shards, with the scales apart from their weights."""
    tensors = {name: tensor.clone() for name, tensor in read_model(folder).items()}
    config = json.loads((folder / "config.json").read_text())
    spoil(tensors, config["quantization_config"])
    shards = [
        {k: v for k, v in tensors.items() if ("scale" in k) == side} for side in (False, True)
    ]
    return write_model(target, *shards, config=config)


def test_modelopts_global_scale_multiplies_where_compressed_tensors_divides(quantize, tmp_path):
    folder = quantize("modelopt", "--format=nvfp4", "--dialect=modelopt")
    ours, theirs = read_model(folder), read_model(quantize("ct", "--format=nvfp4"))
    # Older releases describe themselves in hf_quant_config.json alone.
    (folder / "config.json").write_text("{}")
    quantctl("dequantize", folder, tmp_path / "back", "--dtype=f32")
    assert "hf_quant_config.json" not in read_files(tmp_path / "back")
    for name in list(WEIGHTS)[:-1]:
        assert ours[f"{name}_scale_2"].shape == ()
        assert 1 / ours[f"{name}_scale_2"] == theirs[f"{name}_global_scale"]
        codes = torch.stack([ours[name] & 15, ours[name] >> 4], dim=-1).flatten(1).long()
        scale = (ours[f"{name}_scale"].float() * ours[f"{name}_scale_2"]).repeat_interleave(16, 1)
        assert torch.equal(read_model(tmp_path / "back")[name], E2M1[codes] * scale)
        assert sqnr(WEIGHTS[name], E2M1[codes] * scale) > 21


@pytest.mark.parametrize("scale_type", [torch.float32, torch.bfloat16, torch.float8_e8m0fnu])
def test_fp8_blocks_are_decoded_by_the_configs_size(quantize, tmp_path, scale_type):
    def narrow(tensors, _):
        tensors |= {k: v.to(scale_type) for k, v in tensors.items() if k.endswith("_inv")}

    folder = resave(
        quantize("fp8", "--format=fp8-block", "--dialect=fp8"), tmp_path / "two", narrow
    )
    quantctl("dequantize", folder, tmp_path / "back")
    restored = read_model(tmp_path / "back")
    stored = read_model(tmp_path / "fp8")
    for name in list(WEIGHTS)[:-1]:
        rows, columns = WEIGHTS[name].shape
        scale = stored[f"{name}_scale_inv"].to(scale_type).float()
        scale = scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :columns]
        assert torch.equal(restored[name], (stored[name].float() * scale).bfloat16())


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (["--format=fp8-block", "--dialect=fp8"], "nvfp4"),
        (["--format=fp8-block"], "fp8-row"),
        (["--format=nvfp4", "--dialect=modelopt"], "fp8-block"),
    ],
)
def test_a_quantized_source_gives_the_bytes_of_two_jobs(quantize, tmp_path, daemon, first, second):
    source = quantize("first", *first)
    # In its own dialect, a skipped layer would stay quantized.
    flags = ["--format", second] + ["--skip=l.0.o_proj"] * (len(first) > 1)
    quantctl("dequantize", source, tmp_path / "wide")
    quantctl("quantize", tmp_path / "wide", tmp_path / "two", *flags)
    quantctl("quantize", source, tmp_path / "one", *flags)
    quantctl("quantize", source, tmp_path / "sent", *flags, "--server", daemon.tcp)
    # A card says whether its source was quantized.
    one, two, sent = (
        read_files(tmp_path / name) | {"README.md": ""} for name in ("one", "two", "sent")
    )
    assert one == two == sent


def test_a_dialect_refuses_a_format_that_it_cannot_hold(tmp_path):
    job = ["quantize", tmp_path, tmp_path / "out"]
    assert "only fp8-block" in refusal(*job, "--format=nvfp4", "--dialect=fp8")
    assert "unknown dialect" in refusal(*job, "--format=nvfp4", "--dialect=awq")


def test_min_sqnr_keeps_a_lossy_tensor_and_its_partners(tmp_path):
    exact = torch.ones(64, 64, dtype=torch.bfloat16)
    tensors = {"q_proj.weight": weight(64, 64), "k_proj.weight": exact, "o.weight": exact.clone()}
    source = write_model(tmp_path / "in", tensors)
    report = quantctl_json("quantize", source, tmp_path / "out", "--format=mxfp4", "--min-sqnr=25")
    assert {row["name"]: row.get("reason") for row in report["tensors"]} == {
        "q_proj.weight": "below --min-sqnr",
        "k_proj.weight": "fused with a layer that is kept",
        "o.weight": None,
    }
    assert torch.equal(read_model(tmp_path / "out")["q_proj.weight"], tensors["q_proj.weight"])
    quantctl("verify", tmp_path / "out")


@pytest.mark.parametrize(
    "flags",
    [["nvfp4"], ["nvfp4", "--dialect=modelopt"], ["fp8-block", "--dialect=fp8"], ["fp8-row"]],
)
def test_verify_passes_our_output_and_measures_the_same_error(quantize, tmp_path, flags):
    folder = quantize(
        "out", "--skip=l.0.o_proj", "--report", tmp_path / "report", "--format", *flags
    )
    verdict = quantctl_json("verify", folder, "--against", tmp_path / "in")
    rows = json.loads((tmp_path / "report").read_text())["tensors"]
    expected = {row["name"]: row["sqnr_db"] for row in rows if "sqnr_db" in row}
    assert verdict["faults"] == [] and len(expected) == 3
    assert {row["name"]: row["sqnr_db"] for row in verdict["tensors"]} == pytest.approx(expected)


@pytest.mark.parametrize(
    ("spoil", "fault"),
    [
        (lambda t, _: t["l.0.o_proj.weight_scale"].view(torch.uint8)[3, 1].fill_(0x7F), "has NaN"),
        (lambda t, _: t["l.0.up_proj.weight_global_scale"].mul_(1.01), "global scales differ"),
        (lambda _, c: c["ignore"].append("re:.*o_proj"), "o_proj is quantized, and the config"),
        (lambda t, _: t.update({"l.0.fc.weight": weight(4, 32)}), "fc is not quantized, and"),
        (lambda t, _: t["l.0.o_proj.weight_global_scale"].reciprocal_(), "far from its original"),
        (lambda t, _: t["lm_head.weight"][9, 255].add_(1), "differs from its original"),
        (lambda t, _: t.pop("lm_head.weight"), "lm_head.weight is missing"),
    ],
)
def test_verify_finds_what_would_load_without_complaint(quantize, tmp_path, spoil, fault):
    folder = resave(quantize("out", "--format=nvfp4"), tmp_path / "spoiled", spoil)
    assert fault in quantctl("verify", folder, "--against", tmp_path / "in", code=2).stdout


def test_verify_finds_a_tensor_that_the_index_leaves_out(quantize):
    index = quantize("out", "--format=mxfp8") / "model.safetensors.index.json"
    content = json.loads(index.read_text())
    del content["weight_map"]["l.0.o_proj.weight_scale"]
    index.write_text(json.dumps(content))
    assert "holds l.0.o_proj.weight_scale" in quantctl("verify", index.parent, code=2).stdout


@pytest.mark.parametrize("name", ["l.0.o_proj.weight", "l.0.o_proj.weight_scale"])
def test_a_nan_in_fp8_is_refused(quantize, tmp_path, name):
    def spoil(tensors, _):
        tensors[name][3, 0] = torch.nan

    folder = resave(quantize("out", "--format=fp8-row"), tmp_path / "spoiled", spoil)
    assert f"{name} has NaN" in quantctl("verify", folder, code=2).stdout
    assert f"{name} has NaN" in refusal("dequantize", folder, tmp_path / "back")


@pytest.mark.parametrize(("change", "code"), [(0, 0), (0.5, 2)])
def test_a_kept_tensor_of_another_type_is_compared_by_value(quantize, tmp_path, change, code):
    def widen(tensors, _):
        tensors["lm_head.weight"] = tensors["lm_head.weight"].float() + change

    folder = resave(quantize("out", "--format=nvfp4"), tmp_path / "wider", widen)
    output = quantctl("verify", folder, "--against", tmp_path / "in", code=code).stdout
    assert ("lm_head.weight is not quantized, and differs" in output) == (change != 0)


PAST_F16 = [(65504, "fp8-row"), (65504, "mxfp8"), (65504, "mxfp4"), (60000, "mxfp4")]


@pytest.mark.parametrize("name", ["fp8-row", "mxfp8", "mxfp4", "nvfp4"])
@pytest.mark.parametrize(
    ("dtype", "value"),
    [(torch.float16, 65504), (torch.float16, 60000), (torch.bfloat16, 3.3895313892515355e38)],
)
def test_a_weight_that_overflows_its_type_is_restored_only_to_a_wider(tmp_path, name, dtype, value):
    large = torch.full((128, 128), value, dtype=dtype)
    config = {"model_type": "llama", "dtype": str(dtype).removeprefix("torch.")}
    source = write_model(tmp_path / "in", {"a.weight": large}, config=config)
    (row,) = quantctl_json("quantize", source, tmp_path / "out", "--format", name)["tensors"]
    # The report measures in F32, which the MX formats pass when they round BF16's largest up.
    lossless, overflows = name == "nvfp4", name.startswith("mx") and dtype == torch.bfloat16
    assert (row.get("lossless", False), row.get("overflows", False)) == (lossless, overflows)
    assert row["sqnr_db"] is None if lossless or overflows else row["sqnr_db"] > 20
    back = "dequantize", tmp_path / "out", tmp_path / "back"
    # fp8-row's scale is rounded up to BF16.
    if overflows or (name, dtype) == ("fp8-row", torch.bfloat16):
        assert "a.weight has values that overflow BF16" in refusal(*back)
        assert not (tmp_path / "back").exists()
        return
    if dtype == torch.float16 and (value, name) in PAST_F16:
        assert "a.weight has values that overflow F16" in refusal(*back)
        assert "--dtype bf16" in refusal(*back) and not (tmp_path / "back").exists()
        back, dtype = (*back, "--dtype=bf16"), torch.bfloat16
    quantctl(*back)
    restored = read_model(tmp_path / "back")["a.weight"]
    assert restored.dtype == dtype and sqnr(large, restored) > 20
