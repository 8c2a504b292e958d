"""Checkpoints that compressed-tensors and ModelOpt wrote are read to their own values."""

import copy

import pytest
import torch
from compressed_tensors import ModelCompressor, quantization
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.support.loader import load_quantized, worst_difference
from tests.support.models import read_model
from tests.support.programs import quantctl, refusal
from tests.support.tiny import save_model


@pytest.fixture
def model(tmp_path):
    return AutoModelForCausalLM.from_pretrained(save_model(tmp_path / "in"))


def set_scales(module):
    """By the least and the largest, as llm-compressor's default observer does."""
    settings, overall = module.quantization_scheme.weights, None
    if hasattr(module, "weight_global_scale"):
        overall = generate_gparam(*torch.tensor([[-1.0], [1.0]]))
        module.weight_global_scale.data = overall
        module.input_global_scale.data.fill_(64)
    groups = module.weight.unflatten(1, (-1, settings.group_size or module.in_features))
    scale, _ = calculate_qparams(groups.amin(-1), groups.amax(-1), settings, overall)
    module.weight_scale.data = scale.detach().to(module.weight_scale.dtype)


def compress(model, folder, presets):
    schemes = {
        name: quantization.preset_name_to_scheme(name, [target]) for name, target in presets.items()
    }
    config = quantization.QuantizationConfig(config_groups=schemes, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for module in model.modules():
        if hasattr(module, "quantization_scheme"):
            set_scales(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return folder


@pytest.mark.parametrize(
    "presets",
    [
        {"W4A16": "Linear"},
        {"FP8_DYNAMIC": "re:.*self_attn.*proj", "NVFP4": "re:.*mlp.*proj"},
        {"W4A16": "Linear", "FP8_DYNAMIC": "re:.*down_proj"},
    ],
    ids="+".join,
)
def test_compressed_tensors(model, tmp_path, presets):
    theirs = compress(model, tmp_path / "theirs", presets)
    quantctl("verify", theirs, "--against", tmp_path / "in")
    quantctl("dequantize", theirs, tmp_path / "back", "--dtype=f32")
    assert worst_difference(load_quantized(theirs), tmp_path / "back") <= 2**-8


def test_zero_points_are_refused(model, tmp_path):
    theirs = compress(model, tmp_path / "theirs", {"W4A16_ASYM": "Linear"})
    line = refusal("dequantize", theirs, tmp_path / "back")
    assert "does not read weights quantized as" in line and '"symmetric":false' in line


def test_modelopt(model, tmp_path):
    import modelopt.torch.quantization as modelopt
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor.nvfp4_tensor import NVFP4QTensor

    config = copy.deepcopy(modelopt.NVFP4_DEFAULT_CFG)
    for side in ("weight", "input"):
        name = f"*self_attn*proj.{side}_quantizer"
        config["quant_cfg"].append({"quantizer_name": name, "cfg": {"num_bits": (4, 3)}})
    modelopt.quantize(model, config, lambda one: one(torch.arange(64)[None]))
    export_hf_checkpoint(model, export_dir=tmp_path / "theirs")
    quantctl("verify", tmp_path / "theirs", "--against", tmp_path / "in")
    quantctl("dequantize", tmp_path / "theirs", tmp_path / "back", "--dtype=f32")
    stored, restored = (
        load_file(tmp_path / "theirs/model.safetensors"),
        read_model(tmp_path / "back"),
    )
    names = [name for name in restored if f"{name}_scale" in stored]
    assert len(names) == 14 and sum(f"{name}_scale_2" in stored for name in names) == 6
    for name in names:
        if (overall := stored.get(f"{name}_scale_2")) is None:
            expected = stored[name].float() * stored[f"{name}_scale"]
        else:
            packed = NVFP4QTensor(restored[name].shape, torch.float32, stored[name])
            scales = {"scale": stored[f"{name}_scale"], "double_scale": overall}
            expected = packed.dequantize(**scales, block_sizes={-1: 16})
        assert torch.equal(expected, restored[name])
