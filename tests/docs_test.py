"""Runs what the docs show. A block marked `sh` or `python` on these pages is run, in order."""

import re
import subprocess
import sys

import pytest
from transformers import LlamaConfig, LlamaForCausalLM

from tests.support.programs import QUANTD, ROOT, Daemon, quantctl

PAGES = [
    "getting-started",
    "checkpoints",
    "recipes",
    "calibration",
    "size",
    "benchmarks",
    "sweeps",
    "roofline",
    "api",
    "ops",
    "training",
]


@pytest.mark.usefixtures("installed")
@pytest.mark.parametrize("page", PAGES)
def test_the_commands_run(tmp_path, page):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "vocab_size": 320}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, num_attention_heads=4, **sizes))
    model.save_pretrained(tmp_path / "model")
    text = (ROOT / f"docs/{page}.md").read_text()
    blocks = re.findall(r"^```(sh|python)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    assert blocks
    with Daemon() as daemon:
        for language, code in blocks:
            code = code.replace("127.0.0.1:7470", daemon.tcp)
            code = code.replace("unix:/run/quantd.sock", daemon.unix)
            runner = ["bash", "-eo", "pipefail"] if language == "sh" else [sys.executable]
            subprocess.run([*runner, "-c", code], cwd=tmp_path, check=True)


def test_the_docs_name_every_flag_of_the_programs():
    pages = "".join(path.read_text() for path in ROOT.glob("docs/*.md"))
    commands = ["quantize", "dequantize", "verify", "cast", "bench", "roofline", "info"]
    commands += ["calibrate", "evaluate", "run-spec"]
    helps = [quantctl(command, "--help").stdout for command in commands]
    helps.append(quantctl("jobs", "wait", "--help").stdout)
    helps.append(subprocess.check_output([QUANTD, "--help"], text=True))
    flags = {flag for text in helps for flag in re.findall(r"--[\w-]+", text)}
    assert len(flags) > 60 and flags - set(re.findall(r"--[\w-]+", pages)) == set()
