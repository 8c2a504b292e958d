"""remote=True, and Client.jobs."""

import signal
import subprocess
import sys
import threading

import pytest

import quantd
from tests.jobs.conftest import FLAGS
from tests.support.models import read_files
from tests.support.programs import quantctl, wait_for

OPTIONS = {"format": "nvfp4", "max_file_bytes": "100KB"}


def test_the_functions_need_no_program_on_the_client(host, monkeypatch):
    model, out = host.root / "model", host.root / "out"
    quantctl("quantize", model, host.folder / "local", *FLAGS)
    monkeypatch.setattr(subprocess, "Popen", None)
    monkeypatch.setenv("QUANTD_SERVER", host.link.address)
    seen = []
    host.link.lose = "replies"
    report = quantd.quantize_checkpoint(
        model, out, **OPTIONS, remote=True, progress=lambda *pair: seen.append(pair)
    )
    assert report["published"] and seen[-1][0] == seen[-1][1] > 0
    assert read_files(out) == read_files(host.folder / "local")
    with pytest.raises(quantd.InvalidArgumentError, match="has faults") as failure:
        quantd.verify_checkpoint(out, loaders=["vllm"], remote=True)
    assert failure.value.report["faults"]
    with pytest.raises(quantd.InvalidArgumentError, match="outside"):
        quantd.dequantize_checkpoint(out, host.folder / "back", remote=True)
    with quantd.Client() as client:
        assert len(client.jobs.list()) == 2


@pytest.mark.filterwarnings("ignore")
def test_a_client_submits_lists_waits_and_cancels(held):
    with quantd.Client(held.link.address) as client:
        first = held.await_hold(client.jobs.submit(*held.holding()))
        job = "quantize", held.model, held.root / "out"
        id = client.jobs.submit(*job, **OPTIONS, request_id="once")
        assert client.jobs.submit(*job, **OPTIONS, request_id="once") == id
        assert client.jobs.list() == held.list()
        with pytest.raises(TimeoutError):
            client.jobs.wait(id, timeout=0.1)
        assert client.jobs.get(id)["state"] == "queued"

        def restart_and_cancel():
            held.restart(kill=True)
            assert client.jobs.cancel(first)["state"] == "cancelled"

        threading.Timer(0.2, restart_and_cancel).start()
        assert client.jobs.wait(id) == held.show(id)["report"]
        assert client.jobs.get(id) == held.show(id)
        with pytest.raises(quantd.Error, match="was cancelled"):
            client.jobs.wait(first)
        for wrong in (["bench"], ["verify", "/a", "/b"], ["verify"]):
            with pytest.raises(quantd.InvalidArgumentError):
                client.jobs.submit(*wrong)
        with pytest.raises(quantd.InvalidArgumentError, match="has no job"):
            client.jobs.get("0")


def test_ctrl_c_cancels_the_job(held):
    _, model, statistics = held.holding()
    code = "import quantd, sys; quantd.calibrate(*sys.argv[2:], server=sys.argv[1], remote=True)"
    command = [sys.executable, "-c", code, held.link.address, model, statistics]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as client:
        id = held.await_hold(wait_for(held.list)[0]["id"])
        client.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in client.stderr.read()
    assert held.show(id)["state"] == "cancelled"


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"remote": "no"}, "True or False"),
        ({"request_id": "a"}, "needs remote"),
        ({"remote": True, "server": ["a:1", "b:1"]}, "one host"),
        ({"remote": True, "devices": "cpu"}, "private daemon"),
    ],
)
def test_keywords_that_do_not_go_together(keywords, words):
    with pytest.raises(quantd.InvalidArgumentError, match=words):
        quantd.verify_checkpoint("/model", **keywords)
