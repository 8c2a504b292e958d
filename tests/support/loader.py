"""Loads a quantized checkpoint as its users do."""

import torch
from transformers import AutoModelForCausalLM

from tests.support.models import read_model


def load_quantized(folder):
    model, problems = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(problems.values()), problems
    # The weights are decompressed on the first forward pass.
    with torch.no_grad():
        model(torch.zeros(1, 2, dtype=torch.long))
    return model


def worst_difference(model, dequantized):
    """The largest relative difference between the model's weights and those in a folder."""
    held = model.state_dict()
    tensors, worst = read_model(dequantized), 0.0
    assert tensors
    for name, ours in tensors.items():
        assert held[name].shape == ours.shape, name
        difference = (held[name].float() - ours.float()).abs() / ours.float().abs().clamp(min=1e-30)
        assert difference.isfinite().all(), name
        worst = max(worst, float(difference.max()))
    return worst
