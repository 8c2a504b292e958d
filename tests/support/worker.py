"""What quantctl would ask of its worker, for tests that run the worker in their own process."""

import json
import os
import tempfile
from pathlib import Path

from tests.support.programs import quantctl


def request_of(*command):
    with tempfile.TemporaryDirectory() as folder:
        python = Path(folder, "python")
        python.write_text('#!/bin/sh\ncp "$3" "$0.json"\n')
        python.chmod(0o755)
        done = quantctl(*command, code=2, env=os.environ | {"QUANTD_PYTHON": str(python)})
        assert python.with_suffix(".json").exists(), done.stderr
        return json.loads(python.with_suffix(".json").read_bytes())
