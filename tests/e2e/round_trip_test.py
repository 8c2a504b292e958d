"""Whatever quantd.ops casts it restores, and whatever it is given wrongly it refuses."""

import copy
import itertools
import pickle
from dataclasses import replace

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import quantd
from quantd import _first_use, _launch, ops
from quantd._layout import ORIENTATIONS, SCALE_LAYOUTS, SCALE_ROUNDINGS
from quantd._library import FORMATS
from tests.support.fused import rms_norm, silu_mul
from tests.support.models import same_bytes

NAMES = [*FORMATS, "nvfp4:search", "nvfp4:subnormal", "nvfp4:training", "mxfp8:floor"]
# The largest error of a round trip as a share of the norm, by the element's type.
ERRORS = {"e4m3": 0.045, "e2m3": 0.05, "e5m2": 0.09, "e3m2": 0.09, "e2m1": 0.21}
ERRORS |= {f"int{bits}": 0.27 * 15 / (2**bits - 1) for bits in (3, 4, 5, 6, 8)}
COUNTS = [144, 0, 3, 129]


def accepted(x, name):
    """Each cast of `x` that `quantize` accepts, with its options."""
    on = {"device": x.device}
    amaxes = x.float().abs().amax((1, 2))
    largest = amaxes.max()
    scalings = [
        {},
        {"amax": largest.item()},
        {"amax": largest},
        {"global_scale": largest.item() / 1536},
        {"global_scale": largest / 1536},
        {"global_scale": amaxes / 1536},
        {"amax_cap": 1e6},
        *({"scale_rounding": rounding} for rounding in SCALE_ROUNDINGS),
        {"hadamard": True},
        {"hadamard": True, "amax": ops.amax(x, hadamard=True)},
        {"hadamard": True, "amax": largest.item(), "transposed_amax": 4 * largest.item()},
    ]
    seeds = None, 5, torch.tensor(5, **on)
    counts = None, torch.tensor(COUNTS, dtype=torch.int32, **on)
    for *chosen, scaling in itertools.product(SCALE_LAYOUTS, ORIENTATIONS, seeds, counts, scalings):
        keys = "scale_layout", "orientation", "stochastic_seed", "row_counts"
        options = dict(zip(keys, chosen, strict=True)) | scaling
        try:
            yield ops.quantize(x, name, **options), options
        except quantd.InvalidArgumentError:
            continue


def spoiled(part, alone):
    """Tensors that would be read wrongly in its place."""
    yield None
    yield part[..., :-1]
    yield part.new_zeros(part.shape, dtype=torch.int16)
    yield (part.view(torch.int8) if part.element_size() == 1 else part.double())
    if part.dim() > 1 and min(part.shape[-2:]) > 1 and part.is_contiguous():
        yield part.mT
        yield part.mT.contiguous().mT
        if part.shape[-1] != part.shape[-2]:
            yield part.view(part.mT.shape)
    yield part.new_zeros(part.shape, dtype=torch.float32).to_sparse()
    if part.is_cuda and not alone:
        yield part.cpu()
    for size in (0, part.nbytes // 2):
        freed = torch.empty_strided(part.shape, part.stride(), dtype=part.dtype, device=part.device)
        freed.untyped_storage().resize_(size)
        yield freed


@pytest.mark.parametrize("name", NAMES)
def test_every_combination_of_options_is_restored(randn, name):
    # The experts differ in size, so that one's scales do not suit another.
    x = randn(4, 144, 384)
    x *= torch.tensor([1, 3, 0.2, 0.5]).to(x)[:, None, None]
    used = (torch.arange(144) < torch.tensor(COUNTS)[:, None])[..., None].to(x.device)
    bound, ways = ERRORS[FORMATS[name.partition(":")[0]].element_type], set()
    for q, options in accepted(x, name):
        ways.add((q.scale_layout, options["orientation"], q.row_counts is not None))
        wanted = (x if q.row_counts is None else x * used).float()
        copies = [q, replace(q, data=None)] if options["orientation"] == "both" else [q]
        for one in copies:
            restored = ops.dequantize(one)
            assert (restored.shape, restored.dtype) == (x.shape, x.dtype)
            errors = (restored - wanted).norm(dim=(1, 2))
            # One scale for the tensor, or a block that spans two experts, follows the larger.
            spans = (q.row_counts is None and q.data is None) or name in ("fp8-tensor", "fp8-block")
            if spans and q.row_counts is None:
                assert errors.norm() <= bound * wanted.norm(), options
            else:
                assert (errors <= bound * wanted.norm(dim=(1, 2))).all(), options
    assert ("plain", "rowwise", False) in ways
    assert (("plain", "rowwise", True) in ways) == (
        name not in ("fp8-tensor", "mx4", "nvfp4-16x16")
    )


@pytest.mark.parametrize("name", FORMATS)
def test_every_wrong_part_is_refused(randn, name):
    seen = set()
    for q, _ in accepted(randn(4, 144, 384), name):
        kind = q.scale_layout, q.data is None, q.row_counts is None, type(q.global_scale)
        if kind in seen:
            continue
        seen.add(kind)
        parts = ("data", "scale", "global_scale", "row_counts")
        if q.data is None:
            parts = ("transposed_data", "transposed_scale")
        for part in parts:
            if not isinstance(getattr(q, part), torch.Tensor):
                continue
            for wrong in spoiled(torch.atleast_1d(getattr(q, part)), alone=name == "mx4"):
                # With no counts, plain scales describe the same values.
                if part == "row_counts" and wrong is None and q.scale_layout == "plain":
                    continue
                other = copy.copy(q)
                setattr(other, part, wrong)
                with pytest.raises(quantd.InvalidArgumentError):
                    ops.dequantize(other)
        for shape in ((4, 144, 256), (4, 384, 144), (5, 144, 384)):
            with pytest.raises(quantd.InvalidArgumentError):
                ops.dequantize(replace(q, shape=shape))
    assert seen


@pytest.mark.parametrize(("name", "layout"), [("mxfp8", "swizzled"), ("fp8-block", "plain")])
def test_experts_are_not_read_as_one_matrix(client, randn, name, layout):
    x = randn(2, 100, 256)
    counts = torch.tensor([100, 100], dtype=torch.int32, device=x.device)
    q = ops.quantize(x, name, scale_layout=layout, row_counts=counts)
    assert torch.equal(ops.dequantize(q)[1], ops.dequantize(ops.quantize(x[1], name)))
    with pytest.raises(quantd.InvalidArgumentError, match="do not suit"):
        ops.dequantize(replace(q, row_counts=None))
    with pytest.raises(quantd.InvalidArgumentError, match="cast apart"):
        client.dequantize([q])


def test_the_daemon_restores_plain_experts_up_to_their_counts(client, randn):
    x = randn(2, 100, 256).cpu()
    q = ops.quantize(x, "mxfp8", row_counts=torch.tensor([100, 10], dtype=torch.int32))
    q.data.view(torch.uint8)[1, 10:] = 0x55
    assert torch.equal(client.dequantize([q])[0], ops.dequantize(q))


def test_parts_may_be_bytes_or_flat(randn):
    q = ops.quantize(randn(2, 50, 96), "nvfp4", scale_layout="swizzled")
    for scale in (q.scale.view(torch.uint8), q.scale.view(128, 8), q.scale.view(32, 32)):
        other = replace(q, data=q.data.view(100, 48).view(torch.float4_e2m1fn_x2), scale=scale)
        assert torch.equal(ops.dequantize(other), ops.dequantize(q))


def test_freed_storage_is_refused(randn):
    for freed in range(3):
        x, weight, residual = tensors = randn(9, 128)[1:], randn(2, 128)[1], randn(9, 128)[1:]
        tensors[freed].untyped_storage().resize_(0)
        with pytest.raises(quantd.InvalidArgumentError, match="storage"):
            ops.rms_norm_quantize(x, weight, "mxfp8", residual=residual)


def test_each_expert_has_its_own_blocks(randn):
    x = randn(4, 192, 256)
    counts = torch.tensor([192, 192, 130, 5], dtype=torch.int32, device=x.device)
    q = ops.quantize(x, "fp8-block", row_counts=counts)
    assert q.scale.shape == (4, 2, 2)
    for expert, count in enumerate(counts.tolist()):
        alone = ops.quantize(x[expert, :count], "fp8-block")
        assert same_bytes(q.data[expert, :count], alone.data)
        assert same_bytes(q.scale[expert, : len(alone.scale)], alone.scale)
        assert torch.equal(ops.dequantize(q)[expert, :count], ops.dequantize(alone))


def there_and_back(x):
    return ops.dequantize(ops.quantize(x, "nvfp4", amax=ops.amax(x), scale_layout="swizzled"))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "trace",
    [
        lambda x: make_fx(there_and_back)(x),
        lambda x: make_fx(there_and_back, pre_dispatch=True)(x),
        lambda x: make_fx(there_and_back, tracing_mode="symbolic")(x),
        lambda x: torch.func.functionalize(there_and_back),
    ],
)
def test_a_tracer_records_the_cast(randn, trace):
    traced, x = trace(randn(32, 64)), randn(32, 64)
    assert torch.equal(traced(x), there_and_back(x))


def test_a_result_is_plain_data_to_a_compiler(randn):
    def cast(x):
        return replace(ops.quantize(x, "mxfp8", stochastic_seed=2**63 + 5), dtype="f32")

    x = randn(32, 64)
    assert same_bytes(torch.compile(cast, fullgraph=True, backend="eager")(x).data, cast(x).data)
    assert cast(x.to("meta")).data.shape == x.shape


@pytest.mark.filterwarnings("ignore")
def test_jit_trace_is_refused(randn):
    with pytest.raises(quantd.Error, match="cannot record"):
        torch.jit.trace(lambda x: ops.quantize(x, "mxfp8").data, randn(32, 64))


@pytest.mark.parametrize("name", FORMATS)
def test_nonfinite_says_what_the_input_held(randn, name):
    x = randn(32, 128)
    given = {"amax": 20.0} if name in ("fp8-tensor", "nvfp4") else {}
    assert ops.quantize(x, name).nonfinite is False
    for value, options in itertools.product((torch.nan, torch.inf), ({}, given)):
        x[17, 5] = value
        assert ops.quantize(x, name, **options).nonfinite is True
    assert pickle.loads(pickle.dumps(ops.quantize(x.cpu(), "int4"))).nonfinite is True


@pytest.mark.parametrize("name", ["fp8-row", "fp8-group", "mxfp8", "mxfp4", "nvfp4"])
@pytest.mark.parametrize(
    ("dtype", "weight_type"),
    [("bfloat16", "float32"), ("float16", "float32"), ("float16", "float16")],
)
def test_fused_ops_take_f16_and_an_f32_weight(client, randn, name, dtype, weight_type):
    dtype, weight_type = getattr(torch, dtype), getattr(torch, weight_type)
    x, residual = ((randn(37, 1024).float() * 1.001).to(dtype) for _ in range(2))
    weight = (randn(1024).float() * 1.001).to(weight_type)
    for plus_one in (False, True):
        options = {"wide": True, "weight_plus_one": plus_one}
        q, added = ops.rms_norm_quantize(x, weight, name, residual=residual, **options)
        expected = rms_norm(x + residual, weight, weight_plus_one=plus_one).to(dtype)
        assert torch.equal(added, x + residual) and (q.wide != expected).float().mean() < 0.01
        torch.testing.assert_close(q.wide, expected, rtol=2 * torch.finfo(dtype).eps, atol=1e-7)
        assert same_bytes(q.data, ops.quantize(q.wide, name).data)
        ((theirs, _),) = client.rms_norm_quantize(
            [x.cpu()], weight.cpu(), name, residuals=[residual.cpu()], **options
        )
        assert theirs.wide.dtype == dtype and same_bytes(q.wide, theirs.wide)
    q = ops.silu_mul_quantize(x, name, wide=True)
    assert (q.wide != silu_mul(x)).float().mean() < 0.001
    assert same_bytes(q.data, client.silu_mul_quantize([x.cpu()], name)[0].data)


@pytest.fixture
def unknown_gpu(gpu, monkeypatch):
    monkeypatch.setattr(_first_use, "KNOWN", set())
    monkeypatch.setattr(_first_use, "_passed", set())
    _first_use.trusted.intersection_update({-1})


def test_an_unknown_gpu_is_checked_once_and_not_in_a_capture(unknown_gpu):
    x = torch.randn(128, 256, device="cuda").bfloat16()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        ops.quantize(x, "mxfp4")
    assert not _first_use._passed
    for _ in range(2):
        ops.quantize(x, "mxfp4")
    assert len(_first_use._passed) == 1
    for name in FORMATS:
        ops.dequantize(ops.quantize(x, name, stochastic_seed=1))
    ops.quantize(
        x, "nvfp4:training", orientation="both", hadamard=True, amax=ops.amax(x, hadamard=True)
    )
    ops.rms_norm_quantize(x, x[0], "fp8-group", residual=x, scale_layout="column-major")
    ops.silu_mul_backward_quantize(x[:, :128], x, "nvfp4", scale_layout="swizzled")


def test_a_gpu_that_differs_from_the_cpu_is_refused(unknown_gpu, monkeypatch):
    def faulty(plan, x, tensors, sound=_launch.quantize):
        return sound(plan, -x if x.is_cuda else x, tensors)

    monkeypatch.setattr(_launch, "quantize", faulty)
    for _ in range(2):
        with pytest.raises(quantd.Error, match="gives other data than the CPU for mxfp8"):
            ops.quantize(torch.ones(4, 32, device="cuda"), "mxfp8")


@pytest.mark.parametrize("name", FORMATS)
def test_the_check_has_a_probe_for_whatever_a_cast_accepts(name):
    x, kinds = torch.ones(4, 144, 384, dtype=torch.bfloat16), set()
    for _, options in accepted(x, name):
        keys = "scale_layout", "orientation", "scale_rounding", "hadamard"
        kinds.add(_launch.Options(name, **{key: options[key] for key in keys if key in options}))
    for options in kinds:
        _first_use.compare(x.device, x.dtype, options)
    assert kinds
