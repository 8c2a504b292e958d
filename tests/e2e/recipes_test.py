"""Checkpoints of several schemes, and their input and KV scales."""

import json
import re
import shutil
import struct

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.models import read_files, read_model, same_bytes, weight, write_model
from tests.support.programs import QUANTCTL, peak_memory_of, quantctl, quantctl_json, refusal
from tests.support.tiny import save_model

LAYER = "model.layers.0"
DIALECTS = ["compressed-tensors", "modelopt"]


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("dense"))


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("moe"), "qwen3_moe")


def schemes(report):
    return {(row["role"], row["scheme"]) for row in report["roles"] if row["role"] != "other"}


def restored(folder):
    quantctl("dequantize", folder, f"{folder}-wide", "--dtype=f32")
    return read_model(folder.with_name(f"{folder.name}-wide"))


def rewrite(folder, change):
    tensors = read_model(folder)
    change(tensors)
    for path in folder.glob("model*"):
        path.unlink()
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("flags", "attention"),
    [
        ("--recipe=nvfp4-mixed", "fp8-row"),
        ("--recipe=nvfp4-experts", "keep"),
        ("--recipe=nvfp4-mixed --set=attention=int4-32", "int4-32"),
        ("--format=fp8-block --set=experts=keep --set=experts=nvfp4-w4a4", "fp8-block"),
    ],
)
def test_each_role_gets_its_scheme(moe, tmp_path, flags, attention):
    job = ["quantize", moe, tmp_path / "out", *flags.split(), "--for=none"]
    assert schemes(quantctl_json(*job, "--dry-run")) == {
        ("attention", attention),
        ("experts", "nvfp4-w4a4"),
    }
    quantctl(*job)
    rows = quantctl_json("verify", tmp_path / "out", "--against", moe)["tensors"]
    assert len(rows) == (24 if attention == "keep" else 32)
    for row in rows:
        is_fp8 = "self_attn" in row["name"] and attention.startswith("fp8")
        assert (31 < row["sqnr_db"] < 33) if is_fp8 else (20 < row["sqnr_db"] < 23), row


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        (f"{LAYER}.self_attn.k_proj=nvfp4", ["k_proj", "run them as one"]),
        (f"{LAYER}.mlp.experts.1=fp8-row", ["experts.1", "run them as one"]),
        ("atention=fp8-row", ["atention", "the roles are"]),
        ("attention", ["SELECTOR=SCHEME"]),
        ("attention=int7", ['unknown format "int7"']),
    ],
)
def test_a_wrong_setting_is_refused_by_name(moe, tmp_path, setting, words):
    line = refusal("quantize", moe, tmp_path / "out", "--recipe=nvfp4-mixed", "--set", setting)
    assert all(word in line for word in words) and not list(tmp_path.iterdir())


def test_the_dialects_store_one_range_and_a_norm_cannot_pass_it(dense, tmp_path):
    for dialect in DIALECTS:
        quantctl("quantize", dense, tmp_path / dialect, "--format=nvfp4-w4a4", "--dialect", dialect)
    ours, nvidias = (read_model(tmp_path / dialect) for dialect in DIALECTS)
    modules = [name.removesuffix(".weight_packed") for name in ours if "_packed" in name]
    products = [ours[f"{m}.input_global_scale"] * nvidias[f"{m}.input_scale"] for m in modules]
    assert [one.item() for one in products] == pytest.approx([1] * 14)
    bound = 128**0.5 * ours[f"{LAYER}.input_layernorm.weight"].abs().max().item()
    for one in "qkv":
        scale = nvidias[f"{LAYER}.self_attn.{one}_proj.input_scale"].item()
        assert 2688 * scale == pytest.approx(bound)


@pytest.mark.parametrize(
    "first",
    [
        *(f"--format={name}" for name in ("fp8-tensor", "fp8-row", "mxfp8", "mxfp4", "nvfp4")),
        *(f"--format={name}" for name in ("int4", "int4-32", "int5-64")),
        "--format=fp8-block --dialect=fp8",
        "--format=nvfp4 --dialect=modelopt",
    ],
)
def test_a_quantized_source_gets_the_input_scales_of_its_values(dense, tmp_path, first):
    source, small = shutil.copytree(dense, tmp_path / "in"), tmp_path / "small"
    tensors = load_file(dense / "model.safetensors")
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        rows, columns = (torch.linspace(4, 16, size) for size in tensors[name].shape)
        tensors[name] = (tensors[name] * rows[:, None] * columns).bfloat16()
    save_file(tensors, source / "model.safetensors")
    quantctl("quantize", source, small, *first.split(), "--for=none")
    quantctl("dequantize", small, tmp_path / "wide", "--dtype=f32")
    ranges = []
    for folder in (small, tmp_path / "wide"):
        quantctl("quantize", folder, out := tmp_path / f"{folder.name}-out", "--format=nvfp4-w4a4")
        ranges.append({k: 2688 / v.item() for k, v in read_model(out).items() if "input_g" in k})
    assert len(ranges[0]) == 14 and ranges[0] == pytest.approx(ranges[1], rel=1e-5)
    assert min(v for k, v in ranges[0].items() if "down_proj" in k or "o_proj" in k) > 2 * 2688


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize(
    ("name", "factor", "words"),
    [
        ("mlp.down_proj.input_", None, r"down_proj\.input_\w*scale is missing"),
        ("mlp.down_proj.input_", 0, r"down_proj\.input_\w*scale .* not one finite, positive"),
        ("mlp.up_proj.input_", 2, "input scales differ"),
        (".v_scale", None, r"\.v_scale is missing"),
        (".k_scale", torch.nan, r"\.k_scale .* not one finite, positive"),
    ],
)
def test_verify_finds_a_bad_input_or_kv_scale(dense, tmp_path, dialect, name, factor, words):
    out = tmp_path / "out"
    quantctl("quantize", dense, out, "--recipe=nvfp4-mixed", "--kv-cache=fp8", "--dialect", dialect)
    quantctl("verify", out)

    def spoil(tensors):
        found = min(key for key in tensors if name in key)
        scale = tensors.pop(found)
        tensors |= {} if factor is None else {found: scale * factor}

    rewrite(out, spoil)
    assert re.search(words, quantctl("verify", out, code=2).stdout)


@pytest.mark.parametrize(
    ("first", "second", "module"),
    [
        ("--format=fp8-block --dialect=fp8", "--recipe=nvfp4-mixed", "self_attn.q_proj.weight"),
        ("--format=fp8-row", "--recipe=nvfp4-experts", "self_attn.q_proj.weight"),
        ("--format=nvfp4:amax", "--format=nvfp4-w4a4", "mlp.experts.0.up_proj.weight_packed"),
        ("--format=int4-32:amax", "--format=int4-32", "mlp.experts.0.up_proj.weight_packed"),
    ],
)
def test_a_tensor_in_its_scheme_passes_through(moe, tmp_path, first, second, module):
    a, b = tmp_path / "a", tmp_path / "b"
    quantctl("quantize", moe, a, *first.split(), "--for=none")
    quantctl("quantize", a, b, *second.split(), "--for=none")
    assert same_bytes(read_model(a)[f"{LAYER}.{module}"], read_model(b)[f"{LAYER}.{module}"])
    wide = f"{LAYER}.{module.removesuffix('_packed')}"
    assert torch.equal(restored(a)[wide], restored(b)[wide])
    quantctl("verify", b, "--against", moe)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_mxfp4_becomes_nvfp4_exactly(moe, tmp_path, dialect):
    a, b = tmp_path / "a", tmp_path / "b"
    quantctl("quantize", moe, a, "--format=mxfp4", "--for=none")
    report = quantctl_json(
        "quantize", a, b, "--format=nvfp4-w4a4", "--for=none", "--dialect", dialect
    )
    assert sum(row["action"] == "convert" for row in report["tensors"]) == 32
    before, after = restored(a), restored(b)
    assert before.keys() == after.keys() and all(torch.equal(before[k], after[k]) for k in before)
    quantctl("verify", b)


@pytest.mark.parametrize(
    ("ending", "scale", "settings"),
    [
        (
            "scale",
            torch.tensor([[4.0]]).to(torch.float8_e8m0fnu),
            {"weight_block_size": [128, 128]},
        ),
        ("weight_scale_inv", torch.tensor(4.0), {"weight_block_size": None}),
        ("weight_scale", torch.tensor(4.0), {}),
    ],
)
def test_other_releases_fp8_is_read(tmp_path, ending, scale, settings):
    codes = weight(128, 128, 448).to(torch.float8_e4m3fn)
    config = {"model_type": "llama", "quantization_config": {"quant_method": "fp8"} | settings}
    source = write_model(tmp_path / "in", {"a.weight": codes, f"a.{ending}": scale}, config=config)
    (values,) = restored(source).values()
    assert torch.equal(values, 4 * codes.float())


@pytest.mark.parametrize("dialect", DIALECTS)
def test_parts_and_back_ends_give_the_same_bytes(moe, tmp_path, daemon, dialect):
    flags = (
        "--recipe=nvfp4-mixed",
        "--kv-cache=fp8",
        "--max-file-bytes=40KB",
        "--for=none",
        "--dialect",
        dialect,
    )
    quantctl("quantize", moe, tmp_path / "one", *flags, "--devices=cpu")
    for part in range(3):
        job = "quantize", moe, tmp_path / "parts", f"--shard={part}/3", "--server", daemon.tcp
        quantctl(*job, *flags)
    assert read_files(tmp_path / "one") == read_files(tmp_path / "parts")


def write_sparse(path, shapes):
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * torch.Size(shape).numel()
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with open(path, "wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(8 + len(text) + end)


def test_a_trillion_parameters_are_planned_in_under_a_gibibyte(tmp_path):
    source, weight_map = tmp_path / "in", {}
    source.mkdir()
    for layer in range(60):
        shapes = {f"{one}_layernorm": [7168] for one in ("input", "post_attention")}
        shapes |= {f"self_attn.{one}_proj": [7168, 7168] for one in "qkvo"}
        for expert in range(384):
            shapes |= {f"mlp.experts.{expert}.{one}_proj": [2048, 7168] for one in ("gate", "up")}
            shapes[f"mlp.experts.{expert}.down_proj"] = [7168, 2048]
        shapes = {f"model.layers.{layer}.{name}.weight": one for name, one in shapes.items()}
        write_sparse(source / f"{layer}.safetensors", shapes)
        weight_map |= dict.fromkeys(shapes, f"{layer}.safetensors")
    (source / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (source / "config.json").write_text(json.dumps({"model_type": "qwen3_moe"}))
    try:
        assert sum(path.stat().st_size for path in source.iterdir()) > 2e12
        job = [
            QUANTCTL,
            "quantize",
            source,
            tmp_path / "out",
            "--recipe=nvfp4-mixed",
            "--dry-run",
            "--for=vllm",
        ]
        assert peak_memory_of(job) < 1 << 30
    finally:
        shutil.rmtree(source)
