"""Calibrates, quantizes and evaluates a model from the Hub, for a client that has nothing.

./bazelw run //tests/jobs:real_model -- [ID [FLAG...]]
"""

import os
import sys
import tempfile
from pathlib import Path

from tests.support.jobs import Host
from tests.support.models import read_files
from tests.support.programs import quantctl


def main(model="HuggingFaceTB/SmolLM2-135M-Instruct", *flags):
    flags = "--recipe=nvfp4-mixed", "--calibrate", *flags
    with tempfile.TemporaryDirectory() as folder:
        # The cache starts empty.
        environment = os.environ | {"QUANTD_PYTHON": sys.executable, "HF_HOME": f"{folder}/hub"}
        environment["PATH"] = os.pathsep.join(
            [os.path.dirname(sys.executable), *os.get_exec_path()]
        )
        with Host(folder, "--allow-hub", "--devices=auto", env=environment) as host:
            # The client has no variables, and so finds no Python, no `hf` and no cache.
            client = {"env": {"PATH": "/nonexistent"}, "timeout": 3600}
            out = host.root / "out"
            print(host.run("quantize", model, out, *flags, **client).stdout)
            print(host.run("evaluate", out, "--against", model, **client).stdout)
            assert host.leftovers() == []
        quantctl("quantize", model, Path(folder, "local"), *flags, env=environment, timeout=3600)
        same = read_files(out) == read_files(Path(folder, "local"))
    print(f"{host.link.carried} bytes crossed the link. The output has a local job's: {same}")
    sys.exit(not same or host.link.carried >= 1e6)


if __name__ == "__main__":
    main(*sys.argv[1:])
