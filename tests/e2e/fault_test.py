"""Devices that fail, networks that spoil bytes, old daemons and connections that are cut."""

import contextlib
import re
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
import torch

import quantd
from quantd._wire import pb
from tests.support.models import read_files, write_model
from tests.support.programs import (
    Daemon,
    on_test_devices,
    quantctl,
    quantctl_json,
    refusal,
    wait_for,
)

ONES = np.full((64, 1024), 1.5, "float32")


@pytest.fixture
def job(tmp_path):
    source = write_model(tmp_path / "in", {"a.weight": torch.from_numpy(ONES)})
    return ["quantize", source, tmp_path / "out", "--format=mxfp8"]


@pytest.mark.parametrize(
    ("trait", "cause"), [("sticky", "illegal address"), ("hung", "--max-kernel-seconds")]
)
def test_a_lost_device_ends_the_daemon_with_a_failure(job, tmp_path, trait, cause):
    with on_test_devices(f"0={trait}", "--max-kernel-seconds=0.5", log=tmp_path / "log") as daemon:
        flags = ["--server", daemon.tcp, "--reconnect-seconds=0"]
        assert "lost the daemon" in refusal(*job, *flags, code=1)
        assert daemon.process.wait(timeout=30) == 1
    assert cause in (tmp_path / "log").read_text() and not (tmp_path / "out").exists()


def test_sigterm_does_not_wait_for_stalled_streams():
    with Daemon("--grace-seconds=1") as daemon, grpc.insecure_channel(daemon.unix) as channel:
        stop = threading.Event()
        # Neither ever sends its request, or the end of its requests.
        calls = [
            channel.stream_stream(f"/quantd.v1.QuantService/{name}")(iter(stop.wait, True))
            for name in ("Lease", "Quantize", "Benchmark")
        ]
        channel.unary_unary("/quantd.v1.QuantService/GetInfo")(b"")
        daemon.process.send_signal(signal.SIGHUP)
        daemon.process.terminate()
        assert daemon.process.wait(timeout=30) == 0
        stop.set()
        assert all(call.code() != grpc.StatusCode.OK for call in calls)


def test_the_log_has_the_id_that_the_client_prints(job, tmp_path):
    with Daemon("--max-rank=1", "--slow-seconds=0", log=tmp_path / "log") as daemon:
        texts = [refusal(*job, "--server", daemon.tcp)]
        with quantd.Client(daemon.tcp) as client, pytest.raises(quantd.Error) as failure:
            client.quantize([ONES], "mxfp8")
        with grpc.insecure_channel(daemon.tcp) as channel:
            forged = [("quantd-request-id", "x code=OK")]
            channel.unary_unary("/quantd.v1.QuantService/Amax")(b"", metadata=forged)
    log = (tmp_path / "log").read_text()
    for text in [*texts, str(failure.value)]:
        (line,) = re.findall(f".*id={re.search(r'request (.{16})', text)[1]} .*", log)
        assert "event=failed rpc=Quantize" in line and "--max-rank" in line
    assert "event=slow rpc=Amax id=- " in log


@contextlib.contextmanager
def relay(address, edit):
    """A loopback port that passes bytes on through `edit(piece, upward)`. None cuts the line."""

    def pump(source, target, upward):
        with contextlib.suppress(OSError):
            while (piece := source.recv(16384)) and (piece := edit(piece, upward)):
                target.sendall(piece)
        for end in (source, target):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def accept():
        with contextlib.suppress(OSError):
            while True:
                near = listener.accept()[0]
                far = socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2])))
                for ends in ((near, far, True), (far, near, False)):
                    threading.Thread(target=pump, args=ends, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}"
        listener.shutdown(socket.SHUT_RDWR)


def spoiler(direction, times):
    """Changes one value or one code, in each of the first `times` pieces that hold some."""
    pattern = ONES[0, :8].tobytes() if direction == "up" else b"\x7c" * 32
    spoiled = []

    def edit(piece, upward):
        if upward != (direction == "up") or pattern not in piece or len(spoiled) >= times:
            return piece
        spoiled.append(piece)
        return piece.replace(pattern, pattern[:2] + b"\x10" + pattern[3:], 1)

    return edit, spoiled


@pytest.mark.parametrize("direction", ["up", "down"])
def test_a_spoiled_slab_is_sent_again(job, tmp_path, daemon, direction):
    quantctl(*job)
    expected = read_files(tmp_path / "out")
    edit, spoiled = spoiler(direction, 1)
    with relay(daemon.tcp, edit) as address:
        quantctl(*job, "--overwrite", "--server", address)
        assert spoiled.pop() and read_files(tmp_path / "out") == expected
        with quantd.Client(address) as client:
            assert (client.quantize([ONES], "mxfp8")[0].data == 0x7C).all() and spoiled
    with relay(daemon.tcp, spoiler(direction, 10**6)[0]) as address:
        assert "checksum" in refusal(*job, "--overwrite", "--server", address, code=1)
        with quantd.Client(address) as client, pytest.raises(quantd.Error, match="checksum"):
            client.quantize([ONES], "mxfp8")


def test_a_connection_may_be_cut_at_any_point(daemon):
    def cut_after(limit):
        passed = [0]

        def edit(piece, _):
            passed[0] += len(piece)
            return piece if passed[0] <= limit else None

        with (
            relay(daemon.tcp, edit) as address,
            contextlib.suppress(quantd.UnavailableError),
            quantd.Client(address) as client,
        ):
            return bool((client.quantize([ONES], "mxfp8")[0].data == 0x7C).sum() == ONES.size)
        return None

    outcomes = [cut_after(limit) for limit in range(0, 400_000, 16_000)]
    assert set(outcomes) == {None, True}
    wait_for(lambda: daemon.metric("quantd_memory_used_bytes") == 0)


def test_a_daemon_that_lacks_something_is_called_old(job, daemon):
    with quantd.Client(daemon.tcp) as client:
        info = client.info()
    info.version, info.file_buffers = "0.2.0", True
    del info.formats[[one.name for one in info.formats].index("nvfp4") :]
    handler = grpc.unary_unary_rpc_method_handler(lambda *_: info.SerializeToString())
    service = grpc.method_handlers_generic_handler("quantd.v1.QuantService", {"GetInfo": handler})
    old = grpc.server(ThreadPoolExecutor(2), [service])
    address = f"127.0.0.1:{old.add_insecure_port('127.0.0.1:0')}"
    old.start()
    try:
        assert "quantd 0.2.0, is too old for this call" in refusal(
            *job, "--server", address, code=1
        )
        assert "too old to have nvfp4" in refusal(*job[:-1], "--format=nvfp4", "--server", address)
        with quantd.Client(address) as client, pytest.raises(quantd.Error, match="too old"):
            client.quantize([ONES], "mxfp8")
        info.version = "0.1.0"
        words = f"{address}, quantd 0.1.0, is too old for this client, which needs 0.2.0"
        assert words in refusal(*job, "--server", address)
        with pytest.raises(quantd.InvalidArgumentError, match=words):
            quantd.Client(address)
    finally:
        old.stop(0)


@pytest.mark.parametrize("shared", [True, False])
def test_asking_what_a_daemon_can_see_is_no_failure_and_no_cast(job, tmp_path, shared):
    (tmp_path / "elsewhere").mkdir()
    root = tmp_path if shared else tmp_path / "elsewhere"
    with Daemon("--data-root", root, "--insecure", log=tmp_path / "log") as daemon:
        report = quantctl_json(*job, "--server", daemon.tcp)
        assert report["shared_input"] == report["shared_output"] == shared
        assert daemon.metric("quantd_requests_total", rpc="Probe", code="OK") == 2
        assert daemon.metric("quantd_requests_total", rpc="Dequantize") == 0
    assert "failed" not in (tmp_path / "log").read_text()


def test_a_field_from_a_newer_contract_is_refused(daemon):
    request = pb.QuantizeRequest()
    request.items.add(format="mxfp8").MergeFromString(b"\xa0\x06\x01")
    with grpc.insecure_channel(daemon.tcp) as channel:
        reply = channel.unary_unary("/quantd.v1.QuantService/Quantize")(request.SerializeToString())
    assert "lacks field 100" in pb.QuantizeResponse.FromString(reply).results[0].error.message
