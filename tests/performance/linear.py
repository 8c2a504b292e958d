"""Times a forward and backward pass of the example FP8 layer, against BF16 and compiled torchao.

python3 -m tests.performance.linear [--tokens 8192]
"""

import argparse
import copy
import statistics

import torch
from torchao.float8 import convert_to_float8_training

from examples.low_precision_linear import LowPrecisionLinear

# The inputs and outputs of Llama-3-8B's layers.
SHAPES = {"qkv": (4096, 6144), "o": (4096, 4096), "gate_up": (4096, 28672), "down": (14336, 4096)}


def seconds_of_a_step(layer, x, gradient, steps=10):
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for step in range(-2, steps):
        if step == 0:
            start.record()
        torch.autograd.grad(layer(x), (x, *layer.parameters()), gradient)
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop) / 1e3 / steps


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8192)
    tokens = parser.parse_args().tokens
    print(torch.cuda.get_device_name(), "PyTorch", torch.__version__)
    print("| Layer | quantd, ms | torchao over quantd | BF16 over quantd |")
    kind = {"device": "cuda", "dtype": torch.bfloat16}
    for name, (inputs, outputs) in SHAPES.items():
        plain = torch.nn.Linear(inputs, outputs, bias=False, **kind)
        theirs = convert_to_float8_training(torch.nn.Sequential(copy.deepcopy(plain)))
        layers = LowPrecisionLinear.of(plain), torch.compile(theirs, dynamic=False), plain
        x = torch.randn(tokens, inputs, requires_grad=True, **kind)
        gradient = torch.randn(tokens, outputs, **kind)
        samples = {layer: [] for layer in layers}
        # The order alternates, since a GPU's clock falls as it warms.
        for turn in range(12):
            for layer in layers[:: 1 if turn % 2 else -1]:
                samples[layer].append(seconds_of_a_step(layer, x, gradient))
        ours, torchao, bf16 = (statistics.median(samples[layer]) for layer in layers)
        print(
            f"| {name} | {ours * 1e3:.3f} | {torchao / ours:.3f} | {bf16 / ours:.3f} |", flush=True
        )


if __name__ == "__main__":
    main()
