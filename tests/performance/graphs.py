"""Times PyTorch code on a GPU as the daemon times its kernels."""

import statistics

import torch

_LEAST_LAUNCHES, _MOST_COPIES = 8, 256


def seconds_in_a_graph(function, *arguments):
    """Inputs and outputs rotate over three times the L2 cache."""
    cache = torch.cuda.get_device_properties(0).L2_cache_size
    copies = min(-(-3 * cache // arguments[0].nbytes), _MOST_COPIES)
    inputs = [(arguments[0].clone(), *arguments[1:]) for _ in range(copies)]
    return seconds_of_a_launch(function, inputs, -(-_LEAST_LAUNCHES // copies) * copies)


def seconds_of_a_launch(function, inputs, launches):
    """The median of ten replays of a graph whose launches take `inputs` in turn."""
    function(*inputs[0])
    copies = len(inputs)
    graph, outputs = torch.cuda.CUDAGraph(), [None] * copies
    with torch.cuda.graph(graph):
        for launch in range(launches):
            # Holding the last round's outputs makes them rotate too.
            outputs[launch % copies] = function(*inputs[launch % copies])
    samples = []
    for _ in range(11):
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        stop.record()
        stop.synchronize()
        samples.append(start.elapsed_time(stop) / 1e3 / launches)
    return statistics.median(samples[1:])


def fp8_by_row(x):
    """The fp8-row cast in plain PyTorch, for torch.compile."""
    scale = x.abs().amax(-1, keepdim=True).float().clamp(min=1e-12) / 448
    return (x.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale
