"""quantctl roofline. The figures for --torchao come from its roofline_utils.py at 36027d82."""

import csv

import pytest

from tests.support.programs import on_test_devices, quantctl, quantctl_json, refusal


def model(gpu, recipe, shape, *flags):
    sides = [f"--{name}={size}" for name, size in zip("MKN", shape, strict=True)]
    (row,) = quantctl_json("roofline", "--gpu", gpu, "--recipe", recipe, *sides, *flags)
    return row


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (
            ("NVIDIA H100", "tensorwise", (4096,) * 3),
            (5.344907578e-04, 2.671103383e-04, 1.579675362e-04, 1.257394915),
        ),
        (
            ("H100", "rowwise", (16384, 8192, 1280), "--fused"),
            (1.336226895e-03, 6.677758458e-04, 4.691997681e-04, 1.175246750),
        ),
        (
            ("B200", "mxfp4_cutlass", (16384,) * 3),
            (1.503605645e-02, 3.759014112e-03, 5.704487096e-04, 3.472961212),
        ),
        (
            ("b200", "nvfp4", (1, 8192, 8192), "--inference"),
            (1.901959931e-05, 5.053785670e-06, 2.000000000e-06, 2.696367624),
        ),
    ],
)
def test_gives_torchaos_figures(case, expected):
    row = model(*case, "--torchao")
    found = [row[name] for name in ("r_bf16_gemm_s", "r_fp8_gemm_s", "r_fp8_ovhd_s", "speedup")]
    assert found == pytest.approx(expected, rel=1e-8, abs=0)


def test_the_default_counts_every_scale_and_every_kernel():
    rate = 7.67232e12 * 0.92
    row = model("B200", "nvfp4", (1, 8192, 8192), "--inference")
    # One row's scales are padded to 128 rows.
    activations, weights = 8192 / 2 + 128 * 512, 8192 * (8192 / 2 + 512)
    assert row["r_fp8_gemm_s"] == pytest.approx((activations + weights + 2 * 8192) / rate)
    assert row["r_fp8_ovhd_s"] == pytest.approx((4 * 8192 + activations) / rate + 4e-6)
    both = model("B200", "mxfp8", (4096,) * 3)["r_fp8_ovhd_s"]
    assert both == pytest.approx(3 * (4096**2 * (4 + 2 / 32) / rate + 2e-6))
    fused = model("B200", "mxfp8", (4096,) * 3, "--fused")["r_fp8_ovhd_s"]
    assert both - fused == pytest.approx(2 * 2 * 4096**2 / rate)


def test_the_default_gemms_are_slower_than_torchaos():
    row, work = model("H200", "rowwise", (8192,) * 3, "--inference"), 2 * 8192**3
    assert row["r_bf16_gemm_s"] == pytest.approx(work / 989e12 / 0.78 / 0.95 + 2e-6, rel=1e-3)
    assert row["r_fp8_gemm_s"] == pytest.approx(work / 1979e12 / 0.78 / 0.83 + 2e-6, rel=1e-3)


@pytest.mark.parametrize(("gpu", "peak"), [("NVIDIA H100 80GB HBM3", 3352e9), ("h200", 4814e9)])
def test_the_default_has_each_cards_own_bandwidth(gpu, peak):
    seconds = model(gpu, "rowwise", (65536,) * 3, "--inference")["r_fp8_ovhd_s"]
    assert 3 * 65536**2 / seconds / 0.92 == pytest.approx(peak, rel=1e-3)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--gpu=H100", "--recipe=nvfp4"], "has no FP4 units"),
        (["--gpu=H100 PCIe"], "unknown GPU"),
        (["--gpu=H200", "--torchao"], "leave out --torchao"),
        (["--gpu=B200", "--recipe=nvfp4", "--torchao"], "no nvfp4 for training"),
        (["--gpu=B200", "--recipe=int4"], "mxfp8_cublas"),
        (["--gpu=B200", "--M=8"], "--M requires"),
    ],
)
def test_refusals(flags, cause):
    assert cause in refusal("roofline", *flags)


@pytest.mark.parametrize(
    ("shapes", "count"),
    [("pow2", 5), ("pow2_extended", 10), ("sweep", 512), ("llama", 4), ("dsv3-671b", 11)],
)
def test_csv(shapes, count):
    text = quantctl("roofline", "--gpu=H100", "--shapes", shapes, "--csv").stdout
    header, *rows = csv.reader(text.splitlines())
    assert header[:5] == ["", "fwd_M", "fwd_K", "fwd_N", "r_bf16_gemm_s"] and len(header) == 16
    assert [(row[0], row[-1]) for row in rows] == [(str(i), "-1") for i in range(count)]


@pytest.mark.parametrize(
    ("recipe", "flags", "launches"),
    [("mxfp8", [], 3), ("rowwise", [], 6), ("tensorwise", [], 6), ("nvfp4", ["--inference"], 2)],
)
def test_a_daemon_supplies_the_casts_times(recipe, flags, launches):
    with on_test_devices("0=700") as daemon:
        row = model("B200", recipe, (100, 256, 128), "--server", daemon.tcp, *flags)
    assert row["r_fp8_ovhd_s"] == pytest.approx(launches * 700e-6, rel=0.02)
    assert row["modelled_ovhd_s"] == model("B200", recipe, (100, 256, 128), *flags)["r_fp8_ovhd_s"]
