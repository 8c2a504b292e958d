"""The model card is true of the output."""

import pytest
from huggingface_hub import ModelCard

from tests.support.layers import llama, moe
from tests.support.programs import quantctl
from tests.support.tiny import save_model

CARD = """---
license: mit
library_name: transformers
tags: [chat, FP8, gptq]
model-index:
- name: Original
  results: []
---
# Original

> A quotation of its own.
"""


def with_card(source, text=CARD):
    (source / "README.md").write_text(text)
    return source


def card_of(folder):
    return ModelCard.load(folder / "README.md")


def test_it_starts_with_where_it_loads_and_where_it_does_not(tmp_path):
    quantctl(
        "quantize", with_card(moe(tmp_path)), tmp_path / "out", "--format=nvfp4-w4a4", "--for=vllm"
    )
    card = card_of(tmp_path / "out")
    note, _, rest = card.text.strip().partition("\n\n")
    assert note.startswith("> **Where it loads**") and rest.startswith("# Original")
    assert "**WRONG ANSWERS, with no error, in** transformers" in note
    assert "on Ampere, Ada and Hopper it gives nvfp4-w4a4 experts unquantized activations" in note
    assert str(tmp_path) not in note
    tags = ["chat", "quantd", "compressed-tensors", "nvfp4-w4a4"]
    assert card.data.to_dict() == {"license": "mit", "tags": tags}


@pytest.mark.parametrize("text", [CARD, CARD.rpartition("---\n")[2]], ids=["metadata", "none"])
def test_each_job_replaces_what_the_last_said(tmp_path, text):
    eight, four, wide = (tmp_path / name for name in ("eight", "four", "wide"))
    quantctl("quantize", with_card(llama(tmp_path), text), eight, "--format=fp8-row")
    quantctl("quantize", eight, four, "--format=nvfp4")
    card = card_of(four)
    assert "fp8-row" not in card.content and "quantized already" in card.text
    quantctl("dequantize", four, wide)
    card = card_of(wide)
    assert card.data.tags[-1] == "quantd" and "nvfp4" not in card.content
    assert "Dequantized by quantd" in card.text and "Quantized" not in card.text
    assert card.text.count("Where it loads") == 1
    assert card.text.endswith("\n\n# Original\n\n> A quotation of its own.\n")


def test_the_note_of_an_earlier_release_is_replaced(tmp_path):
    note = "> Quantized by quantd 0.2.0, with `--format fp8-row` and no calibration.\n\n"
    source = with_card(llama(tmp_path), CARD.replace("# Original", note + "# Original"))
    quantctl("quantize", source, tmp_path / "out", "--format=nvfp4")
    assert "0.2.0" not in card_of(tmp_path / "out").text


def test_a_pattern_stays_text(tmp_path):
    pattern = "--skip=re:.*o_proj|`<img src=x>``\n# x"
    quantctl("quantize", with_card(llama(tmp_path)), tmp_path / "out", "--format=nvfp4", pattern)
    shown = r"``` --format nvfp4 --skip 're:.*o_proj|`<img src=x>``\n# x' ```"
    assert shown in card_of(tmp_path / "out").text


@pytest.mark.usefixtures("installed")
def test_it_says_how_it_was_calibrated(tmp_path):
    source = with_card(save_model(tmp_path / "in"))
    quantctl("calibrate", source, tmp_path / "statistics.safetensors", "--tokens=256")
    for name, words in (
        ("nvfp4", "calibration on 256 tokens of `random ids`"),
        ("fp8-row", "no calibration"),
    ):
        flags = "--format", name, "--statistics", tmp_path / "statistics.safetensors"
        quantctl("quantize", source, tmp_path / name, *flags)
        assert f"and {words}." in card_of(tmp_path / name).text
