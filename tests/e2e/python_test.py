"""The Python client with host tensors and arrays, which are copied."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import quantd
from tests.support.models import same_bytes, weight
from tests.support.programs import ROOT, Daemon

GOLDEN = load_file(ROOT / "tests/data/casts.safetensors")
PARTS = ["data", "scale", "global_scale", "transposed_data", "transposed_scale"]


@pytest.fixture(scope="module")
def client(daemon):
    with quantd.Client(daemon.tcp) as connected:
        yield connected


def test_gives_the_golden_tensors(client):
    results = {key: tensor for key, tensor in GOLDEN.items() if not key.startswith("input/")}
    assert len(results) == 401
    for key, expected in results.items():
        name, case, part = key.split("/")
        layout = "swizzled" if part == "scale_swizzled" else "plain"
        (q,) = client.quantize([GOLDEN[f"input/{case}"]], name, scale_layout=layout)
        if part == "dequantized":
            (found,) = client.dequantize([q], torch.float32)
            assert found.shape == GOLDEN[f"input/{case}"].shape, key
            assert same_bytes(found, expected[..., : found.shape[-1]]), key
        else:
            found = getattr(q, part.removesuffix("_swizzled"))
            assert found.shape == expected.shape and same_bytes(found, expected), key


def test_returns_the_kind_that_it_was_given(client):
    values = weight(8, 64, dtype=torch.float16).reshape(2, 4, 64)
    as_torch, as_numpy = client.quantize([values, values.numpy()], "mxfp8")
    assert (as_torch.data.dtype, as_torch.data.shape) == (torch.float8_e4m3fn, (2, 4, 64))
    assert (as_torch.scale.dtype, as_torch.format) == (torch.float8_e8m0fnu, "mxfp8:rceil")
    assert as_numpy.data.dtype == np.uint8
    back_torch, back_numpy = client.dequantize([as_torch, as_numpy])
    assert back_torch.dtype == torch.float16 and np.array_equal(back_torch.numpy(), back_numpy)
    expected = as_torch.data.float() * as_torch.scale.float().repeat_interleave(32).view(2, 4, 64)
    assert torch.equal(back_torch, expected.half())


def test_strides_do_not_matter(client):
    values = weight(96, 384, dtype=torch.float32)
    padded = torch.full((4, 384), float("nan"))
    padded[:, 128:256] = values[:4, :128]
    views = [
        values.T,
        padded[:, 128:256],
        values[::2, ::3],
        values[0].expand(5, 384),
        values[:, :1],
    ]
    views += [values.requires_grad_(), torch.tensor(2.0), torch.zeros(0, 7), torch.zeros(3, 0)]
    arrays = [view.detach().numpy() for view in views]
    copies = [view.detach().clone(memory_format=torch.contiguous_format) for view in views]
    results = [client.quantize(tensors, "fp8-row") for tensors in (views, arrays, copies)]
    for view, array, copy in zip(*results, strict=True):
        assert same_bytes(view.data, copy.data) and same_bytes(view.scale, copy.scale)
        assert np.array_equal(array.data, copy.data.view(torch.uint8).numpy())
        assert np.array_equal(array.scale, copy.scale.numpy())
    assert [back.shape for back in client.dequantize(results[0])] == [v.shape for v in views]
    flipped, swapped = client.quantize([arrays[0][::-1], arrays[0].astype(">f4")], "fp8-row")
    assert np.array_equal(flipped.data[::-1], swapped.data)
    assert np.array_equal(swapped.data, results[1][0].data)


@pytest.mark.parametrize("shape", [(1056, 1056), (32, 16416), (2, 600_000)])
def test_slabs_give_the_bytes_of_one_item(client, shape):
    """A daemon that takes only small messages makes the client cut along both axes."""
    values = weight(*shape)
    with (
        Daemon("--devices=cpu", "--max-message-bytes=1MiB") as small,
        quantd.Client(small.tcp) as cut,
    ):
        formats = client.info().formats
        assert len(formats) == 27
        for form in formats:
            options = {"stochastic_seed": 3}
            columns = shape[1] // 128 * 128 if form.name.startswith("int") else shape[1]
            if form.scale_type != "f32" and not form.inline_scales and shape[0] > 2:
                options["scale_layout"] = "swizzled"
            if form.transposes and shape[0] > 2:
                options["orientation"] = "both"
            (whole,), (pieces,) = (
                c.quantize([values[:, :columns]], form.name, **options) for c in (client, cut)
            )
            assert (whole.transposed_data is not None) == ("orientation" in options)
            for part in PARTS:
                found, expected = getattr(pieces, part), getattr(whole, part)
                assert found is expected or same_bytes(found, expected), (form.name, part)
            assert same_bytes(cut.dequantize([pieces])[0], client.dequantize([whole])[0])


def test_errors_name_the_item(client):
    good = np.ones((2, 32), np.float32)
    with pytest.raises(quantd.InvalidArgumentError, match="item 1: 40 columns") as caught:
        client.quantize([good, np.ones((2, 40), np.float32)], "mxfp4")
    assert caught.value.item == 1
    with pytest.raises(ValueError, match="item 1: float64 is not"):
        client.quantize([good, np.ones(32)], "mxfp4")
    with pytest.raises(ValueError, match=r"unknown format 'int7'.*nvfp4"):
        client.quantize([good], "int7")
    with pytest.raises(ValueError, match="give a list"):
        client.quantize(good, "nvfp4")
    (q,) = client.quantize([good], "nvfp4")
    q.global_scale = None
    with pytest.raises(ValueError, match=r"item 0: .*global scale"):
        client.dequantize([q])
    with pytest.raises(quantd.UnavailableError, match=r"nobody\.sock"):
        quantd.Client("unix:/nonexistent/nobody.sock")


def test_reports_a_nan_in_any_slab(client):
    values = torch.ones(2048, 1024)
    values[-1, -1] = float("nan")
    assert [q.nonfinite for q in client.quantize([values, values[:-1]], "mxfp8")] == [True, False]


def test_benchmarks(client):
    (row,) = client.benchmark(["nvfp4"], [(512, 2048)], samples=3, amax_given=True)
    assert (row["format"], row["bytes"], len(row["samples"])) == ("nvfp4:amax", 2.5625 * 2**20, 3)
