"""quantize and dequantize on model folders."""

import json
import os
import re
import struct
import subprocess
import time

import pytest
import torch

from tests.support.models import decode_nvfp4, read_files, read_model, sqnr, weight, write_model
from tests.support.programs import QUANTCTL, Daemon, memory, quantctl, quantctl_json

LAYER = "model.layers.0"


@pytest.fixture
def model(tmp_path):
    """The fused sets straddle the shards, and one weight takes several slabs."""
    first = {
        "model.embed_tokens.weight": weight(100, 256),
        f"{LAYER}.input_layernorm.weight": torch.ones(256, dtype=torch.bfloat16),
        f"{LAYER}.self_attn.q_proj.weight": weight(256, 256, amax=0.5),
        f"{LAYER}.self_attn.q_proj.bias": torch.ones(256),
        f"{LAYER}.mlp.gate_proj.weight": weight(576, 256, amax=1),
        f"{LAYER}.mlp.gate.weight": weight(8, 256),
        f"{LAYER}.mlp.experts.0.w1.weight": weight(32, 256, amax=0.125),
        f"{LAYER}.mlp.experts.1.w1.weight": weight(32, 256, amax=10),
    }
    second = {
        f"{LAYER}.self_attn.k_proj.weight": weight(64, 256, amax=2),
        f"{LAYER}.self_attn.v_proj.weight": weight(64, 256, amax=0.25),
        f"{LAYER}.mlp.up_proj.weight": weight(576, 256, amax=4),
        f"{LAYER}.mlp.down_proj.weight": weight(300, 16384, amax=3),
        f"{LAYER}.mlp.experts.0.w3.weight": weight(32, 256, amax=0.0625),
        "lm_head.weight": weight(100, 256),
        "model.position_ids": torch.arange(64).reshape(1, 64),
    }
    folder = write_model(tmp_path / "modèle source", first, second)
    (folder / "tokenizer.json").write_bytes(b'{"a":\r\n1}')
    (folder / "pytorch_model.bin").write_bytes(b"stray")
    return folder, first | second


def test_fused_sets_share_the_global_scale_of_their_largest_member(model, tmp_path):
    quantctl("quantize", model[0], tmp_path / "out", "--format", "nvfp4:amax")
    tensors = read_model(tmp_path / "out")
    amaxes = {"self_attn.q_proj": 2, "self_attn.k_proj": 2, "self_attn.v_proj": 2}
    amaxes |= {"mlp.gate_proj": 4, "mlp.up_proj": 4, "mlp.down_proj": 3}
    amaxes |= {"mlp.experts.0.w1": 0.125, "mlp.experts.0.w3": 0.125, "mlp.experts.1.w1": 10}
    for name, amax in amaxes.items():
        module = f"{LAYER}.{name}"
        assert tensors[f"{module}.weight_global_scale"] == 1 / (torch.tensor([amax]).float() / 2688)
        assert sqnr(model[1][f"{module}.weight"], decode_nvfp4(tensors, module)) > 19.5


def test_other_tensors_and_side_files_are_untouched(model, tmp_path):
    before = read_files(model[0])
    result = quantctl("quantize", model[0], tmp_path / "out", "--format", "nvfp4")
    tensors = read_model(tmp_path / "out")
    kept = [name for name in model[1] if name in tensors]
    assert len(kept) == 6
    for name in kept:
        torch.testing.assert_close(tensors[name], model[1][name], rtol=0, atol=0)
    files = read_files(tmp_path / "out")
    assert files["tokenizer.json"] == before["tokenizer.json"]
    assert "pytorch_model.bin" not in files
    ignore = json.loads(files["config.json"])["quantization_config"]["ignore"]
    assert ignore[:3] == ["lm_head", "model.embed_tokens", f"{LAYER}.mlp.gate"]
    assert read_files(model[0]) == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["modèle source", "out"]
    for text in ("nvfp4:search", "kept: embedding", "kept: router", "kept: output head", "Device:"):
        assert text in result.stdout
    assert "pytorch_model.bin is not copied" in result.stderr
    assert re.search(r"100% +[\d.]+ \w?B/s +0:00 left", result.stderr)


@pytest.mark.parametrize("name", ["nvfp4", "fp8-block", "fp8-row", "fp8-tensor", "mxfp4"])
def test_every_route_and_back_end_gives_the_same_bytes(model, tmp_path, daemon, name):
    def run(label, *flags):
        report = quantctl_json("quantize", model[0], tmp_path / label, "--format", name, *flags)
        return read_files(tmp_path / label), report["shared_input"], report["shared_output"]

    expected, *shared = run("private", "--devices", "cpu")
    assert shared == [True, True] and "model.safetensors" in expected
    assert run("tcp", "--server", daemon.tcp) == (expected, False, False)
    flags = ["--devices=cpu:3", "--max-message-bytes=1MiB", "--max-queued-bytes=2MiB"]
    with Daemon(*flags, "--data-root", f"{tmp_path}:ro") as small:
        assert run("small", "--server", small.unix) == (expected, True, False)
        assert run("two", "--server", small.tcp, "--server", daemon.unix)[0] == expected


def test_dequantize_restores_a_plain_model_with_the_reported_error(model, tmp_path):
    report = quantctl_json("quantize", model[0], tmp_path / "out", "--format", "nvfp4")
    quantctl("dequantize", tmp_path / "out", tmp_path / "back", "--dtype", "f32")
    quantized, restored = read_model(tmp_path / "out"), read_model(tmp_path / "back")
    assert restored.keys() == model[1].keys()
    rows = [row for row in report["tensors"] if row["action"] == "quantize"]
    assert len(rows) == 9
    for row in rows:
        name = row["name"]
        assert torch.equal(restored[name], decode_nvfp4(quantized, name.removesuffix(".weight")))
        assert row["sqnr_db"] == pytest.approx(sqnr(model[1][name], restored[name]), abs=1e-3)
        worst = float((model[1][name].float() - restored[name]).abs().max())
        assert row["worst_error"] == pytest.approx(worst, rel=1e-4)
    assert json.loads((tmp_path / "back/config.json").read_text()) == {"model_type": "llama"}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_fp8_blocks_have_scales_that_are_powers_of_two(tmp_path, dtype):
    original = weight(576, 256, amax=0.01, dtype=dtype)
    # Its scale is smaller than any F16.
    original[:128, :128] /= 4096
    source = write_model(tmp_path / "in", {"a.weight": original})
    quantctl("quantize", source, tmp_path / "out", "--format", "fp8-block")
    quantctl("dequantize", tmp_path / "out", tmp_path / "back", "--dtype", "f32")
    tensors = read_model(tmp_path / "out")
    scale = tensors["a.weight_scale"]
    assert scale.dtype == (torch.float32 if dtype == torch.float16 else dtype)
    blocks = torch.nn.functional.pad(original.float(), (0, 0, 0, 64)).view(5, 128, 2, 128)
    assert torch.equal(scale.float(), (blocks.abs().amax((1, 3)) / 448).log2().ceil().exp2())
    spread = scale.float().repeat_interleave(128, 0).repeat_interleave(128, 1)[:576]
    codes = (original.float() / spread).to(torch.float8_e4m3fn)
    assert torch.equal(tensors["a.weight"].view(torch.uint8), codes.view(torch.uint8))
    assert torch.equal(read_model(tmp_path / "back")["a.weight"], codes.float() * spread)


def test_tiny_and_zero_blocks_get_usable_scales(tmp_path):
    values = weight(16, 64, amax=1e-3)
    values[0, :16], values[1, :16] = 0, 1e-9
    source = write_model(tmp_path / "in", {"a.weight": values})
    quantctl("quantize", source, tmp_path / "out", "--format", "nvfp4")
    scale = read_model(tmp_path / "out")["a.weight_scale"].view(torch.uint8)
    assert scale.min() >= 1 and scale.max() <= 0x7E


def test_dry_run_shows_skips_and_their_fused_partners(tmp_path):
    shapes = {"a.to_q": (64, 40), "a.to_k": (64, 64), "b.1.fc": (8, 32), "b.10.fc": (8, 32)}
    tensors = {f"{name}.weight": weight(*shape) for name, shape in shapes.items()}
    source = write_model(tmp_path / "in", tensors, config={"model_type": "novel"})
    flags = ["--format", "nvfp4", "--dry-run", "--skip", "b.1"]
    report = quantctl_json("quantize", source, tmp_path / "out", *flags)
    assert {row["name"]: row.get("reason") for row in report["tensors"]} == {
        "a.to_q.weight": "columns are not a multiple of 16",
        "a.to_k.weight": "fused with a layer that is kept",
        "b.1.fc.weight": "named by --skip",
        "b.10.fc.weight": None,
    }
    assert "novel" in report["warnings"][0]
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_reads_a_cache_of_links_with_a_config_as_editors_save_it(tmp_path, encoding):
    blobs = write_model(tmp_path / "blobs", {"a.weight": weight(4, 32)})
    text = '{\r\n"z": "NaN é😀", "model_type": "llama", "limit": [0.0, Infinity]}'
    (blobs / "config.json").write_bytes(text.encode(encoding))
    (tmp_path / "snapshot").mkdir()
    for path in blobs.iterdir():
        (tmp_path / "snapshot" / path.name).symlink_to(f"../blobs/{path.name}")
    quantctl("quantize", "snapshot/", "deep/out/", "--format", "nvfp4", cwd=tmp_path)
    config = json.loads((tmp_path / "deep/out/config.json").read_text(encoding="utf-8"))
    assert list(config.items())[:3] == list(json.loads(text).items())


def test_a_tensor_over_2_gib_streams_in_bounded_memory(tmp_path):
    rows, columns = 66_000, 16_384
    entry = {"dtype": "BF16", "shape": [rows, columns], "data_offsets": [0, rows * columns * 2]}
    header = json.dumps({"a.weight": entry}).encode()
    last = weight(1, columns)
    with open(tmp_path / "in.safetensors", "wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.seek((rows - 1) * columns * 2, os.SEEK_CUR)
        file.write(last.view(torch.uint8).numpy().tobytes())
    with Daemon() as daemon:
        command = ["quantize", tmp_path / "in.safetensors", tmp_path / "out", "--format=nvfp4:amax"]
        client = subprocess.Popen([QUANTCTL, *command, "--server", daemon.unix])
        peak = 0
        while client.poll() is None:
            peak = max(peak, memory(client.pid, "VmHWM"))
            time.sleep(0.02)
        assert client.returncode == 0
        assert 0 < peak < 1 << 30
        assert 0 < memory(daemon.process.pid, "VmHWM") < 3 << 29
    tensors = {name: tensor[-1:] for name, tensor in read_model(tmp_path / "out").items()}
    assert sqnr(last, decode_nvfp4(tensors, "a")) > 19.5
