import pytest

from tests.support.bucket import Bucket
from tests.support.models import read_files, weight, write_model
from tests.support.programs import quantctl

FLAGS = "--format=nvfp4", "--max-file-bytes=200KB", "--devices=cpu"


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """With a source, and what a local job makes of it. One file is uploaded in parts."""
    folder = tmp_path_factory.mktemp("bucket")
    layers = {f"layers.{i}.up.weight": weight(512 + 16 * i, 512, i + 1) for i in range(10)}
    write_model(folder / "in", layers, {"embed_tokens.weight": weight(9000, 1024)})
    (folder / "in/tokenizer.json").write_text("{}")
    (folder / "in/more files").mkdir()
    (folder / "in/more files/é+%20.txt").write_text("kept")
    quantctl("quantize", folder / "in", folder / "out", *FLAGS)
    return folder


@pytest.fixture(scope="session")
def expected(folder):
    return read_files(folder / "out")


@pytest.fixture(scope="session")
def bucket(folder):
    with Bucket(folder, "../s3_server") as running:
        running.upload(folder / "in", "in")
        yield running


def job(bucket, destination, *flags, source="in"):
    return ["quantize", bucket.address(source), bucket.address(destination), *FLAGS, *flags]


def run(bucket, command, through=None, code=0, **settings):
    settings |= {"AWS_ENDPOINT_URL": through.url} if through else {}
    return quantctl(*command, code=code, env=bucket.environment(**settings))
