"""A calibration that is stopped, or whose destination is taken, leaves and loses nothing."""

import os
import signal
import stat
import subprocess
from pathlib import Path

import pytest

from tests.support.models import read_files
from tests.support.programs import QUANTCTL, quantctl, quantctl_json, wait_for
from tests.support.tiny import save_model, save_tokenizer

pytestmark = pytest.mark.usefixtures("installed")
TEXT = "7 11 13 " * 20


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = save_tokenizer(save_model(tmp_path_factory.mktemp("leaks") / "model"))
    (folder / "patients.txt").write_text(TEXT)
    return folder


def start(model, tmp_path, *command):
    """Returns once the model's worker has started."""
    (tmp_path / "tmp").mkdir()
    flags = ["--text", model / "patients.txt", "--tokens=32", "--devices=cpu", "--json"]
    process = subprocess.Popen(
        [QUANTCTL, *command, *flags],
        env=os.environ | {"TMPDIR": str(tmp_path / "tmp")},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    )
    children = Path(f"/proc/{process.pid}/task/{process.pid}/children")
    wait_for(lambda: any(map(is_a_ready_worker, children.read_text().split())))
    return process


def is_a_ready_worker(pid):
    folder = Path("/proc", pid)
    if b"quantd._model" not in (folder / "cmdline").read_bytes():
        return False
    caught = int((folder / "status").read_text().partition("SigCgt:")[2].split()[0], 16)
    return caught >> (signal.SIGTERM - 1) & 1


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
@pytest.mark.parametrize(
    "command",
    [
        "calibrate {0} {1}",
        "quantize {0} {1} --format=int4 --calibrate",
        "evaluate {0} --against {0}",
    ],
)
def test_a_run_that_is_ended_leaves_nothing(model, tmp_path, command, ending):
    process = start(model, tmp_path, *command.format(model, tmp_path / "out").split())
    assert not any(TEXT.encode() in data for data in read_files(tmp_path).values())
    process.send_signal(ending)
    # The worker shares the pipe, so this returns only when it has gone too.
    lines = process.communicate(timeout=60)[1].splitlines()
    errors = [line for line in lines if not line.startswith("quantctl: warning:")]
    assert errors == ([] if ending == signal.SIGKILL else ["quantctl: interrupted"])
    assert list(tmp_path.rglob("*")) == [tmp_path / "tmp"]


def test_statistics_replace_a_file_only_when_told_to_and_keep_its_mode(model, tmp_path):
    out = tmp_path / "statistics.safetensors"
    process = start(model, tmp_path, "calibrate", model, out)
    out.write_text("mine")
    out.chmod(0o600)
    assert "exists; give --overwrite" in process.communicate(timeout=300)[1]
    assert process.returncode == 2 and read_files(tmp_path) == {out.name: b"mine"}
    quantctl("calibrate", model, out, "--tokens=32", "--overwrite")
    assert b"quantd.statistics" in out.read_bytes() and stat.S_IMODE(out.stat().st_mode) == 0o600


def test_the_text_is_not_published_with_the_model(model, tmp_path):
    flags = "--format=int4", "--calibrate", "--tokens=32", "--text", model / "patients.txt"
    report = quantctl_json("quantize", model, tmp_path / "out", *flags)
    assert report["left_out"] == {"patients.txt": "it is --text, and may be private"}
    assert "patients.txt" not in read_files(tmp_path / "out")
