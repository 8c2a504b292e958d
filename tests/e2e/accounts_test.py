"""What a job leaves in the daemon's log and metrics, and what it does about a link that drops."""

import subprocess
import time

import grpc
import pytest

from quantd._wire import pb
from tests.support.jobs import Link
from tests.support.models import read_files, weight, write_model
from tests.support.programs import QUANTCTL, Daemon, on_test_devices, quantctl, wait_for

FUSED = [f"model.layers.0.self_attn.{name}_proj.weight" for name in "qkv"]


@pytest.fixture
def job(tmp_path):
    tensors = {name: weight(128, 1024, 1 + i) for i, name in enumerate(FUSED)}
    tensors["model.layers.0.mlp.down_proj.weight"] = weight(4096, 1024)
    return ["quantize", write_model(tmp_path / "in", tensors), tmp_path / "out", "--format=nvfp4"]


def cast_of(rows):
    request = pb.QuantizeRequest()
    item = request.items.add(format="mxfp8")
    item.input.shape.extend([rows, 1024])
    item.input.plain.dtype, item.input.plain.values.content = "DATA_TYPE_BF16", bytes(rows * 2048)
    return request


def quantize_on(channel):
    method = "/quantd.v1.QuantService/Quantize"
    return channel.unary_unary(
        method, pb.QuantizeRequest.SerializeToString, pb.QuantizeResponse.FromString
    )


def test_a_healthy_job_has_exact_transfers_and_no_failure(job, tmp_path):
    with Daemon("--devices=cpu", f"--data-root={tmp_path}", log=tmp_path / "log") as daemon:
        quantctl(*job, "--server", daemon.tcp)
        moved = [daemon.metric("quantd_transfer_bytes_total", direction=d) for d in ("in", "out")]
        assert daemon.metric("quantd_failed_items_total") == 0 and "mxfp8" not in daemon.scrape()
    elements = (3 * 128 + 4096) * 1024
    assert moved == [2 * elements, elements // 2 + elements // 16]
    assert "event=failed" not in (tmp_path / "log").read_text()


def test_a_call_that_is_turned_away_is_not_logged_as_a_failure(tmp_path):
    flags = ["--max-queued-bytes=1MiB", "--grace-seconds=0"]
    with (
        on_test_devices(
            "a=hung", *flags, "--max-kernel-seconds=600", log=tmp_path / "log"
        ) as daemon,
        grpc.insecure_channel(daemon.tcp) as channel,
    ):
        held = quantize_on(channel).future(cast_of(200))
        wait_for(lambda: daemon.metric("quantd_memory_used_bytes"))
        with pytest.raises(grpc.RpcError, match="busy"):
            quantize_on(channel)(cast_of(200))
        # A call that is logged, to wait for.
        with pytest.raises(grpc.RpcError, match="no device"):
            quantize_on(channel)(pb.QuantizeRequest(device="none"))
        wait_for(lambda: "NOT_FOUND" in (tmp_path / "log").read_text())
        wait_for(lambda: daemon.metric("quantd_requests_total", code="RESOURCE_EXHAUSTED"))
        assert "RESOURCE_EXHAUSTED" not in (tmp_path / "log").read_text() and not held.done()
        daemon.process.kill()


def test_messages_over_a_limit_fail_as_the_contract_says():
    def refusal(channel, rows):
        with pytest.raises(grpc.RpcError) as caught:
            quantize_on(channel)(cast_of(rows))
        return caught.value.code(), "larger than max" in caught.value.details()

    with Daemon("--devices=cpu", "--max-message-bytes=16MiB") as daemon:
        with grpc.insecure_channel(daemon.tcp) as channel:
            # The first is over the daemon's limit, and the second's response over the stub's.
            for rows in (8193, 4096):
                assert refusal(channel, rows) == (grpc.StatusCode.RESOURCE_EXHAUSTED, True)
        with grpc.insecure_channel(
            daemon.tcp, [("grpc.max_receive_message_length", 16 << 20)]
        ) as wide:
            assert len(quantize_on(wide)(cast_of(4096)).results[0].data) == 4096 * 1024


def test_a_job_waits_out_a_link_that_drops(job, tmp_path):
    link = Link()
    with on_test_devices("a=paced") as daemon:
        quantctl(*job, "--server", daemon.tcp)
        expected = read_files(tmp_path / "out")
        link.port, link.lose_after = int(daemon.tcp.rpartition(":")[2]), 1 << 20
        command = [QUANTCTL, *job, "--overwrite", "--server", link.address]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            assert any("waiting up to 60 s" in line for line in process.stderr)
            time.sleep(4)
            link.lose = None
            errors = process.communicate(timeout=120)[1]
    link.close()
    assert process.returncode == 0 and read_files(tmp_path / "out") == expected, errors
