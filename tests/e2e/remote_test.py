"""A remote job on this host's own devices. tests/jobs has all that needs no GPU."""

import pytest

from tests.support import tiny
from tests.support.jobs import Host
from tests.support.models import read_files
from tests.support.programs import quantctl, quantctl_json


@pytest.mark.usefixtures("installed")
def test_a_confined_job_calibrates_and_evaluates_on_the_daemons_gpu(tmp_path, gpu):
    flags = "--recipe=nvfp4-mixed", "--calibrate", "--tokens=2048"
    with Host(tmp_path, "--devices=auto") as host:
        model, out = tiny.save_tokenizer(tiny.save_model(host.root / "model")), host.root / "out"
        host.run("quantize", model, out, *flags)
        found = quantctl_json("evaluate", out, "--against", model, "--remote", host.server)
    quantctl("quantize", model, tmp_path / "local", *flags)
    assert read_files(out) == read_files(tmp_path / "local")
    assert found["device"] == gpu["model"] and found["kl_divergence"] > 0
