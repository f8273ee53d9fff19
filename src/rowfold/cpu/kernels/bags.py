"""The elementwise skeleton by segment: a bag's rows stream through states that stay in cache."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from rowfold.codegen.arguments import Operand, numbers, operand
from rowfold.codegen.bags import KernelBags
from rowfold.codegen.emitter import Cursor
from rowfold.cpu.codegen.emitter import LANES, lesser
from rowfold.cpu.codegen.memory import Cpu, Stack
from rowfold.cpu.kernels.elementwise import each_vector, read_id
from rowfold.cpu.kernels.reduce import panel_vectors
from rowfold.cpu.kernels.tasks import Tiling, along, each_piece, operands, submit
from rowfold.numerics.accumulators import Accumulator, State
from rowfold.planning.bags import Bags
from rowfold.planning.job import Job
from rowfold.planning.views import View, ceil_div
from rowfold.planning.work import BagReduction, Decoding
from rowfold.scalars.tracing import Bound
from rowfold.scalars.values import Scalar, Value
from rowfold.support.dtypes import BOOL, INT64

_TILE = 4  # rows that are added up before they meet the states
_AHEAD = 24


class BagParams(NamedTuple):
    accumulator: Accumulator
    finish: Bound
    table: tuple[Operand, ...]
    decoding: Decoding | None
    ids: Operand
    steps: tuple[Any, ...]
    bags: KernelBags
    pieces: tuple[tuple[Operand, ...], ...]
    operands: tuple[Operand, ...]
    outputs: tuple[Operand, ...]


def _panel(accumulator: Accumulator) -> int:
    return ceil_div(panel_vectors(accumulator), LANES) * LANES  # whole blocks of any format


def _kernel_bags(bags: Bags) -> KernelBags:
    return KernelBags.of(bags, lambda view: operand(view, 0, ()))


def plan(job: Job, work: BagReduction) -> None:
    count, columns, *block = work.outputs[0].shape
    values = block[0] if block else 1
    arguments = BagParams(
        work.accumulator, work.finish, operands(work.table, -1), work.decoding,
        operands([work.lookup.ids], 0)[0], numbers(work.lookup.steps), _kernel_bags(work.bags),
        tuple(operands(views, -1) for views in work.pieces),
        operands(work.operands, -1), operands(work.outputs, -1),
    )  # fmt: skip
    cell_bytes = 4 * values * (1 + work.bags.total / count)
    submit(
        job,
        combine_bags,
        (count, columns),
        _panel(work.accumulator) * LANES // values,
        cell_bytes,
        arguments,
    )


def _id_at(k: Cpu, ids: Operand, position: Value) -> Value:
    return read_id(k, Cursor.start([ids]).moved(0, position))


def combine_bags(k: Cpu, task: Value, tiling: Tiling, work: BagParams) -> None:
    accumulator, nothing = work.accumulator, k.identity(work.accumulator)
    states = Stack(k, [part.dtype for part in nothing], _panel(accumulator))
    values = work.decoding.format.values if work.decoding else 1

    id_at = partial(_id_at, k, work.ids)

    def absorb_rows(table: Cursor, positions: list[Value], count: Value) -> None:
        ids = list(map(id_at, positions))
        later = [id_at(lesser(position + _AHEAD, work.bags.total - 1)) for position in positions]
        elements = [work.bags.element(k, *pair, None) for pair in zip(positions, ids, strict=True)]
        rows, upcoming = (
            Cursor.joined([table.shifted(work.steps, n) for n in numbers])
            for numbers in (ids, later)
        )

        def absorb(move: Any, start: Value, found: Sequence[Any], mask: Value | None) -> None:
            summary = accumulator.reduce_tile(list(map(operator.call, elements, found)))
            states[start // LANES] = accumulator.combine(states[start // LANES], summary)

        each_vector(k, work.decoding, rows, count, absorb, upcoming)

    with each_piece(k, task, tiling) as ((bag, column), count):
        span = work.bags.span(k, bag)

        def each_place(
            body: Callable[[Callable[[Cursor], Cursor], Value, Value | None], None],
        ) -> None:
            def vector(starts: list[Value], mask: Value | None) -> None:
                place = [column + starts[0] // values, starts[0] % values][: 1 + (values > 1)]
                body(lambda cursor: cursor.at(place, 1), starts[0] // LANES, mask)

            along(k, count * values, 1, vector)

        def finish(state_of: Callable[[Value], State]) -> None:
            def write(move: Callable[[Cursor], Cursor], vector: Value, mask: Value | None) -> None:
                (extra,) = move(Cursor.start(work.operands).moved(0, bag)).read(k, -1, mask)
                results = work.finish(state_of(vector), span.length, *extra)
                move(Cursor.start(work.outputs).moved(0, bag)).write(k, -1, [results], mask)

            each_place(write)

        if not work.bags.makes_pieces:
            with k.when(span.length == 0):
                finish(lambda vector: nothing)
        with k.when(span.length > 0):
            with k.loop(0, count * values, LANES) as start:
                states[start // LANES] = nothing
            singles, table = span.levels[0], Cursor.start(work.table).moved(1, column)
            done: Scalar = 0
            for rows in (1,) if work.decoding else (_TILE, 1):  # a decoder is too large to repeat
                stop = singles.length - singles.length % rows
                with k.loop(done, stop, rows) as single:
                    absorb_rows(table, [singles.at(single + n) for n in range(rows)], count)
                done = stop
            for pieces, items in zip(work.pieces, span.levels[1:], strict=True):
                with k.loop(0, items.length) as number:
                    piece = Cursor.start(pieces).moved(0, items.at(number))

                    def merge(
                        move: Callable[[Cursor], Cursor], vector: Value, mask: Value | None
                    ) -> None:
                        (found,) = move(piece).read(k, -1, mask)  # noqa: B023
                        states[vector] = accumulator.combine(states[vector], found)

                    each_place(merge)
            finish(states.__getitem__)


def plan_offset_check(job: Job, bags: Bags, count: int) -> None:
    submit(job, find_bad_offsets, (count,), 4096, 16, _kernel_bags(bags))


def find_bad_offsets(k: Cpu, task: Value, tiling: Tiling, bags: KernelBags) -> Scalar:
    found = k.variable(k.constant(False, BOOL))
    with each_piece(k, task, tiling) as ((first,), count), k.loop(first, first + count) as bag:
        found.set([found.get()[0] | ~bags.span(k, bag).good])
    return found.get()[0]


def plan_grouping(job: Job, ids: View, rows: int) -> tuple[View, View]:
    order, offsets = job.scratch(ids.shape, INT64), job.scratch((rows + 2,), INT64)
    submit(
        job,
        counting_sort,
        (1,),
        1,
        1,
        *operands([ids, order, offsets], 0),
        *numbers((ids.size, rows)),
    )
    return order, offsets.sliced(0, 0, rows + 1)


def counting_sort(
    k: Cpu,
    task: Value,
    tiling: Tiling,
    ids: Operand,
    order: Operand,
    offsets: Operand,
    count: Value,
    rows: Value,
) -> None:
    id_at = partial(_id_at, k, ids)

    def add(index: Value, amount: Scalar) -> Value:
        before = k.fetch(offsets.base, INT64, offsets.offset + index)
        k.put(offsets.base, offsets.offset + index, before + amount)
        return before

    def expect(position: Value) -> None:
        later = id_at(lesser(position + _AHEAD, count - 1))
        k.prefetch(offsets.base, (offsets.offset + later + 1) * INT64.itemsize)

    with k.loop(0, rows + 2) as index:
        k.put(offsets.base, offsets.offset + index, k.index(0))
    # Counted two places on, an id's start ends up one place on, and filling turns it into its end.
    with k.loop(0, count) as position:
        expect(position)
        add(id_at(position) + 2, 1)
    total = k.variable(k.index(0))
    with k.loop(2, rows + 2) as index:
        total.set([total.get()[0] + add(index, total.get()[0])])
    with k.loop(0, count) as position:
        expect(position)
        k.put(order.base, order.offset + add(id_at(position) + 1, 1), position)
