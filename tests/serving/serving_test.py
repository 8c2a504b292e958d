"""The parts of the serving test that need no GPU. `run` beside this file is the whole."""

import os
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.serving import judge, models, sweep
from tests.serving.forks import ForkError, in_fork
from tests.support.programs import quantctl


def predictions(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.arange(10, 42)[None]).logits[0].log_softmax(-1).tolist()


def test_the_limit_parts_a_right_checkpoint_from_the_control(tmp_path):
    source, out, wide = tmp_path / "in", tmp_path / "out", tmp_path / "wide"
    models.save("llama", source)
    quantctl("quantize", source, out, "--format=fp8-row")
    quantctl("dequantize", out, wide)
    limit, reference = judge.limit_for(["fp8-row"], fp8_cache=False), predictions(wide)
    assert 0 < max(judge.errors(predictions(out), reference, steps=4)) < limit
    sweep.misplace_scales(out)
    assert min(judge.errors(predictions(out), reference, steps=4)) > limit


def test_a_fault_in_the_steps_alone_is_seen():
    reference = torch.randn(16, 100)
    served = torch.cat([reference[:-4], torch.full((4, 100), torch.nan)])
    assert judge.errors(served.tolist(), reference.tolist(), steps=4) == [0, torch.inf]


def test_an_engine_that_dies_is_a_failure_with_its_log():
    assert in_fork(lambda: os.write(1, b"said")) == (4, "said")
    with pytest.raises(ForkError, match=r"(?s)last words.*signal 9"):
        in_fork(lambda: (os.write(2, b"last words"), os.kill(os.getpid(), 9)))


def test_it_is_skipped_with_no_gpu():
    command = [sys.executable, "-m", "tests.serving.sweep"]
    output = subprocess.check_output(command, env=os.environ | {"PATH": ""}, text=True)
    assert output.endswith("no NVIDIA GPU\n0 passed, 0 failed, 1 skipped\n")
