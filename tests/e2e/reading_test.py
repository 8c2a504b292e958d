"""How often a job reads its source, which must not change what it writes."""

import pytest

from tests.support.models import read_files, weight, write_model
from tests.support.programs import Daemon, quantctl

LAYER = {
    "self_attn.q_proj": (2048, 2048),
    "self_attn.k_proj": (512, 2048),
    "self_attn.v_proj": (512, 2048),
    "self_attn.o_proj": (2048, 2048),
    "mlp.gate_proj": (3072, 2048),
    "mlp.up_proj": (3072, 2048),
    "mlp.down_proj": (2048, 3072),
}


@pytest.mark.parametrize(
    ("stored", "target"), [("bf16", "nvfp4"), ("bf16", "fp8-tensor"), ("fp8-block", "nvfp4")]
)
def test_a_fused_set_is_read_once_where_the_daemon_has_room(tmp_path, stored, target):
    tensors = {
        f"model.layers.0.{name}.weight": weight(*shape, amax=index + 1)
        for index, (name, shape) in enumerate(LAYER.items())
    }
    source = write_model(tmp_path / "bf16", tensors)
    if stored != "bf16":
        quantctl("quantize", source, tmp_path / stored, "--format", stored)
    size = (source / "model.safetensors").stat().st_size / (1 if stored == "bf16" else 2)

    ways = {
        "once": (1, ["--data-root", tmp_path]),
        "twice": (2, ["--data-root", tmp_path, "--max-retained-bytes", "1MiB"]),
        "sent": (0, []),
    }
    for name, (times, flags) in ways.items():
        with Daemon(*flags) as daemon:
            options = ["--format", target, "--server", daemon.unix]
            quantctl("quantize", tmp_path / stored, tmp_path / name, *options)
            read = daemon.metric("quantd_transfer_bytes_total", transport="file", direction="in")
        # The client checks a sample to learn whether the daemon sees the same file.
        assert read / size == pytest.approx(times, abs=0.1), name
    once, twice, sent = (read_files(tmp_path / name) for name in ways)
    assert once == twice == sent and "model.safetensors" in once
