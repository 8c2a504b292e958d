"""Checks each cast against the CPU at its first use on a kind of GPU that is not known."""

import torch
from torch import Tensor

from quantd import _launch
from quantd._errors import Error
from quantd._fused import FUSED_OPS, operand_shape, result_shape
from quantd._launch import OPERANDS, Options

# The compute capabilities on which the tests have passed.
KNOWN = {(9, 0)}
# The ordinals of such GPUs, and the ordinal of the CPU.
trusted = {-1}
_passed: set[tuple[int, torch.dtype, Options]] = set()


def _probe(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Values of few bits, which meet ties, in many binades."""
    random = torch.Generator().manual_seed(len(shape))
    steps = torch.randint(-32, 33, shape, generator=random, device="cpu")
    binades = torch.randint(-12, 3, shape, generator=random, device="cpu")
    return torch.ldexp(steps.float(), binades).to(dtype)


def _outputs(x: Tensor, options: Options) -> dict[str, Tensor]:
    shape = result_shape(tuple(x.shape), options.fused_op)
    needed = FUSED_OPS[options.fused_op].operands
    tensors = [
        _probe(operand_shape(part, shape, options.fused_op), x.dtype).to(x.device)
        if part in needed
        else None
        for part in OPERANDS
    ]
    kinds = _launch.kinds_of(tensors)
    found = _launch.quantize(_launch.plan_of(x.shape, x.dtype, tuple(options), kinds), x, tensors)
    if "data" in found:
        parts = found["data"], found.get("scale"), found.get("global_scale", [None])[0]
        back = Options(options.format, scale_layout=options.scale_layout)
        found["values"] = _launch.dequantize(*parts, None, shape, x.dtype, back)
    return {part: one.cpu().flatten().contiguous().view(torch.uint8) for part, one in found.items()}


def compare(device: torch.device, dtype: torch.dtype, options: Options) -> None:
    """On whole tiles, and on a shape that takes the kernels' other form."""
    for rows, columns in ((128, 1024), (96, 1056)):
        if options.format.startswith("int"):
            columns -= columns % 128
        x = _probe((rows, columns if options.fused_op is None else 2 * columns), dtype)
        found, wanted = _outputs(x.to(device), options), _outputs(x, options)
        for part in wanted:
            if not torch.equal(found[part], wanted[part]):
                raise Error(
                    f"{torch.cuda.get_device_name(device)} gives other {part} than the CPU for "
                    f"{options.format}, so quantd.ops will not cast on it; the daemon may still, "
                    "with conversions in software"
                )


def check(like: Tensor, dtype: torch.dtype, options: Options, stochastic: bool = False) -> None:
    """For a tensor whose device is not in `trusted`. It does nothing while a graph is captured."""
    if not like.is_cuda:
        return
    ordinal = like.get_device()
    if torch.cuda.get_device_capability(ordinal) in KNOWN:
        trusted.add(ordinal)
        return
    seed = 1 if stochastic or options.seed is not None else None
    options = options._replace(
        amax=None, transposed_amax=None, global_scale=None, amax_cap=None, seed=seed
    )
    if (ordinal, dtype, options) not in _passed:
        with torch.cuda.device(ordinal):
            if torch.cuda.is_current_stream_capturing():
                return
        compare(like.device, dtype, options)
        _passed.add((ordinal, dtype, options))
