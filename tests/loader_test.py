"""Our checkpoints in unmodified transformers, compressed-tensors and ModelOpt."""

import os
import subprocess
import sys

import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    BertConfig,
    BertForMaskedLM,
    DeepseekV3Config,
    Gemma3Config,
    GptOssConfig,
    Llama4TextConfig,
    LlamaConfig,
    LlamaModel,
    Qwen3MoeConfig,
)

from tests.support.loader import load_quantized, worst_difference
from tests.support.models import read_model
from tests.support.programs import quantctl

FORMATS = ["nvfp4", "fp8-block", "fp8-row", "fp8-tensor", "mxfp8", "mxfp4"]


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


@pytest.mark.parametrize("name", FORMATS)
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
    quantctl(
        "quantize",
        tmp_path / "in",
        tmp_path / "out",
        "--format=fp8-block",
        "--dialect=fp8",
        "--for=transformers",
    )
    quantctl("dequantize", tmp_path / "out", tmp_path / "back", "--dtype", "f32")
    assert worst_difference(load_quantized(tmp_path / "out"), tmp_path / "back") <= 2**-8


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("name", ["nvfp4", "mxfp4", "mxfp8"])
def test_a_model_of_another_type_runs_after_a_plain_load(source, tmp_path, dtype, name):
    AutoModelForCausalLM.from_pretrained(source, dtype=dtype).save_pretrained(tmp_path / "in")
    quantctl("quantize", tmp_path / "in", tmp_path / "out", "--format", name)
    assert agreement(AutoModelForCausalLM, tmp_path) > 0.9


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


def architectures():
    sizes = SMALL | {"num_key_value_heads": 4, "head_dim": 32}
    routed = {"num_local_experts": 2, "num_experts_per_tok": 2}
    vision = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32}
    return {
        "moe": Qwen3MoeConfig(
            **sizes, num_experts=2, num_experts_per_tok=2, moe_intermediate_size=256
        ),
        "mla": DeepseekV3Config(**SMALL, num_key_value_heads=4, kv_lora_rank=128, q_lora_rank=128),
        "vision": Gemma3Config(text_config=sizes, vision_config=vision, mm_tokens_per_image=4),
        "llama4": Llama4TextConfig(**sizes, **routed, intermediate_size_mlp=256),
        # Its down_proj is square, so that only the values can tell its axes apart.
        "gpt_oss": GptOssConfig(**sizes | {"intermediate_size": 128}, **routed),
    }


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        *(("moe", name) for name in ("fp8-row", "fp8-tensor", "mxfp4", "fp8-block --dialect=fp8")),
        *((kind, name) for kind in ("mla", "vision", "llama4") for name in FORMATS),
        ("gpt_oss", "mxfp4 --dialect=mxfp4"),
        *((kind, "fp8-row --skip=re:.*layers.0") for kind in ("moe", "vision", "llama4")),
        ("vision", "fp8-block --dialect=fp8 --skip=re:.*layers.0"),
    ],
)
def test_other_architectures_hold_our_weights(tmp_path, kind, flags):
    torch.manual_seed(0)
    original = AutoModelForCausalLM.from_config(architectures()[kind], dtype=torch.bfloat16)
    original.save_pretrained(tmp_path / "in")
    quantctl(
        "quantize", tmp_path / "in", tmp_path / "out", "--for=none", "--format", *flags.split()
    )
    quantctl("verify", tmp_path / "out", "--against", tmp_path / "in")
    quantctl("dequantize", tmp_path / "out", tmp_path / "back")
    held = load_quantized(tmp_path / "out").state_dict()
    for name, ours in load_quantized(tmp_path / "back").state_dict().items():
        found = held[name] if name in held else stacked(held, name)
        torch.testing.assert_close(found, ours, rtol=2**-7, atol=0)
    assert agreement(AutoModelForCausalLM, tmp_path) > 0.9


def stacked(held, name):
    """The loader keeps Llama 4's quantized experts apart."""
    experts, _, stack = name.rpartition(".")
    parts = stack.split("_")[:-1]
    matrices = [[held[f"{experts}.{e}.{part}_proj.weight"] for part in parts] for e in range(2)]
    return torch.stack([torch.cat(expert).T for expert in matrices])


def test_modelopts_own_decoder_gives_our_weights(source, tmp_path):
    from modelopt.torch.quantization.qtensor.nvfp4_tensor import NVFP4QTensor

    quantctl("quantize", source, tmp_path / "out", "--format=nvfp4", "--dialect=modelopt")
    quantctl("dequantize", tmp_path / "out", tmp_path / "back", "--dtype", "f32")
    stored, restored = read_model(tmp_path / "out"), read_model(tmp_path / "back")
    names = [name for name in restored if f"{name}_scale" in stored]
    assert len(names) == 14
    for name in names:
        packed = NVFP4QTensor(restored[name].shape, torch.float32, stored[name])
        scales = {"scale": stored[f"{name}_scale"], "double_scale": stored[f"{name}_scale_2"]}
        assert torch.equal(packed.dequantize(**scales, block_sizes={-1: 16}), restored[name])


VALIDATE = """
import json, sys, compressed_tensors
for path in sys.argv[1:]:
    config = json.load(open(path))["quantization_config"]
    compressed_tensors.QuantizationConfig.model_validate(config)
print(compressed_tensors.__version__)
"""


def test_an_old_loader_takes_the_fp8_and_nvfp4_configs(source, tmp_path):
    for name in FORMATS[:4]:
        quantctl("quantize", source, tmp_path / name, "--format", name)
    command = [
        sys.executable,
        "-c",
        VALIDATE,
        *(tmp_path / f"{n}/config.json" for n in FORMATS[:4]),
    ]
    old = os.environ | {"PYTHONPATH": f"{sys.prefix}/oldest"}
    assert subprocess.check_output(command, env=old, text=True) == "0.12.2\n"


def test_a_mix_loads_with_no_warning(tmp_path, caplog):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "vocab_size": 320}
    config = LlamaConfig(num_hidden_layers=2, num_attention_heads=4, **sizes)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(tmp_path / "in")
    flags = "--recipe=nvfp4-mixed", "--set=model.layers.1.self_attn=int4-32"
    quantctl("quantize", tmp_path / "in", tmp_path / "out", *flags)
    layers = load_quantized(tmp_path / "out").model.layers
    assert "Could not match" not in caplog.text
    modules = layers[0].self_attn.q_proj, layers[1].self_attn.q_proj, layers[1].mlp.up_proj
    assert [one.quantization_scheme.weights.group_size for one in modules] == [None, 32, 16]
