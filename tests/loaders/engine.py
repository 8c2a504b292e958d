"""What vLLM and SGLang share: how their parameters are poisoned, filled and decoded."""

import torch
from safetensors.torch import load_file

from tests.support.models import E2M1, integers_in

_INPUT_SCALES, _KV_SCALES = ("input_scale", "input_global_scale"), ("k_scale", "v_scale")
_NO_WEIGHTS = (
    *_INPUT_SCALES,
    *_KV_SCALES,
    "q_scale",
    "prob_scale",
    "zero_point",
    "g_idx",
    "indices",
)
# Some of SGLang's kernels want the up projection before the gate.
_UP_FIRST = "load_up_proj_weight_first"
# Ends the name of a scale that the checkpoint has for a layer, and the engine did not take.
UNFILLED = " is unfilled"
# Among the weights of a model whose outputs are not finite.
NOT_FINITE = "its outputs"


def tensors_of(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


class Engine:
    """A subclass gives `build`, `head_of`, and the classes `Linear`, `Experts`, `Quantization`."""

    def fill(self, model, tensors):
        """Whatever the engine then fails to write is NaN, or decodes to nonsense."""
        for parameter in model.parameters():
            if parameter.element_size() == 1:
                parameter.data.view(torch.uint8).fill_(255)
            elif parameter.dtype == torch.int32:
                parameter.data.fill_(-1)
            elif parameter.is_floating_point():
                parameter.data.fill_(torch.nan)
        with torch.no_grad():
            model.load_weights(iter(sorted(tensors.items())))
        return model

    def needs_names(self, model):
        """Whether it finds a layer in a compressed-tensors config only by its name."""
        return False

    def copies(self, module):
        """What it makes of its layers' weights on load, and computes with in their place."""
        return {}

    def matrices(self, module):
        """The names of its weights, less any suffix."""
        if isinstance(module, self.Experts):
            return ["w13_weight", "w2_weight"]
        is_packed = "weight_packed" in module._parameters
        return ["weight"] if is_packed or isinstance(module, self.Linear) else []

    def weights(self, folder, ends=False, **place):
        """Every parameter as the engine would compute with it. `ends` adds the head."""
        tensors = tensors_of(folder)
        model = self.fill(self.build(folder, **place), tensors)
        found, head = {}, [("its head", self.head_of(model))] if ends else []
        stored = {endings: _values(tensors, endings) for endings in (_INPUT_SCALES, _KV_SCALES)}
        for name, module in [*model.named_modules(), *head]:
            own = {k: v.data for k, v in module.named_parameters(recurse=False) if not v.is_meta}
            # Draft layers have none.
            for endings, values in stored.items() if not place.get("draft") else ():
                for key, scale in own.items():
                    if (
                        values
                        and key.endswith(endings)
                        and not set(scale.flatten().tolist()) <= values
                    ):
                        found[f"{name}.{key}{UNFILLED}"] = scale
            for stem in self.matrices(module):
                parts = {k.removeprefix(stem): own.pop(k) for k in list(own) if k.startswith(stem)}
                own |= {stem + k: parts.pop(k) for k in list(parts) if "bias" in k}
                if parts:
                    own[stem] = _decode(parts, module, _is_transposed(module, stem))
            if "w13_weight" in own and getattr(module.quant_method, _UP_FIRST, False):
                own["w13_weight"] = own["w13_weight"].roll(own["w13_weight"].shape[1] // 2, 1)
            own |= self.copies(module)
            found |= {f"{name}.{k}": v for k, v in own.items() if not k.endswith(_NO_WEIGHTS)}
        return found


def _values(tensors, endings):
    return {tensor.item() for name, tensor in tensors.items() if name.endswith(endings)}


def _is_transposed(module, stem):
    return getattr(getattr(module, f"{stem}_packed", None), "is_transposed", False)


def _setting(module, name):
    holders = (module, getattr(module, "scheme", None), module.quant_method)
    return next(filter(None, (getattr(one, name, None) for one in holders)), None)


def _decode(parts, module, transposed):
    block = _setting(module, "weight_block_size")
    if transposed:
        parts = {name: parts[name].mT for name in ("_packed", "_scale")}
    values = parts.get("_packed", parts.get(""))
    if values.dtype == torch.int32:
        # SGLang's schemes say only how many codes fill a word.
        bits = _setting(module, "num_bits") or 32 // (_setting(module, "pack_factor") or 8)
        values = integers_in(values, bits)
    elif values.element_size() > 1:
        return values
    elif values.dtype == torch.uint8:
        values = E2M1[torch.stack([values & 15, values >> 4], dim=-1).flatten(-2).long()]
    values = values.float()
    scale = parts.get("_scale", parts.get("_scale_inv"))
    scale = torch.exp2(scale - 127.0) if scale.dtype == torch.uint8 else scale.float()
    # ModelOpt's scales by row and by block.
    if scale.shape == values.shape[:-1] and scale.numel() > 8:
        scale = scale[..., None]
    if scale.dim() == 4:
        scale, block = scale[:, 0, :, 0], (128, 128)
    if scale.dim() < values.dim():
        return values * _one_for_each_matrix(scale, values)
    if scale.shape[-2] == values.shape[-2] or not block:
        block = (values.shape[-2] // scale.shape[-2], values.shape[-1] // scale.shape[-1])
    scale = scale.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    values *= scale[..., : values.shape[-2], : values.shape[-1]]
    if "_global_scale" in parts:
        values /= _one_for_each_matrix(parts["_global_scale"], values)
    if "_scale_2" in parts:
        values *= _one_for_each_matrix(parts["_scale_2"], values)
    return values


def _one_for_each_matrix(scales, values):
    """Engines run a fused matrix with one tensor-wide scale, so unequal ones are made NaN."""
    scales = scales.reshape(*values.shape[:-2], 1, -1)
    return scales[..., :1].where((scales == scales[..., :1]).all(-1, keepdim=True), torch.nan)
