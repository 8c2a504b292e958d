"""quantd.ops, on the CPU and on a GPU if there is one. The daemon's plain casts are the oracle."""

import subprocess
from functools import partial
from pathlib import Path

import pytest
import torch

import quantd
from quantd import ops
from tests.support.fused import rms_norm, silu_mul
from tests.support.models import same_bytes
from tests.support.ops import FUSED, assert_is_cast_of, assert_same
from tests.support.programs import Daemon

SHAPES = [(1, 5120), (3, 2, 128), (131, 672), (2, 33024), (70, 4096)]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_every_plain_cast_gives_the_daemons_bytes(client, randn, dtype):
    formats = client.info().formats
    assert len(formats) == 27
    for form in formats:
        ways = [{}, {"stochastic_seed": 5}]
        ways += [{"orientation": "both"}] * form.transposes
        for name, layout in FUSED:
            if name.partition(":")[0] == form.name:
                ways += [
                    {"scale_layout": layout, "orientation": way}
                    for way in ("rowwise", "both")[: 1 + form.transposes]
                ]
        for options in ways:
            for x in (randn(2, 80, 384).to(dtype), randn(32, 300).to(dtype)[:, 1:129]):
                ours = ops.quantize(x, form.name, **options)
                (theirs,) = client.quantize([x.cpu()], form.name, **options)
                assert_same(ours, theirs)
                assert same_bytes(ops.dequantize(ours), client.dequantize([theirs])[0])


@pytest.mark.parametrize(("name", "layout"), FUSED)
@pytest.mark.parametrize("gating", [{}, {"limit": 7, "alpha": 1.702, "beta": 1}, {"limit": 2.1}])
def test_silu_mul_is_pytorchs_and_then_the_cast(client, randn, name, layout, gating):
    for *rows, columns in SHAPES:
        x = randn(*rows, 2 * columns)
        q = ops.silu_mul_quantize(x, name, scale_layout=layout, **gating)
        assert_is_cast_of(q, silu_mul(x, **gating), client)


@pytest.mark.parametrize("alpha", [1, 1 + 2**-23])
def test_silu_and_the_sigmoid_are_pytorchs_for_every_gate(randn, alpha):
    gates = torch.arange(1 << 16).short().view(torch.bfloat16).reshape(-1, 128).to(randn(1).device)
    x = torch.cat([gates, torch.ones_like(gates)], dim=1)
    found = ops.silu_mul_quantize(x, "mxfp8", alpha=alpha, wide=True).wide
    torch.testing.assert_close(found, silu_mul(x, alpha=alpha), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("name", "layout"), FUSED)
@pytest.mark.parametrize(("adds", "plus_one"), [(False, False), (True, False), (True, True)])
def test_a_norm_is_transformers_and_the_same_everywhere(
    client, randn, name, layout, adds, plus_one
):
    options = {"eps": 1e-5, "weight_plus_one": plus_one}
    for shape in SHAPES:
        x, weight, residual = randn(*shape), randn(shape[-1]), randn(*shape) if adds else None
        cast = partial(ops.rms_norm_quantize, format=name, scale_layout=layout, **options)
        q = cast(x, weight, residual=residual, wide=True)
        on_cpu = cast(x.cpu(), weight.cpu(), residual=residual.cpu() if adds else None, wide=True)
        if adds:
            (q, added), on_cpu, x = q, on_cpu[0], x + residual
            assert torch.equal(added, x)
        assert_same(q, on_cpu)
        assert_is_cast_of(q, q.wide, client)
        # PyTorch sums in another order, which may move a last place.
        expected = rms_norm(x, weight, **options)
        torch.testing.assert_close(q.wide, expected, rtol=2**-6, atol=0)
        assert (q.wide != expected).float().mean() < 0.01


@pytest.mark.parametrize("shape", [(23305, 2880), (13109, 5120), (4099, 16384)])
@pytest.mark.parametrize("adds", [False, True])
def test_a_large_norm_gives_the_bytes_of_the_kernel_for_any_size(gpu, shape, adds):
    x, residual, weight = (
        torch.randn(size, device="cuda").bfloat16() for size in (shape, shape, shape[1:])
    )
    x[5] = residual[5] = 0
    x[7, -1] = torch.inf
    options = {"residual": residual if adds else None, "weight_plus_one": shape[1] == 5120}
    for name, layout in FUSED:
        if name == "fp8-group" and shape[1] % 128 != 0:
            continue
        given = {"amax": 8.0} if name.startswith("nvfp4") else {}
        cast = partial(ops.rms_norm_quantize, x, weight, name, scale_layout=layout, **options)
        # Asked for the norm in BF16 too, it takes that kernel.
        found, expected = cast(**given), cast(**given, wide=True)
        if adds:
            (found, added), expected = found, expected[0]
            assert torch.equal(added, x + residual)
        assert same_bytes(found.data, expected.data) and same_bytes(found.scale, expected.scale)


@pytest.mark.parametrize(("name", "layout"), FUSED)
def test_the_daemon_serves_fused_casts_in_slabs(randn, name, layout):
    x, weight, residual = randn(301, 2048), randn(2048), randn(301, 2048)
    options = {"scale_layout": layout, "wide": True}
    with Daemon("--max-message-bytes=2MiB") as daemon, quantd.Client(daemon.unix) as small:
        (q,) = small.silu_mul_quantize([x], name, limit=3, **options)
        assert_same(q, ops.silu_mul_quantize(x, name, limit=3, **options))
        assert same_bytes(q.wide, silu_mul(x, limit=3))
        ((q, added),) = small.rms_norm_quantize([x], weight, name, residuals=[residual], **options)
        assert_same(q, ops.rms_norm_quantize(x, weight, name, residual=residual, **options)[0])
        assert torch.equal(added, x + residual) and q.wide.shape == x.shape
        assert torch.equal(small.dequantize([q])[0], ops.dequantize(q))
        assert daemon.metric("quantd_kernel_launches_total", op="add-rms-norm-quantize") > 0


def test_subnormal_scales_keep_three_more_octaves(randn):
    x = randn(4, 64).sign() * 6 * 2**-9
    restore = lambda name: ops.dequantize(ops.quantize(x, name, global_scale=1.0))  # noqa: E731
    assert torch.equal(restore("nvfp4:subnormal"), x) and not torch.equal(restore("nvfp4"), x)


def test_a_global_scale_may_be_in_the_devices_memory(randn):
    x = randn(16, 256)
    scale = torch.tensor(0.03, device=x.device)
    q = ops.quantize(x, "nvfp4", global_scale=scale)
    assert_same(q, ops.quantize(x, "nvfp4", global_scale=0.03))
    assert ops.quantize(x, "nvfp4", amax=2688.0).global_scale == 1
    assert ops.dequantize(ops.quantize(x, "nvfp4", global_scale=-scale)).isnan().sum() == 16 * 256


@pytest.mark.parametrize(("name", "layout"), FUSED)
def test_each_expert_is_cast_up_to_its_count(randn, name, layout):
    x, counts = randn(4, 150, 1024), [150, 0, 3, 129]
    scales = torch.tensor([0.1, 0.2, 0.3, 0.4], device=x.device)
    of = lambda which: {"global_scale": scales[which]} if "nvfp4" in name else {}  # noqa: E731
    on_device = torch.tensor(counts, dtype=torch.int32, device=x.device)
    for cast in (ops.quantize, ops.silu_mul_quantize):
        q = cast(x, name, scale_layout=layout, row_counts=on_device, **of(slice(4)))
        for expert, count in enumerate(counts):
            alone = cast(x[expert, :count], name, scale_layout=layout, **of(expert))
            assert len(alone.scale) >= count
            assert same_bytes(q.data[expert, :count], alone.data)
            assert same_bytes(q.scale[expert, : len(alone.scale)], alone.scale)


def block(x, weight, scale):
    q, x = ops.rms_norm_quantize(x, weight, "fp8-group", residual=x, scale_layout="column-major")
    q = ops.silu_mul_quantize(
        ops.dequantize(q), "nvfp4", global_scale=scale, scale_layout="swizzled"
    )
    return ops.quantize(ops.dequantize(q), "nvfp4"), x


@pytest.mark.parametrize("dynamic", [False, True])
def test_torch_compile_takes_the_whole_graph(randn, dynamic):
    backend = "inductor" if randn(1).is_cuda else "aot_eager"
    compiled = torch.compile(block, fullgraph=True, dynamic=dynamic, backend=backend)
    for rows in (5, 130):
        x, weight = randn(rows, 512), torch.nn.Parameter(randn(512))
        arguments = x, weight, torch.tensor([0.5], device=x.device)
        (q, added), expected = compiled(*arguments), block(*arguments)
        assert_same(q, expected[0])
        assert torch.equal(added, x + x)


def test_a_cuda_graph_captures_it_on_another_stream(gpu):
    x, weight = (torch.randn(*shape, device="cuda").bfloat16() for shape in ((16, 512), (512,)))
    scale, graph = torch.tensor([0.5], device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured, _ = block(x, weight, scale)
    for _ in range(3):
        x.normal_(), scale.mul_(0.5), graph.replay()
        assert_same(captured, block(x.cpu(), weight.cpu(), scale.cpu())[0])


@pytest.mark.parametrize("name", ["fp8-row", "fp8-group"])
def test_pytorchs_gemm_takes_the_scales_as_they_are(gpu, name):
    x, weight = (torch.randn(256, 512, device="cuda").bfloat16() for _ in range(2))
    layout = "plain" if name == "fp8-row" else "column-major"
    a = ops.quantize(x, name, scale_layout=layout)
    b = ops.quantize(weight, "fp8-row" if name == "fp8-row" else "fp8-block")
    product = torch._scaled_mm(a.data, b.data.T, a.scale, b.scale.T, out_dtype=torch.bfloat16)
    expected = ops.dequantize(a, "f32") @ ops.dequantize(b, "f32").T
    assert (product - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda x: ops.quantize(x.T, "mxfp8"), "strides"),
        (lambda x: ops.quantize(x[:1].expand(4, 64), "mxfp8"), "strides"),
        (lambda x: ops.quantize(x.reshape(4, 16, 64)[:, :3], "mxfp8"), "strides"),
        (lambda x: ops.quantize(x[:, :40], "mxfp8"), "not a multiple"),
        (lambda x: ops.quantize(x.double(), "mxfp8"), "bfloat16, float16 or float32"),
        (lambda x: ops.quantize(x, "fp5"), "unknown format"),
        (lambda x: ops.quantize(x, "nvfp4:best"), "unknown format"),
        (lambda x: ops.quantize(x, "nvfp4", scale_layout="column-major"), "no column-major"),
        (lambda x: ops.quantize(x, "nvfp4", global_scale=x[0, :1]), "must be torch.float32"),
        (lambda x: ops.quantize(x, "mxfp8", row_counts=x[0].int()), "experts, rows, columns"),
        (lambda x: ops.quantize(x[None], "mxfp8", row_counts=x[0].int()), "row_counts must be"),
        (lambda x: ops.silu_mul_quantize(x[:, :63], "fp8-row"), "two halves"),
        (lambda x: ops.silu_mul_quantize(x.float(), "fp8-row"), "BF16 or F16"),
        (lambda x: ops.silu_mul_quantize(x, "fp8-block"), "is fused into"),
        (lambda x: ops.rms_norm_quantize(x, x[0, :32], "fp8-row"), "weight must be"),
        (lambda x: ops.rms_norm_quantize(x, x[:, 0], "fp8-row"), "strides"),
        (lambda x: ops.rms_norm_quantize(x, x[0], "fp8-row", residual=x[:1]), "residual must be"),
        (lambda x: ops.rms_norm_quantize(x, x[0], "fp8-row", eps=-1), "eps must be finite"),
        (lambda x: ops.dequantize(quantd.Quantized("mxfp8", (64, 64), x, x)), "data must be"),
    ],
)
def test_bad_input_is_named(randn, call, cause):
    with pytest.raises(quantd.InvalidArgumentError, match=cause):
        call(randn(64, 64))


def test_empty_tensors(randn):
    for shape in ((0, 128), (3, 0)):
        q = ops.rms_norm_quantize(randn(*shape), randn(shape[1]), "mxfp8", scale_layout="swizzled")
        assert ops.dequantize(q).shape == shape


def test_the_library_brings_no_grpc_abseil_or_cxx_runtime_of_its_own():
    path = Path(quantd.__file__).with_name("libquantd_ops.so").resolve()
    needed = subprocess.check_output(["ldd", path], text=True)
    assert "libc.so" in needed
    assert "absl" not in needed and "grpc" not in needed and b"GLIBCXX_3" not in path.read_bytes()
