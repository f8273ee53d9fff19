"""The elementwise kernel, whose first inputs may be looked up by id and decoded.

Each thread takes a few vectors of neighbouring elements, as `thread_map` assigns them. It issues all
its loads first, so that they are in flight together, and then computes and stores. Threads exchange
nothing. A bad id reads row 0, writes NaN or 0, and sets a flag that the host reads later.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rowfold.codegen.arguments import Number, Operand, numbers
from rowfold.codegen.emitter import Cursor
from rowfold.gpu import tuning
from rowfold.gpu.codegen.decode import VectorDecoder
from rowfold.gpu.codegen.memory import WIDEST_ACCESS
from rowfold.gpu.codegen.thread_groups import GpuEmitter
from rowfold.gpu.kernels import rows
from rowfold.gpu.kernels.id_checks import alarm_of, raise_alarm
from rowfold.gpu.kernels.launch import lookup_reach, operands, submit, vector_width_of
from rowfold.gpu.kernels.row_layouts import is_realigned
from rowfold.gpu.kernels.thread_map import MapConfig, in_tiles, map_config, within_blocks
from rowfold.gpu.tuning import panels as panel_tuning
from rowfold.gpu.tuning import rows as row_tuning
from rowfold.numerics.accumulators import tree
from rowfold.numerics.bodies import Body, Map
from rowfold.planning.job import Job
from rowfold.planning.views import View
from rowfold.planning.work import Decoding, Elementwise, Lookup, Rows
from rowfold.scalars.tracing import Function
from rowfold.scalars.values import Scalar, Value, select
from rowfold.support.dtypes import BOOL, computed

_LARGE_BLOCK = 128  # values in a quantized block, from which a thread stays within one


class Table(NamedTuple):
    """The inputs that an id moves and a format decodes."""

    planes: tuple[Operand, ...]  # one array, or the byte planes of a quantized one
    decoding: Decoding | None
    books: tuple[Any, ...]  # the address of each codebook
    lookup: Lookup | None
    alarm: Any  # the address of the flag that a bad id raises

    def row(self, k: GpuEmitter, cursor: Cursor, ids: Cursor) -> tuple[Cursor, Value, Value]:
        """`cursor` moved by its id, or left on row 0; the id; and whether it is good."""
        assert self.lookup is not None
        number, good = k.checked_id(ids.operands[0], ids.offsets[0], self.lookup.rows)
        return cursor.shifted(self.lookup.steps, select(good, k.index(number), 0)), number, good

    def read(
        self,
        k: GpuEmitter,
        cursor: Cursor,
        first: Value,
        vector_width: int,
        gaps: Sequence[int] = (0,),
    ) -> list[tuple[Any, ...]]:
        """The vector at `first`; of a block, also those `gaps` further on."""
        if self.decoding is None:
            return cursor.read(k, -1, vector_width=vector_width)
        books = dict(zip(self.decoding.format.codebooks, self.books, strict=True))
        decoder = VectorDecoder(
            k, self.decoding, cursor, first, vector_width=vector_width, gaps=gaps, books=books
        )
        return [(value,) for value in decoder.values()]


def table_of(
    job: Job,
    views: Sequence[View],
    decoding: Decoding | None,
    lookup: Lookup | None,
    vector_width: int,
) -> Table:
    planes = operands(views, -1, WIDEST_ACCESS if decoding else vector_width)
    books = job.backend.codebooks(decoding.format) if decoding else ()
    addresses = tuple(Number(address, wide=True) for address in books)
    if lookup is None:
        return Table(planes=planes, decoding=decoding, books=addresses, lookup=None, alarm=None)
    planes = tuple(
        plane._replace(alignment=math.gcd(plane.alignment, step * plane.dtype.itemsize))
        for plane, step in zip(planes, lookup.steps, strict=True)
    )
    (ids,) = operands([lookup.ids], -1, 1)
    lookup = Lookup(
        ids=ids,
        rows=Number(lookup.rows, wide=True),
        steps=numbers(lookup.steps),
        raw_floats=lookup.raw_floats,
    )
    return Table(
        planes=planes, decoding=decoding, books=addresses, lookup=lookup, alarm=alarm_of(job)
    )


def lookup_vector_width(table: View, output: View, decoding: Decoding | None) -> int:
    """One wide store, within limits on the values decoded or the bytes loaded for it."""
    if decoding is not None:
        return min(max(WIDEST_ACCESS // output.dtype.itemsize, 4), 8)
    return min(vector_width_of(output, -1), 2 * WIDEST_ACCESS // table.dtype.itemsize)


class ElementwiseParams(NamedTuple):
    formula: Function
    table: Table
    others: tuple[Operand, ...]  # the inputs after the table
    outputs: tuple[Operand, ...]
    config: MapConfig


def _reusing_axis(work: Elementwise) -> int | None:
    """An outer axis along which operands repeat that vary along the row, such as weights."""
    shape = work.outputs[0].shape
    if work.decoding or work.lookup:
        return None
    varying = [view for view in work.inputs if view.kind == "memory" and view.strides[-1]]
    saved = [
        sum(view.strides[axis] == 0 for view in varying) * (size >= 8)
        for axis, size in enumerate(shape[:-1])
    ]
    return max(range(len(saved)), key=lambda axis: (saved[axis], axis)) if any(saved) else None


def plan_tiles(job: Job, work: Elementwise) -> None:
    """As a stage of the panel kernel."""
    shape, axis = work.outputs[0].shape, _reusing_axis(work)
    vector_width = vector_width_of(work.outputs[0], -1)
    if axis is None and len(shape) > 1 and shape[-1] < tuning.THREADS * vector_width:
        axis = shape.index(max(shape[:-1]))
    along = -1 if axis is None else axis
    config = in_tiles(shape, vector_width, panel_tuning.map_loads(work, vector_width, along), axis)
    _submit(job, work, config, panel_tuning.registers(work.inputs, vector_width, along))


def _as_rows(work: Elementwise) -> Rows | None:
    """Many long rows of odd length, which the row kernel would move in aligned vectors."""
    (x, *_), count = work.outputs, len(work.inputs)
    if work.decoding or work.lookup or not row_tuning.maps_by_rows(x):
        return None
    dtypes = tuple(computed(view.dtype) for view in (*work.inputs, *work.outputs))
    results = tuple(range(count, len(dtypes)))
    body = Body(
        dtypes=dtypes,
        loads=count,
        row_loads=frozenset(n for n, view in enumerate(work.inputs) if not view.strides[-1]),
        steps=(Map(tuple(range(count)), results, work.formula),),
        outputs=results,
        row_outputs=(False,) * len(results),
    )
    as_rows = Rows(body, work.inputs, work.outputs, lead=x, kept=len(x.shape) - 1)
    return as_rows if is_realigned(as_rows, vector_width_of(x, -1)) else None


def plan(job: Job, work: Elementwise) -> None:
    if as_rows := _as_rows(work):
        rows.plan(job, as_rows)
        return
    decodes = work.decoding is not None
    vector_width, axis = (
        lookup_vector_width(work.inputs[0], work.outputs[0], work.decoding),
        _reusing_axis(work),
    )
    shape, most_loads = (
        work.outputs[0].shape,
        tuning.elementwise_loads(vector_width, decodes, axis is not None),
    )
    if work.decoding and work.decoding.format.values >= _LARGE_BLOCK:
        config = within_blocks(shape, vector_width)
    else:
        config = map_config(
            shape, vector_width, in_blocks=decodes, most_loads=most_loads, axis=axis
        )
    _submit(job, work, config)


def _submit(job: Job, work: Elementwise, config: MapConfig, registers: int | None = None) -> None:
    sources, vector_width = len(work.decoding.planes) if work.decoding else 1, config.vector_width
    params = ElementwiseParams(
        formula=work.formula,
        table=table_of(job, work.inputs[:sources], work.decoding, work.lookup, vector_width),
        others=operands(work.inputs[sources:], -1, vector_width),
        outputs=operands(work.outputs, -1, vector_width),
        config=config,
    )
    views = [*work.inputs, *work.outputs, *([work.lookup.ids] if work.lookup else [])]
    threads = tuning.THREADS
    submit(
        job,
        elementwise,
        config.blocks(threads),
        threads,
        views,
        params,
        extra_reach=lookup_reach(work.lookup),
        registers=registers,
    )


def _filler(k: GpuEmitter, output: Operand, raw_floats: bool) -> Scalar:
    if raw_floats:  # all ones is NaN in every float type
        return k.constant(np.iinfo(output.dtype).max, output.dtype)
    return k.filler(output.dtype)


def elementwise(k: GpuEmitter, work: ElementwiseParams) -> None:
    table, config, vector_width = work.table, work.config, work.config.vector_width
    pending = []
    gaps = [load * config.gap for load in range(config.loads)] if config.in_block else [0]
    values: list[tuple[Any, ...]] = []
    for place, exists in config.places(k):
        cursor, good = Cursor.start(table.planes).at(place), k.constant(True, BOOL)
        if table.lookup is not None:
            cursor, _, good = table.row(k, cursor, Cursor.start([table.lookup.ids]).at(place))
        others = Cursor.start(work.others).at(place).read(k, -1, vector_width=vector_width)
        # Within one quantized block, the first read decodes all of the thread's vectors.
        values = values[vector_width:] or table.read(k, cursor, place[-1], vector_width, gaps)
        inputs = [(*first, *rest) for first, rest in zip(values, others, strict=False)]
        pending.append((Cursor.start(work.outputs).at(place), inputs, exists, good))
    # No load can move above a store or a division's branch, or be shared across one.
    for outputs, inputs, exists, good in pending:
        results = [work.formula(*arguments) for arguments in inputs]
        outputs.write(k, -1, results, exists & good)
    if table.lookup is not None:
        fill = [_filler(k, output, table.lookup.raw_floats) for output in work.outputs]
        for outputs, _, exists, good in pending:
            outputs.write(k, -1, [fill] * vector_width, exists & ~good)
        raise_alarm(k, table.alarm, ~tree(operator.and_, [good for *_, good in pending]))
