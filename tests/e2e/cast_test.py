"""cast, and dequantize on cast files."""

import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from tests.support.models import same_bytes, weight
from tests.support.programs import ROOT, quantctl, refusal

GOLDEN = load_file(ROOT / "tests/data/casts.safetensors")
FORMATS = sorted({name.split("/")[0] for name in GOLDEN} - {"input"})
assert FORMATS


@pytest.fixture
def cast(tmp_path, daemon):
    def run(tensors, name, *flags):
        save_file(tensors, tmp_path / "in.safetensors")
        files = [tmp_path / "in.safetensors", tmp_path / "out.safetensors"]
        quantctl("cast", *files, "--format", name, "--server", daemon.tcp, "--overwrite", *flags)
        return {key: value.clone() for key, value in load_file(files[1]).items()}

    return run


@pytest.mark.parametrize("name", FORMATS)
def test_gives_the_golden_tensors(cast, tmp_path, daemon, name):
    expected = {key.split("/", 1)[1]: GOLDEN[key] for key in GOLDEN if key.startswith(name + "/")}
    inputs = {case: GOLDEN[f"input/{case}"] for case in {key.split("/")[0] for key in expected}}
    found = {}
    if any(key.endswith("swizzled") for key in expected):
        swizzled = cast(inputs, name, "--scale-layout=swizzled")
        found |= {f"{case}/scale_swizzled": swizzled[f"{case}/scale"] for case in inputs}
    found |= cast(inputs, name)
    files = [tmp_path / "out.safetensors", tmp_path / "back.safetensors"]
    quantctl("dequantize", *files, "--dtype=f32", "--server", daemon.unix)
    for case, values in load_file(files[1]).items():
        found[f"{case}/dequantized"] = values
        assert values.shape == inputs[case].shape
    for key, value in expected.items():
        if key.endswith("dequantized"):
            value = value[..., : found[key].shape[-1]].contiguous()
        assert (found[key].dtype, found[key].shape) == (value.dtype, value.shape), key
        assert same_bytes(found[key], value), key


def test_round_trip_keeps_shapes_types_and_other_tensors(cast, tmp_path):
    tensors = {
        "stack": torch.full((2, 3, 5), 1.75, dtype=torch.float16),
        "scalar": torch.tensor(3.5),
        "empty": torch.zeros(0, 128, dtype=torch.bfloat16),
        "steps": torch.arange(3),
    }
    assert cast(tensors, "fp8-row")["stack/scale"].shape == (6, 1)
    quantctl("dequantize", tmp_path / "out.safetensors", tmp_path / "back.safetensors")
    torch.testing.assert_close(load_file(tmp_path / "back.safetensors"), tensors, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["nvfp4", "mxfp8", "fp8-group"])
def test_both_ways_output_of_many_slabs_is_two_casts(cast, name):
    flags = [] if name == "fp8-group" else ["--scale-layout=swizzled"]
    values = weight(416, 12_320)
    both = cast({"w": values}, name, "--orientation=both", *flags)
    alone = cast({"w": values, "t": values.T.contiguous()}, name, *flags)
    for part in ("data", "scale"):
        assert same_bytes(both[f"w/{part}"], alone[f"w/{part}"])
        assert same_bytes(both[f"w/transposed_{part}"], alone[f"t/{part}"])


def test_the_seed_decides_stochastic_rounding(cast):
    tensors = {"w": weight(64, 64)}
    first, again, other = (cast(tensors, "mxfp4", f"--stochastic-seed={n}") for n in (1, 1, 2))
    assert same_bytes(first["w/data"], again["w/data"])
    assert not same_bytes(first["w/data"], other["w/data"])


def test_refuses_what_it_cannot_cast_or_read(cast, tmp_path):
    cast({"odd": weight(4, 40)}, "fp8-row")
    source, written, new = (tmp_path / f"{name}.safetensors" for name in ("in", "out", "new"))
    line = refusal("cast", source, new, "--format=mxfp4")
    assert "tensor odd: 40 columns are not a multiple of the mxfp4 block, 32" in line
    line = refusal("cast", source, new, "--format=fp8-row", "--scale-layout=swizzled")
    assert "fp8-row has no swizzled scale layout" in line
    assert "--overwrite" in refusal("cast", source, written, "--format=fp8-row")
    assert "not a file that `quantctl cast` wrote" in refusal("dequantize", source, new)
    with safe_open(written, "pt") as file:
        about = json.loads(file.metadata()["quantd.cast"])
    assert about["version"] == 1
    save_file(load_file(written), source, {"quantd.cast": json.dumps(about | {"version": 2})})
    assert "version 2" in refusal("dequantize", source, new)
