import os
import sys

import pytest

from tests.support import tiny
from tests.support.jobs import Host
from tests.support.models import weight, write_model
from tests.support.programs import wait_for

FLAGS = "--format=nvfp4", "--max-file-bytes=100KB"


def small_model(folder):
    layers = {f"layers.{i}.up.weight": weight(256 + 16 * i, 256, i + 1) for i in range(6)}
    write_model(folder, layers, {"embed_tokens.weight": weight(300, 256)})
    (folder / "tokenizer.json").write_text("{}")
    return folder


@pytest.fixture
def host(tmp_path):
    """Its Python is real. Its root has a `model`."""
    with Host(tmp_path, env=os.environ | {"QUANTD_PYTHON": sys.executable}) as running:
        small_model(running.root / "model")
        yield running


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny.save_tokenizer(tiny.save_model(tmp_path_factory.mktemp("llama") / "llama"))


class HeldHost(Host):
    """It runs one job at a time. Its Python only waits, so `hold` gives a job that never ends."""

    def __init__(self, folder, llama, *flags, python="echo it said this >&2; exec sleep 300"):
        script = folder / "python"
        script.write_text(f"#!/bin/sh\n{python}\n")
        script.chmod(0o755)
        flags = *(flags or ["--max-jobs=1"]), f"--data-root={llama}:ro"
        super().__init__(folder, *flags, env=os.environ | {"QUANTD_PYTHON": str(script)})
        self.model, self._llama = small_model(self.root / "model"), llama

    def holding(self, name="held"):
        return "calibrate", self._llama, self.root / f"{name}.safetensors"

    def await_hold(self, id):
        wait_for(lambda: "sleep 300 " in self.processes().get(id, {}).values())
        # The daemon may hear of it later.
        wait_for(lambda: self.show(id).get("stage") == "calibrate")
        return id

    def hold(self, name="held"):
        return self.await_hold(self.submit(*self.holding(name)))


@pytest.fixture
def held(tmp_path, llama):
    with HeldHost(tmp_path, llama) as running:
        yield running
