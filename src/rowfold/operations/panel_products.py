"""Products with many vectors, which arithmetic bounds and the array library does best.

The table is decoded a panel of rows at a time into one buffer, whose size is bounded.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, ClassVar

from rowfold.graph.operation import Operation, Role
from rowfold.operations.lookup import DEQUANTIZE, stored
from rowfold.planning.dots import DotLimits
from rowfold.planning.elementwise import elementwise, unchanged
from rowfold.planning.job import Job
from rowfold.planning.tables import Encoded, Table
from rowfold.planning.views import Shape, View, ceil_div, dense_strides
from rowfold.runtime.calls import execute
from rowfold.runtime.libraries import LIBRARIES, Array, Device, Library
from rowfold.scalars.tracing import bound
from rowfold.support.dtypes import DType, as_dtype, computed

_ROW_GRAIN = 64  # panels of whole multiples keep a matrix product's tiles full and aligned


class _DecodePanel(Operation):
    """As many rows of `table` as `out` has, from `start` on. A planar table is not repacked."""

    roles: ClassVar = {"table": Role.TABLE, "out": Role.OUT}
    options = ("start",)

    def plan(self, job: Job, table: Encoded, out: View, start: int) -> View:
        source, panel = Table.of(*table), job.result(out.shape, out.dtype, out)
        rows = [view.sliced(0, start, start + panel.shape[0]) for view in source.views]
        elementwise(job, bound(unchanged), rows, [source.in_blocks(panel)], source.decoding)
        return panel


_DECODE_PANEL = _DecodePanel("linear.panel")


def _copied(array: Array, out: Array | None, out_dtype: Any = None) -> Array:
    return execute(DEQUANTIZE, {"table": array, "out": out, "out_dtype": out_dtype})


def in_panels(
    library: Library,
    device: Device,
    limits: DotLimits,
    summed_axis: int,
    x: Array,
    table: Any,
    bias: Array | None,
    out: Array | None,
    out_dtype: Any,
) -> Array:
    """`x` times `table` along its `summed_axis`, for arguments whose shapes have been checked."""
    own = as_dtype(x.dtype, "x")
    wanted = getattr(out, "dtype", own) if out_dtype is None else out_dtype
    result = as_dtype(wanted, "out_dtype")
    stays_narrow = limits.multiplies_halves and own.itemsize == 2 and result == own
    working, (rows, width) = own if stays_narrow else computed(own), table.shape

    def empty(shape: Shape, dtype: DType = working) -> Array:
        view = View(0, dtype, tuple(shape), dense_strides(tuple(shape)))
        return library.allocator(view, device)()[0]

    def is_ready(array: Any) -> bool:
        is_ours = array is stored(array) and LIBRARIES[type(array)] is library
        return is_ours and as_dtype(array.dtype, "array") == working

    def ready(array: Array) -> Array:
        return array if is_ready(array) else _copied(array, empty(array.shape))

    def panels() -> Iterator[tuple[slice, Array]]:
        if is_ready(table):
            yield slice(0, rows), table
            return
        count = ceil_div(rows * width * working.itemsize, limits.panel_bytes)
        height = ceil_div(rows, count)
        height = min(height + (-height % _ROW_GRAIN if height > _ROW_GRAIN else 0), rows)
        buffer = empty((height, width))
        for start in range(0, rows, height):
            panel = execute(
                _DECODE_PANEL, {"table": table, "out": buffer[: rows - start], "start": start}
            )
            yield slice(start, start + height), panel

    vectors = ready(x).reshape(-1, x.shape[-1])
    y = empty((*x.shape[:-1], table.shape[1 - summed_axis]))
    flat = y.reshape(-1, y.shape[-1])
    if summed_axis:
        bias = None if bias is None else ready(bias)
        for span, panel in panels():
            library.matmul(vectors, panel.T, None if bias is None else bias[span], flat[:, span])
    else:
        total = None  # of several panels' shares, which are added without rounding to 16 bits
        for span, panel in panels():
            library.matmul(vectors[:, span], panel, None, flat)
            if total is not None:
                total += flat
            elif span.stop < rows:
                total = _copied(flat, None, computed(working))
        if total is not None:
            _copied(total, flat)
    return y if out is None and result == working else _copied(y, out, result)
