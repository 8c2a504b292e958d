"""The programs as an operator meets them."""

import contextlib
import os
import re
import socket
import subprocess

import pytest

from tests.support.models import weight, write_model
from tests.support.programs import QUANTD, Daemon, program, quantctl, quantctl_json


def failed_start(*flags, code, **options):
    command = [QUANTD, "--quiet", *flags]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, **options)
    assert result.returncode == code
    return result.stderr.splitlines()[-1]


def test_the_scrape_shows_a_jobs_kernels(tmp_path):
    source = write_model(tmp_path / "in", {"a.weight": weight(256, 1024)})
    with Daemon() as daemon:
        quantctl("quantize", source, tmp_path / "out", "--format=nvfp4", "--server", daemon.tcp)
        (device, *_) = quantctl_json("info", "--server", daemon.tcp)[0]["devices"]
        labels = {"op": "quantize", "format": "nvfp4:search", "source": "request", "size": "small"}

        def kernel(name):
            return daemon.metric(f"quantd_kernel_{name}", **labels)

        assert kernel("bytes_total") == 256 * 1024 * 2.5625
        assert kernel("launches_total") == 1
        rate = kernel("bytes_total") / kernel("seconds_total")
        assert kernel("throughput_bytes_per_second") == pytest.approx(rate)
        assert kernel("roofline_ratio") == pytest.approx(rate / device["peak_bytes_per_second"])
        assert daemon.metric("quantd_transfer_bytes_total", direction="in") == 256 * 1024 * 2
        assert daemon.metric("quantd_device_info", device=device["id"], model=device["model"]) == 1


@pytest.mark.parametrize(("count", "sent"), [(2, b""), (8, b"GET /met"), (80, b"")])
def test_idle_connections_do_not_hold_up_a_scrape(daemon, count, sent):
    host, _, port = daemon.metrics_address.rpartition(":")
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            stack.enter_context(socket.create_connection((host, int(port)))).sendall(sent)
        assert daemon.metric("quantd_build_info") == 1


def test_without_a_gpu_it_says_so_and_never_falls_back_unasked():
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    assert "Serving from the CPU, because" in quantctl("info", env=hidden).stdout
    for choice in ("all", "0"):
        flags = ["--listen=127.0.0.1:0", "--metrics-listen=off", "--devices", choice]
        assert "asks for a GPU" in failed_start(*flags, code=2, env=hidden)


def test_a_second_daemon_does_not_take_the_firsts_addresses(daemon):
    for listen, metrics, named in [
        (daemon.tcp, "off", daemon.tcp),
        (daemon.unix, "off", daemon.unix),
        ("127.0.0.1:0", daemon.metrics_address, daemon.metrics_address),
    ]:
        flags = ["--devices=cpu", "--listen", listen, "--metrics-listen", metrics]
        assert named in failed_start(*flags, code=1)
    assert quantctl_json("info", "--server", daemon.unix)[0]["address"] == daemon.unix


def test_sigterm_ends_it_cleanly():
    with Daemon("--devices=cpu", "--socket-mode=600") as daemon:
        path = daemon.unix.removeprefix("unix:")
        assert os.stat(path).st_mode & 0o777 == 0o600
        daemon.process.terminate()
        assert daemon.process.wait(timeout=30) == 0
        assert not os.path.exists(path)


@pytest.mark.parametrize(
    "command",
    [
        *("", "quantize", "dequantize", "verify", "calibrate", "evaluate"),
        *("cast", "bench", "roofline", "info"),
    ],
)
def test_help_has_an_example(command):
    assert f"quantctl {command}" in quantctl(*command.split(), "--help").stdout.split("Example:")[1]
    version = subprocess.check_output([QUANTD, "--version"], text=True).split()[1]
    assert re.fullmatch(r"\d+\.\d+\.\d+", version)
    assert quantctl(*command.split(), "--version").stdout == f"quantctl {version}\n"


def test_the_example_runs(daemon):
    output = subprocess.check_output([program("client/example"), daemon.tcp], text=True, timeout=60)
    # In a block whose amax is 1, sin(1) is a little nearer to E2M1's 6 than to its 4.
    assert output.startswith(f"{1024 * 4096 * 9 // 16} bytes; 0.841471 came back as ")
    assert float(output.split()[-1]) == pytest.approx(1, abs=1e-4)
