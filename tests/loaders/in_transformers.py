"""transformers' own `from_pretrained` and a forward pass, on the CPU. Nothing is a stand-in."""

import inspect
import json

import torch
import transformers

from tests.loaders.engine import NOT_FINITE

_NEED_AN_IMAGE = ("blip", "vision-encoder-decoder")


class Loader:
    name, version = "transformers", transformers.__version__

    def load(self, folder):
        (architecture,) = json.loads((folder / "config.json").read_text())["architectures"]
        return getattr(transformers, architecture).from_pretrained(folder, output_loading_info=True)

    def weights(self, folder, ends=False):
        model, problems = self.load(folder)
        # The weights are decompressed on the first forward pass.
        inputs = _inputs(model)
        with torch.no_grad():
            # generate() starts so, and the model itself is not called until later.
            if model.config.is_encoder_decoder and "pixel_values" not in inputs:
                _call_the_encoder(model, inputs["input_ids"])
            outputs = model(**inputs)
        weights = _with_experts_stacked(model.state_dict())
        if not outputs[0].isfinite().all():
            weights[NOT_FINITE] = outputs[0]
        lost = problems["missing_keys"] & weights.keys()
        return weights | {name: torch.full(weights[name].shape, torch.nan) for name in lost}


def _call_the_encoder(model, tokens):
    encoder = model.get_encoder()
    if "input_ids" in inspect.signature(encoder.forward).parameters and encoder is not model:
        encoder(input_ids=tokens)


def _inputs(model):
    takes = inspect.signature(model.forward).parameters
    tokens = torch.arange(3, 11)[None]
    inputs = {"input_ids": tokens, "use_cache": False}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens
    if not model.can_generate() or model.config.model_type in _NEED_AN_IMAGE:
        parts = (getattr(model.config, name, None) for name in ("vision_config", "encoder"))
        size = getattr(next(filter(None, parts), model.config), "image_size", 1)
        inputs["pixel_values"] = torch.ones(1, 3, size, size, dtype=model.dtype)
        inputs["input_values"] = torch.ones(1, 800, dtype=model.dtype)
    return {name: value for name, value in inputs.items() if name in takes}


def _with_experts_stacked(weights):
    """Llama 4's experts are held apart when they come from a quantized checkpoint."""
    first = ".0.down_proj.weight"
    for experts in [
        name.removesuffix(first) for name in weights if name.endswith("experts" + first)
    ]:
        count = sum(k.startswith(experts) and k.endswith(".down_proj.weight") for k in weights)
        for stack, parts in (("gate_up_proj", ["gate", "up"]), ("down_proj", ["down"])):
            names = [[f"{experts}.{e}.{part}_proj.weight" for part in parts] for e in range(count)]
            if all(name in weights for name in names[0]):
                matrices = [torch.cat([weights[name] for name in one]).T for one in names]
                weights[f"{experts}.{stack}"] = torch.stack(matrices)
    return weights
