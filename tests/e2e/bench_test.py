"""quantctl bench: its names, accounts and files. No test here depends on a time."""

import csv
import json
import math
import re

import pytest

from tests.support.programs import quantctl, quantctl_json


def bench(daemon, kernels, *flags):
    return quantctl_json(
        "bench", "--device=0", "--server", daemon.tcp, "--kernels", kernels, *flags
    )


def test_counts_each_byte_once_and_rotates_past_the_cache(daemon):
    per_element = {
        "memcpy": 4,
        "mxfp8:rceil": 3 + 1 / 32,
        "mxfp4:floor+dequantize": 2.5 + 1 / 32,
        "nvfp4:amax+find-amax": 2.5 + 1 / 16,
        "fp8-group+both": 4 + 8 / 128,
        "fp32_to_mx4": 4.53125,
    }
    report = bench(daemon, ",".join(per_element), "--M=512", "--K=2048", "--num-iters=1")
    (device,) = report["devices"]
    assert report["version"] == 2
    assert {row["kernel"]: row["bytes"] / 2**20 for row in report["rows"]} == per_element
    for row in report["rows"]:
        assert row["footprint_bytes"] >= 3 * device["cache_bytes"] and not row["cached"]
        assert len(row["samples"]) == 10
        assert row["bytes_per_second"] == pytest.approx(row["bytes"] / row["seconds"])
        assert row["limit_ratio"] == pytest.approx(row["traffic_seconds"] / row["seconds"])
        assert (row["model"], row["driver"]) == (device["model"], device["driver"])
    errors = [row["mean_squared_error"] for row in report["rows"]]
    assert errors == pytest.approx([0, 7.0e-4, 1.32e-2, 9.0e-3, 6.6e-4, 1.25e-2], rel=0.05)
    assert daemon.metric("quantd_kernel_launches_total", source="benchmark", format="mx4:even") > 0


def test_every_listed_name_runs(daemon):
    listing = quantctl("bench", "--list").stdout
    aliases = listing.split("names:\n")[1].split("Shape sets:")[0]
    names = [line.split()[0] for line in aliases.splitlines()]
    assert {"TritonFP8Rowwise", "dim1_mxfp8_cuda_rceil", "mx4_to_fp32"} <= set(names)
    flags = ["--M=128", "--K=96", "--no-rotating-buffer", "--no-cuda-graph", "--num-groups=2"]
    rows = bench(daemon, ",".join(names), *flags)["rows"]
    assert [row["kernel"] for row in rows] == names
    assert all(row["cached"] and row["seconds"] > 0 for row in rows)


def test_writes_mslks_csv_and_a_chrome_trace(daemon, tmp_path):
    shapes = ["--M=1,8", "--K=64,32", "--pair-MK", "--no-rotating-buffer"]
    files = ["--export-csv", "--trace", "--output-dir", tmp_path / "new"]
    table = quantctl("bench", "--server", daemon.tcp, "--kernels=TritonNVFP4", *shapes, *files)
    assert "Mem BW Util %" in table.stdout and "(8, 32)" in table.stdout
    (path,) = tmp_path.glob("new/quantize_ops_benchmark_????????_??????.csv")
    header, *rows = csv.reader(path.read_text().splitlines())
    columns = ["sim", "us", "gb/s", "memory_bw_util"]
    assert header == ["M", "K", *(f"TritonNVFP4_{column}" for column in columns)]
    assert [row[:2] for row in rows] == [["1", "64"], ["8", "32"]]
    assert [[0 <= float(cell) < math.inf for cell in row[2:]] for row in rows] == [[True] * 4] * 2
    (trace,) = tmp_path.glob("new/*.json")
    events = json.loads(trace.read_text())["traceEvents"]
    assert sum(event.get("cat") == "cast" and event["dur"] > 0 for event in events) == 20


def test_a_row_that_cannot_run_does_not_stop_the_others(daemon):
    shapes = ["--M=1000000,4,4", "--K=60000,40,32", "--pair-MK", "--no-rotating-buffer", "--json"]
    result = quantctl("bench", "--server", daemon.tcp, "--kernels=mxfp8", *shapes, code=1)
    huge, odd, fine = json.loads(result.stdout)["rows"]
    assert re.search(r"needs \d{6} MiB", huge["error"])
    assert "40 columns are not a multiple" in odd["error"]
    assert fine["seconds"] > 0 and "error" not in fine


def test_an_unknown_kernel_gets_the_table_of_kernels():
    assert "TritonFP8Rowwise" in quantctl("bench", "--kernels=nope", code=2).stderr


@pytest.mark.parametrize("columns", [16384, 16416])
def test_large_batches_pass_the_check(gpu, daemon, columns):
    """At this size, each thread block of a batch runs several blocks of its task."""
    formats = ["fp8-tensor", "fp8-row", "fp8-group", "fp8-block", "mxfp8+swizzled", "nvfp4", "mx4"]
    kernels = [*formats, *(f"{name}+dequantize" for name in formats), "mxfp4+both+swizzled"]
    rows = bench(daemon, ",".join(kernels), "--M=33600", f"--K={columns}", "--num-groups=3")["rows"]
    assert [row["seconds"] > 0 for row in rows] == [True] * len(kernels)
