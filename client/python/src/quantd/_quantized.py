"""What a cast gives, through a daemon or in this process."""

import importlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from quantd._arrays import Array
from quantd._errors import InvalidArgumentError


@dataclass
class Quantized:
    """A tensor in a narrow format. Its parts are of the kind, and on the device, of the input."""

    format: str
    shape: tuple[int, ...]
    data: Array = None
    scale: Array = None
    global_scale: Array = None
    transposed_data: Array = None
    transposed_scale: Array = None
    # The type that it came from, which dequantize gives back by default.
    dtype: str = "f32"
    scale_layout: str = "plain"
    # The input held a NaN or an infinity. A result of quantd.ops waits for the device, and looks at
    # its parts, each time that this is read.
    nonfinite: bool = field(default_factory=bool, repr=False)
    # A fused op's result before it was cast, if it was asked for.
    wide: Array = None
    # The transposed copy was cast after a Hadamard transform, and so under another global scale.
    hadamard: bool = False
    transposed_global_scale: Array = None
    # Set if each expert was cast apart.
    row_counts: Array = None

    def transposed(self) -> "Quantized":
        """The transposed copy as a [columns, rows] tensor, with any transform still applied."""
        if self.transposed_data is None:
            raise InvalidArgumentError('it has no transposed copy; cast with orientation="both"')
        shape = (self.shape[-1] if self.shape else 1, math.prod(self.shape[:-1]))
        own = self.transposed_global_scale
        if own is None and self.hadamard:
            raise InvalidArgumentError("its transposed_global_scale is missing")
        parts = (
            self.transposed_data,
            self.transposed_scale,
            self.global_scale if own is None else own,
        )
        other = Quantized(
            self.format, shape, *parts, dtype=self.dtype, scale_layout=self.scale_layout
        )
        if "nonfinite" in self.__dict__:
            other.nonfinite = self.nonfinite
        else:
            del other.nonfinite
        return other

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> bool:
            if name != "nonfinite":
                raise AttributeError(f"a Quantized has no {name!r}")
            restored = importlib.import_module("quantd.ops").dequantize(self, "f32")
            return bool(restored.isnan().any())


@dataclass
class Statistics:
    """Of the inputs of the layer whose weight is cast. See docs/calibration.md."""

    # float32, one for each column of the weight.
    mean_squares: Array
    # bfloat16, with a row of up to 64 for each column.
    low_rank: Array = None


def index_of(option: str, value: object, choices: Sequence[object]) -> int:
    if value not in choices:
        listed = ", ".join(map(str, choices))
        raise InvalidArgumentError(f"{option} must be one of {listed}, not {value!r}")
    return choices.index(value)
