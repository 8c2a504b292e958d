"""The GPU cases of the package's casts_test, as items that pytest can spread over its workers."""

import re
import subprocess

import pytest

from tests.support.programs import ROOT, program

CASTS_TEST = program("tests/casts/casts_test")


def casts_test(*flags):
    result = subprocess.run([CASTS_TEST, *flags], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("case", re.findall(r"\w+/gpu\w*", casts_test("--gtest_list_tests")))
def test_casts(case):
    # GoogleTest exits with 0 if it skips a case, or finds none.
    assert f"[       OK ] CastTest.{case} " in casts_test(f"--gtest_filter=CastTest.{case}")
