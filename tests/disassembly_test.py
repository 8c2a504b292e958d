"""Blackwell code cannot be run here, so this reads it: the native conversions must be there."""

import os
import re
import subprocess

import pytest

from tests.support.programs import QUANTD

TOOLS = os.path.abspath("../sdk/bin")


def cuobjdump(*arguments):
    environment = os.environ | {"PATH": f"{TOOLS}:{os.environ['PATH']}"}
    command = ["cuobjdump", *arguments, QUANTD]
    result = subprocess.run(command, env=environment, text=True, capture_output=True)
    if "does not contain device code" in result.stderr:
        pytest.skip("this build has no CUDA back end; give --config=all-gpus")
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("target", ["sm_100", "sm_120"])
def test_blackwell_kernels_use_the_native_conversions(target):
    if target not in cuobjdump("--list-elf"):
        pytest.skip(f"this build leaves out {target}; give --config=all-gpus")
    symbols = set(re.findall(r"_ZN\w*RunOne\w*DTypeE0E\w*", cuobjdump("-res-usage")))
    for kernel, name, instructions in [
        ("QuantizeChunks", "NvFp4", [r"F2FP\.SATFINITE\.E2M1\.F32"]),
        ("QuantizeStrips", "NvFp4", [r"F2FP\.SATFINITE\.E2M1\.F32"]),
        ("QuantizeRowBlocks", "NvFp4", [r"F2FP\.SATFINITE\.E2M1\.F32"]),
        ("QuantizeChunks", "MxFp4", [r"F2FP\.SATFINITE\.E2M1\.F32", r"F2FP\S*\.E8\.\S*\.RP"]),
        ("QuantizeChunks", "MxFp6E2m3", [r"F2FP\.SATFINITE\.E2M3\.F32"]),
        ("QuantizeChunks", "MxFp6E3m2", [r"F2FP\.SATFINITE\.E3M2\.F32"]),
        ("QuantizeChunks", "MxFp8", [r"F2FP\.SATFINITE\.E4M3\.F32", r"F2FP\S*\.E8\.\S*\.RP"]),
        *(
            (kernel, name, [r"F2FP\.SATFINITE\.E2M1\.F32"])
            for kernel in ("QuantizeQuarters", "QuantizeRuns")
            for name in ("NvFp4", "NvFp4Training", "MxFp4")
        ),
        ("QuantizeChunks", "NvFp4Training", [r"F2FP\.SATFINITE\.E2M1\.F32"]),
        ("QuantizeQuarters", "NvFp4Square", [r"F2FP\.SATFINITE\.E2M1\.F32"]),
        ("QuantizeQuarters", "MxFp8", [r"F2FP\.SATFINITE\.E4M3\.F32", r"F2FP\S*\.E8\.\S*\.RP"]),
        ("Dequantize", "NvFp4", [r"F2FP\.F16\.E2M1"]),
        ("Dequantize", "MxFp6E2m3", [r"F2FP\.F16\.E2M3"]),
        ("Dequantize", "MxFp6E3m2", [r"F2FP\.F16\.E3M2"]),
    ]:
        forms = [one for one in symbols if kernel in one and f"{len(name)}{name}" in one]
        assert forms
        for symbol in forms:
            code = cuobjdump("--dump-sass", "--gpu-architecture", target, "--function", symbol)
            for instruction in instructions:
                assert re.search(instruction, code), f"{kernel}<{name}> has no {instruction}"


@pytest.mark.parametrize("target", ["sm_90a", "sm_100", "sm_120"])
def test_no_kernel_touches_memory_before_the_one_before_it_has_ended(target):
    """The compiler takes read-only loads to be free to move."""
    if target not in cuobjdump("--list-elf"):
        pytest.skip(f"this build leaves out {target}; give --config=all-gpus")
    kernels = cuobjdump("--dump-sass", "--gpu-architecture", target).split("Function : ")
    overlapping = [code for code in kernels if re.match(r"\w*Run(One|Many)", code)]
    assert len(overlapping) > 300
    for code in overlapping:
        first = re.search(r"\b(ACQBULK|LD|LDG|LDGSTS|ST|STG|ATOMG|REDG)\b", code)
        assert first[1] == "ACQBULK", code.partition("\n")[0]
