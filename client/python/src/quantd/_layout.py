"""The sizes of a format's buffers, and how a matrix is cut, from the daemon's description."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from quantd._fused import FUSED_OPS

SCALE_LAYOUTS = ("plain", "swizzled", "column-major", "packed-ue8m0")
ORIENTATIONS = ("rowwise", "transposed", "both")
SCALE_ROUNDINGS = ("power_of_two", "bf16", "f16")


def _cover(count: int, step: int) -> int:
    return -(-count // step)


def _piece(total: int, limit: int, step: int) -> int:
    """The largest multiple of `step` within `limit`, then evened out over the pieces."""
    pieces = _cover(total, max(limit // step, 1) * step)
    return _cover(_cover(total, pieces), step) * step


@dataclass(frozen=True)
class Window:
    row: int
    column: int
    rows: int
    columns: int


@dataclass(frozen=True)
class Output:
    """How a part's bytes are given to the caller."""

    number_type: str
    shape: tuple[int, ...]
    # If the caller gets a view of that: its shape and strides.
    view: tuple[tuple[int, ...], tuple[int, ...]] | None = None


@dataclass(frozen=True)
class Layout:
    """A format, with the options that change its buffers."""

    # With the fields of a FormatDescription.
    format: Any
    scale_layout: str = "plain"
    orientation: str = "rowwise"
    # A key of FUSED_OPS, and whether that op's result is wanted.
    fused_op: str | None = None
    wide: bool = False
    # Whether the cast needs them so, whatever the format.
    whole_rows: bool = False

    @property
    def parts(self) -> list[str]:
        """Those that a quantize writes."""
        parts = ["data"] if self.format.inline_scales else ["data", "scale"]
        transposed = ["transposed_" + part for part in parts]
        ways = {"rowwise": parts, "transposed": transposed, "both": parts + transposed}
        of_op = FUSED_OPS[self.fused_op].outputs
        return [*ways[self.orientation], *of_op, *(["wide"] if self.wide else [])]

    @property
    def by_column(self) -> bool:
        return self.scale_layout in ("column-major", "packed-ue8m0")

    @property
    def uses_tensor_amax(self) -> bool:
        return bool(self.format.has_global_scale or self.format.region_rows == 0)

    def extent(self, part: str, rows: int, columns: int) -> tuple[int, int]:
        """The rows of a part, and the bytes of each."""
        form = self.format
        if part in ("sum", "wide"):
            return rows, 2 * columns
        if part.startswith("transposed"):
            rows, columns = columns, rows
        across = _cover(columns, form.region_columns) if form.region_columns else 1
        if part.endswith("data") and form.inline_scales:
            return rows, across * (form.region_columns * form.element_bits // 8 + 1)
        if part.endswith("data"):
            return rows, columns * form.element_bits // 8
        if self.scale_layout == "swizzled":
            return _cover(rows, 128), _cover(across, 4) * 512
        if self.by_column:
            words = across if self.scale_layout == "column-major" else _cover(across, 4)
            return words, _cover(rows, 4) * 16
        down = _cover(rows, form.region_rows) if form.region_rows else 1
        return down, across * (4 if form.scale_type == "f32" else 1)

    def output(
        self, part: str, shape: tuple[int, ...], dtype: str, experts: bool = False
    ) -> Output:
        """For a tensor of this shape and type. With `experts`, its first axis is theirs."""
        form, each = self.format, shape[:1] if experts else ()
        rows, columns = 1, shape[-1] if shape else 1
        for size in shape[len(each) : -1]:
            rows *= size
        lines, width = self.extent(part, rows, columns)
        if part in ("sum", "wide"):
            return Output(dtype, shape)
        if part.endswith("data"):
            return Output(form.element_type, (*(shape[:-1] if part == "data" else (lines,)), width))
        if self.by_column:
            down = columns if part.startswith("transposed") else rows
            strides = (*(lines * (width // 4) for _ in each), 1, width // 4)
            number_type = "f32" if self.scale_layout == "column-major" else "i32"
            return Output(number_type, (*each, lines, width // 4), ((*each, down, lines), strides))
        width //= 4 if form.scale_type == "f32" else 1
        flat = self.scale_layout == "swizzled" or form.region_rows == 0
        return Output(form.scale_type, (*each, lines * width) if flat else (*each, lines, width))

    def place(self, part: str, window: Window) -> tuple[slice, slice]:
        """Where a window's part is in the whole tensor's."""
        top, left = self.extent(part, window.row, window.column)
        if part.endswith("scale"):
            top, left = top * bool(self.format.region_rows), left * bool(self.format.region_columns)
        rows, width = self.extent(part, window.rows, window.columns)
        return slice(top, top + rows), slice(left, left + width)

    def _steps(self) -> tuple[int, int]:
        """The rows and columns that a window's edges are multiples of."""
        rows = {"plain": max(self.format.region_rows, 1), "swizzled": 128}
        down = max(rows.get(self.scale_layout, 4), self.format.block_rows)
        fours = self.scale_layout in ("swizzled", "packed-ue8m0")
        across = max(self.format.region_columns, 1) * (4 if fours else 1)
        steps = {"rowwise": (down, across), "transposed": (across, down)}
        return steps.get(self.orientation, (max(down, across),) * 2)

    def windows(self, rows: int, columns: int, elements: int, quantizes: bool) -> Iterator[Window]:
        """Windows of about `elements` that cover a matrix, on the boundaries of regions."""
        if rows * columns <= elements:
            yield Window(0, 0, rows, columns)
            return
        down, across = self._steps()
        height, width = _piece(rows, elements // columns, down), columns
        scaled_by_row = self.format.region_rows > 0 and self.format.region_columns == 0
        whole_rows = self.whole_rows or self.fused_op or (quantizes and scaled_by_row)
        if height * columns > elements and not whole_rows:
            width = _piece(columns, elements // min(height, rows), across)
        for row in range(0, rows, height):
            for column in range(0, columns, width):
                yield Window(row, column, min(height, rows - row), min(width, columns - column))
