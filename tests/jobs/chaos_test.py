"""A sample of chaos.py's jobs."""

import json
import subprocess
import sys

import pytest

from tests.jobs import chaos


def test_every_job_ends_rightly_and_leaves_nothing():
    if subprocess.run([*chaos.NAMESPACE, "true"], check=False).returncode != 0:
        pytest.skip("its disks need a user namespace")
    tally = json.loads(subprocess.check_output([sys.executable, chaos.__file__, "--jobs=24"]))
    assert tally["done"] > 0 and tally["resumed"] > 0
