"""Our checkpoints in unmodified transformers, with compressed-tensors."""

import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    BertConfig,
    BertForMaskedLM,
    LlamaConfig,
    LlamaModel,
    Qwen3MoeConfig,
)

from tests.support.loader import load_quantized, worst_difference
from tests.support.programs import quantctl


@pytest.fixture(scope="module", params=[(256, False), (192, True)], ids=["whole", "ragged_tied"])
def source(request, tmp_path_factory):
    hidden, tied = request.param
    sizes = {"hidden_size": hidden, "intermediate_size": 2 * hidden, "vocab_size": 320}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(num_hidden_layers=2, tie_word_embeddings=tied, **sizes, **heads)
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("llama")
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="300KB")
    return folder


@pytest.mark.parametrize("name", ["nvfp4", "fp8-block", "fp8-row", "fp8-tensor", "mxfp8", "mxfp4"])
def test_the_loader_holds_our_weights(source, tmp_path, name):
    quantctl("quantize", source, tmp_path / "out", "--format", name)
    quantctl("dequantize", tmp_path / "out", tmp_path / "back", "--dtype", "f32")
    model = load_quantized(tmp_path / "out")
    assert worst_difference(model, tmp_path / "back") <= 2**-8

    tokens = torch.arange(32).reshape(1, 32)
    original = AutoModelForCausalLM.from_pretrained(source)(tokens).logits.float().flatten()
    assert torch.cosine_similarity(model(tokens).logits.float().flatten(), original, dim=0) > 0.9


def test_the_loader_holds_our_weights_in_deepseeks_dialect(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 384, "vocab_size": 320}
    config = LlamaConfig(num_hidden_layers=1, num_attention_heads=4, **sizes)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(tmp_path / "in")
    quantctl("quantize", tmp_path / "in", tmp_path / "out", "--format=fp8-block", "--dialect=fp8")
    quantctl("dequantize", tmp_path / "out", tmp_path / "back", "--dtype", "f32")
    assert worst_difference(load_quantized(tmp_path / "out"), tmp_path / "back") <= 2**-8


SMALL = {"hidden_size": 128, "intermediate_size": 256, "vocab_size": 320}
SMALL |= {"num_hidden_layers": 2, "num_attention_heads": 4}


def agreement(model_class, folder):
    """How alike the logits of folder/in and folder/out are."""
    tokens = torch.arange(32).reshape(1, 32)
    models = (model_class.from_pretrained(folder / name) for name in ("in", "out"))
    return torch.cosine_similarity(
        *(model(tokens).logits.float().flatten() for model in models), dim=0
    )


def test_a_tied_head_with_another_name_is_left_alone(tmp_path):
    BertForMaskedLM(BertConfig(**SMALL)).save_pretrained(tmp_path / "in")
    quantctl("quantize", tmp_path / "in", tmp_path / "out", "--format=fp8-row")
    assert agreement(BertForMaskedLM, tmp_path) > 0.99


def test_kept_layers_are_found_when_the_loader_adds_a_prefix(tmp_path):
    LlamaModel(LlamaConfig(tie_word_embeddings=True, **SMALL)).save_pretrained(tmp_path / "in")
    quantctl("quantize", tmp_path / "in", tmp_path / "out", "--format=fp8-row", "--skip=re:.*down")
    assert agreement(AutoModelForCausalLM, tmp_path) > 0.99


@pytest.mark.parametrize("name", ["fp8-row", "mxfp4"])
def test_experts_load(tmp_path, name):
    experts = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 256}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        Qwen3MoeConfig(**SMALL, **experts), dtype=torch.bfloat16
    )
    model.save_pretrained(tmp_path / "in")
    quantctl("quantize", tmp_path / "in", tmp_path / "out", "--format", name)
    assert agreement(AutoModelForCausalLM, tmp_path) > 0.9
