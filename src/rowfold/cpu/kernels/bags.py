"""The embedding-bag kernel on the CPU: look rows of a table up by id, and reduce each bag of them.

A task takes one bag, or a few, and one panel: as many columns as have room for their states on the
stack. The bag's rows stream through those states a few at a time, while the rows of later ids are
prefetched. For a long bag, earlier launches have reduced aligned pieces of its ids, and their stored
states are merged in place of those rows.

The check of the offsets is here too.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from rowfold.codegen.arguments import Operand, numbers, operand
from rowfold.codegen.bags import KernelBags
from rowfold.codegen.emitter import Cursor
from rowfold.cpu.codegen.emitter import LANES, lesser
from rowfold.cpu.codegen.memory import Stack
from rowfold.cpu.codegen.tables import Cpu
from rowfold.cpu.kernels.elementwise import each_vector, read_id
from rowfold.cpu.kernels.tasks import Tiling, along, each_piece, operands, submit
from rowfold.cpu.tuning import panel_vectors
from rowfold.numerics.accumulators import Accumulator, State
from rowfold.planning.bags import Bags
from rowfold.planning.job import Job
from rowfold.planning.views import ceil_div
from rowfold.planning.work import BagReduction, Decoding
from rowfold.scalars.tracing import Bound
from rowfold.scalars.values import Scalar, Value
from rowfold.support.dtypes import BOOL, INT64

_TILE_ROWS = 4  # rows that are added up before they meet the states
_PREFETCH_IDS = 24  # how far ahead to prefetch: enough to hide a cache miss
_OFFSETS_PER_PIECE = 4096


class BagParams(NamedTuple):
    accumulator: Accumulator
    finish: Bound  # from a state, the bag's length and the operands to the outputs
    table: tuple[Operand, ...]  # one array, or the byte planes of a quantized one
    decoding: Decoding | None
    ids: Operand
    steps: tuple[Any, ...]  # from one row to the next, for each of `table`
    bags: KernelBags  # where each bag's ids start and end
    pieces: tuple[
        tuple[Operand, ...], ...
    ]  # the states from earlier launches, smallest pieces first
    operands: tuple[Operand, ...]  # read once for each result
    outputs: tuple[Operand, ...]


def _panel_vectors(accumulator: Accumulator) -> int:
    return ceil_div(panel_vectors(accumulator), LANES) * LANES  # whole blocks of any format


def _kernel_bags(bags: Bags) -> KernelBags:
    return KernelBags.of(bags, lambda view: operand(view, 0, ()))


def plan(job: Job, work: BagReduction) -> None:
    count, columns, *block = work.outputs[0].shape
    values = block[0] if block else 1
    params = BagParams(
        accumulator=work.accumulator,
        finish=work.finish,
        table=operands(work.table, -1),
        decoding=work.decoding,
        ids=operands([work.lookup.ids], 0)[0],
        steps=numbers(work.lookup.steps),
        bags=_kernel_bags(work.bags),
        pieces=tuple(operands(views, -1) for views in work.pieces),
        operands=operands(work.operands, -1),
        outputs=operands(work.outputs, -1),
    )
    # A cell is one column or block of a bag: a float32 for each of its rows, and for the result.
    cell_bytes = 4 * values * (1 + work.bags.total / count)
    panel = _panel_vectors(work.accumulator) * LANES // values
    submit(
        job, combine_bags, shape=(count, columns), piece=panel, cell_bytes=cell_bytes, params=params
    )


def _id_at(k: Cpu, ids: Operand, position: Value) -> Value:
    return read_id(k, Cursor.start([ids]).moved(0, position))


def combine_bags(k: Cpu, task: Value, tiling: Tiling, params: BagParams) -> None:
    accumulator, identity = params.accumulator, k.identity(params.accumulator)
    states = Stack(k, [part.dtype for part in identity], _panel_vectors(accumulator))
    values = params.decoding.format.values if params.decoding else 1

    id_at = partial(_id_at, k, params.ids)

    def absorb_rows(table: Cursor, positions: list[Value], count: Value) -> None:
        ids = list(map(id_at, positions))
        later = [
            id_at(lesser(position + _PREFETCH_IDS, params.bags.total - 1)) for position in positions
        ]
        elements = [
            params.bags.element(k, *pair, None) for pair in zip(positions, ids, strict=True)
        ]
        rows, upcoming = (
            Cursor.joined([table.shifted(params.steps, n) for n in numbers])
            for numbers in (ids, later)
        )

        def absorb(move: Any, start: Value, found: Sequence[Any], mask: Value | None) -> None:
            summary = accumulator.reduce_tile(list(map(operator.call, elements, found)))
            states[start // LANES] = accumulator.combine(states[start // LANES], summary)

        each_vector(
            k, decoding=params.decoding, table=rows, count=count, body=absorb, upcoming=upcoming
        )

    with each_piece(k, task, tiling) as ((bag, column), count):
        span = params.bags.span(k, bag)

        def each_place(
            body: Callable[[Callable[[Cursor], Cursor], Value, Value | None], None],
        ) -> None:
            """Call `body(move, vector, mask)` across the panel; `move` takes a cursor there."""

            def vector(starts: list[Value], mask: Value | None) -> None:
                place = [column + starts[0] // values, starts[0] % values][: 1 + (values > 1)]
                body(lambda cursor: cursor.at(place, 1), starts[0] // LANES, mask)

            along(k, count * values, 1, vector)

        def finish(state_of: Callable[[Value], State]) -> None:
            def write(move: Callable[[Cursor], Cursor], vector: Value, mask: Value | None) -> None:
                (extra,) = move(Cursor.start(params.operands).moved(0, bag)).read(k, -1, mask)
                results = params.finish(state_of(vector), span.length, *extra)
                move(Cursor.start(params.outputs).moved(0, bag)).write(k, -1, [results], mask)

            each_place(write)

        if not params.bags.makes_pieces:
            with k.when(span.length == 0):
                finish(lambda vector: identity)
        with k.when(span.length > 0):
            with k.loop(0, count * values, LANES) as start:
                states[start // LANES] = identity
            # First the ids that no piece covers, then the pieces.
            singles, table = span.levels[0], Cursor.start(params.table).moved(1, column)
            done: Scalar = 0
            for rows in (
                (1,) if params.decoding else (_TILE_ROWS, 1)
            ):  # a decoder is too large to repeat
                stop = singles.length - singles.length % rows
                with k.loop(done, stop, rows) as single:
                    absorb_rows(table, [singles.at(single + n) for n in range(rows)], count)
                done = stop
            for pieces, items in zip(params.pieces, span.levels[1:], strict=True):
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
    submit(
        job,
        find_bad_offsets,
        shape=(count,),
        piece=_OFFSETS_PER_PIECE,
        cell_bytes=2 * INT64.itemsize,
        params=_kernel_bags(bags),
    )


def find_bad_offsets(k: Cpu, task: Value, tiling: Tiling, bags: KernelBags) -> Scalar:
    found = k.variable(k.constant(False, BOOL))
    with each_piece(k, task, tiling) as ((first,), count), k.loop(first, first + count) as bag:
        found.set([found.get()[0] | ~bags.span(k, bag).good])
    return found.get()[0]
