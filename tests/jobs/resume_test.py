"""Jobs whose processes, daemon or disk fail them."""

import json
import os
import signal
import subprocess
import sys
import tarfile

import pytest

from tests.jobs.conftest import FLAGS, HeldHost, small_model
from tests.support.jobs import Host
from tests.support.models import read_files, weight, write_model
from tests.support.programs import QUANTCTL, ROOT, Daemon, program, quantctl, wait_for


def test_a_job_that_keeps_crashing_fails_with_its_last_output_and_the_next_one_runs(held):
    id = held.hold()
    after = held.submit("quantize", held.model, held.root / "out", *FLAGS)
    for tries in range(1, 6):
        wait_for(lambda tries=tries: held.show(id)["tries"] == tries)
        held.await_hold(id)
        (pid,) = held.leaders()[id]
        os.kill(pid, signal.SIGSEGV)
    said = held.jobs("wait", id, code=1).stderr
    assert "cut off 5 times" in said and "signal 11" in said and "it said this" in said
    held.jobs("wait", after)
    assert held.show(after)["tries"] == 1 and held.leftovers() == []
    assert held.daemon.metric("quantd_job_crashes_total", process="job") == 5


def test_a_job_that_may_crash_the_daemon_runs_alone_and_is_given_up(tmp_path, llama):
    with HeldHost(tmp_path, llama, "--max-jobs=2") as host:
        first, second = host.hold("first"), host.hold("second")
        for crashes in range(1, 11):
            for id in (first, second) if crashes <= 3 else (first,):
                host.await_hold(id)
            host.restart(kill=True)
            assert crashes == 10 or host.show(second)["state"] == ("queued", "running")[crashes < 3]
        assert "daemon died 10 times" in host.jobs("wait", first, code=1).stderr
        assert host.show(host.await_hold(second))["tries"] == 4


def test_stops_of_the_daemon_never_count_against_a_job(held):
    id = held.hold()
    for _ in range(11):
        held.stop()
        assert held.processes() == {}
        held.start()
        held.await_hold(id)
    assert held.show(id)["tries"] == 12


def test_a_process_that_outlives_its_daemon_ends_before_the_next_try(tmp_path, llama):
    with HeldHost(tmp_path, llama, python="trap '' TERM; exec sleep 300") as host:
        id = host.hold()
        host.stop(kill=True)
        wait_for(lambda: [*host.processes()[id].values()] == ["sleep 300 "])
        (survivor,) = host.processes()[id]
        host.start()
        wait_for(host.leaders)
        assert survivor not in host.processes()[id]


def test_a_cancellation_outlasts_the_daemon(tmp_path, llama):
    with HeldHost(tmp_path, llama) as host:
        id = host.hold()
        os.kill(host.leaders()[id][0], signal.SIGSTOP)
        with host.attach("verify", host.model) as other:
            assert other.stderr.readline().startswith("Job ")
            # It waits for the job's end, and is killed so that the next daemon is not asked.
            with subprocess.Popen([QUANTCTL, "jobs", "cancel", id, host.server]) as cancel:
                wait_for(lambda: "verdict" in host.record(id))
                host.stop(kill=True)
                cancel.kill()
            assert host.record(id)["job"]["state"] == "STATE_RUNNING"
            host.start()
            assert other.wait(60) == 2
        assert "was cancelled" in host.jobs("wait", id, code=1).stderr
        assert host.show(id)["tries"] == 1 and host.leftovers() == []


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    write_model(folder / "in", {f"l.{i}.up.weight": weight(512 + i, 1024) for i in range(100)})
    quantctl("quantize", folder / "in", folder / "out", *FLAGS)
    return folder


def slow_host(folder, large):
    """Each launch takes 30 ms, so a job lasts long enough to be caught."""
    path = os.pathsep.join([os.path.dirname(QUANTCTL), os.environ["PATH"]])
    options = {"path": program("tests/programs/test_daemon"), "env": os.environ | {"PATH": path}}
    return Host(folder, f"--data-root={large}:ro", "--devices=a=30000", **options)


def catch_midway(host, large, finished=0):
    """Returns a job that is frozen with some more files finished."""
    id = host.submit("quantize", large / "in", host.root / "out", *FLAGS)
    (pid,) = wait_for(host.leaders)[id]
    wait_for(lambda: len([*host.root.glob(".quantd-*/receipts/*.json")]) > finished)
    os.kill(pid, signal.SIGSTOP)
    assert not (host.root / "out").exists()
    return id


def test_a_killed_job_resumes_from_its_finished_files(tmp_path, large):
    with slow_host(tmp_path, large) as host:
        id = catch_midway(host, large)
        host.restart(kill=True)
        done = host.jobs("wait", id, "--json")
        assert json.loads(done.stdout)["resumed_files"] > 0 and "daemon died" in done.stderr
        assert read_files(host.root / "out") == read_files(large / "out")
        assert host.leftovers() == []


def test_a_cancelled_job_leaves_nothing_even_if_it_had_to_be_killed(tmp_path, large):
    with slow_host(tmp_path, large) as host:
        id = catch_midway(host, large)
        wait_for(lambda: host.daemon.metric("quantd_job_stalled_seconds", stage="write") > 0.5)
        assert "is cancelled" in host.jobs("cancel", id).stdout
        assert host.leftovers() == [] and os.listdir(host.root) == []


def test_a_cancelled_job_keeps_the_files_of_a_part_that_it_took_up(tmp_path, large):
    with slow_host(tmp_path, large) as host:
        command = "quantize", large / "in", host.root / "out", *FLAGS
        host.run(*command, "--shard=0/8")
        id = catch_midway(host, large, len([*host.root.glob(".quantd-*/receipts/*.json")]))
        host.jobs("cancel", id)
        assert "another run had begun" in host.jobs("wait", id, code=1).stderr
        for part in range(1, 8):
            host.run(*command, f"--shard={part}/8")
        assert read_files(host.root / "out") == read_files(large / "out")


@pytest.mark.parametrize("replaced", [False, True])
def test_a_job_that_published_as_its_daemon_died_is_done_if_the_output_is_its_own(held, replaced):
    first, out, report = held.hold(), held.root / "out", held.root / "report.json"
    id = held.submit("quantize", held.model, out, *FLAGS, f"--report={report}")
    # Its end cannot be stored.
    obstacle = held.state / "jobs" / id / "result.json"
    obstacle.mkdir()
    held.jobs("cancel", first)
    said = json.loads(held.jobs("wait", id, "--json").stdout)
    wait_for(lambda: held.daemon.metric("quantd_job_unstored") == 1)
    held.stop(kill=True)
    assert held.record(id)["job"]["state"] == "STATE_RUNNING"
    obstacle.rmdir()
    report.unlink()
    if replaced:
        quantctl("quantize", held.model, out, "--format=mxfp8", "--overwrite")
    files = read_files(out)
    held.start()
    again = held.jobs("wait", id, "--json", code=2 if replaced else 0)
    if not replaced:
        assert json.loads(again.stdout) | {"seconds": 0} == said | {"seconds": 0}
        assert report.read_text() == again.stdout
    assert read_files(out) == files and held.leftovers() == []


def test_a_record_that_cannot_be_read_costs_no_other_job_anything(held):
    first = held.hold()
    ids = [held.submit("quantize", held.model, held.root / str(i), *FLAGS) for i in range(4)]
    held.stop()
    paths = [held.state / "jobs" / id / "job.json" for id in ids]
    texts = [
        paths[0].read_text()[:100],
        paths[1].read_text().replace('"version": 1', '"version": 2'),
        paths[2].read_text().replace('"format"', '"flavour"'),
    ]
    for path, text in zip(paths, texts, strict=False):
        path.write_text(text)
    held.start()
    held.jobs("cancel", first)
    held.jobs("wait", ids[3])
    for id, path, text in zip(ids, paths, texts, strict=False):
        assert "cannot be read" in held.jobs("wait", id, code=1).stderr
        assert path.read_text() == text
    assert "later release" in held.show(ids[1])["error"]


def test_two_daemons_cannot_share_a_state_folder(held, tmp_path):
    id = held.hold()
    with pytest.raises(AssertionError):
        Daemon(f"--state-dir={held.state}", log=tmp_path / "log")
    assert "another daemon" in (tmp_path / "log").read_text()
    held.jobs("cancel", id)
    held.run("quantize", held.model, held.root / "out", *FLAGS)


def test_a_state_folder_may_have_a_long_path_and_lie_in_a_root(tmp_path):
    state = tmp_path.resolve() / "root" / ("a b%?#" * 30)
    with Host(tmp_path, state=state, env=os.environ | {"QUANTD_PYTHON": sys.executable}) as host:
        host.run("quantize", small_model(host.root / "model"), host.root / "out", *FLAGS)


def test_jobs_that_were_stored_in_version_1_are_shown_and_resumed(tmp_path):
    host = Host(tmp_path)
    with tarfile.open(ROOT / "tests/data/jobs-version-1.tar.xz") as archive:
        archive.extractall(host.state, filter="data")
    for path in host.state.rglob("*.json"):
        path.write_text(path.read_text().replace("/models/", f"{host.root}/"))
    model = small_model(host.root / "model")
    with host:
        jobs = host.list()
        assert [one["request_id"] for one in jobs] == ["done", "failed", "cancelled", "queued"]
        for one, code in zip(jobs, [0, 2, 1, 0], strict=True):
            host.jobs("wait", one["id"], code=code)
        assert len(host.show(jobs[0]["id"])["report"]["tensors"]) == 7
    quantctl("quantize", model, tmp_path / "local", *FLAGS)
    assert read_files(host.root / "queued") == read_files(tmp_path / "local")
