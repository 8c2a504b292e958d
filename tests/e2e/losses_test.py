"""A daemon with several GPUs, each in a worker process, that loses some of them."""

import os
import signal
import subprocess
import warnings
from pathlib import Path

import pytest
import torch

import quantd
from tests.support.models import same_bytes, weight
from tests.support.programs import (
    Daemon,
    on_test_devices,
    program,
    quantctl,
    quantctl_json,
    wait_for,
    workers,
)

# Enough to be spread over the devices.
TENSORS = [weight(1024 + 16 * i, 2048) for i in range(4)]


@pytest.fixture(scope="module")
def expected():
    with Daemon("--devices=cpu") as daemon, quantd.Client(daemon.tcp) as client:
        return client.quantize(TENSORS, "nvfp4")


def same_cast(found, expected):
    parts = ("data", "scale", "global_scale")
    return all(same_bytes(getattr(found, part), getattr(expected, part)) for part in parts)


def casts_right(daemon, expected):
    with quantd.Client(daemon.tcp) as client:
        pairs = zip(client.quantize(TENSORS, "nvfp4"), expected, strict=True)
    return all(same_cast(*pair) for pair in pairs)


def lost(daemon):
    (info,) = quantctl_json("info", "--server", daemon.tcp)
    reasons = {device["id"]: device["reason"] for device in info["lost_devices"]}
    for device in info["devices"] + info["lost_devices"]:
        healthy = (
            f'quantd_device_healthy{{device="{device["id"]}"}} {+(device["id"] not in reasons)}'
        )
        assert healthy in daemon.scrape().splitlines()
    return reasons


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (signal.SIGUSR1, "illegal address"),
        (signal.SIGKILL, "its worker ended"),
        (signal.SIGSTOP, "--max-kernel-seconds"),
    ],
    ids=["spoiled", "crashed", "hung"],
)
def test_a_lost_device_costs_only_itself(expected, fault, cause):
    limit = ["--max-kernel-seconds=3"] * (fault == signal.SIGSTOP)
    with on_test_devices("a=1,b=1", *limit) as daemon:
        assert casts_right(daemon, expected) and lost(daemon) == {}
        os.kill(workers(daemon)["GPU-a"], fault)
        assert casts_right(daemon, expected) and casts_right(daemon, expected)
        ((device, reason),) = lost(daemon).items()
        assert device == "GPU-a" and cause in reason
        assert "GPU-a: Test GPU, LOST" in quantctl("info", "--server", daemon.tcp).stdout
        assert workers(daemon).keys() == {"GPU-b"}
        wait_for(lambda: daemon.metric("quantd_memory_used_bytes") == 0)
        os.kill(workers(daemon)["GPU-b"], signal.SIGKILL)
        assert daemon.process.wait(timeout=30) == 1


def test_a_device_that_fails_its_check_is_left_out(expected):
    with on_test_devices("check,a=sticky,b=faulty") as daemon:
        assert "GPU-a failed its check" in lost(daemon)["GPU-a"] and casts_right(daemon, expected)
        flags = ["--kernels=mxfp8", "--M=32", "--K=256", "--server", daemon.tcp]
        output = quantctl("bench", *flags, code=1).stdout
        assert "GPU-a: the device is lost" in output and "mxfp8:rceil (32, 256) " in output
    command = [program("tests/programs/test_daemon"), "--devices=check,a=sticky,b=sticky"]
    command += ["--listen=127.0.0.1:0", "--metrics-listen=off"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1 and result.stderr.count("failed its check") == 2


def has_ended(pid):
    try:
        return "State:\tZ" in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return True


@pytest.mark.parametrize(("ending", "code"), [(signal.SIGTERM, 0), (signal.SIGKILL, -9)])
def test_workers_end_with_their_daemon_and_not_before(expected, ending, code):
    with on_test_devices("a=1,b=1") as daemon:
        pids = workers(daemon).values()
        # As from a supervisor that signals every process of a service.
        for pid in pids:
            os.kill(pid, signal.SIGTERM)
        assert casts_right(daemon, expected) and lost(daemon) == {} and len(pids) == 2
        daemon.process.send_signal(ending)
        assert daemon.process.wait(timeout=30) == code
        wait_for(lambda: all(map(has_ended, pids)))


def test_a_real_gpu_serves_from_a_worker_until_an_illegal_address(gpu, expected):
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    on_gpu = [TENSORS[0].cuda()]
    with on_test_devices("check,gpu,spare=1") as daemon, quantd.Client(daemon.unix) as client:
        assert casts_right(daemon, expected) and lost(daemon) == {}
        assert daemon.metric("quantd_kernel_launches_total", device=gpu["id"]) > 0
        assert next(client.benchmark(["mxfp8"], [(4096, 4096)], device=gpu["id"]))["seconds"] > 0
        with warnings.catch_warnings():
            warnings.simplefilter("error", quantd.CopyWarning)
            assert same_cast(client.quantize(on_gpu, "nvfp4")[0], expected[0])
        assert daemon.metric("quantd_ipc_regions") > 0

        def lost_in_a_cast():
            assert casts_right(daemon, expected)
            return lost(daemon)

        os.kill(workers(daemon)[gpu["id"]], signal.SIGUSR1)
        wait_for(lost_in_a_cast)
        assert "cudaErrorIllegalAddress" in lost(daemon)[gpu["id"]]
        wait_for(lambda: daemon.metric("quantd_ipc_regions") == 0)
        assert casts_right(daemon, expected)
        with pytest.warns(quantd.CopyWarning, match="is lost"):
            assert same_cast(client.quantize(on_gpu, "nvfp4")[0], expected[0])
