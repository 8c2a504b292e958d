"""The job scripts, through a real slurmctld and slurmd."""

import json
import os
import signal

import pytest

from tests.deploy.relay import Relay
from tests.deploy.servers import DEPLOY
from tests.deploy.slurm import NODES, Slurm
from tests.support.models import read_files
from tests.support.programs import QUANTCTL

QUANTIZE = DEPLOY / "slurm/quantize.sbatch"
SWEEP = ["--kernels=mxfp8", "--M=64", "--K=256", "--no-rotating-buffer"]

# Stands before quantctl on the PATH, and sends the first try of part 1 through the relay.
DETOUR = """#!/bin/sh
if [ "$SLURM_ARRAY_TASK_ID" = 1 ] && [ -z "$SLURM_RESTART_COUNT" ]; then
  echo $$ >{folder}/pid
  export QUANTD_SERVER={relay}
fi
exec {quantctl} "$@"
"""


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    with Slurm(tmp_path_factory.mktemp("slurm", numbered=False)) as cluster:
        cluster.boot()
        yield cluster


def path_with(slurm, script, folder, **fields):
    """A PATH on which this script is quantctl."""
    (folder / "quantctl").write_text(script.format(folder=folder, quantctl=QUANTCTL, **fields))
    (folder / "quantctl").chmod(0o755)
    return f"{folder}:{slurm.env['PATH']}"


def outcomes(tasks):
    return [(task["JobState"], task["ExitCode"], int(task["Restarts"])) for task in tasks]


def test_listens_and_advertises_on_loopback_only(slurm):
    assert slurm.ports() == set(slurm.own_ports)
    assert set(slurm.run("sinfo", "-hN", "-o%o").split()) == {"127.0.0.1"}


def test_a_killed_part_is_requeued_and_changes_no_byte(slurm, checkpoint, daemon, tmp_path):
    out = tmp_path / "out dir"
    half_a_part = (checkpoint.source / "model.safetensors").stat().st_size // 6
    with Relay(daemon, half_a_part) as relay:
        path = path_with(slurm, DETOUR, tmp_path, relay=relay.address)
        arguments = [QUANTIZE, checkpoint.source, out, *checkpoint.flags]
        job = slurm.run("sbatch", "--parsable", "--array=0-2", *arguments, PATH=path)
        slurm.until(relay.stalled.is_set)
        assert not out.exists()
        os.kill(int((tmp_path / "pid").read_text()), signal.SIGKILL)
    tasks = slurm.finish(job)
    assert outcomes(tasks) == [("COMPLETED", "0:0", restarts) for restarts in (0, 1, 0)]
    assert "exit code 137" in (slurm.folder / f"slurm-{job}_1.out").read_text()
    assert read_files(out) == checkpoint.expected

    again = slurm.run("sbatch", "--parsable", "--array=2", *arguments, QUANTD_PARTS="3")
    assert outcomes(slurm.finish(again)) == [("COMPLETED", "0:0", 0)]


def test_wrong_input_is_not_requeued(slurm, checkpoint, tmp_path):
    arguments = [QUANTIZE, checkpoint.source, tmp_path / "out", "--format=fp3"]
    job = slurm.run("sbatch", "--parsable", "--array=0", *arguments)
    assert outcomes(slurm.finish(job)) == [("FAILED", "2:0", 0)]


def sweep(slurm, folder, **variables):
    # A CPU's times are noise.
    variables["QUANTD_FAIL_ON"] = "missing"
    return slurm.run(DEPLOY / "slurm/submit-sweep", "gpu[1-2]", folder, *SWEEP, **variables)


def test_a_sweep_measures_every_device_of_every_node(slurm, tmp_path):
    folder = tmp_path / "sweep"
    job = sweep(slurm, folder, QUANTD_DEVICES="cpu:2")
    assert outcomes(slurm.finish(job)) == [("COMPLETED", "0:0", 0)]
    assert sorted(path.stem for path in folder.glob("nodes/*.json")) == NODES
    rows = json.loads((folder / "sweep.json").read_text())["rows"]
    found = sorted((row["host"], row["device"]) for row in rows)
    assert found == [(node, device) for node in NODES for device in ("cpu-0", "cpu-1")]
    assert "<svg" in (folder / "sweep.html").read_text()
    slurm.run(DEPLOY / "slurm/submit-sweep", "gpu1", folder, code=2)

    # With no allocation, since the merge needs none.
    merge = ["bash", DEPLOY / "slurm/merge.sbatch", folder, *NODES]
    baseline = (folder / "sweep.json").rename(tmp_path / "base line.json")
    slurm.run(*merge, QUANTD_BASELINE=str(baseline), QUANTD_FAIL_ON="regressed")
    slurm.run(*merge, QUANTD_BASELINE=str(tmp_path / "missing.json"), code=2)

    job = sweep(slurm, tmp_path / "next", QUANTD_DEVICES="cpu")
    assert outcomes(slurm.finish(job)) == [("FAILED", "1:0", 0)]
    assert "MISSING gpu2 cpu-1" in (tmp_path / "next/merge.log").read_text()
    assert len(list(tmp_path.glob("history/*.json"))) == 2


def test_a_sweep_reports_a_node_that_never_ran(slurm, tmp_path):
    folder = tmp_path / "sweep"
    slurm.run("scontrol", "update", "NodeName=gpu1", "State=DRAIN", "Reason=test")
    job = sweep(slurm, folder, QUANTD_DEVICES="cpu")
    array = slurm.run("squeue", "-ho%F", "--name=quantd-sweep").split()[0]
    slurm.finish(f"{array}_1")
    # Brings the deadline forward, to less than the task's time limit.
    slurm.run("scontrol", "update", f"JobId={array}_0", "Deadline=now+60")
    assert outcomes(slurm.finish(job)) == [("FAILED", "1:0", 0)]
    slurm.run("scontrol", "update", "NodeName=gpu1", "State=RESUME")
    assert "gpu1 gave no result" in (folder / "merge.log").read_text()
    assert len(json.loads((folder / "sweep.json").read_text())["rows"]) == 1

    # As a full disk would leave it.
    (folder / "nodes/gpu1.json").write_text('{"version": 2, "ru')
    slurm.run("bash", DEPLOY / "slurm/merge.sbatch", folder, *NODES, code=1)
    report = json.loads((folder / "sweep.json").read_text())
    assert len(report["rows"]) == 1 and report["findings"][-1]["host"] == "gpu1"
    assert all(run["started"] for run in report["runs"])
