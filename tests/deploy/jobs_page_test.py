"""Runs the blocks of docs/jobs.md, one of which needs grpcurl."""

import os
import re
import subprocess
import sys

from tests.deploy.servers import DEPLOY, tool
from tests.support import tiny
from tests.support.jobs import Host
from tests.support.programs import QUANTCTL


def test_the_commands_run(tmp_path):
    text = (DEPLOY.parent / "docs/jobs.md").read_text()
    folders = [os.path.dirname(one) for one in (QUANTCTL, tool("grpcurl"), tool("jq"))]
    environment = os.environ | {"PATH": os.pathsep.join([*folders, os.environ["PATH"]])}
    # The source alone lacks the compiled contract.
    environment["PYTHONPATH"] = f"{QUANTCTL}.runfiles/quantd/client/python/src"
    with Host(tmp_path) as host:
        tiny.save_model(host.root / "llama")
        for language, code in re.findall(r"^```(sh|python)\n(.*?)^```", text, re.M | re.S):
            code = code.replace("gpu1:7470", host.link.address).replace("/models", str(host.root))
            runner = ["bash", "-eo", "pipefail"] if language == "sh" else [sys.executable]
            said = subprocess.check_output([*runner, "-c", code], env=environment, text=True)
        assert f"\nWrote {host.root}/llama-int4" in said
        assert [job["state"] for job in host.list()] == ["done"] * 5
