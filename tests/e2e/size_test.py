"""`quantize --size`, as a user meets it. //client/checkpoint/fit has the tests of its choices."""

import json
import re
import shutil
import tarfile

import pytest
import torch

import quantd
from tests.support.jobs import Host
from tests.support.models import read_files, read_model
from tests.support.programs import ROOT, quantctl, quantctl_json, refusal
from tests.support.tiny import save_model, save_tokenizer

TOKENS = torch.randint(320, (8, 256), generator=torch.Generator().manual_seed(0))

pytestmark = pytest.mark.usefixtures("installed")


class Measured:
    def __init__(self, folder, model_type, **changes):
        self.model = save_tokenizer(save_model(folder / "model", model_type, **changes))
        self.text, self.errors = folder / "text.txt", folder / "errors.safetensors"
        self.text.write_text("\n".join(" ".join(map(str, row)) for row in TOKENS.tolist()))
        self.data = "--text", self.text, "--tokens=2048"
        self.first = self.run(folder / "first", "7bits", *self.data)

    def run(self, out, size, *flags):
        flags = "--size", size, "--for=vllm", "--errors", self.errors, *flags
        return quantctl_json("quantize", self.model, out, *flags)

    def divergence(self, out):
        return quantd.evaluate(out, self.model, text=self.text, tokens=2048)["kl_divergence"]


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return Measured(tmp_path_factory.mktemp("dense"), "llama", tie_word_embeddings=True)


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return Measured(tmp_path_factory.mktemp("moe"), "qwen3_moe")


def bytes_of(folder):
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


def weights(folder):
    return {name: data for name, data in read_files(folder).items() if "safetensors" in name}


@pytest.mark.parametrize("kind", ["dense", "moe"])
def test_it_fits_is_near_its_forecast_and_beats_one_scheme(request, tmp_path, kind):
    one, plain, out = request.getfixturevalue(kind), tmp_path / "plain", tmp_path / "out"
    flags = "--format=int4-32", "--for=vllm", "--statistics", one.errors
    quantctl("quantize", one.model, plain, *flags)
    size = one.run(out, bytes_of(plain))["size"]
    assert 0.98 * bytes_of(plain) < bytes_of(out) == size["bytes"] <= bytes_of(plain)
    found = one.divergence(out)
    assert found < 0.8 * one.divergence(plain)
    # No gradient tells of a router that turns to another expert.
    assert size["forecast_kl"] == pytest.approx(found, 0.5 if kind == "moe" else 0.3)
    quantctl("verify", out, "--against", one.model)


def test_headers_of_many_files_count_too(dense, tmp_path):
    dense.run(tmp_path / "out", "260KB", "--max-file-bytes=20KB")
    assert len(list(tmp_path.glob("out/*.safetensors"))) > 8
    assert 250_000 < bytes_of(tmp_path / "out") <= 260_000


def test_a_stored_table_needs_no_model_run_and_gives_the_same_bytes(dense, tmp_path, monkeypatch):
    monkeypatch.setenv("QUANTD_PYTHON", "/nonexistent")
    dense.run(tmp_path / "again", "7bits")
    assert read_files(tmp_path / "again") == read_files(dense.model.parent / "first")
    job = "quantize", dense.model, tmp_path / "parts", "--size=7bits", "--for=vllm"
    flags = "--statistics", dense.errors, "--max-file-bytes=100KB"
    for part in range(2):
        quantctl(*job, *flags, f"--shard={part}/2")
    dense.run(tmp_path / "whole", "7bits", flags[2])
    assert read_files(tmp_path / "parts") == read_files(tmp_path / "whole")


def test_every_device_makes_the_same_choice(dense, tmp_path, daemon):
    statistics = tmp_path / "statistics.safetensors"
    quantctl("calibrate", dense.model, statistics, *dense.data)
    flags = "--size=7bits", "--for=vllm", "--statistics", statistics
    quantctl("quantize", dense.model, tmp_path / "cpu", *flags, "--devices=cpu")
    quantctl("quantize", dense.model, tmp_path / "any", *flags, "--server", daemon.tcp)
    assert read_files(tmp_path / "cpu") == read_files(tmp_path / "any")
    assert weights(tmp_path / "cpu") == weights(dense.model.parent / "first")


def test_the_curve_falls_and_foretells_each_size(dense, tmp_path):
    curve = dense.first["size"]["curve"]
    errors = [point["forecast_kl"] for point in curve]
    assert len(curve) > 10 and errors == sorted(errors, reverse=True)
    size = dense.run(tmp_path / "out", curve[6]["bytes"], "--dry-run")["size"]
    assert size["forecast_kl"] == pytest.approx(errors[6], 0.05)
    flags = "--size=7bits", "--errors", dense.errors, "--dry-run"
    said = quantctl("quantize", dense.model, tmp_path / "out", *flags).stdout
    assert re.search(r"Curve: +bits +size +forecast KL\n( +[\d.]+ +[\d.]+ kB +\S+\n){9}", said)
    assert not list(tmp_path.iterdir())


def test_the_page_and_the_card_say_what_was_chosen(dense, tmp_path):
    out, page = tmp_path / "<b>out", tmp_path / "report.html"
    layers = dense.run(out, "7bits", "--report", page)["size"]["layers"]
    html, card = page.read_text(), (out / "README.md").read_text()
    assert "<polyline" in html and "&lt;b&gt;out" in html and "<b>out" not in html
    assert html.count("a forecast KL of") == len(layers) == 16
    assert "--size 7bits" in card and "forecast KL divergence" in card
    assert all(f"`{one['scheme']}`" in card for one in layers if one["scheme"] != "keep")


def test_a_size_too_small_is_refused_before_any_work_with_one_that_is_met(dense, tmp_path):
    job = "quantize", dense.model, tmp_path / "out", "--for=vllm", "--errors", tmp_path / "e"
    line = refusal(*job, "--size=2bits")
    assert not list(tmp_path.iterdir())
    for size in re.search(r"can is (\d+) bytes, or ([\d.]+bits)", line).groups():
        dense.run(tmp_path / size, size)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--size=5", "as 130MB, 7.5GiB or 4.5bits"),
        ("--size=1GB", "unquantized"),
        ("--size=6bits --format=nvfp4", "--size"),
        ("--size=6bits --dialect=modelopt", "only the compressed-tensors dialect"),
        ("--size=6bits --no-backward", "backward"),
        ("--size=7bits --skip=model", "no layer that it may quantize"),
        ("--size=7bits --set=embedding=int8", "with --for vllm it finds some"),
        ("--format=nvfp4 --errors=e", "--size"),
    ],
)
def test_flags_that_cannot_be_are_refused(dense, tmp_path, flags, words):
    assert words in refusal("quantize", dense.model, tmp_path / "out", *flags.split())


def test_a_quantized_source_that_fits_is_not_cast_again(dense, tmp_path):
    quantctl("quantize", dense.model, tmp_path / "fp8", "--format=fp8-row")
    job, size = ("quantize", tmp_path / "fp8", tmp_path / "out"), bytes_of(tmp_path / "fp8")
    assert "as it is" in refusal(*job, "--size", size)
    assert quantctl_json(*job, "--size", size - 1, "--dry-run")["size"]["bytes"] < size


def test_a_forecast_says_what_it_leaves_out(dense, tmp_path):
    whole = dense.run(tmp_path / "a", "8bits", "--set=mlp=int3-32")["size"]
    assert "forecast_is_partial" not in whole
    assert whole["forecast_kl"] > 2 * dense.first["size"]["forecast_kl"]
    page = tmp_path / "page.html"
    size = dense.run(tmp_path / "b", "8bits", "--set=mlp=mxfp4", "--report", page)["size"]
    assert size["forecast_is_partial"]
    assert "not counting the error" in page.read_text()


def test_the_wrong_file_is_refused_and_left_alone(dense, moe, tmp_path):
    job, forward = ("quantize", dense.model, tmp_path / "out", "--size=7bits"), tmp_path / "f"
    quantctl("calibrate", dense.model, forward, "--tokens=64", "--no-backward")
    assert "these statistics have none" in refusal(*job, "--statistics", forward)
    assert "no table of errors" in refusal(*job, "--errors", forward)
    assert "another model" in refusal(*job, "--errors", moe.errors)
    (tmp_path / "other.txt").write_text("1 2 3")
    other = "--text", tmp_path / "other.txt"
    assert "was measured on" in refusal(*job, "--errors", dense.errors, *other)
    changed = save_tokenizer(save_model(tmp_path / "changed", seed=1, tie_word_embeddings=True))
    assert "another model" in refusal("quantize", changed, *job[2:], "--errors", dense.errors)
    assert not (tmp_path / "out").exists()


def test_python_and_a_remote_job_write_the_same(dense, tmp_path):
    first, options = (
        dense.first["size"],
        {"loaders": ["vllm"], "size": dense.first["size"]["bytes"]},
    )
    report = quantd.quantize_checkpoint(dense.model, tmp_path / "a", errors=dense.errors, **options)
    assert report["size"]["layers"] == first["layers"]
    (tmp_path / "host").mkdir()
    with Host(tmp_path / "host", "--devices=auto") as host:
        model, text = shutil.copytree(dense.model, host.root / "model"), host.root / "text.txt"
        shutil.copy(dense.text, text)
        flags = "--size=7bits", "--for=vllm", "--text", text, "--tokens=2048"
        host.run("quantize", model, host.root / "out", *flags, "--errors", host.root / "errors")
    assert weights(host.root / "out") == weights(tmp_path / "a")
    flags = "--size=7bits", "--for=vllm", "--errors", host.root / "errors", "--dry-run"
    assert quantctl_json("quantize", model, tmp_path / "b", *flags)["size"] == first


def test_stored_samples_are_read_and_made_again(tmp_path):
    for name in ("release-0.2.0", "sizes-version-1"):
        with tarfile.open(ROOT / f"tests/data/{name}.tar.xz") as archive:
            archive.extractall(tmp_path, filter="data")
    source, stored = tmp_path / "llama", tmp_path / "sized"
    quantctl("verify", stored, "--against", source)
    quantctl("dequantize", stored, tmp_path / "back")
    torch.testing.assert_close(
        read_model(tmp_path / "back"), read_model(tmp_path / "sized-wide"), rtol=0, atol=0
    )
    flags = "--size=6.5bits", "--for=vllm", "--errors", tmp_path / "errors.safetensors"
    report = quantctl_json("quantize", source, tmp_path / "again", *flags)
    assert report["size"] == json.loads((tmp_path / "sized.json").read_text())["size"]
    assert weights(tmp_path / "again") == weights(stored)
