"""What earlier releases stored still opens whole. tests/data/README.md says how it was made."""

import hashlib
import json
import os
import re
import tarfile

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from tests.support.models import read_files, read_model
from tests.support.programs import ROOT, quantctl, quantctl_json

# For each folder, the source and the flags that made it.
FIRST_CHECKPOINTS = {
    **{name: f"llama --format={name}" for name in ("fp8-tensor", "fp8-row", "fp8-block")},
    **{name: f"llama --format={name}" for name in ("mxfp8", "mxfp4", "nvfp4")},
    "fp8-block@fp8": "llama --format=fp8-block --dialect=fp8",
    "nvfp4@modelopt": "llama --format=nvfp4 --dialect=modelopt",
    "mxfp4@mxfp4": "gpt_oss --format=mxfp4 --dialect=mxfp4",
}
CALIBRATED = "llama --statistics=statistics-llama.safetensors"
CALIBRATED_MOE = "qwen3_moe --statistics=statistics-qwen3_moe.safetensors"
CHECKPOINTS = {
    **{name: f"llama --format={name}" for name in ("nvfp4-w4a4", "int4", "int4-32")},
    "mixed": "llama --recipe=nvfp4-mixed",
    "mixed@modelopt": "llama --recipe=nvfp4-mixed --dialect=modelopt",
    "mixed-kv": "llama --recipe=nvfp4-mixed --kv-cache=fp8",
    "mixed-kv@modelopt": "llama --recipe=nvfp4-mixed --kv-cache=fp8 --dialect=modelopt",
    "calibrated-nvfp4-w4a4-kv": f"{CALIBRATED} --format=nvfp4-w4a4 --kv-cache=fp8",
    "calibrated-int4-32": f"{CALIBRATED} --format=int4-32",
    "calibrated-mxfp4": f"{CALIBRATED} --format=mxfp4",
    "moe-mixed": "qwen3_moe --recipe=nvfp4-mixed",
    "moe-mixed@modelopt": "qwen3_moe --recipe=nvfp4-mixed --dialect=modelopt",
    "moe-experts": "qwen3_moe --recipe=nvfp4-experts",
    "moe-calibrated-mixed-kv": f"{CALIBRATED_MOE} --recipe=nvfp4-mixed --kv-cache=fp8",
}
CASTS = {
    "cast-int4": "--format=int4",
    "cast-nvfp4": "--format=nvfp4:subnormal --scale-layout=swizzled --orientation=both "
    "--stochastic-seed=7",
}
JOB = ["--format=nvfp4", "--max-file-bytes=3000"]
TEXT = ["--text=text.txt", "--tokens=512", "--devices=cpu"]


def stored_by(*releases):
    return pytest.mark.parametrize("stored", releases, indirect=True)


@pytest.fixture
def stored(request, tmp_path, monkeypatch):
    """A release's samples, in the working folder."""
    with tarfile.open(ROOT / f"tests/data/release-{request.param}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    # Resume state goes by files' times to the nanosecond, which tarfile rounds.
    for name, time in read_json(tmp_path / "times.json").items():
        os.utime(tmp_path / name, ns=(time, time))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def read_json(path):
    return json.loads(path.read_text())


def weights(folder):
    files = {name: data for name, data in read_files(folder).items() if ".safetensors" in name}
    assert "model.safetensors.index.json" in files
    return files


def assert_restores_as_it_did(stored, name, restored):
    expected = read_json(stored / "restored.json")[name]
    assert hashlib.sha256(restored.read_bytes()).hexdigest() == expected


def read_and_make_again(stored, name, job):
    source, *flags = job.split()
    quantctl("verify", name, "--against", source)
    quantctl("dequantize", name, "back")
    assert_restores_as_it_did(stored, name, stored / "back/model.safetensors")
    quantctl("quantize", source, "again", *flags, "--for=none")
    return stored / "again"


@pytest.mark.parametrize("name", FIRST_CHECKPOINTS)
@stored_by("0.1.0")
def test_a_checkpoint_is_read_and_its_weights_are_made_again(stored, name):
    again = read_and_make_again(stored, name, FIRST_CHECKPOINTS[name])
    # The scales of fp8-block are now powers of two.
    assert (weights(again) == weights(stored / name)) != name.startswith("fp8-block")


@pytest.mark.parametrize("name", CHECKPOINTS)
@stored_by("0.2.0")
def test_a_checkpoint_is_read_and_its_files_are_made_again(stored, name):
    expected, version = read_files(stored / name), quantctl("--version").stdout.split()[1]
    # This dialect names the release that wrote it.
    for config in ("config.json", "hf_quant_config.json") * name.endswith("@modelopt"):
        producer = rb'("name": "quantd",\s+"version": ")0\.2\.0'
        expected[config], count = re.subn(producer, rb"\g<1>" + version.encode(), expected[config])
        assert count == 1
    found = read_files(read_and_make_again(stored, name, CHECKPOINTS[name]))
    # A mix's groups now name their layers in another way, and a card may warn of a loader.
    for files in (found, expected):
        files.pop("README.md", None)
        config = files["config.json"] = json.loads(files["config.json"])
        for group in config["quantization_config"]["config_groups"].values():
            group["targets"] = "Linear" in group["targets"]
    assert found == expected


@pytest.mark.parametrize("name", ["cast-nvfp4", "cast-mxfp6", "cast-fp8-group"])
@stored_by("0.1.0")
def test_a_cast_file_is_read(stored, name):
    quantctl("dequantize", f"{name}.safetensors", "back.safetensors")
    assert_restores_as_it_did(stored, name, stored / "back.safetensors")


@pytest.mark.parametrize("name", CASTS)
@stored_by("0.2.0")
def test_a_cast_file_is_read_and_made_again(stored, name):
    old, again = stored / f"{name}.safetensors", stored / "again.safetensors"
    quantctl("dequantize", old, "back.safetensors")
    assert_restores_as_it_did(stored, name, stored / "back.safetensors")
    quantctl("cast", "tensors.safetensors", again, *CASTS[name].split())
    assert again.read_bytes() == old.read_bytes()


def assert_has_all_of(new, old, tolerance=1e-6, path=""):
    """Fields may be added. Those that tell of the run or of a program keep only their type."""
    if re.fullmatch(r"/(seconds|devices|destination|quantd_version|loaders/\w+/version)", path):
        assert type(new) is type(old), path
    elif isinstance(old, dict):
        for key in old:
            assert_has_all_of(new[key], old[key], tolerance, f"{path}/{key}")
    elif path == "/warnings":
        assert isinstance(new, list)
    elif isinstance(old, list):
        for index, (one, other) in enumerate(zip(new, old, strict=True)):
            assert_has_all_of(one, other, tolerance, f"{path}/{index}")
    elif isinstance(old, float):
        assert new == pytest.approx(old, rel=tolerance), path
    else:
        assert (new, type(new)) == (old, type(old)), path


@pytest.mark.parametrize(
    ("stored", "name", "command"),
    [
        ("0.1.0", "report", "quantize llama again --format=nvfp4"),
        ("0.1.0", "verify", "verify nvfp4 --against llama"),
        ("0.2.0", "report", f"quantize {CHECKPOINTS['calibrated-nvfp4-w4a4-kv']} again"),
        ("0.2.0", "verify", "verify mixed-kv --against llama"),
        ("0.1.0", "bench", "bench --merge bench.json"),
        ("0.2.0", "bench", "bench --merge bench.json"),
    ],
    indirect=["stored"],
    ids=lambda value: value.split()[0],
)
def test_reports_keep_their_fields(stored, name, command):
    new, old = quantctl_json(*command.split()), read_json(stored / f"{name}.json")
    assert_has_all_of(new, old | {"version": 2} if name == "bench" else old)
    if name == "bench":
        # A merge judges the rows again, and these have a spread of over 50%.
        (device,), (judged,) = old["devices"], new["devices"]
        assert judged["noise"] > 0.5
        assert_has_all_of(judged, device | {"verdict": "inconclusive", "noise": judged["noise"]})


@pytest.mark.usefixtures("installed")
@stored_by("0.2.0")
def test_evaluate_gives_the_figures_that_it_gave(stored):
    report = quantctl_json("evaluate", "mixed-kv", "--against", "llama", *TEXT)
    # Another CPU sums in another order, which moves some activations to the next code.
    assert_has_all_of(report, read_json(stored / "evaluate.json"), tolerance=0.03)


def statistics_in(path):
    with safe_open(path, "pt") as file:
        about = json.loads(file.metadata()["quantd.statistics"])
    tensors = {name: tensor.float() for name, tensor in load_file(path).items()}
    # An eigenvector's sign is free.
    return about, {k: v @ v.T if k.endswith("/low_rank") else v for k, v in tensors.items()}


@pytest.mark.usefixtures("installed")
@pytest.mark.parametrize("source", ["llama", "qwen3_moe"])
@stored_by("0.2.0")
def test_calibrate_gives_the_statistics_that_it_gave(stored, source):
    path = stored / f"statistics-{source}.safetensors"
    old_about, old = statistics_in(path.rename("old.safetensors"))
    report = quantctl_json("calibrate", source, path.name, *TEXT, "--no-backward")
    if source == "llama":
        assert_has_all_of(report, read_json(stored / "calibrate.json"))
    about, new = statistics_in(path)
    assert_has_all_of(
        about, {k: v for k, v in old_about.items() if k not in ("version", "identity")}
    )
    assert len(old) >= 18
    # Their last bits are PyTorch's, and so differ from one CPU to another.
    for name, tensor in old.items():
        assert new[name].shape == tensor.shape, name
        tolerance = 0.02 if name.endswith("/low_rank") else 1e-4
        assert (new[name] - tensor).norm() <= tolerance * tensor.norm(), name


@stored_by("0.2.0")
def test_old_statistics_are_refused_for_a_quantized_copy_and_lose_their_unsound_ranges(stored):
    flags = ["--format=nvfp4-w4a4", "--statistics", "statistics-llama.safetensors"]
    quantctl("quantize", "llama", "fp8", "--format=fp8-row")
    assert "nothing shows" in quantctl("quantize", "fp8", "out", *flags, code=2).stderr
    # So that release saw Gemma 4's last layers.
    module, tensors = "model.layers.0.mlp.down_proj", load_file(flags[-1])
    tensors = {k: v.clone() for k, v in tensors.items() if not k.startswith(f"{module}/")}
    tensors |= {f"{module}/tokens": torch.tensor([2]), f"{module}/amax": torch.tensor([1e-3])}
    with safe_open(flags[-1], "pt") as file:
        save_file(tensors, "few.safetensors", file.metadata())
    done = quantctl("quantize", "llama", "few", *flags[:-1], "few.safetensors")
    assert "is of version 1" in done.stderr and f"such as {module}" in done.stderr
    quantctl("quantize", "llama", "none", flags[0])
    scales = [read_model(stored / one)[f"{module}.input_global_scale"] for one in ("few", "none")]
    assert scales[0] == scales[1]


def finish_the_half_done_job(stored, flags, parts=None):
    """An earlier release's workspace is scratch: none of its files need be kept."""
    assert list(stored.glob("half/.quantd-*/output/*.safetensors"))
    for shard in [[f"--shard={part}/2"] for part in parts] if parts else [[]]:
        quantctl("quantize", "llama", "half/out", *flags, *shard)
    left = [path.name for path in (stored / "half").iterdir()]
    assert [name for name in left if not (parts and name.endswith(".done"))] == ["out"]
    quantctl("quantize", "llama", "expected", *flags)
    assert read_files(stored / "half/out") == read_files(stored / "expected")


@pytest.mark.parametrize("parts", [None, (0, 1), (1, 0)], ids=["whole", "parts", "parts_reversed"])
@stored_by("0.1.0", "0.2.0")
def test_a_half_done_job_is_finished(stored, parts):
    finish_the_half_done_job(stored, JOB, parts)
    assert weights(stored / "half/out") == weights(stored / "parts/out")


@pytest.mark.parametrize(
    "flags",
    [[*JOB, "--skip=model.layers.0.mlp.down_proj"], ["--format=nvfp4:amax", JOB[1]]],
    ids=["skip", "rule"],
)
@stored_by("0.1.0", "0.2.0")
def test_a_half_done_job_lends_no_wrong_file_to_one_with_other_options(stored, flags):
    finish_the_half_done_job(stored, flags)
    assert weights(stored / "half/out") != weights(stored / "parts/out")
