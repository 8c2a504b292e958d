"""CUDA IPC between this process and a daemon. Every test needs a GPU."""

import os
import signal
import subprocess
import sys
import warnings

import pytest
import torch

import quantd
from quantd import _cuda
from quantd._credentials import Credentials
from quantd._wire import Channels, pb
from tests.support.gpu_memory import charges
from tests.support.models import same_bytes, weight
from tests.support.programs import wait_for


@pytest.fixture
def client(gpu, daemon):
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    with warnings.catch_warnings(), quantd.Client(daemon.unix) as connected:
        warnings.simplefilter("error", quantd.CopyWarning)
        yield connected


def test_views_into_one_allocation_give_the_bytes_of_a_copy(client, daemon):
    block = weight(512, 1024).cuda()
    views = [block[128:384], block[:64, 130:258], block.flatten()[1 : 1 + 96 * 128].view(96, 128)]
    formats = client.info().formats
    assert len(formats) == 27
    for form in formats:
        options = {"orientation": "both"} if form.transposes else {}
        copied = client.quantize([view.cpu() for view in views], form.name, **options)
        sent = daemon.metric("quantd_transfer_bytes_total", transport="message")
        shared = client.quantize(views, form.name, **options)
        restored = client.dequantize(shared)
        assert daemon.metric("quantd_transfer_bytes_total", transport="message") == sent > 0
        for ours, expected in zip(shared, copied, strict=True):
            for part in ("data", "scale", "global_scale", "transposed_data", "transposed_scale"):
                found, wanted = getattr(ours, part), getattr(expected, part)
                assert (found is None) == (wanted is None), (form.name, part)
                assert found is None or (found.is_cuda and same_bytes(found, wanted))
        for ours, expected, view in zip(restored, client.dequantize(copied), views, strict=True):
            assert ours.is_cuda and ours.shape == view.shape and same_bytes(ours, expected)


def test_guard_bytes_around_an_output_are_intact(client, gpu, daemon):
    block = torch.full((1 << 20,), 0x55, dtype=torch.uint8, device="cuda")
    values = weight(64, 96)
    block[1002 : 1002 + values.nbytes] = values.flatten().view(torch.uint8).cuda()
    expected = block.clone()
    (q,) = client.quantize([values], "mxfp8")
    expected[50_001 : 50_001 + 64 * 96] = q.data.flatten().view(torch.uint8).cuda()
    expected[60_003 : 60_003 + 64 * 3] = q.scale.flatten().view(torch.uint8).cuda()
    torch.cuda.synchronize()

    channels = Channels(daemon.unix, 1, Credentials())
    lease = quantd._regions.Regions(channels, 1)
    allocation = _cuda.allocation_of(block.data_ptr())
    with lease.lock:
        name = lease.name(allocation, gpu["id"])

    def at(offset, length):
        start = block.data_ptr() - allocation.base + offset
        return {"region": {"region": name, "offset": start, "length": length}}

    plain = {"dtype": "DATA_TYPE_BF16", "values": at(1002, values.nbytes)}
    item = {"input": {"shape": [64, 96], "plain": plain}, "format": "mxfp8"}
    good = item | {"data": at(50_001, 64 * 96), "scale": at(60_003, 64 * 3)}
    request = pb.QuantizeRequest(items=[good, good | {"data": at(1 << 40, 64 * 96)}])
    done, refused = channels.call("Quantize", request, 30, spread=False).results
    lease.close()
    assert not done.HasField("error") and "outside the region" in refused.error.message
    assert torch.equal(block, expected)


def test_waits_for_the_callers_stream(client):
    values = torch.zeros(1024, 1024, device="cuda")
    client.quantize([values], "fp8-row")
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        values.fill_(448)
        (q,) = client.quantize([values], "fp8-row")
    assert q.scale.unique().tolist() == [1]


def test_fp8_row_feeds_scaled_mm(client):
    left, right = weight(256, 512).cuda(), weight(128, 512).cuda()
    a, b = client.quantize([left, right], "fp8-row")
    product = torch._scaled_mm(a.data, b.data.T, a.scale, b.scale.T, out_dtype=torch.bfloat16)
    exact = left.float() @ right.float().T
    assert (product.float() - exact).norm() / exact.norm() < 0.05


def test_many_shapes_take_one_launch_for_each_pass(client, daemon):
    tensors = [weight(8 + n, 64 * (1 + n % 5)).cuda() for n in range(100)]
    before = daemon.metric("quantd_kernel_launches_total")
    client.quantize(tensors, "nvfp4")
    assert daemon.metric("quantd_kernel_launches_total") - before == 2


def test_freed_memory_is_released(client, daemon):
    client.quantize([torch.ones(4096, 8192, device="cuda")], "nvfp4")
    held = daemon.metric("quantd_ipc_region_bytes")
    torch.cuda.empty_cache()
    wait_for(lambda: daemon.metric("quantd_ipc_region_bytes") <= held - (128 << 20))


CHILD = """
import sys, torch, quantd
client = quantd.Client(sys.argv[1])
values = torch.ones(16384, 16384, device="cuda")[: int(sys.argv[2])]
for _ in range(2):
    (q,) = client.quantize([values], "fp8-row")
print(q.data.device.type, q.data.float().unique().tolist(), flush=True)
sys.stdin.read()
"""


def test_a_killed_clients_memory_comes_back(client, gpu, daemon):
    """Once its owner has ended, the driver charges memory to a process that still maps it."""

    def heir():
        for pid, used in charges(gpu["id"]).items():
            if pid in alive and abs(used - alive[pid] - mapped) < 4 << 20:
                return pid
        return None

    # Earlier tests' regions would count as the child's.
    wait_for(lambda: daemon.metric("quantd_ipc_regions") == 0)
    before = charges(gpu["id"])
    command = [sys.executable, "-c", CHILD, daemon.unix, "16384"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as child:
        assert child.stdout.readline() == "cuda [448.0]\n"
        mapped, alive = daemon.metric("quantd_ipc_region_bytes"), charges(gpu["id"])
        assert mapped > 1 << 30
        # Stopped, the daemon keeps its mapping for long enough to be told by it.
        daemon.process.send_signal(signal.SIGSTOP)
        try:
            child.kill()
            pid = wait_for(heir)
        finally:
            daemon.process.send_signal(signal.SIGCONT)
    wait_for(lambda: daemon.metric("quantd_ipc_regions") == 0)
    wait_for(lambda: charges(gpu["id"])[pid] < before[pid] + (64 << 20))


@pytest.mark.parametrize(
    ("way", "reason"), [("unix", "expandable_segments"), ("tcp", "Unix socket")]
)
def test_copies_and_says_why_once(client, daemon, way, reason):
    environment = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    command = [sys.executable, "-W", "always", "-c", CHILD, getattr(daemon, way), "8"]
    result = subprocess.run(command, env=environment, input="", capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "cuda [448.0]\n"), result.stderr
    assert result.stderr.count("CopyWarning") == 1 and reason in result.stderr
