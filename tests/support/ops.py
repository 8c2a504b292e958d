"""What the tests of quantd.ops share."""

import torch

from quantd import ops
from tests.support.fused import laid_out
from tests.support.models import same_bytes

FUSED = [
    *(("fp8-row", "plain"), ("nvfp4", "plain"), ("nvfp4:subnormal", "swizzled")),
    *(("fp8-group", layout) for layout in ("plain", "column-major", "packed-ue8m0")),
    *(("mxfp8", layout) for layout in ("plain", "swizzled", "packed-ue8m0")),
    *(("mxfp4", layout) for layout in ("plain", "swizzled")),
]
PARTS = ("data", "scale", "transposed_data", "transposed_scale", "wide")


def assert_same(found, expected):
    assert (found.format, found.shape) == (expected.format, expected.shape)
    for part in PARTS:
        one, other = getattr(found, part), getattr(expected, part)
        assert (one is None) == (other is None), part
        if one is not None:
            assert (one.shape, one.dtype) == (other.shape, other.dtype), part
            assert same_bytes(one, other), part
    # These are numbers if they were given as such.
    for part in ("global_scale", "transposed_global_scale"):
        one, other = getattr(found, part), getattr(expected, part)
        assert (one is None) == (other is None), part
        assert one is None or same_bytes(torch.as_tensor(one), torch.as_tensor(other)), part


def assert_is_cast_of(q, values, client):
    rounds = (q.format, q.scale_layout) == ("fp8-group", "packed-ue8m0")
    rounding = "power_of_two" if rounds else None
    (plain,) = client.quantize([values.cpu()], q.format, scale_rounding=rounding)
    assert same_bytes(q.data, plain.data)
    assert same_bytes(q.scale, laid_out(plain.scale, q.scale_layout))
    assert same_bytes(ops.dequantize(q), client.dequantize([plain])[0])
