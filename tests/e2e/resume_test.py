"""Jobs that are cut short and run again, and jobs that are done in parts."""

import os
import resource
import signal
import subprocess

import pytest

from tests.support.models import read_files, weight, write_model
from tests.support.programs import QUANTCTL, Daemon, quantctl, quantctl_json, refusal, wait_for

FLAGS = ["--format=nvfp4", "--max-file-bytes=1MB"]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """A source whose fused sets straddle the output's files, and the output of one plain run."""
    folder = tmp_path_factory.mktemp("job")
    tensors = {
        f"l.{layer}.{name}_proj.weight": weight(1024, 2048, amax=amax + layer)
        for layer in range(10)
        for name, amax in (("k", 1), ("o", 2), ("q", 3), ("v", 0.5))
    }
    source = write_model(folder / "in", tensors)
    (source / "extra").mkdir()
    (source / "extra/notes.txt").write_text("a side file")
    report = quantctl_json("quantize", source, folder / "out", *FLAGS)
    assert report["files"] == 30
    return source, read_files(folder / "out"), report


def start(job, tmp_path, *flags):
    """Returns once the job has finished a file."""
    command = [QUANTCTL, "quantize", job[0], tmp_path / "out", *FLAGS, *flags]
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    wait_for(lambda: list(tmp_path.glob(".quantd-*/receipts/*.json")))
    return process


def stop_early(job, tmp_path, ending=signal.SIGKILL):
    process = start(job, tmp_path)
    process.send_signal(ending)
    errors = process.communicate(timeout=60)[1]
    assert process.returncode == (-ending if ending == signal.SIGKILL else 1)
    assert not (tmp_path / "out").exists()
    return errors


def finish(job, tmp_path):
    report = quantctl_json("quantize", job[0], tmp_path / "out", *FLAGS)
    assert read_files(tmp_path / "out") == job[1]
    assert list(tmp_path.iterdir()) == [tmp_path / "out"]
    assert report["resumed_files"] + report["written_files"] == 30
    errors = [[row["sqnr_db"] for row in one["tensors"]] for one in (report, job[2])]
    assert errors[0] == pytest.approx(errors[1])
    return report["resumed_files"]


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
def test_a_rerun_resumes(job, tmp_path, ending):
    errors = stop_early(job, tmp_path, ending)
    assert ending == signal.SIGKILL or "resumes from the finished files" in errors
    assert finish(job, tmp_path) > 0


def test_a_rerun_resumes_after_its_daemon_was_killed(job, tmp_path):
    with Daemon("--data-root", tmp_path, "--insecure") as daemon:
        process = start(job, tmp_path, "--server", daemon.tcp, "--reconnect-seconds=1")
        daemon.process.kill()
        assert "lost the daemon" in process.communicate(timeout=60)[1]
    assert process.returncode == 1 and finish(job, tmp_path) > 0


def test_a_rerun_after_a_failed_write_gives_the_same_bytes(job, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    quantctl("quantize", job[0], tmp_path / "out", *FLAGS, code=1, preexec_fn=limit)
    assert finish(job, tmp_path) == 0


def test_a_finished_file_that_was_touched_is_written_again(job, tmp_path):
    stop_early(job, tmp_path)
    for path in tmp_path.glob(".quantd-*/output/*"):
        path.write_bytes(bytes(path.stat().st_size))
    assert finish(job, tmp_path) == 0


def test_other_options_start_afresh(job, tmp_path):
    process = start(job, tmp_path, "--skip=l.9")
    process.kill()
    process.communicate(timeout=60)
    assert process.returncode == -signal.SIGKILL and finish(job, tmp_path) == 0


def test_a_changed_source_starts_afresh(job, tmp_path):
    stop_early(job, tmp_path)
    os.utime(job[0] / "model.safetensors")
    assert finish(job, tmp_path) == 0


def test_another_model_with_the_same_times_starts_afresh(tmp_path):
    def run(name, amax, *flags):
        tensors = {f"l.{i}.weight": weight(64, 64, amax) for i in range(4)}
        os.utime(write_model(tmp_path / name, tensors) / "model.safetensors", (1, 1))
        job = ["quantize", tmp_path / name, tmp_path / "out", "--format=mxfp8"]
        return quantctl_json(*job, "--max-file-bytes=1000", *flags)

    assert run("a", 1, "--shard=0/2")["written_files"] == 2
    assert run("b", 3)["written_files"] == 4


def test_a_running_job_is_left_alone(job, tmp_path):
    process = start(job, tmp_path)
    process.send_signal(signal.SIGSTOP)
    try:
        for flags in (FLAGS, ["--format=mxfp8"]):
            line = refusal("quantize", job[0], tmp_path / "out", *flags, code=1)
            assert "another quantctl is writing it" in line
    finally:
        process.send_signal(signal.SIGCONT)
        process.communicate(timeout=120)
    assert process.returncode == 0 and read_files(tmp_path / "out") == job[1]


def test_files_that_a_lost_daemon_could_write_to_are_started_afresh(job, tmp_path):
    with (
        Daemon("--data-root", tmp_path, "--insecure") as doomed,
        Daemon("--data-root", tmp_path, "--insecure") as other,
    ):
        process = start(job, tmp_path, "--server", doomed.tcp, "--server", other.tcp)
        doomed.process.send_signal(signal.SIGSTOP)
        # A file stays open once one of its slabs has gone to the stopped daemon.
        exposed = wait_for(lambda: stuck_files(tmp_path, other))
        doomed.process.kill()
        process.communicate(timeout=120)
    assert process.returncode == 0 and read_files(tmp_path / "out") == job[1]
    published = {path.stat().st_ino for path in (tmp_path / "out").iterdir()}
    assert {os.fstat(file).st_ino for file in exposed} - published
    for file in exposed:
        os.close(file)


def stuck_files(tmp_path, other):
    if other.metric("quantd_memory_used_bytes") > 0:
        return []
    try:
        return [os.open(path, os.O_RDONLY) for path in tmp_path.glob(".quantd-*/started/*")]
    except FileNotFoundError:
        return []


def part(job, tmp_path, index, count, *flags):
    return ["quantize", job[0], tmp_path / "out", *FLAGS, f"--shard={index}/{count}", *flags]


def test_the_last_part_publishes_and_a_repeated_part_does_nothing(job, tmp_path):
    written = 0
    for index in (2, 0, 1):
        assert not (tmp_path / "out").exists()
        report = quantctl_json(*part(job, tmp_path, index, 3))
        assert report["published"] == (index == 1)
        written += report["written_files"]
    assert written == 30 and read_files(tmp_path / "out") == job[1]
    for flags in ([], ["--overwrite"]):
        again = quantctl_json(*part(job, tmp_path, 0, 3, *flags))
        assert (again["complete"], again["published"], again["written_files"]) == (True, False, 0)
    assert "is not this job's whole output" in refusal(*part(job, tmp_path, 0, 3, "--skip=l.9"))
    (tmp_path / "out/model-00002-of-00030.safetensors").unlink()
    assert "is not this job's whole output" in refusal(*part(job, tmp_path, 0, 3))


@pytest.mark.parametrize("count", [6, 2], ids=["each_once", "each_three_times"])
def test_parts_that_run_at_once_publish_once(job, tmp_path, daemon, count):
    commands = [
        [QUANTCTL, *part(job, tmp_path, i % count, count, "--server", daemon.tcp)] for i in range(6)
    ]
    parts = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands]
    outputs = [process.communicate(timeout=120)[0] for process in parts]
    assert [process.returncode for process in parts] == [0] * 6
    assert sum(output.startswith("Wrote") for output in outputs) == 1
    assert read_files(tmp_path / "out") == job[1]
    assert [path for path in tmp_path.iterdir() if path.is_dir()] == [tmp_path / "out"]


def test_parts_that_disagree_are_refused(job, tmp_path):
    quantctl(*part(job, tmp_path, 0, 20))
    assert "other options" in refusal(*part(job, tmp_path, 1, 20, "--skip=l.9"))
    assert "from 0 to N-1" in refusal(*part(job, tmp_path, 20, 20))
