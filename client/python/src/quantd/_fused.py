"""The ops that a cast can compute first. kernels/fused.h defines them."""

from typing import NamedTuple

from quantd._errors import InvalidArgumentError


class FusedOp(NamedTuple):
    # Its field in a Tensor message.
    message: str = ""
    # A row of the result, and of the values, is this many equal runs.
    result_runs: int = 1
    value_runs: int = 1
    # Its other inputs, whose rows are one run each. A weight has a single row.
    operands: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()


# In the order of their numbers.
FUSED_OPS = {
    None: FusedOp(),
    "silu-mul": FusedOp("silu_mul", value_runs=2),
    "rms-norm": FusedOp("rms_norm", operands=("weight",)),
    "add-rms-norm": FusedOp("rms_norm", operands=("weight", "residual"), outputs=("sum",)),
    "silu-mul-backward": FusedOp("silu_mul_backward", 2, 2, ("gradient",)),
}


def result_shape(shape: tuple[int, ...], fused_op: str | None) -> tuple[int, ...]:
    """That of the tensor which is cast, for an input of this shape."""
    if fused_op is None:
        return shape
    if not shape:
        raise InvalidArgumentError(f"{fused_op} takes no scalar")
    op = FUSED_OPS[fused_op]
    if shape[-1] % op.value_runs != 0:
        raise InvalidArgumentError(
            f"{fused_op} takes two halves, and the last axis has {shape[-1]}"
        )
    return (*shape[:-1], shape[-1] // op.value_runs * op.result_runs)


def operand_shape(part: str, result: tuple[int, ...], fused_op: str | None) -> tuple[int, ...]:
    return (
        *(() if part == "weight" else result[:-1]),
        result[-1] // FUSED_OPS[fused_op].result_runs,
    )
