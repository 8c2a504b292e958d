"""Our checkpoints in unmodified transformers, with compressed-tensors."""

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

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
