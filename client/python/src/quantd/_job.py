"""One tensor's cast, and the items that carry it out."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import xxhash

from quantd import _arrays
from quantd._arrays import ITEM_BYTES, Array
from quantd._errors import InvalidArgumentError
from quantd._fused import FUSED_OPS, operand_shape
from quantd._layout import Layout, Window
from quantd._quantized import Statistics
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
    # Of the tensor that is cast.
    shape: tuple[int, ...] = ()
    # The fields of the fused op's message.
    fused_options: dict[str, Any] = field(default_factory=dict)
    outputs: dict[str, Array] = field(default_factory=dict)
    # Set if this is one row of a larger job.
    only_row: int | None = None
    global_scale: float = 0.0
    transposed_global_scale: float = 0.0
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

    @property
    def bytes_of_an_element(self) -> int:
        """The most that travels either way for it."""
        return self.item_bytes * (3 if self.layout.fused_op else 1)

    def add_operand(self, part: str, tensor: Array) -> None:
        array = _arrays.as_array(tensor, self.index)
        shape = operand_shape(part, self.shape, self.layout.fused_op)
        dtype = _arrays.wide_type(array.dtype, self.index)
        if part == "weight" and dtype == "f32":
            self.fused_options["f32_weight"], dtype = True, self.dtype
        if tuple(array.shape) != shape or dtype != self.dtype:
            needed = f"{self.dtype}{' or f32' * (part == 'weight')}, of shape {shape}"
            raise InvalidArgumentError(f"its {part} must be {needed}", self.index)
        if str(getattr(array, "device", "cpu")) != str(
            getattr(self.inputs["values"], "device", "cpu")
        ):
            raise InvalidArgumentError(f"its {part} is on another device", self.index)
        self.inputs[part] = _arrays.as_bytes(array, _arrays.matrix_shape(shape)[0])

    def add_statistics(self, statistics: Statistics) -> None:
        parts = {"mean_squares": b"", "low_rank": b""}
        for part, dtype in zip(parts, ("f32", "bf16"), strict=True):
            if getattr(statistics, part) is None:
                continue
            array = _arrays.as_array(getattr(statistics, part), self.index)
            if _arrays.wide_type(array.dtype) != dtype or array.shape[:1] != (self.columns,):
                needed = f"{dtype}, with {self.columns} along its first axis"
                raise InvalidArgumentError(f"its {part} must be {needed}", self.index)
            parts[part] = _arrays.to_host(_arrays.as_bytes(array, 1)).tobytes()
        checksum = xxhash.xxh3_64_intdigest(b"".join(parts.values()))
        self.options["statistics"] = pb.InputStatistics(**parts, checksum=checksum)
        self.layout = replace(self.layout, whole_rows=True)

    def output_extents(self) -> dict[str, tuple[int, int]]:
        if not self.quantizes:
            return {"values": (self.rows, self.columns * self.item_bytes)}
        return {
            part: self.layout.extent(part, self.rows, self.columns) for part in self.layout.parts
        }

    def place(self, part: str, window: Window) -> tuple[slice, slice]:
        op, rows = FUSED_OPS[self.layout.fused_op], slice(window.row, window.row + window.rows)
        if op.message and part in self.inputs:
            return slice(0, 1) if part == "weight" else rows, slice(0, self.inputs[part].shape[1])
        if part != "values":
            return self.layout.place(part, window)
        left, width = window.column * self.item_bytes, window.columns * self.item_bytes
        return rows, slice(left, left + width)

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
        if isinstance(request, pb.AmaxRequest):
            item.hadamard = "hadamard" in self.options
        op = FUSED_OPS[self.layout.fused_op]
        if op.message:
            fields: dict[str, Any] = self.fused_options | {part: {} for part in op.operands}
            item.input.MergeFrom(pb.Tensor(**{op.message: fields}))
        for part in self.inputs:
            holder = getattr(item.input, op.message) if part in op.operands else source
            fill(part, getattr(holder, part))
        for part in () if isinstance(request, pb.AmaxRequest) else self.outputs:
            fill(part, getattr(item, part))

    def note(self, result: Message) -> None:
        if self.quantizes:
            self.global_scale = result.global_scale
            self.transposed_global_scale = result.transposed_global_scale
            if result.nonfinite:
                self.nonfinite = True
