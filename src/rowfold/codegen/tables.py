"""A virtual view as a kernel gets it: each offset and stride is one number for each field."""

from __future__ import annotations

import math
from collections.abc import Container
from typing import Any, NamedTuple

from rowfold.codegen.arguments import Number, Operand, numbers, operand
from rowfold.codegen.emitter import Cursor, Fields, is_fixed
from rowfold.planning.views import View, ceil_div
from rowfold.planning.virtual import fields_of
from rowfold.planning.work import Decoding
from rowfold.scalars.values import Scalar, Value, primitive

PREFETCH_BYTES = 2048  # of table rows that are on their way at a time
_WIDEST_DECODING = 16  # values
_WIDEST_WORD = 4  # bytes that a decoder loads at once


class Ids(NamedTuple):
    operand: Operand
    rows: Any  # in the table
    steps: tuple[Any, ...]  # elements from one row to the next, in each plane
    first: Any  # the lowest offset that holds an id
    last: Any
    ahead: Any  # from one id's offset to that of the id to prefetch

    def clamped(self, offset: Scalar) -> Value:
        return primitive("maximum", primitive("minimum", offset, self.last), self.first)


class TableOperand(NamedTuple):
    planes: tuple[Operand, ...]  # one array, or the byte planes of a quantized one
    decoding: Decoding | None
    codebooks: tuple[Any, ...]
    grain: int  # a factor of the column at which each decoded row or slice starts
    ids: Ids | None

    def row(self, offset: Fields, number: Scalar) -> Cursor:
        """The planes at `offset` in row `number`. Quantized ones are at the start of the row."""
        first = self.decoding is not None
        cursor = Cursor(self.planes, tuple(offset[first : first + len(self.planes)]))
        return cursor if self.ids is None else cursor.shifted(self.ids.steps, number)

    def block(self, row: Cursor, column: Value) -> tuple[Cursor, Value]:
        """The planes at the block that holds `column`, and its index in that block."""
        assert self.decoding is not None
        values = self.decoding.format.values
        return row.shifted(self.decoding.plane_bytes, column // values), column % values


def along_row(table: Operand, row: Cursor) -> Cursor:
    """A looked-up row of a dense table, as a plain operand with one axis."""
    (plane,) = row.operands
    return Cursor((plane._replace(strides=(table.strides[-1][0],)),), row.offsets)


def is_along_row(step: Any, direction: int = 1) -> bool:
    """Whether a vector with this step takes neighbouring values of one quantized row."""
    moves = isinstance(step, Fields) and is_fixed(step[0], direction)
    return moves and all(is_fixed(other, 0) for other in step[1:])


def any_operand(
    view: View,
    vector_axis: int,
    fixed_steps: Container[int],
    aligned_to: int = 1,
    widest_word: int = _WIDEST_WORD,
) -> Operand:
    """As `operand`, for virtual views too."""
    if view.kind != "table":
        return operand(view, vector_axis, fixed_steps, aligned_to)
    access, views = view.access, fields_of(view)
    decoding, lookup = access.decoding, access.lookup
    fields = [operand(field, vector_axis, fixed_steps, aligned_to) for field in views]
    bare = [field._replace(offset=0, strides=()) for field in fields]
    planes, grain = bare[:1], 1
    if decoding is not None:
        # As bytes, an operand's alignment counts columns.
        grain = operand(views[0], vector_axis, (), _WIDEST_DECODING).alignment
        planes = [
            plane._replace(
                alignment=math.gcd(widest_word, own.alignment, own.offset, size, *own.strides)
            )
            for plane, own, size in zip(bare[1:], views[1:], decoding.plane_bytes, strict=False)
        ]
    ids = None
    if lookup is not None:
        planes = [
            plane._replace(alignment=math.gcd(plane.alignment, step * plane.dtype.itemsize))
            for plane, step in zip(planes, lookup.steps, strict=True)
        ]
        row_bytes = max(abs(lookup.steps[0]) * planes[0].dtype.itemsize, 1)
        nearest = min(filter(None, views[-1].strides), key=abs, default=0)
        first, end = lookup.ids.reach
        ids = Ids(
            operand=bare[-1],
            rows=Number(lookup.rows, wide=True),
            steps=numbers(lookup.steps),
            first=Number(first),
            last=Number(end - 1),
            ahead=Number(nearest * ceil_div(PREFETCH_BYTES, row_bytes)),
        )
    codebooks = tuple(Number(address, wide=True) for address in access.codebooks)
    strides = zip(*(field.strides for field in fields), strict=True)
    return Operand(
        kind="table",
        dtype=view.dtype,
        weak=False,
        base=None,
        offset=Fields(field.offset for field in fields),
        strides=tuple(Fields(own) if any(own) else 0 for own in strides),
        alignment=1,
        table=TableOperand(tuple(planes), decoding, codebooks, grain, ids),
    )
