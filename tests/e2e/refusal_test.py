"""Bad input and faults: one clear line, an untouched source, and no output."""

import json
import resource
import signal
import socket
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from tests.support.models import read_files, read_model, weight, write_model
from tests.support.programs import QUANTCTL, Daemon, quantctl, quantctl_json, refusal, wait_for


@pytest.fixture
def source(tmp_path):
    return write_model(tmp_path / "in", {"a.weight": weight(64, 64)})


def refuse(source, *flags, code=2):
    before = read_files(source.parent), sorted(source.parent.iterdir())
    line = refusal("quantize", source, source.parent / "out", "--format=nvfp4", *flags, code=code)
    assert (read_files(source.parent), sorted(source.parent.iterdir())) == before
    return line


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda data: data[:-1], "truncated: the file ends inside tensor a.weight"),
        (lambda data: data[:20], "truncated inside its header"),
        (lambda data: b"", "truncated: 0 bytes are too few"),
        (lambda data: data + b"x", "1 bytes follow the last tensor"),
        (lambda data: data.replace(b'"dtype":', b'"dtype";'), "not valid JSON"),
        (lambda data: data.replace(b"BF16", b"BF17"), "unknown dtype"),
        (lambda data: data[:8] + b" " + data[8:].replace(b"} ", b"}", 1), "not a safetensors file"),
        (lambda data: b"PK\3\4" + data, "not a safetensors file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_spoiled_file_is_named(source, spoil, cause):
    path = source / "model.safetensors"
    path.write_bytes(spoil(path.read_bytes()))
    line = refuse(source)
    assert str(path) in line and cause in line


def test_every_fault_of_the_headers_is_reported_at_once(tmp_path):
    source = write_model(tmp_path / "in", *({f"{name}.weight": weight(4, 32)} for name in "abc"))
    save_file({"other": weight(4, 32)}, source / "model-00002-of-00003.safetensors")
    last = source / "model-00003-of-00003.safetensors"
    last.write_bytes(last.read_bytes()[:-4])
    errors = quantctl("quantize", source, tmp_path / "out", "--format=nvfp4", code=2).stderr
    assert "00003-of-00003.safetensors: truncated" in errors
    assert "00002-of-00003.safetensors: lacks tensor b.weight" in errors


@pytest.mark.parametrize("name", ["nvfp4", "fp8-block"])
@pytest.mark.parametrize(
    ("tensor", "poison"), [("b.weight", "nan"), ("b.weight", "-inf"), ("lm_head.weight", "nan")]
)
def test_a_nan_weight_is_named(tmp_path, name, tensor, poison):
    tensors = {key: weight(64, 64) for key in ("a.weight", "b.weight", "lm_head.weight")}
    tensors[tensor][63, 5] = float(poison)
    source = write_model(tmp_path / "in", tensors)
    line = refusal("quantize", source, tmp_path / "out", "--format", name)
    assert f"tensor {tensor} holds a NaN" in line
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize(
    ("name", "cause"),
    [("int7", "fp8-block"), ("nvfp4:best", "amax, search"), ("mx4", "no loader reads")],
)
def test_an_unusable_format_is_named_with_the_choices(source, tmp_path, name, cause):
    line = refusal("quantize", source, tmp_path / "out", "--format", name)
    assert name in line and cause in line


def test_a_missing_source_and_a_broken_config_are_named(source, tmp_path):
    assert "nowhere: No such file" in refuse(tmp_path / "nowhere")
    (source / "config.json").write_text('{"a": 1,}')
    assert "config.json: not valid JSON" in refuse(source)


def test_an_unreachable_daemon_is_named_and_done_without(source, daemon):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unheard.getsockname()[1]}"
        assert f"cannot reach a daemon at {address}" in refuse(source, "--server", address, code=1)
        job = ["quantize", source, source.parent / "out", "--format=nvfp4"]
        assert address in quantctl(*job, "--server", address, "--server", daemon.tcp).stderr


def test_nothing_is_replaced_unasked(source, tmp_path):
    out = tmp_path / "out"
    out.mkdir()
    quantctl("quantize", source, out, "--format=mxfp8")
    assert "--overwrite" in refuse(source)
    quantctl("quantize", source, out, "--format=nvfp4", "--overwrite")
    assert "a.weight_packed" in read_model(out)
    line = refusal("quantize", out / "model.safetensors", tmp_path / "again", "--format=nvfp4")
    assert "quantized already" in line
    for target in (source, tmp_path):
        line = refusal("quantize", source, target, "--format=nvfp4", "--overwrite")
        assert "would replace the source" in line
    assert (
        "would be refused"
        in quantctl("quantize", source, out, "--format=nvfp4", "--dry-run").stderr
    )
    (out / "model_best.safetensors").touch()
    assert "holds model_best.safetensors, which --overwrite would delete" in refuse(
        source, "--overwrite"
    )
    assert "of the source" in refuse(source, "--dry-run", "--report", source / "config.json")
    assert "outside the output" in refuse(source, "--overwrite", "--report", out / "config.json")


def test_a_folder_that_was_saved_twice_is_not_guessed_at(tmp_path):
    source = write_model(tmp_path / "in", {"a.weight": weight(4, 32)}, {"b.weight": weight(4, 32)})
    save_file({"new.weight": weight(4, 32)}, source / "model.safetensors")
    assert "holds two models" in refuse(source)
    for stale in source.glob("model-*"):
        stale.rename(source / f"adapter_{stale.name}")
    report = quantctl_json("quantize", source, tmp_path / "out", "--format=mxfp8")
    assert [row["name"] for row in report["tensors"]] == ["new.weight"]
    assert (tmp_path / "out/adapter_model-00001-of-00002.safetensors").exists()


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda tensors: tensors.pop("a.weight_global_scale"), "a.weight_global_scale is missing"),
        (lambda tensors: tensors["a.weight_global_scale"].zero_(), "a.weight_global_scale is 0"),
        (lambda tensors: tensors.pop("a.weight_packed"), "no quantized weight"),
        (lambda tensors: tensors.update({"a.weight_scale": torch.ones(64, 4)}), "F8_E4M3 [64,4]"),
    ],
)
def test_dequantize_does_not_guess(source, tmp_path, spoil, cause):
    quantctl("quantize", source, tmp_path / "out", "--format=nvfp4")
    tensors = {name: tensor.clone() for name, tensor in read_model(tmp_path / "out").items()}
    spoil(tensors)
    config = json.loads((tmp_path / "out/config.json").read_text())
    spoiled = write_model(tmp_path / "spoiled", tensors, config=config)
    assert cause in quantctl("dequantize", spoiled, tmp_path / "back", code=2).stderr
    assert not (tmp_path / "back").exists()


def test_a_failed_write_leaves_nothing(source, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    command = ["quantize", source, tmp_path / "out", "--format=nvfp4"]
    assert "File too large" in quantctl(*command, code=1, preexec_fn=limit).stderr
    assert list(tmp_path.iterdir()) == [source]


def start_long_job(tmp_path, *flags):
    """Returns once the job has begun to write."""
    tensors = {"a.weight": torch.ones(8192, 16384, dtype=torch.bfloat16)}
    command = [
        "quantize",
        write_model(tmp_path / "in", tensors),
        tmp_path / "out",
        "--format=nvfp4",
    ]
    job = subprocess.Popen([QUANTCTL, *command, *flags], stderr=subprocess.PIPE, text=True)
    wait_for(lambda: list(tmp_path.glob(".quantd-*/started/*")))
    return job


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_job_leaves_no_output_and_no_daemon(tmp_path, ending):
    job = start_long_job(tmp_path, "--devices=cpu")
    (child,) = Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()
    arguments = Path(f"/proc/{child}/cmdline").read_text().split("\0")
    job.send_signal(ending)
    # The daemon shares the pipe, so this returns only when it has gone too.
    job.communicate(timeout=60)
    assert job.returncode == (-ending if ending == signal.SIGKILL else 1)
    assert not Path(arguments[2].removeprefix("unix:")).exists()
    assert not (tmp_path / "out").exists() and not list(tmp_path.glob(".*/*/config.json"))
    assert ending == signal.SIGKILL or list(tmp_path.iterdir()) == [tmp_path / "in"]


def test_a_lost_daemon_is_named(tmp_path):
    with Daemon("--devices=cpu") as daemon:
        job = start_long_job(tmp_path, "--server", daemon.tcp, "--reconnect-seconds=1")
        daemon.process.kill()
        assert f"lost the daemon at {daemon.tcp}" in job.communicate(timeout=60)[1]
    assert job.returncode == 1
    assert list(tmp_path.iterdir()) == [tmp_path / "in"]


def test_a_lost_daemons_slabs_go_to_the_others(tmp_path):
    with Daemon("--devices=cpu") as doomed, Daemon("--devices=cpu") as other:
        job = start_long_job(tmp_path, "--server", doomed.tcp, "--server", other.tcp)
        wait_for(lambda: doomed.metric("quantd_memory_used_bytes") > 0)
        doomed.process.kill()
        job.communicate(timeout=120)
    assert job.returncode == 0
    assert read_model(tmp_path / "out")["a.weight_packed"].unique().tolist() == [0x77]
