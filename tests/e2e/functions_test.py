"""Checkpoint jobs and a private daemon, from Python."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import quantd
from tests.support.models import read_files, read_model, weight, write_model
from tests.support.programs import quantctl, wait_for

pytestmark = pytest.mark.usefixtures("installed")


@pytest.fixture
def source(tmp_path):
    return write_model(tmp_path / "in", {f"{name}.weight": weight(64, 128) for name in "abc"})


def test_the_functions_do_what_the_commands_do(source, tmp_path):
    steps, out = [], tmp_path / "out"
    report = quantd.quantize_checkpoint(
        source,
        out,
        format="nvfp4",
        settings={"a": "fp8-row"},
        skip=["b"],
        progress=lambda *step: steps.append(step),
    )
    assert [row.get("format") for row in report["tensors"]] == ["fp8-row", None, "nvfp4:search"]
    assert steps[-1][0] == steps[-1][1] > 0
    quantctl("quantize", source, tmp_path / "same", "--format=nvfp4", "--set=a=fp8-row", "--skip=b")
    assert read_files(out) == read_files(tmp_path / "same")
    assert len(quantd.verify_checkpoint(out, against=source)["tensors"]) == 2
    quantd.dequantize_checkpoint(out, tmp_path / "back", dtype="f32")
    assert read_model(tmp_path / "back")["c.weight"].shape == (64, 128)


def test_refusals_are_raised_and_warnings_are_warned(source, tmp_path):
    with pytest.raises(quantd.InvalidArgumentError, match="nvfp5"):
        quantd.quantize_checkpoint(source, tmp_path / "out", format="nvfp5")
    with pytest.warns(UserWarning, match="sglang"):
        quantd.quantize_checkpoint(source, tmp_path / "out", format="mxfp8", gpus=["H100"])
    other = write_model(tmp_path / "other", {f"{n}.weight": -weight(64, 128) for n in "abc"})
    with pytest.raises(quantd.InvalidArgumentError, match=r"a\.weight") as caught:
        quantd.verify_checkpoint(tmp_path / "out", against=other)
    assert len(caught.value.report["faults"]) == 3


def children(pid):
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    return {child for one in lists for child in one.read_text().split()}


def test_a_private_daemon_stops_with_its_client():
    before = children(os.getpid())
    with quantd.Client.private(devices="cpu") as client:
        (q,) = client.quantize([weight(2, 32)], "mxfp8")
        assert q.data.shape == (2, 32) and len(children(os.getpid()) - before) == 1
    assert children(os.getpid()) == before
    with pytest.raises(quantd.InvalidArgumentError, match="did not start"):
        quantd.Client.private(devices="abacus")


@pytest.mark.parametrize(
    "fork", ["", "os.fork() or input()", "ctypes.CDLL(None).fork() or input()"]
)
def test_a_private_daemon_does_not_outlive_a_killed_process(fork):
    code = "import ctypes, os, quantd; client = quantd.Client.private(devices='cpu')\n"
    code += f"{fork}\nprint(client._daemon.address, flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    # The fork lives until the pipes are closed.
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as process:
        socket = Path(process.stdout.readline().strip().removeprefix("unix:"))
        (daemon,) = [one for one in children(process.pid) if program_of(one).endswith("/quantd")]
        assert socket.is_socket() and socket.parent == Path("/tmp")
        process.kill()
        wait_for(lambda: not program_of(daemon))
    assert not socket.exists()


def program_of(pid):
    """Empty once the process has ended."""
    link = f"/proc/{pid}/exe"
    return os.path.realpath(link) if os.path.exists(link) else ""


@pytest.mark.parametrize(
    "odd",
    [
        {"statistics": ""},
        {"statistics": False},
        {"min_sqnr": True},
        {"min_sqnr": ""},
        {"min_sqnr": float("nan")},
        {"overwrite": "no"},
        {"dry_run": "False"},
        {"skip": [None]},
        {"skip": {"a"}},
        {"loaders": [""]},
        {"settings": {"a": None}},
        {"tp": 1.5},
        {"tp": 0},
        {"report": True},
        {"shard": 0},
        {"server": ""},
        {"token_file": False},
        {"progress": True},
        {"over_write": True},
    ],
    ids=str,
)
def test_an_odd_value_is_refused_by_its_name(source, tmp_path, odd):
    (name,) = odd
    with pytest.raises(quantd.InvalidArgumentError, match=name.replace("_", ".")):
        quantd.quantize_checkpoint(source, tmp_path / "out", format="mxfp8", **odd)
    assert list(tmp_path.iterdir()) == [source]


def test_a_keyword_takes_what_its_flag_does(source, tmp_path, daemon):
    flags = {"max_file_bytes": "9KB", "shard": "0/1", "tp": "1", "min_sqnr": 1, "skip": "b"}
    flags |= {"set": ["c=fp8-row"], "server": [daemon.unix], "report": tmp_path / "report.json"}
    report = quantd.quantize_checkpoint(source, tmp_path / "out", format="mxfp8", **flags)
    assert report == json.loads((tmp_path / "report.json").read_text()) and report["files"] == 3
    assert [row.get("format") for row in report["tensors"]] == ["mxfp8:rceil", None, "fp8-row"]


def test_a_spec_gives_its_stages_in_order_and_then_its_result(source, tmp_path):
    spec = {"source": str(source), "destination": str(tmp_path / "out"), "format": "mxfp8"}
    printed = quantctl("run-spec", input=json.dumps({"quantize": spec | {"min_sqnr": 1}})).stdout
    *events, last = map(json.loads, printed.splitlines())
    stages = [event["stage"]["kind"].removeprefix("KIND_") for event in events if "stage" in event]
    assert stages == ["OPEN", "CHECK", "MEASURE", "PLAN", "WRITE", "PUBLISH"]
    assert json.loads(last["result"]["report"])["published"]
    printed = quantctl(
        "run-spec", input=json.dumps({"quantize": spec | {"fast": 1}}), code=2
    ).stdout
    assert json.loads(printed)["result"]["code"] == 3
