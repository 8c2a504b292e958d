"""Bounded loads on one daemon: every reply is checked, and memory must stay within its limits."""

import contextlib
import json
import resource
import struct
import subprocess

import grpc
import numpy as np
import pytest

import quantd
from quantd._wire import pb
from tests.support.programs import Daemon, memory, on_test_devices, program, quantctl, wait_for

MIB = 1 << 20
TOO_DEEP = "nested deeper than the limit of 64"


def start_soak(daemon, count, clients, rows):
    command = [program("tests/programs/soak"), daemon.tcp, *map(str, (count, clients, rows))]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def codes_of(soak):
    output, errors = soak.communicate(timeout=280)
    assert soak.returncode == 0, errors
    print(output)
    return {name: int(count) for name, count in (word.split("=") for word in output.split())}


def series(daemon):
    return sum(not line.startswith("#") for line in daemon.scrape().splitlines())


def test_a_soak_leaves_no_wrong_byte_and_flat_memory():
    with Daemon("--no-request-log") as daemon:
        codes_of(start_soak(daemon, 20_000, 16, 8))
        before = memory(daemon.process.pid, "VmRSS"), series(daemon)
        codes = codes_of(start_soak(daemon, 100_000, 16, 8))
        assert sum(codes.values()) == 100_000 and codes["OK"] > 85_000
        assert codes["CANCELLED"] > 0 and codes["DEADLINE_EXCEEDED"] > 0
        assert "UNAVAILABLE" not in codes
        wait_for(lambda: daemon.metric("quantd_memory_used_bytes") == 0)
        grown = memory(daemon.process.pid, "VmRSS") - before[0]
        print(f"resident memory: {before[0] / MIB:.0f} MiB, then {grown / MIB:+.1f}")
        assert grown < 24 * MIB and series(daemon) <= before[1] + 8


@pytest.mark.parametrize("devices", ["the host's", "a simulated GPU"])
def test_ten_times_too_much_is_refused_and_the_rest_is_right(devices):
    flags = ["--max-queued-bytes=32MiB", "--max-message-bytes=32MiB", "--no-request-log"]
    daemon = Daemon(*flags) if devices == "the host's" else on_test_devices("a=1", *flags)
    with daemon, grpc.insecure_channel(daemon.tcp) as channel:
        idle = memory(daemon.process.pid, "VmRSS")
        # Each call needs about 4 MiB of the budget.
        soak = start_soak(daemon, 3000, 96, 4096)
        wait_for(lambda: daemon.metric("quantd_requests_total", code="RESOURCE_EXHAUSTED") > 50)
        health = channel.unary_unary("/grpc.health.v1.Health/Check")
        assert health(b"", timeout=60) == b"\x08\x01"
        codes = codes_of(soak)
        assert sum(codes.values()) == 3000 and codes["OK"] > 0 and codes["RESOURCE_EXHAUSTED"] > 0
        # Some connections may be closed, or starve on a busy host. A stall would cut all 96.
        assert codes.get("UNAVAILABLE", 0) < 96
        grown = memory(daemon.process.pid, "VmHWM") - idle
        print(f"resident memory grew by {grown / MIB:.0f} MiB")
        # The bound of docs/operations.md. What is free goes back, down to half of it.
        assert grown < 640 * MIB
        wait_for(lambda: memory(daemon.process.pid, "VmRSS") - idle < 320 * MIB)
        wait_for(lambda: answers(daemon))


def nested(number, content):
    """A protobuf field that holds `content`."""
    size, length = len(content), b""
    while size > 127:
        size, length = size >> 7, length + bytes([size & 127 | 128])
    return bytes([number << 3 | 2]) + length + bytes([size]) + content


def number_of(message, field):
    return message.DESCRIPTOR.fields_by_name[field].number


def test_a_request_of_millions_of_parts_is_refused_before_they_are_built():
    count = 10**7
    shape = nested(number_of(pb.Tensor, "shape"), b"\x01" * 2 * count)
    unknown = b"\x78\x00" * count
    requests = [(name, nested(1, b"") * count) for name in ("Quantize", "Dequantize", "Amax")]
    requests += [("Benchmark", nested(1, b"") * count), ("Amax", unknown)]
    requests += [("Quantize", nested(1, nested(number_of(pb.QuantizeItem, "input"), shape)))]
    with Daemon("--devices=cpu") as daemon, grpc.insecure_channel(daemon.unix) as channel:
        idle = memory(daemon.process.pid, "VmHWM")
        for name, request in requests:
            with pytest.raises(grpc.RpcError, match=r"(?s)INVALID_ARGUMENT.*--max-items"):
                channel.unary_unary(f"/quantd.v1.QuantService/{name}")(request, timeout=60)
        assert channel.unary_unary("/quantd.v1.QuantService/GetInfo")(unknown, timeout=60)
        assert memory(daemon.process.pid, "VmHWM") - idle < 200 * MIB


def test_a_client_that_never_reads_holds_up_nobody():
    request = pb.DequantizeRequest()
    item = request.items.add(dtype="DATA_TYPE_F32")
    item.input.shape.extend((512, 1024))
    item.input.quantized.format = "mxfp8"
    item.input.quantized.data.content = bytes(512 * 1024)
    item.input.quantized.scale.content = bytes(512 * 32)
    options = [("grpc.http2.bdp_probe", 0), ("grpc.use_local_subchannel_pool", 1)]
    with (
        Daemon("--max-queued-bytes=32MiB", "--max-response-seconds=5") as daemon,
        grpc.insecure_channel(daemon.tcp, options) as channel,
    ):
        call = channel.unary_stream("/quantd.v1.QuantService/Dequantize")
        unread = [call(request.SerializeToString()) for _ in range(60)]
        wait_for(lambda: daemon.metric("quantd_requests_total", code="RESOURCE_EXHAUSTED") >= 50)
        assert 0 < daemon.metric("quantd_memory_used_bytes") <= 16 * MIB
        with quantd.Client(daemon.tcp, timeout=60) as client:
            (q,) = client.quantize([np.full((2048, 2048), 1.5, "float32")], "mxfp8")
        assert (q.data == 0x7C).sum() == 2048 * 2048
        wait_for(lambda: daemon.metric("quantd_memory_used_bytes") == 0)
        assert daemon.metric("quantd_requests_total", code="CANCELLED") > 0 and unread


def test_connections_past_the_limit_are_turned_away():
    with Daemon("--max-connections=3") as daemon:
        with contextlib.ExitStack() as stack:
            for _ in range(3):
                stack.enter_context(quantd.Client(daemon.tcp))
            assert "--max-connections" in quantctl("info", "--server", daemon.tcp, code=1).stderr
        wait_for(lambda: answers(daemon))


def answers(daemon):
    with contextlib.suppress(quantd.UnavailableError), quantd.Client(daemon.tcp):
        return True
    return False


def tensor_file(entry):
    header = json.dumps({"a.weight": entry}).encode()
    return struct.pack("<Q", len(header)) + header


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("model.safetensors", struct.pack("<Q", 10**8 + 1) + b"{}", "limit of 100000000"),
        ("model.safetensors", struct.pack("<Q", 10**6 + 5) + b'{"a":' + b"[" * 10**6, TOO_DEEP),
        ("config.json", b'{"a":' * 10**6, TOO_DEEP),
        ("model.safetensors.index.json", b'{"a":' + b"[" * 10**6, TOO_DEEP),
        (
            "model.safetensors",
            tensor_file({"dtype": "BF16", "shape": [2**62, 4], "data_offsets": [0, 0]}),
            "too large",
        ),
    ],
    ids=["header_size", "header_depth", "config_depth", "index_depth", "shape"],
)
def test_a_file_past_a_limit_is_refused_in_little_time_and_memory(tmp_path, name, content, cause):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (128 * MIB,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (5, 5))

    (tmp_path / name).write_bytes(content)
    job = ["quantize", tmp_path, tmp_path / "out", "--format=nvfp4"]
    first = quantctl(*job, code=2, preexec_fn=cap).stderr.splitlines()[0]
    assert cause in first.partition(name)[2]
