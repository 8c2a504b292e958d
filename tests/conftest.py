import os
import signal
import sys

import pytest

from tests.support.programs import QUANTCTL, QUANTD, Daemon, quantctl_json

# A shell's background job ignores SIGINT, and so would the programs that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def daemon():
    """Serves from a GPU if there is one."""
    with Daemon() as running:
        yield running
    assert running.process.returncode == 0


@pytest.fixture(scope="session")
def gpu():
    (info,) = quantctl_json("info")
    if not info["devices"][0]["is_gpu"]:
        pytest.skip(info["cpu_reason"])
    return info["devices"][0]


@pytest.fixture(scope="module")
def installed():
    """Lets the Python package find the programs, and them this Python, as a wheel would."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QUANTD_PYTHON", sys.executable)
        for program in (QUANTCTL, QUANTD):
            patch.setenv("PATH", os.path.dirname(program), prepend=os.pathsep)
        yield


@pytest.fixture(params=["cpu", "cuda"])
def randn(request):
    """Makes BF16 tensors on each device."""
    import torch

    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    torch.manual_seed(0)
    return lambda *shape: (3 * torch.randn(shape)).bfloat16().to(request.param)


@pytest.fixture(scope="module")
def client():
    """Of a daemon on the CPU."""
    import quantd

    with Daemon("--devices=cpu") as running, quantd.Client(running.unix) as connected:
        yield connected
