"""The pytest plugin of `tests/run_packaged --quick`: every form of kernel, and a worker's faults.

It keeps the tests below, and fails if one of them is gone or is skipped.
"""

import re

import pytest

from tests.support.programs import quantctl_json

# For each file, patterns in which * stands for any text, and the fewest tests that each must match.
QUICK = {
    "gpu_casts.py": {
        # Against the CPU: the lean, general, batched and large forms in every layout and
        # orientation, the fused ops, experts, amaxes, error sums and calibrated casts.
        "test_casts[PassesTheCheckThatTheDaemonStartsWith/gpu*]": 2,
        # Against the oracle: every rule and orientation, stochastic rounding, and dequantize.
        "test_casts[*AloneAndInBatches/gpu]": 2,
        "test_casts[SearchesOrdinaryValuesExactly/gpu]": 1,
        "test_casts[*/gpu]": 28,
    },
    "defaults_test.py": {"test_no_nvfp4_scale_is_one_that_marlin_takes_for_zero*": 2},
    "losses_test.py": {"*": 7},
    "ipc_test.py": {"*": 9},
    "ops_test.py": {
        "test_every_plain_cast_gives_the_daemons_bytes[cuda-*]": 3,
        "test_silu_mul_is_pytorchs_and_then_the_cast[cuda-*]": 33,
        "test_silu_and_the_sigmoid_are_pytorchs_for_every_gate[cuda-*]": 2,
        "test_a_norm_is_transformers_and_the_same_everywhere[cuda-*]": 33,
        "test_a_large_norm_gives_the_bytes_of_the_kernel_for_any_size[*]": 6,
        "test_the_daemon_serves_fused_casts_in_slabs[cuda-*]": 11,
        "test_a_global_scale_may_be_in_the_devices_memory[cuda]": 1,
        "test_each_expert_is_cast_up_to_its_count[cuda-*]": 11,
        "test_a_cuda_graph_captures_it_on_another_stream": 1,
        "test_pytorchs_gemm_takes_the_scales_as_they_are[*]": 2,
    },
    "round_trip_test.py": {"*[cuda*]": 60, "test_a*_gpu_*": 2},
    "training_test.py": {"*[cuda*]": 60, "test_a_graph_*": 1, "test_bench_*": 1},
    "statistics_test.py": {"test_the_outputs_error_falls_and_any_back_end_agrees[64-*]": 8},
    "release_test.py": {"test_a_checkpoint_is_read_and_its_files_are_made_again[*-moe-cal*]": 1},
    "size_test.py": {"test_every_device_makes_the_same_choice": 1},
    "bench_test.py": {"test_large_batches_pass_the_check[*]": 2},
    "findings_test.py": {"test_a_real_gpu_has_readings": 1},
}


def pytest_configure(config):
    config.args = [f"tests/e2e/{name}" for name in QUICK]
    if hasattr(config, "workerinput"):
        return
    (info,) = quantctl_json("info")
    if not info["devices"][0]["is_gpu"]:
        raise pytest.UsageError(f"--quick needs a GPU: {info['cpu_reason']}")


class Missing(pytest.Item):
    """Stands for tests that are gone. A worker of pytest-xdist has no other way to say so."""

    def runtest(self):
        pytest.fail(f"tests/support/quick.py names what is not there: {self.name}", pytrace=False)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(session, items):
    chosen = []
    for file, patterns in QUICK.items():
        for pattern, count in patterns.items():
            matches = re.compile(re.escape(pattern).replace(r"\*", ".*")).fullmatch
            found = [item for item in items if item.path.name == file and matches(item.name)]
            chosen += found
            if len(found) < count:
                name = f"{file} has {len(found)} of the {count} that match {pattern}"
                chosen.append(Missing.from_parent(session, name=name))
    items[:] = dict.fromkeys(chosen)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped:
        report.outcome, report.longrepr = "failed", f"--quick allows no skip: {report.longrepr}"
    return report
