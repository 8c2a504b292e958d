"""The vectors that client/vectors_test.cc holds the C++ client to."""

import json
from dataclasses import astuple

import grpc
import pytest

import quantd
from quantd import _policy
from quantd._credentials import read_tokens
from quantd._layout import Layout
from tests.support.programs import ROOT

VECTORS = json.loads((ROOT / "tests/data/clients.json").read_text())
assert all(VECTORS[name] for name in ("constants", "call_sizes", "token_files"))


def test_remedies():
    failures = (code for code in grpc.StatusCode if code != grpc.StatusCode.OK)
    ours = {code.name: _policy.remedy_for(code.value[0]).value for code in failures}
    assert ours == VECTORS["remedies"]


def test_constants():
    constants = VECTORS["constants"]
    assert {name: getattr(_policy, name.upper()) for name in constants} == constants


def test_call_sizes():
    for one in VECTORS["call_sizes"]:
        limits = {name: value for name, value in one.items() if name != "size"}
        assert list(_policy.call_size(**limits)) == one["size"], one


def test_sizes_and_windows(daemon):
    with quantd.Client(daemon.unix) as client:
        formats = {form.name: form for form in client.info().formats}
    assert {one["format"] for one in VECTORS["casts"]} == formats.keys()
    for one in VECTORS["casts"]:
        choices = {
            key: one[key] for key in ("scale_layout", "orientation", "fused_op") if key in one
        }
        layout = Layout(formats[one["format"]], **choices)
        windows = list(layout.windows(*one["shape"], one["elements"], not one.get("dequantize")))
        assert one["gives"] == {
            "extents": {part: list(layout.extent(part, *one["shape"])) for part in layout.parts},
            "windows": len(windows),
            "first_and_last": [list(astuple(window)) for window in (windows[0], windows[-1])],
            "origins_of_last": {
                part: [side.start for side in layout.place(part, windows[-1])]
                for part in layout.parts
            },
        }, one


@pytest.mark.parametrize("one", VECTORS["token_files"], ids=lambda one: ascii(one["text"]))
def test_token_files(tmp_path, one):
    (tmp_path / "tokens").write_bytes(one["text"].encode())
    if one["tokens"] is not None:
        assert read_tokens(tmp_path / "tokens") == one["tokens"]
        return
    with pytest.raises(quantd.InvalidArgumentError):
        read_tokens(tmp_path / "tokens")
