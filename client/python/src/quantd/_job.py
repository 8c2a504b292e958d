"""One tensor's cast, and the items that carry it out."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from quantd._arrays import ITEM_BYTES, Array
from quantd._layout import Layout, Window
from quantd._wire import Message, pb


@dataclass
class Job:
    index: int
    layout: Layout
    dtype: str
    rows: int
    columns: int
    # Matrices of bytes, by the name of their part. The outputs are added as they are made.
    inputs: dict[str, Array]
    # The fields of a QuantizeItem, or of a QuantizedTensor when dequantizing.
    options: dict[str, Any]
    outputs: dict[str, Array] = field(default_factory=dict)
    # Set if this is one row of a larger job.
    only_row: int | None = None
    global_scale: float = 0.0
    nonfinite: bool = False

    @property
    def quantizes(self) -> bool:
        return "values" in self.inputs

    @property
    def rpc(self) -> str:
        return "Quantize" if self.quantizes else "Dequantize"

    @property
    def item_bytes(self) -> int:
        return ITEM_BYTES[self.dtype]

    def output_extents(self) -> dict[str, tuple[int, int]]:
        if not self.quantizes:
            return {"values": (self.rows, self.columns * self.item_bytes)}
        return {
            part: self.layout.extent(part, self.rows, self.columns) for part in self.layout.parts
        }

    def place(self, part: str, window: Window) -> tuple[slice, slice]:
        if part != "values":
            return self.layout.place(part, window)
        left, width = window.column * self.item_bytes, window.columns * self.item_bytes
        return slice(window.row, window.row + window.rows), slice(left, left + width)

    def add_item(
        self, request: Message, window: Window | None, fill: Callable[[str, Message], None]
    ) -> None:
        """Adds the item for a window, or for the whole. `fill` is given each part's buffer."""
        is_quantize = isinstance(request, pb.QuantizeRequest)
        item = request.items.add(**self.options) if is_quantize else request.items.add()
        item.input.shape.extend((self.rows, self.columns))
        if window is not None:
            item.input.window.CopyFrom(pb.Window(**vars(window)))
        source = item.input.plain if self.quantizes else item.input.quantized
        (source if self.quantizes else item).dtype = f"DATA_TYPE_{self.dtype.upper()}"
        if not self.quantizes:
            source.MergeFrom(pb.QuantizedTensor(**self.options))
        for part in self.inputs:
            fill(part, getattr(source, part))
        for part in () if isinstance(request, pb.AmaxRequest) else self.outputs:
            fill(part, getattr(item, part))

    def note(self, result: Message) -> None:
        if self.quantizes:
            self.global_scale = result.global_scale
            if result.nonfinite:
                self.nonfinite = True
