"""The elementwise skeleton: an element-wise pass whose first inputs may be looked up and decoded."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from rowfold.codegen.arguments import Number, Operand, numbers
from rowfold.codegen.emitter import Cursor, is_fixed
from rowfold.cpu.codegen.decode import BlockDecoder
from rowfold.cpu.codegen.emitter import LANES, lesser
from rowfold.cpu.codegen.memory import FIXED_STEPS, Cpu
from rowfold.cpu.kernels.tasks import (
    TASK_BYTES,
    Tiling,
    along,
    bytes_per_element,
    each_piece,
    operands,
    submit,
)
from rowfold.planning.elementwise import unchanged
from rowfold.planning.job import Job
from rowfold.planning.views import View, ceil_div, power_of_two_above, regroup
from rowfold.planning.work import Decoding, Elementwise, Lookup
from rowfold.scalars.tracing import Function, bound
from rowfold.scalars.values import Scalar, Value
from rowfold.support.dtypes import BOOL, INT64, UINT64

_LINE = 64
_PREFETCH_BYTES = 2048
_GROUP_BYTES = 1 << 13


class ElementwiseParams(NamedTuple):
    formula: Function
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    decoding: Decoding | None
    lookup: Lookup | None
    ahead: Any  # how many ids on to prefetch
    rows: Any  # the size of the axis outside a row
    group: Any  # how many rows make one piece


def _changed(work: Elementwise, change: Callable[[View], View]) -> Elementwise:
    return work._replace(inputs=[*map(change, work.inputs)], outputs=[*map(change, work.outputs)])


def _in_narrow_words(work: Elementwise) -> Elementwise:
    """Lanes that are masked off still touch memory, so a short row is copied in smaller pieces."""
    (table, *_), (target, *_), lookup = work.inputs, work.outputs, work.lookup
    copies = work.formula == bound(unchanged) and table.dtype == target.dtype
    size = power_of_two_above(ceil_div(target.shape[-1] * target.dtype.itemsize, LANES))
    pieces, last = target.dtype.itemsize // size, len(target.shape) - 1
    if not (lookup and copies and pieces > 1 and table.strides[-1] == target.strides[-1] == 1):
        return work
    row = (target.shape[-1] * pieces,)
    work = _changed(work, lambda view: view.as_words(size).with_axes(last, last + 2, row, (1,)))
    return work._replace(lookup=lookup._replace(steps=(lookup.steps[0] * pieces,)))


def _turned(view: View) -> View:
    rank = len(view.shape)
    return view.with_axes(rank - 2, rank, view.shape[:-3:-1], view.strides[:-3:-1])


def plan(job: Job, work: Elementwise) -> None:
    if len(work.outputs[0].shape) == 1 + (work.decoding is not None):
        work = _changed(work, lambda view: view.inserted(0))
    *_, rows, width = work.outputs[0].shape
    turns = not (work.lookup or work.decoding) and width <= max(FIXED_STEPS) < rows
    work = _changed(work, _turned) if turns else _in_narrow_words(work)
    shape, lookup = work.outputs[0].shape, work.lookup
    cell_bytes = bytes_per_element([*work.inputs, *work.outputs])
    read_bytes = work.inputs[0].dtype.itemsize if work.inputs else 1
    if work.decoding is not None:
        shape, cell_bytes = shape[:-1], 2 * cell_bytes * shape[-1]
        read_bytes = work.decoding.format.block_bytes
    if lookup is not None:
        (ids,) = operands([lookup.ids], -1)
        lookup = Lookup(ids, None, numbers(lookup.steps))
    *outer, rows, width = shape
    group = rows if turns else min(ceil_div(_GROUP_BYTES, width * cell_bytes), rows)
    arguments = ElementwiseParams(
        work.formula, operands(work.inputs, -1), operands(work.outputs, -1), work.decoding, lookup,
        *numbers((ceil_div(_PREFETCH_BYTES, width * read_bytes), rows, group)),
    )  # fmt: skip
    piece = ceil_div(width, ceil_div(width * cell_bytes * group, TASK_BYTES) * LANES) * LANES
    grid = (*outer, ceil_div(rows, group), width)
    submit(job, elementwise, grid, piece, cell_bytes * group, arguments)


def read_id(k: Cpu, ids: Cursor) -> Value:
    return k.read_one(*ids.operands, *ids.offsets).astype(INT64)


def each_vector(
    k: Cpu,
    decoding: Decoding | None,
    table: Cursor,
    count: Value,
    body: Callable[[Callable[[Cursor], Cursor], Value, Sequence[Any], Value | None], None],
    upcoming: Cursor | None = None,
) -> None:
    """Call `body(move, start, values, mask)` along `count` elements or blocks of `table`.

    `move` takes any other cursor to the same place. `upcoming` is prefetched on the way.
    """
    if decoding is None:
        source = table.operands[0]
        ahead = upcoming if upcoming and is_fixed(source.strides[-1], 1) else Cursor((), ())
        # Up to the end of the last vector, whose masked lanes wait for memory too.
        _prefetch(k, ahead.moved(-1, (count - 1) | (LANES - 1)), [1] * len(ahead.operands))

        def vectors(starts: list[Value], mask: Value | None) -> None:
            width = len(starts) * LANES * source.dtype.itemsize
            _prefetch(k, ahead.moved(-1, starts[0]), [width] * len(ahead.operands))
            reads = [table.moved(-1, start).read(k, -1, mask)[0] for start in starts]
            for start, values in zip(starts, reads, strict=True):
                body(partial(_moved, [start]), start, values, mask)

        along(k, count, 2, vectors)
        return
    with k.loop(0, count) as block:
        decoder = BlockDecoder(k, decoding, table.moved(-2, block))
        if upcoming is not None:
            widths = [
                sum(decoding.format.fields[name] for name in plane) for plane in decoding.planes
            ]
            _prefetch(k, upcoming.moved(-2, block), widths)
        for start in range(0, decoding.format.values, LANES):
            values = [decoder.vector(start)]
            body(
                partial(_moved, [block, start]),
                block * decoding.format.values + start,
                values,
                None,
            )


def _moved(indices: list[Scalar], cursor: Cursor) -> Cursor:
    return cursor.at(indices, -len(indices))


def _prefetch(k: Cpu, cursor: Cursor, widths: Sequence[int]) -> None:
    for operand, offset, width in zip(cursor.operands, cursor.offsets, widths, strict=True):
        for line in range(0, width, _LINE):
            k.prefetch(operand.base, offset * operand.dtype.itemsize + line)


def elementwise(k: Cpu, task: Value, tiling: Tiling, work: ElementwiseParams) -> None:
    decoding, lookup = work.decoding, work.lookup
    sources = len(decoding.planes) if decoding else 1 if lookup else len(work.inputs)
    sizes = (*tiling.sizes[:-2], work.rows)
    with (
        each_piece(k, task, tiling) as ((*outer, group, column), count),
        k.loop(group * work.group, lesser((group + 1) * work.group, work.rows)) as row,
    ):
        indices = [*outer, row, column]
        table = Cursor.start(work.inputs[:sources]).at(indices)
        others = Cursor.start(work.inputs[sources:]).at(indices)
        outputs = Cursor.start(work.outputs).at(indices)
        upcoming = None
        if lookup is not None:
            ids = Cursor.start([lookup.ids]).at(indices)
            axis = max(a for a, s in enumerate((1, *lookup.ids.strides)) if not is_fixed(s, 0)) - 1
            if axis >= 0:
                ahead = lesser(work.ahead, sizes[axis] - 1 - indices[axis])
                upcoming = table.shifted(lookup.steps, read_id(k, ids.moved(axis, ahead)))
            table = table.shifted(lookup.steps, read_id(k, ids))

        def finish(
            move: Callable[[Cursor], Cursor],
            start: Value,
            values: Sequence[Any],
            mask: Value | None,
        ) -> None:
            (extra,) = move(others).read(k, -1, mask)
            move(outputs).write(k, -1, [work.formula(*values, *extra)], mask)

        each_vector(k, decoding, table, count, finish, upcoming)


def plan_id_check(job: Job, ids: View, rows: int) -> None:
    (ids,), _ = regroup([ids], range(len(ids.shape)))
    submit(job, find_bad_ids, ids.shape, TASK_BYTES // 8, 8, operands([ids], -1), Number(rows))


def find_bad_ids(k: Cpu, task: Value, tiling: Tiling, ids: tuple[Operand], rows: Value) -> Scalar:
    found = k.variable(k.splat(k.constant(False, BOOL)))
    with each_piece(k, task, tiling) as (indices, count):

        def check(starts: list[Value], mask: Value | None) -> None:
            ((values,),) = Cursor.start(ids).at(indices).moved(-1, starts[0]).read(k, -1, mask)
            bad = values.astype(INT64).view(UINT64) >= rows.view(UINT64)
            found.set([found.get()[0] | (bad if mask is None else bad & mask)])

        along(k, count, 1, check)
    return k.any(found.get()[0])
