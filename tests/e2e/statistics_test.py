"""Casts that are given statistics of their layer's inputs."""

import pytest
import torch

import quantd
from tests.support.models import E2M1, same_bytes, weight

FORMATS = ["nvfp4", "mxfp4", "int4", "int4-32", "int3-64", "int5-32", "int6", "int8-64"]
pytestmark = pytest.mark.usefixtures("installed")


def layer(rows, columns, rank):
    """A weight, its statistics, and the mean of x xᵀ that they stand for."""
    random = torch.Generator().manual_seed(rank)
    low_rank = torch.randn(columns, rank, generator=random).bfloat16()
    moments = low_rank.float() @ low_rank.float().T
    moments += torch.randn(columns, generator=random).mul(2).exp().diag()
    statistics = quantd.Statistics(moments.diagonal().clone(), low_rank if rank else None)
    return weight(rows, columns), statistics, moments


@pytest.fixture(scope="module")
def client(daemon):
    with quantd.Client(daemon.tcp) as connected:
        yield connected


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(("rank", "share"), [(0, 0.95), (5, 0.8), (64, 0.5)])
def test_the_outputs_error_falls_and_any_back_end_agrees(client, name, rank, share):
    values, statistics, moments = layer(70, 1024, rank)

    def error(q):
        difference = client.dequantize([q], dtype=torch.float32)[0] - values.float()
        return (difference @ moments * difference).sum()

    (q,) = client.quantize([values], name, statistics=[statistics])
    assert error(q) < share * error(client.quantize([values], name)[0])
    with quantd.Client.private(devices="cpu") as cpu:
        (reference,) = cpu.quantize([values], name, statistics=[statistics])
    assert same_bytes(q.data, reference.data) and same_bytes(q.scale, reference.scale)
    assert q.global_scale == reference.global_scale


def test_the_feedback_is_gptqs(client):
    values, statistics, moments = layer(16, 256, 8)
    (q,) = client.quantize([values], "nvfp4", statistics=[statistics])
    steps = (q.scale.double() * float(q.global_scale)).repeat_interleave(16, 1)
    damped = moments.double() + (moments.diagonal() / 10 + moments.diagonal().mean() / 100).diag()
    factor = torch.linalg.cholesky(damped.inverse(), upper=True)
    rest, expected = values.double(), torch.empty(values.shape, dtype=torch.float64)
    for i in range(256):
        grid = steps[:, i, None] * E2M1
        nearest = (grid - rest[:, i, None]).abs().argmin(1, keepdim=True)
        expected[:, i] = grid.gather(1, nearest)[:, 0]
        rest = rest - torch.outer((rest[:, i] - expected[:, i]) / factor[i, i], factor[i])
    found = client.dequantize([q], dtype=torch.float32)[0]
    assert torch.isclose(found.double(), expected, rtol=1e-5).all(1).sum() >= 15


def test_a_tensor_of_many_slabs_is_cast_row_by_row(client):
    values, statistics, _ = layer(8200, 512, 3)
    whole, end = client.quantize([values, values[-9:]], "int4-32", statistics=[statistics] * 2)
    assert same_bytes(whole.data[-9:], end.data) and same_bytes(whole.scale[-9:], end.scale)


@pytest.mark.parametrize(
    ("name", "squares", "words"),
    [
        ("nvfp4", torch.ones(48), "with 64 along its first axis"),
        ("nvfp4", torch.full([64], torch.nan), "hold a NaN"),
        ("nvfp4", -torch.ones(64), "mean square is negative"),
        ("fp8-row", torch.ones(64), "fp8-row takes statistics only"),
    ],
)
def test_statistics_that_cannot_be_are_refused(client, name, squares, words):
    with pytest.raises(quantd.InvalidArgumentError, match=words):
        client.quantize([weight(4, 64)], name, statistics=[quantd.Statistics(squares)])
