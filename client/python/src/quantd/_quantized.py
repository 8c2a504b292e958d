"""What a cast gives, through a daemon or in this process."""

import importlib
import math
from collections.abc import Sequence
from dataclasses import dataclass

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
    # None if nobody has looked: quantd.ops does not wait to see.
    _nonfinite: bool | None = False
    # A fused op's result before it was cast, if it was asked for.
    wide: Array = None
    # The transposed copy was cast after a Hadamard transform, and so under another global scale.
    hadamard: bool = False
    transposed_global_scale: Array = None
    # Set if each expert was cast apart.
    row_counts: Array = None

    @property
    def nonfinite(self) -> bool:
        """Whether the cast met a NaN or an infinity. For quantd.ops, this waits for the device."""
        if self._nonfinite is not None:
            return self._nonfinite
        restore = importlib.import_module("quantd.ops").dequantize
        # The transform may overflow where the input does not.
        copies = (self, self.transposed()) if self.hadamard else (self,)
        return any(bool(restore(one, "f32").isnan().any()) for one in copies)

    def transposed(self) -> "Quantized":
        """The transposed copy as a [columns, rows] tensor, with any transform still applied."""
        if self.transposed_data is None:
            raise InvalidArgumentError('it has no transposed copy; cast with orientation="both"')
        return Quantized(
            self.format,
            (self.shape[-1] if self.shape else 1, math.prod(self.shape[:-1])),
            self.transposed_data,
            self.transposed_scale,
            self.transposed_global_scale if self.hadamard else self.global_scale,
            dtype=self.dtype,
            scale_layout=self.scale_layout,
            _nonfinite=self._nonfinite,
        )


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
