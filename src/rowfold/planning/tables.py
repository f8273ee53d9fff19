"""Tables as views: the byte planes of quantized ones, and the rows that ids pick."""

from __future__ import annotations

from typing import Any, NamedTuple

from rowfold.numerics.blocks import Format
from rowfold.numerics.formats import FORMATS
from rowfold.planning.elementwise import copy
from rowfold.planning.job import Job, NeedsCopy
from rowfold.planning.views import Shape, View, dense_strides
from rowfold.planning.virtual import Access, virtual_view
from rowfold.planning.work import Decoding, Lookup
from rowfold.support.dtypes import FLOAT32, UINT8, DType

LAYOUTS = ("blocks", "planar")


def _decoding(format: Format, layout: str) -> Decoding:
    return Decoding(format, format.planes if layout == "planar" else (tuple(format.fields),))


def _planes(data: View, decoding: Decoding) -> list[View]:
    """Each of shape (..., blocks, bytes). A planar tensor has its planes in each matrix."""
    format, last = decoding.format, len(data.shape) - 1
    blocks = data.shape[-1] // format.block_bytes
    matrix = data.shape[-2:] if len(decoding.planes) > 1 else data.shape[-1:]
    first = len(data.shape) - len(matrix)
    tight = data._replace(strides=(*data.strides[:first], *dense_strides(matrix)))
    if data.size and tight.broadcast(data.shape) != data.broadcast(data.shape):
        raise NeedsCopy(data.slot)
    planes, start = [], data.offset
    for size in decoding.plane_bytes:
        shape = (*matrix[:-1], blocks, size)
        plane = data.with_axes(first, last + 1, shape, dense_strides(shape))._replace(offset=start)
        planes.append(plane)
        start += View(0, UINT8, shape, ()).size
    return planes


class Encoded(NamedTuple):
    """A table as an operation gets it: dense, or bytes in a format and a layout."""

    data: Any
    format: str | None = None
    layout: str | None = None

    @property
    def shape(self) -> Shape:
        if self.format is None:
            return self.data.shape
        *rows, row_bytes = self.data.shape
        return *rows, row_bytes // FORMATS[self.format].block_bytes * FORMATS[self.format].values

    @property
    def dtype(self) -> DType:
        return self.data.dtype if self.format is None else FLOAT32


class Table(NamedTuple):
    """`views` have the table's shape, except that a quantized row is (blocks, values)."""

    views: list[View]
    decoding: Decoding | None
    shape: Shape

    @staticmethod
    def of(data: View, format: str | None, layout: str | None) -> Table:
        if format is None or layout is None:
            return Table([data], None, data.shape)
        decoding = _decoding(FORMATS[format], layout)
        values, rank = decoding.format.values, len(data.shape)
        views = [p.removed(rank).inserted(rank, values) for p in _planes(data, decoding)]
        return Table(views, decoding, (*data.shape[:-1], views[0].shape[-2] * values))

    @property
    def dtype(self) -> DType:
        return FLOAT32 if self.decoding else self.views[0].dtype

    def in_blocks(self, view: View) -> View:
        """A view whose last axis is as wide as the table, cut as `views` are."""
        if self.decoding is None:
            return view
        return view.split(len(view.shape) - 1, self.decoding.format.values)

    def looked_up(self, ids: View) -> tuple[list[View], Lookup]:
        """Row 0 of the right batch for each id, and the lookup that moves it to the id's row."""
        batch = len(self.shape) - 2
        rows, count = self.shape[batch], len(ids.shape) - batch
        views = [
            view.with_axes(batch, batch + 1, (1,) * count, (0,) * count) for view in self.views
        ]
        row = views[0].shape[len(ids.shape) :]
        ids = ids.with_axes(len(ids.shape), len(ids.shape), row, (0,) * len(row))
        steps = tuple(view.strides[batch] for view in self.views)
        return [view.broadcast(ids.shape) for view in views], Lookup(ids, rows, steps)

    def virtual(self, job: Job, ids: View | None) -> View:
        """The rows that `ids` pick, or all of them, for a kernel of any kind to load."""
        planes, lookup = (self.views, None) if ids is None else self.looked_up(ids)
        fields, codebooks = [*planes, *([lookup.ids] if lookup else [])], tuple[int, ...]()
        if self.decoding is not None:
            last, width = len(planes[0].shape) - 2, self.shape[-1]
            fields = [view.with_axes(last, last + 2, (width,), (0,)) for view in fields]
            column = View(planes[0].slot, UINT8, fields[0].shape, (*(0,) * last, 1))
            fields, codebooks = [column, *fields], job.backend.codebooks(self.decoding.format)
        lookup = lookup and lookup._replace(ids=ids)
        return virtual_view(Access(tuple(fields), self.decoding, codebooks, lookup), self.dtype)


def plan_repacking(
    job: Job, data: View, name: str, source: str, target: str, rows: range | None
) -> View:
    format = FORMATS[name]
    result = job.new(data.shape if rows is None else (len(rows), data.shape[1]), UINT8)
    sides = [
        (view, _decoding(format, layout)) for view, layout in ((data, source), (result, target))
    ]
    for field, size in format.fields.items():
        places = []
        for view, decoding in sides:
            plane, start = decoding.locate(field)
            places.append(
                _planes(view, decoding)[plane].sliced(len(view.shape), start, start + size)
            )
        origin, destination = places
        if rows is not None:
            origin = origin.sliced(0, rows.start, rows.start + 1)
            origin = origin.with_axes(0, 1, (len(rows),), (origin.strides[0] * rows.step,))
        word = min(origin.widest_word(), destination.widest_word())
        copy(job, origin.as_words(word), destination.as_words(word))
    return result
