import pytest

from tests.support.models import read_files, weight, write_model
from tests.support.programs import quantctl


class Checkpoint:
    """A model that these flags cut into many files, and what one run makes of it."""

    flags = ("--format=nvfp4", "--max-file-bytes=100KB")

    def __init__(self, folder):
        tensors = {f"layers.{i}.up.weight": weight(256 + 16 * i, 512, i + 1) for i in range(12)}
        self.source = write_model(folder / "model", tensors | {"norm.weight": weight(1, 512)[0]})
        quantctl("quantize", self.source, folder / "single", *self.flags, "--devices=cpu")
        self.expected = read_files(folder / "single")
        assert sum(name.endswith(".safetensors") for name in self.expected) >= 9


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return Checkpoint(tmp_path_factory.mktemp("checkpoint"))
