import pytest

from tests.support.programs import Daemon, quantctl_json


@pytest.fixture(scope="session")
def daemon():
    """Serves from a GPU if there is one."""
    with Daemon() as running:
        yield running


@pytest.fixture(scope="session")
def gpu():
    (info,) = quantctl_json("info")
    if not info["devices"][0]["is_gpu"]:
        pytest.skip(info["cpu_reason"])
    return info["devices"][0]
