"""The generations of GPU, and a stand-in for one. Its tensors stay on the CPU."""

import contextlib
import types

import torch

# For each generation, as quantctl calls it: a card, and its compute capability.
GPUS = {
    "Ampere": ("A100", 80),
    "Ada": ("L40S", 89),
    "Hopper": ("H100", 90),
    "Blackwell": ("B200", 100),
    "RTX Blackwell": ("RTX 5090", 120),
}


def _moved(value):
    on_gpu = isinstance(value, str | torch.device) and str(value).startswith("cuda")
    return "cpu" if on_gpu else value


class OnTheCpu(torch.overrides.TorchFunctionMode):
    """Within it, what is made for the GPU is made in ordinary memory."""

    def __torch_function__(self, function, _, arguments=(), options=None):
        if function is torch.Tensor.cuda:
            return arguments[0]
        # These write into a tensor that they are given, and no value matters here.
        if str(function).startswith("sglang."):
            return None
        options = {name: _moved(value) for name, value in (options or {}).items()}
        if isinstance(options.get("device"), int):
            options["device"] = "cpu"
        return function(*map(_moved, arguments), **options)


def pretend(generation):
    """Engines remember what they are told, so a process has one GPU, from before their import."""
    name, capability = GPUS[generation]
    major, minor = divmod(capability, 10)
    card = types.SimpleNamespace(name=name, major=major, minor=minor, is_integrated=False)
    card.multi_processor_count, card.total_memory = 132, 80 << 30
    torch.cuda.get_device_properties = lambda *_, **__: card
    torch.cuda.get_device_capability = lambda *_, **__: (major, minor)
    torch.cuda.get_device_name = lambda *_, **__: name
    torch.cuda.current_device = torch.accelerator.current_device_index = lambda: 0
    torch.cuda.device = lambda *_: contextlib.nullcontext()
    torch.cuda.mem_get_info = lambda *_: (card.total_memory, card.total_memory)
    torch.cuda.set_device = lambda _: None
    torch.cuda.is_current_stream_capturing = lambda: False
    for module in (torch.cuda, torch.accelerator):
        module.empty_cache = module.synchronize = lambda *_, **__: None
    torch.compile = lambda function=None, **_: function or (lambda later: later)
    return capability
