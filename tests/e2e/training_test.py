"""The casts of training, in quantd.ops, the daemon and the example layer."""

import copy
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

import quantd
from examples.low_precision_linear import FP8, NVFP4, LowPrecisionLinear
from quantd import _launch, _library, ops
from tests.support.fused import silu_mul_backward
from tests.support.models import same_bytes
from tests.support.ops import FUSED, assert_is_cast_of, assert_same
from tests.support.programs import Daemon, quantctl, quantctl_json

RECIPE = {"format": "nvfp4:training", "orientation": "both", "hadamard": True}


def test_the_recipe_gives_transformer_engines_bytes(randn):
    golden, device = load_file("tests/data/training.safetensors"), randn(1).device
    cases = [name.removesuffix("/amax") for name in golden if name.endswith("/amax")]
    assert len(cases) == 28
    for case in cases:
        name, source = case.split("/")
        x, hadamard = golden[f"input/{source}"].to(device), name.endswith("+hadamard")
        amax = ops.amax(x, hadamard=hadamard)
        assert same_bytes(amax, golden[f"{case}/amax"][: 1 + hadamard])
        for given in (None, amax):
            q = ops.quantize(
                x, name.partition("+")[0], orientation="both", hadamard=hadamard, amax=given
            )
            for part in ("data", "scale", "transposed_data", "transposed_scale"):
                assert same_bytes(getattr(q, part), golden[f"{case}/{part}"]), (case, part)


def test_ranks_that_reduce_their_amaxes_cast_as_one(randn):
    x = randn(256, 128)
    x[200] *= 9
    amax = torch.maximum(*(ops.amax(half, hadamard=True) for half in x.chunk(2)))
    whole, first = ops.quantize(x, **RECIPE), ops.quantize(x[:128], **RECIPE, amax=amax)
    assert same_bytes(first.data, whole.data[:128])
    assert same_bytes(first.transposed_data, whole.transposed_data.view(torch.uint8)[:, :64])
    assert first.transposed_global_scale == whole.transposed_global_scale != whole.global_scale
    numbers = {"amax": amax[0].item(), "transposed_amax": amax[1].item()}
    assert_same(first, ops.quantize(x[:128], **RECIPE, **numbers))


def test_an_overflow_in_the_transform_is_nonfinite(client, randn):
    x = randn(32, 32).half()
    x[:16, 0] = 20000 * torch.tensor([1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1])
    assert ops.quantize(x, **RECIPE).nonfinite and client.quantize([x.cpu()], **RECIPE)[0].nonfinite
    assert not ops.quantize(x, **RECIPE | {"hadamard": False}).nonfinite


@pytest.mark.parametrize("name", ["fp8-tensor", "nvfp4", "nvfp4:training"])
def test_a_negative_amax_in_memory_gives_nan(randn, name):
    x = randn(16, 64)
    assert ops.dequantize(ops.quantize(x, name, amax=-ops.amax(x))).isnan().all()


def test_the_c_interface_refuses_an_amax_for_a_dequantize():
    with pytest.raises(quantd.InvalidArgumentError, match="takes no amax"):
        options = _launch.Options("nvfp4", global_scale=1.0)
        _launch._plan(_library.DEQUANTIZE, (16, 16), torch.float32, options, "amax")


def test_the_transform_cancels_in_the_weights_gradient(randn):
    x, gradient = randn(2048, 64), randn(2048, 96)
    a, b = (
        ops.dequantize(ops.quantize(one, **RECIPE).transposed(), "f32") for one in (gradient, x)
    )
    exact = gradient.float().T @ x.float()
    assert (a @ b.T - exact).norm() < 0.15 * exact.norm()


def test_the_mean_of_stochastic_casts_tends_to_the_input(randn):
    x, draws = randn(64, 64), 400
    # A block's scale may round down and clip its largest value, which no draw restores.
    x = (x / 4).clamp(-1, 1)
    x[:, ::16] = 1
    casts = (ops.quantize(x, "nvfp4:training", stochastic_seed=seed) for seed in range(draws))
    restored = torch.stack([ops.dequantize(q, "f32") for q in casts])
    assert (restored.mean(0) - x).norm() < 1.1 * (restored[0] - x).norm() / draws**0.5


@pytest.mark.parametrize("name", ["nvfp4:training", "mxfp8"])
def test_a_seed_may_be_in_the_devices_memory(randn, name):
    cast = partial(ops.quantize, randn(64, 128), name, orientation="both")
    seed = torch.tensor(-3, device=randn(1).device)
    assert_same(cast(stochastic_seed=seed), cast(stochastic_seed=2**64 - 3))
    assert not same_bytes(cast(stochastic_seed=seed).data, cast(stochastic_seed=3).data)


@pytest.mark.parametrize(
    "options",
    [
        RECIPE,
        RECIPE | {"stochastic_seed": 9, "scale_layout": "swizzled"},
        RECIPE | {"orientation": "transposed"},
        {"format": "nvfp4-16x16", "orientation": "both"},
        {"format": "nvfp4-16x16"},
        {"format": "fp8-tensor", "orientation": "both"},
    ],
)
def test_the_daemon_serves_them_in_slabs(randn, options):
    with Daemon("--max-message-bytes=2MiB") as daemon, quantd.Client(daemon.unix) as small:
        for x in (randn(1200, 1296), randn(32, 65536 + 48)):
            (q,) = small.quantize([x], **options)
            assert_same(q, ops.quantize(x, **options))
            if q.transposed_data is not None:
                assert torch.equal(
                    small.dequantize([q.transposed()])[0], ops.dequantize(q.transposed())
                )
        if "hadamard" in options:
            for op in ("hadamard-amax", "hadamard-quantize"):
                assert daemon.metric("quantd_kernel_launches_total", op=op) > 0


@pytest.mark.parametrize(("name", "layout"), [*FUSED, ("nvfp4:training", "swizzled")])
@pytest.mark.parametrize("gating", [{}, {"limit": 7, "alpha": 1.702, "beta": 1}, {"limit": 2.1}])
def test_silu_muls_backward_pass_is_autograds_and_then_the_cast(
    client, randn, name, layout, gating
):
    cast = partial(ops.silu_mul_backward_quantize, format=name, scale_layout=layout, **gating)
    for *rows, columns in [(3, 2, 512), (131, 336), (2, 17408), (70, 4096)]:
        x, gradient = randn(*rows, 2 * columns), randn(*rows, columns + 8)[..., 8:]
        q, expected = cast(gradient, x, wide=True), silu_mul_backward(gradient, x, **gating)
        assert_same(q, cast(gradient.cpu(), x.cpu(), wide=True))
        assert_is_cast_of(q, q.wide, client)
        # PyTorch's own formulas differ in their last bits between the CPU and the GPU.
        assert (q.wide - expected).float().norm() < 0.005 * expected.float().norm()
        if "alpha" not in gating or not x.is_cuda:
            assert (q.wide != expected).float().mean() < 0.001


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_backward_pass_is_right_for_every_gate(randn, dtype):
    gates = torch.arange(1 << 16).short().view(dtype).reshape(-1, 128).to(randn(1).device)
    ones = torch.ones_like(gates)
    x = torch.cat([gates, ones], dim=1)
    found = ops.silu_mul_backward_quantize(ones, x, "mxfp8", wide=True).wide
    exact = silu_mul_backward(ones.double(), x.double())
    close = {"rtol": torch.finfo(dtype).eps * 0.501, "atol": 1e-7, "equal_nan": True}
    torch.testing.assert_close(found.double(), exact, **close)


def test_the_daemon_serves_the_backward_pass_in_slabs(randn):
    x, gradient = randn(701, 2048), randn(701, 1024)
    options = {"limit": 3, "wide": True, "scale_layout": "column-major"}
    with Daemon("--max-message-bytes=2MiB") as daemon, quantd.Client(daemon.unix) as small:
        (q,) = small.silu_mul_backward_quantize([gradient], [x], "fp8-group", **options)
        assert_same(q, ops.silu_mul_backward_quantize(gradient, x, "fp8-group", **options))
        assert daemon.metric("quantd_kernel_launches_total", op="silu-mul-backward-quantize") > 0
        with pytest.raises(quantd.InvalidArgumentError, match="its gradient must be"):
            small.silu_mul_backward_quantize([x], [x], "fp8-group")


def test_bench_times_and_checks_them(daemon):
    kernels = [
        "nvfp4:training+both+hadamard+stochastic",
        "nvfp4:training+both+stochastic",
        "nvfp4:training+both+hadamard+find-amax",
        "nvfp4-16x16",
        "fp8-group+silu-mul-backward",
    ]
    flags = "--M=272", "--K=1024", "--no-rotating-buffer", "--server", daemon.unix
    rows = quantctl_json("bench", "--kernels", ",".join(kernels), *flags)["rows"]
    assert [row["hadamard"] for row in rows] == [True, False, True, False, False]
    assert all(row["seconds"] > 0 for row in rows)
    assert rows[-1]["bytes"] == 272 * (1024 * 2 + 512 * 2 + 1024 + 8 * 4)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda x: ops.quantize(x, "nvfp4", orientation="both", hadamard=True), "nvfp4:training"),
        (lambda x: ops.quantize(x, "nvfp4:training", hadamard=True), "transposed or both"),
        (lambda x: ops.quantize(x[:24], **RECIPE), "multiple of 16 rows"),
        (lambda x: ops.amax(x[:24], hadamard=True), "multiple of 16 rows"),
        (lambda x: ops.quantize(x, **RECIPE, amax=3.0), "transposed_amax"),
        (lambda x: ops.quantize(x, "nvfp4", amax=3.0, transposed_amax=3.0), "transposed_amax"),
        (lambda x: ops.quantize(x, **RECIPE, amax=ops.amax(x)), r"shape \(2,\)"),
        (lambda x: ops.quantize(x, **RECIPE, global_scale=3.0), "its own global scale"),
        (lambda x: ops.quantize(x, "mxfp8", amax=ops.amax(x)), "takes no amax"),
        (lambda x: ops.quantize(x, "mxfp8", stochastic_seed=x[0, 0]), "must be torch.int64"),
        (lambda x: ops.quantize(x, "mxfp8").transposed(), "no transposed copy"),
        (lambda x: ops.silu_mul_backward_quantize(x, x, "mxfp8"), "gradient must be"),
        (lambda x: ops.silu_mul_backward_quantize(x[:, :8], x[:, :16], "fp8-row"), "of 32 columns"),
    ],
)
def test_bad_input_is_named(randn, call, cause):
    with pytest.raises(quantd.InvalidArgumentError, match=cause):
        call(randn(64, 64))


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize(("recipe", "bound"), [(FP8, 0.05), (NVFP4, 0.22)], ids=["fp8", "nvfp4"])
def test_the_layers_results_are_near_a_linears(randn, recipe, bound, compiles):
    x, gradient = randn(2, 64, 96).requires_grad_(), randn(2, 64, 160)
    plain = torch.nn.Linear(96, 160, device=x.device)
    layer = LowPrecisionLinear.of(copy.deepcopy(plain), recipe)
    if compiles:
        layer = torch.compile(layer, fullgraph=True, backend="aot_eager")
    results = []
    for one in (layer, plain):
        with torch.autocast(x.device.type, torch.bfloat16):
            y = one(x)
        results.append((y, *torch.autograd.grad(y, (x, *one.parameters()), gradient)))
    for found, expected in zip(*results, strict=True):
        assert found.dtype == expected.dtype
        assert (found - expected).float().norm() < bound * expected.float().norm()
    assert not torch.equal(results[0][2], results[1][2])


def test_a_graph_draws_new_seeds(gpu):
    x = torch.randn(128, 128, device="cuda").bfloat16()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        q = NVFP4.cast_gradient(x)
    graph.replay()
    first = ops.dequantize(q)
    graph.replay()
    assert not torch.equal(first, ops.dequantize(q)) and (first - x).norm() < 0.2 * x.norm()


@pytest.mark.parametrize("name", ["nvfp4:training", "nvfp4-16x16"])
def test_a_checkpoint_is_not_written_in_them(tmp_path, name):
    result = quantctl("quantize", tmp_path, tmp_path / "out", "--format", name, code=2)
    assert "is for the casts of training" in result.stderr
