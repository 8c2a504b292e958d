"""--remote and `quantctl jobs`, as a user meets them."""

import json
import os
import re
import shutil
import signal
import sys

import datasets
import pytest

import quantd
from tests.jobs.conftest import FLAGS, HeldHost, small_model
from tests.support.hub import ID, Hub
from tests.support.jobs import Host
from tests.support.models import read_files, weight, write_model
from tests.support.programs import Daemon, program, quantctl, quantctl_json, refusal, wait_for


def timeless(text):
    return re.sub(r'"seconds": [\d.e-]+|Time: +[\d.]+ s|Device: .*|"devices": .*', "", text)


@pytest.mark.parametrize("form", [[], ["--json"]])
def test_each_command_gives_what_a_local_one_does(host, form):
    model, out, back, cast = (host.root / name for name in ("model", "out", "back", "cast"))
    commands = [
        ["quantize", model, out, *FLAGS, "--dry-run"],
        ["quantize", model, out, *FLAGS, f"--report={host.root}/report.json"],
        ["quantize", model, out, *FLAGS],
        ["quantize", model, back, "--format=nvfp5"],
        ["verify", out, "--against", model],
        ["verify", out, "--for=vllm"],
        ["dequantize", out, back],
        ["cast", model / "model-00002-of-00002.safetensors", cast, "--format=mxfp8"],
    ]

    def outcome(run):
        results = [run(*command, *form, "--json-progress", code=None) for command in commands]
        said = [(one.returncode, timeless(one.stdout)) for one in results]
        # How often progress comes depends on the time, but it always reaches the total.
        lines = [line for one in results for line in one.stderr.splitlines()]
        ends = [
            line for line in lines if not re.fullmatch(r'{"done": (\d+), "total": (?!\1}).*', line)
        ]
        files = read_files(host.root)
        assert timeless(files.pop("report.json").decode())
        for path in (out, back):
            shutil.rmtree(path)
        cast.unlink()
        return said, ends, files

    local = outcome(lambda *words, **options: quantctl(*words, "--devices=cpu", **options))
    assert [code for code, _ in local[0]] == [0, 0, 2, 2, 0, 2, 0, 0]
    assert outcome(host.run) == local
    assert host.leftovers() == []


def test_a_model_from_the_hub_is_calibrated_and_evaluated_for_a_client_that_has_nothing(
    tmp_path, llama
):
    with Hub(tmp_path / "home", {"main": llama}) as hub:
        environment = hub.settings | {"PATH": os.path.dirname(sys.executable)}
        environment["QUANTD_PYTHON"] = sys.executable
        flags = "--format=nvfp4", "--calibrate", "--tokens=512"
        with Host(tmp_path, "--allow-hub", env=environment) as host:
            said = host.run("quantize", ID, host.root / "out", *flags, "--json", env={}).stdout
            assert json.loads(said)["shared_input"]
            judge = "evaluate", host.root / "out", "--against", ID, "--json", "--max-kl=1e-9"
            found = host.run(*judge, env={}, code=2)
            assert host.leftovers() == []
        assert host.link.carried < 100_000
        quantctl("quantize", ID, tmp_path / "local", *flags, "--devices=cpu", env=environment)
    assert read_files(host.root / "out") == read_files(tmp_path / "local")
    assert json.loads(found.stdout)["kl_divergence"] > 0 and "over --max-kl" in found.stderr


def test_a_detached_job_is_listed_shown_and_waited_for(host):
    id = host.submit("quantize", host.root / "model", host.root / "out", *FLAGS)
    report = json.loads(host.jobs("wait", id, "--json").stdout)
    shown = host.show(id)
    assert (shown["id"], shown["state"], shown["report"]) == (id, "done", report)
    assert report["published"] and shown["create_time"] <= shown["start_time"] < shown["end_time"]
    assert host.list() == [{key: value for key, value in shown.items() if key != "report"}]
    assert re.search(rf"{id} +done .* quantctl quantize /", host.jobs("list").stdout)
    assert host.jobs("show", id).stdout.endswith(host.jobs("wait", id).stdout)
    assert "had ended already" in host.jobs("cancel", id).stdout

    again = host.submit("quantize", host.root / "model", host.root / "out", *FLAGS)
    assert "give --overwrite" in refusal("jobs", "wait", again, host.server)
    assert host.show(again)["state"] == "failed" and "report" not in host.show(again)
    for action in ("show", "wait", "cancel"):
        assert "has no job" in refusal("jobs", action, "../jobs", host.server)


def test_a_job_may_fill_a_data_root_itself(host):
    model = shutil.move(host.root / "model", host.folder / "model")
    host.flags.append(f"--data-root={model}:ro")
    host.restart()
    inode = host.root.stat().st_ino
    for more in ([], ["--overwrite"]):
        host.run("quantize", model, host.root, *FLAGS, *more)
    quantctl("quantize", model, host.folder / "local", *FLAGS)
    assert read_files(host.root) == read_files(host.folder / "local")
    assert host.root.stat().st_ino == inode


def test_a_submission_that_is_sent_again_makes_no_second_job(host):
    command = "quantize", host.root / "model", host.root / "out", *FLAGS
    host.link.lose = "replies"
    host.run(*command)
    assert host.link.lose is None and len(host.list()) == 1
    first = host.submit(*command, "--overwrite", "--request-id=nightly-1")
    host.restart(kill=True)
    assert host.submit(*command, "--overwrite", "--request-id=nightly-1") == first
    assert first in host.run(*command, "--request-id=nightly-1", code=2).stderr
    assert len(host.list()) == 2


def test_a_job_waits_for_the_one_that_writes_its_input(tmp_path, llama):
    with HeldHost(tmp_path, llama, "--max-jobs=4") as host:
        first = host.hold()
        (host.root / "link").symlink_to(host.root)
        statistics = f"--statistics={host.root}/link/./held.safetensors"
        second = host.submit("quantize", llama, host.root / "out", "--format=nvfp4", statistics)
        third = host.submit("verify", host.root / "out/model.safetensors")
        host.run("quantize", host.model, host.root / "out2", *FLAGS)
        assert [host.show(id)["state"] for id in (second, third)] == ["queued"] * 2
        host.jobs("cancel", first)
        for id, cause in ((second, first), (third, second)):
            assert f"waited for job {cause}" in host.jobs("wait", id, code=1).stderr
            assert host.show(id)["tries"] == 0


def test_jobs_on_one_output_run_in_their_order(host):
    model, out = host.root / "model", host.root / "out"
    with quantd.Client(host.link.address) as client:
        for form in ("nvfp4", "mxfp8"):
            client.jobs.submit("quantize", model, out, format=form, overwrite=True)
        last = client.jobs.submit("dequantize", out, host.root / "back")
        assert client.jobs.wait(last, timeout=float("inf"))["published"]
    quantctl("dequantize", out, host.folder / "back")
    assert "mxfp8" in (out / "config.json").read_text()
    assert read_files(host.root / "back") == read_files(host.folder / "back")


@pytest.mark.usefixtures("installed")
def test_data_in_every_form_gives_a_local_jobs_statistics(host, llama):
    table = datasets.Dataset.from_dict({"text": ["1 2 3 4", "5 6 7 8 9"]})
    data, model = host.root / "data", shutil.copytree(llama, host.root / "llama")
    table.save_to_disk(data / "arrow")
    table.to_csv(data / "a.csv")
    table.to_parquet(data / "b.parquet")
    table.to_json(data / "c [1].jsonl.gz", compression="gzip")
    for run, name in ((quantctl, "local"), (host.run, "remote")):
        said = run("calibrate", model, host.root / name, "--text", data, "--json").stdout
        assert json.loads(said)["data"]["files_read"] == 4
    assert (host.root / "remote").read_bytes() == (host.root / "local").read_bytes()


def test_the_daemons_variables_may_hold_relative_paths(tmp_path, llama, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bin").symlink_to(os.path.dirname(sys.executable))
    with Hub(tmp_path / "home", {"main": llama}) as hub:
        hub.token = "hf_thedaemonsown"
        (tmp_path / "home").mkdir()
        (tmp_path / "home/token").write_text(hub.token)
        with Host(
            tmp_path, "--allow-hub", env=hub.settings | {"PATH": "bin", "HF_HOME": "home"}
        ) as host:
            host.run("quantize", ID, host.root / "out", *FLAGS)


def test_ctrl_c_cancels_the_job_and_says_so(held):
    with held.attach(*held.holding()) as client:
        id = held.await_hold(client.stderr.readline().split()[1])
        client.send_signal(signal.SIGINT)
        assert client.stderr.read() == f"quantctl: job {id} was cancelled\n"
    assert client.returncode == 1 and held.show(id)["state"] == "cancelled"
    assert "was cancelled" in held.jobs("wait", id, code=1).stderr
    assert held.leftovers() == []


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_a_job_outlasts_any_other_end_of_its_client(held, number):
    # Under nohup, a client would inherit that the hangup is ignored.
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    with held.attach(*held.holding()) as client:
        signal.signal(signal.SIGHUP, before)
        id = held.await_hold(client.stderr.readline().split()[1])
        client.send_signal(number)
        assert number == signal.SIGKILL or f"quantctl jobs wait {id}" in client.stderr.read()
    shown = held.show(id)
    assert (shown["state"], shown["stage"], shown["tries"]) == ("running", "calibrate", 1)


def test_an_attached_client_rides_out_a_dropped_link_and_a_restart(held):
    first = held.hold()
    with held.attach("quantize", held.model, held.root / "out", *FLAGS, "--json") as client:
        assert "Waiting" in client.stderr.readline() + client.stderr.readline()
        held.link.lose = "all"
        assert "lost the daemon" in client.stderr.readline()
        held.restart(kill=True)
        held.link.lose = None
        held.jobs("cancel", first)
        assert json.loads(client.communicate(timeout=60)[0])["published"]
    assert client.returncode == 0


def test_the_queue_and_the_records_have_limits(tmp_path, llama):
    limits = "--max-jobs=1", "--max-queued-jobs=2", "--max-finished-jobs=2"
    with HeldHost(tmp_path, llama, *limits) as host:
        ids = [host.hold(), *(host.submit("verify", host.model) for _ in range(2))]
        assert "--max-queued-jobs" in host.run("verify", host.model, code=1).stderr
        assert [host.daemon.metric(f"quantd_job_{one}") for one in ("running", "queued")] == [1, 2]
        assert "is cancelled" in host.jobs("cancel", ids[1]).stdout
        host.jobs("cancel", ids[0])
        host.jobs("wait", ids[2], code=2)
        wait_for(lambda: [one["id"] for one in host.list()] == [ids[0], ids[2]])
        assert not (host.state / "jobs" / ids[1]).exists()
        assert host.daemon.metric("quantd_job_ended_total", state="cancelled") == 2
        skips = [f"--skip=layer{i:0100}" for i in range(2000)]
        large = host.run("quantize", host.model, host.root / "out", *FLAGS, *skips, code=2)
        assert "may have 131072 bytes" in large.stderr


def test_the_service_says_why_it_is_off(tmp_path, daemon):
    for command in (["verify", "/model", "--remote"], ["jobs", "list"]):
        assert "--state-dir" in refusal(*command, "--server", daemon.unix)
    with pytest.raises(AssertionError):
        Daemon("--allow-hub", log=tmp_path / "log")
    assert "need --state-dir" in (tmp_path / "log").read_text()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--remote"], "exactly one --server"),
        (["--remote", "--server=a:1,b:1"], "exactly one --server"),
        (["--detach"], "requires --remote"),
        (["--remote", "--server=a:1", "--devices=cpu"], "private daemon"),
    ],
)
def test_flags_that_do_not_go_together(flags, words):
    assert words in refusal("verify", "/model", *flags)


def test_jobs_need_the_same_authentication_as_files(tmp_path):
    (tmp_path / "token").write_text("a-token")
    token = f"--token-file={tmp_path}/token"
    with Host(tmp_path, access=[]) as host:
        model = small_model(host.root / "model")
        for command in (["verify", model, "--remote"], ["jobs", "list"], ["jobs", "wait", "0"]):
            assert "--token-file" in refusal(*command, host.server)
        assert quantctl_json("jobs", "list", "--server", host.daemon.unix) == []
        host.flags.append(token)
        host.restart()
        assert "needs a token" in refusal("jobs", "list", host.server)
        host.run("quantize", model, host.root / "out", *FLAGS, token)


def test_a_host_with_no_python_says_what_is_missing(tmp_path, llama):
    environment = os.environ | {"QUANTD_PYTHON": "/no/python"}
    with Host(tmp_path, f"--data-root={llama}", env=environment) as host:
        said = host.run("calibrate", llama, host.root / "s.safetensors", code=2).stderr
    assert "on the daemon's host" in said and "quantd[calibrate]" in said


@pytest.mark.usefixtures("installed")
def test_each_model_is_run_on_the_daemons_least_used_gpu(tmp_path, llama):
    python = f'echo "$CUDA_VISIBLE_DEVICES" >> {tmp_path}/root/gpus; exec sleep 300'
    flags = "--max-jobs=3", "--devices=a=1,b=1"
    host = HeldHost(tmp_path, llama, *flags, python=python)
    host.options["path"] = program("tests/programs/test_daemon")
    with host:
        first, _ = host.hold("first"), host.hold("second")
        host.jobs("cancel", first)
        host.hold("third")
    assert (host.root / "gpus").read_text().split() == ["GPU-a", "GPU-b", "GPU-a"]


def test_a_job_that_fails_midway_leaves_nothing(host):
    layers = {f"layers.{i}.up.weight": weight(256, 256) for i in range(40)}
    layers["layers.9.up.weight"][3, 3] = float("nan")
    model = write_model(host.root / "spoiled", layers)
    said = host.run("quantize", model, host.root / "out", *FLAGS, code=2).stderr
    assert "NaN" in said and "rerun" not in said
    assert host.leftovers() == [] and not (host.root / "out").exists()
