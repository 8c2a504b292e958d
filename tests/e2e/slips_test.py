"""A user's slips, and odd places to write to, cost no work and no file."""

import json
import os
import shlex
import shutil
import signal
import stat
import subprocess

import pytest

from tests.support.models import read_files, read_model, weight, write_model
from tests.support.programs import (
    QUANTCTL,
    Daemon,
    program,
    quantctl,
    quantctl_json,
    refusal,
    wait_for,
)

FLAGS = ["--format=mxfp8", "--max-file-bytes=1000"]


@pytest.fixture
def job(tmp_path):
    tensors = {f"l.{layer}.fc.weight": weight(64, 64, amax=1 + layer) for layer in range(4)}
    return ["quantize", write_model(tmp_path / "in", tensors), tmp_path / "out"]


@pytest.fixture
def expected(job, tmp_path):
    quantctl("quantize", job[1], tmp_path / "expected", *FLAGS)
    return read_files(tmp_path / "expected")


def test_a_slip_on_a_rerun_keeps_the_finished_files(job, expected, tmp_path):
    quantctl(*job, *FLAGS, "--shard=0/2")
    (tmp_path / "token").write_text("right-token-0123456789")
    (tmp_path / "stale").write_text("stale-token-0123456789")
    with Daemon("--token-file", tmp_path / "token") as daemon:
        remote = [*job, *FLAGS, "--server", daemon.tcp]
        assert "see --token-file" in refusal(*remote, "--token-file", tmp_path / "stale")
        assert "missing: No such file" in refusal(*remote, "--token-file", tmp_path / "missing")
        assert "gpu7" in quantctl(*job, *FLAGS, "--devices=gpu7", code=2).stderr
        other = refusal(*remote, "--skip=l.0", "--token-file", tmp_path / "stale")
        assert "see --token-file" in other
        report = quantctl_json(*remote, "--token-file", tmp_path / "token")
    assert (report["resumed_files"], report["written_files"]) == (2, 2)
    assert read_files(job[2]) == expected and not list(tmp_path.glob(".quantd-*"))


@pytest.mark.parametrize("address", ["gs://b/x", "https://host/x", "file:///x"])
def test_an_address_is_not_taken_for_a_folder(job, tmp_path, address):
    errors = quantctl(*job[:2], address, *FLAGS, code=2, cwd=tmp_path).stderr
    assert "addresses are not supported" in errors and list(tmp_path.iterdir()) == [job[1]]


def test_an_empty_mount_point_is_filled(job, expected, tmp_path):
    namespace = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*namespace, "true"]).returncode:
        pytest.skip("this user can have no mounts of their own")
    for name in ("out", "volume"):
        (tmp_path / name).mkdir()
    script = 'mount --bind volume out && "$@" --shard=0/2 && "$@" --overwrite'
    command = [*namespace, "sh", "-c", script, "sh", QUANTCTL, *job, *FLAGS]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert read_files(tmp_path / "volume") == expected


def test_a_folder_keeps_its_mode(job):
    job[2].mkdir(mode=0o700)
    for flags in ([], ["--overwrite"]):
        quantctl(*job, *FLAGS, *flags)
        assert stat.S_IMODE(job[2].stat().st_mode) == 0o700


def test_a_file_that_is_put_there_during_the_job_is_not_deleted(job, expected, tmp_path):
    quantctl(*job, "--format=fp8-row")
    with Daemon() as daemon:
        daemon.process.send_signal(signal.SIGSTOP)
        command = [QUANTCTL, *job, *FLAGS, "--overwrite", "--server", daemon.unix]
        process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        wait_for(lambda: list(tmp_path.glob(".quantd-*")))
        (job[2] / "notes.txt").write_text("mine")
        daemon.process.send_signal(signal.SIGCONT)
        assert "holds notes.txt" in process.communicate(timeout=60)[1]
    assert process.returncode == 2
    (job[2] / "notes.txt").rename(tmp_path / "notes.txt")
    assert quantctl_json(*job, *FLAGS, "--overwrite")["resumed_files"] == 4
    assert read_files(job[2]) == expected


@pytest.mark.parametrize("round_", range(3))
def test_parts_that_overwrite_with_no_locks_leave_the_output(job, expected, daemon, round_):
    quantctl(*job, "--format=fp8-row")
    environment = os.environ | {"LD_PRELOAD": program("tests/programs/no_locks.so")}
    if not os.path.exists(environment["LD_PRELOAD"]):
        pytest.skip("the library that takes the locks away is not here")
    command = [QUANTCTL, *job, *FLAGS, "--overwrite", "--server", daemon.unix]
    parts = [subprocess.Popen([*command, f"--shard={i}/4"], env=environment) for i in range(4)]
    assert [part.wait(timeout=120) for part in parts] == [0] * 4
    assert read_files(job[2]) == expected


def test_output_that_cannot_be_written_is_a_failure(job):
    with open("/dev/full", "w") as full:
        command = [QUANTCTL, *job, *FLAGS, "--json", "--dry-run"]
        assert subprocess.run(command, stdout=full, stderr=subprocess.DEVNULL).returncode == 1


def test_a_report_is_written_through_a_link_or_a_pipe(job, tmp_path):
    (tmp_path / "link").symlink_to("report.json")
    quantctl(*job, *FLAGS, "--report", tmp_path / "link")
    assert (tmp_path / "link").is_symlink()
    assert json.loads((tmp_path / "report.json").read_text())["files"] == 4
    os.mkfifo(tmp_path / "pipe")
    with subprocess.Popen(["cat", tmp_path / "pipe"], stdout=subprocess.PIPE) as reader:
        quantctl(*job, *FLAGS, "--dry-run", "--report", tmp_path / "pipe")
        assert json.loads(reader.communicate(timeout=60)[0])["dry_run"]
    assert (tmp_path / "pipe").is_fifo()


def test_names_cannot_drive_the_terminal(tmp_path):
    name = "a\x1b[2J\nb\x9b.weight"
    source = write_model(tmp_path / "in", {name: weight(64, 64)})
    job = ["quantize", source, tmp_path / "out", "--format=mxfp8"]
    shown = quantctl(*job, "--dry-run").stdout + quantctl(*job).stdout
    assert name in read_model(tmp_path / "out")
    source = write_model(tmp_path / "nan", {name: weight(64, 64) * float("nan")})
    shown += refusal("quantize", source, tmp_path / "other", "--format=mxfp8")
    assert "[2J" in shown and not any(text in shown for text in ("\x1b", "\nb", "\x9b"))


@pytest.mark.parametrize("pattern", ["fc", "*.fc", "re:fc"])
def test_a_skip_that_matches_nothing_leads_to_one_that_does(job, pattern):
    better = refusal(*job, *FLAGS, "--skip", pattern).rpartition("--skip ")[2].strip("'")
    assert "no weight that can be quantized" in refusal(*job, *FLAGS, "--skip", better)


def test_a_format_that_is_nearly_right_leads_to_the_right_one(job):
    line = refusal(*job, "--format=fp8")
    assert "--format fp8-row" in line and "mxfp6" not in line and "fp8-group" not in line


@pytest.mark.parametrize(
    "line",
    [
        "verify in --against ''",
        "verify in --against= --json",
        "verify in --against --json",
        "verify in --for ,",
        "evaluate in --against in --max-kl ''",
        "evaluate in --against in --max-kl= --json",
        "evaluate in --against in --max-kl nan",
        "quantize in out --format=mxfp8 --statistics ''",
        "quantize in out --format=mxfp8 --min-sqnr ' '",
        "quantize in out --format=mxfp8 --shard=",
        "quantize in out --format=mxfp8 --skip --dry-run",
        "quantize in out --format=mxfp8 --report --dry-run",
        "quantize in out --format=mxfp8 --token-file ''",
        "quantize in out --format=mxfp8 --max-file-bytes=0",
        "cast in out --format=mxfp8 --stochastic-seed ''",
        "bench --list --baseline ''",
    ],
)
def test_an_unset_variable_turns_no_check_off(job, tmp_path, line):
    flags = [word.partition("=")[0] for word in line.split() if word.startswith("--")]
    culprit = [flag for flag in flags if flag not in ("--json", "--dry-run")][-1]
    assert culprit in quantctl(*shlex.split(line), code=2, cwd=tmp_path).stderr
    assert list(tmp_path.iterdir()) == [job[1]]


def test_an_empty_destination_is_not_the_current_folder(job, tmp_path):
    assert "argument 3 is empty" in refusal(*job[:2], "", *FLAGS)


def test_no_output_replaces_a_file_that_the_command_reads(job, tmp_path):
    mine = tmp_path / "mine"
    mine.write_text("mine")
    os.link(mine, tmp_path / "same")
    for command in (
        [*job, *FLAGS, "--token-file", mine, "--report"],
        ["bench", "--baseline", mine, "--html"],
        ["bench", "--servers-file", mine, "--html"],
        ["bench", "--merge", mine, "--html"],
    ):
        for name in ("in/../mine", "same"):
            assert "would replace" in refusal(*command, tmp_path / name)
    for variable in ("AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE", "HF_TOKEN_PATH"):
        result = quantctl(*job, *FLAGS, "--report", mine, code=2, env=os.environ | {variable: mine})
        assert "would replace" in result.stderr
    assert mine.read_text() == "mine"


def test_a_link_in_the_destination_is_not_deleted(job, tmp_path):
    quantctl(*job, *FLAGS)
    (job[2] / "data").symlink_to(tmp_path / "in")
    assert "holds data" in refusal(*job, *FLAGS, "--overwrite")
    through = ["quantize", job[2] / "data", job[2], *FLAGS, "--overwrite"]
    assert "would replace the source" in refusal(*through)
