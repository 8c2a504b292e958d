"""The clients with daemons that drain, freeze or say nothing, and with limits of their own."""

import contextlib
import os
import resource
import select
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import quantd
from tests.support.models import read_files, weight, write_model
from tests.support.programs import QUANTCTL, Daemon, on_test_devices, quantctl, refusal, wait_for

ONES = np.ones((2, 32), "float32")


@pytest.fixture
def job(tmp_path):
    tensors = {f"l.{i}.weight": weight(1024, 2048, 1 + i) for i in range(4)}
    return ["quantize", write_model(tmp_path / "in", tensors), tmp_path / "out", "--format=mxfp8"]


@contextlib.contextmanager
def failing_daemon(like, code):
    """Greets as `like` does, and fails every cast. Gives its address, and a list of those casts."""
    with quantd.Client(like.tcp) as client:
        info = client.info().SerializeToString()
    casts = []

    def fail(_, context):
        casts.append(code)
        context.abort(code, "it went wrong")

    methods = {"GetInfo": lambda *_: info, "Quantize": fail}
    handlers = {name: grpc.unary_unary_rpc_method_handler(one) for name, one in methods.items()}
    service = grpc.method_handlers_generic_handler("quantd.v1.QuantService", handlers)
    server = grpc.server(ThreadPoolExecutor(2), [service])
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        yield address, casts
    finally:
        server.stop(0)


# gRPC cancels the calls that arrive in the last moment of a drain.
@pytest.mark.parametrize("code", ["CANCELLED", "UNAVAILABLE", "UNKNOWN", "INTERNAL"])
def test_a_daemons_own_failure_moves_its_slabs(job, tmp_path, daemon, code):
    quantctl(*job, "--server", daemon.tcp)
    expected = read_files(tmp_path / "out")
    with failing_daemon(daemon, grpc.StatusCode[code]) as (address, casts):
        quantctl(*job, "--overwrite", "--server", address, "--server", daemon.tcp)
        assert casts and read_files(tmp_path / "out") == expected
        with quantd.Client(address) as client, pytest.raises(quantd.UnavailableError):
            client.quantize([ONES], "mxfp8")


def test_python_finds_a_daemon_that_drains_unavailable():
    def cast_until_it_fails(client):
        with pytest.raises(quantd.UnavailableError):
            for _ in range(1_000_000):
                client.quantize([ONES], "mxfp8")

    for _ in range(5):
        with (
            on_test_devices("a=1", "--no-request-log") as daemon,
            quantd.Client(daemon.tcp) as client,
            ThreadPoolExecutor(8) as pool,
        ):
            callers = pool.map(cast_until_it_fails, [client] * 8)
            wait_for(lambda: daemon.metric("quantd_requests_total", rpc="Quantize") > 20)
            daemon.process.terminate()
            list(callers)


def test_silent_servers_are_waited_for_side_by_side(daemon):
    with contextlib.ExitStack() as stack:
        silent = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(4)]
        addresses = [f"127.0.0.1:{one.getsockname()[1]}" for one in silent]
        command = [QUANTCTL, "info", *(f"--server={one}" for one in [*addresses, daemon.tcp])]
        info = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        with pytest.raises(quantd.UnavailableError, match=addresses[0]):
            quantd.Client(addresses[0])
        # That took as long as quantctl waits for one of them.
        assert len(select.select(silent, [], [], 0)[0]) == 4
        output, errors = info.communicate(timeout=20)
    assert info.returncode == 1
    assert daemon.tcp in output and all(address in errors for address in addresses)


PYTHON_JOB = """
import sys, numpy, quantd
with quantd.Client(sys.argv[1]) as client:
    client.quantize([numpy.ones((8192, 2048), "float32")], "mxfp8")
"""


# The limits below are far short of the half minute in which pings would find the daemon gone.
@pytest.mark.parametrize("client", ["quantctl", "python"])
def test_ctrl_c_does_not_wait_for_a_stopped_daemon(job, client):
    with on_test_devices("a=hung") as daemon:
        command = [QUANTCTL, *job, "--server", daemon.tcp]
        if client == "python":
            command = [sys.executable, "-c", PYTHON_JOB, daemon.tcp]
        process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        try:
            wait_for(lambda: daemon.metric("quantd_memory_used_bytes") > 0)
            daemon.process.send_signal(signal.SIGSTOP)
            process.send_signal(signal.SIGINT)
            assert "interrupt" in process.communicate(timeout=15)[1].lower()
            assert process.returncode == (-signal.SIGINT if client == "python" else 1)
        finally:
            daemon.process.kill()
            process.kill()


def test_a_row_that_no_message_can_hold_is_refused_before_any_call(tmp_path):
    source = write_model(tmp_path / "in", {"a.weight": weight(2, 600_000)})
    job = ["quantize", source, tmp_path / "out", "--format=fp8-row"]
    with Daemon("--devices=cpu", "--max-message-bytes=1MiB") as daemon:
        line = refusal(*job, "--server", daemon.tcp)
        assert "a.weight" in line and "--max-message-bytes" in line
        assert daemon.metric("quantd_requests_total", rpc="Quantize") == 0
        assert daemon.metric("quantd_requests_total", rpc="GetInfo") > 0
    with Daemon("--devices=cpu", "--max-message-bytes=1MiB", "--data-root", tmp_path) as daemon:
        quantctl(*job, "--server", daemon.unix)


@pytest.mark.parametrize("private", [True, False])
@pytest.mark.parametrize("kind", ["RLIMIT_AS", "RLIMIT_DATA"])
@pytest.mark.parametrize("megabytes", [200, 600, 1000])
def test_little_memory_gives_the_output_or_a_message(job, daemon, private, kind, megabytes):
    def limit():
        resource.setrlimit(getattr(resource, kind), (megabytes * 10**6,) * 2)

    command = [QUANTCTL, *job, "--devices=cpu" if private else f"--server={daemon.tcp}"]
    result = subprocess.run(command, preexec_fn=limit, capture_output=True, text=True, timeout=60)
    if result.returncode == 0:
        quantctl("verify", job[2], "--against", job[1], "--server", daemon.tcp)
    else:
        assert result.returncode == 1 and "out of memory" in result.stderr, result.stderr
        assert megabytes < 1000


FORKING = """
import os, sys, numpy, quantd
ones = [numpy.ones((2048, 2048), "float32")]
with quantd.Client(sys.argv[1], timeout=30) as client:
    client.quantize(ones, "mxfp8")
    if os.fork() == 0:
        calls = [client.info, lambda: client.quantize(ones, "mxfp8")]
        for call in [*calls, lambda: list(client.benchmark(["mxfp8"], [(64, 64)]))]:
            try:
                call()
            except quantd.Error as error:
                print(error, flush=True)
        client.close()
        os._exit(0)
    os.wait()
    print(client.quantize(ones, "mxfp8")[0].shape)
"""


def test_a_python_client_raises_after_a_fork_and_its_parent_goes_on(daemon):
    command = [sys.executable, "-c", FORKING, daemon.tcp]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as process:
        try:
            output = process.communicate(timeout=50)[0].decode()
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    assert process.returncode == 0
    assert output.count("after fork()") == 3 and output.endswith("(2048, 2048)\n")
