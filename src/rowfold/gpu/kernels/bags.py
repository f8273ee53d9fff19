"""The bag kernel: reduces the table rows that each bag's ids name.

A thread owns a few vectors of one bag's result and keeps their states in registers. It loops over the
bag's ids, several at a time, loading or decoding its own columns of each row. A long bag would hold
up its block, so earlier launches of this kernel combine aligned pieces of `BRANCHES` ids, then pieces
of those; a bag reads whole pieces where it can, and single ids at its edges.
"""

from __future__ import annotations

from functools import partial
from itertools import chain
from typing import NamedTuple

from rowfold.codegen.arguments import Operand
from rowfold.codegen.bags import KernelBags
from rowfold.codegen.emitter import Cursor
from rowfold.gpu import tuning
from rowfold.gpu.codegen.thread_groups import GpuEmitter
from rowfold.gpu.kernels.elementwise import (
    Table,
    lookup_vector_width,
    table_of,
)
from rowfold.gpu.kernels.id_checks import raise_alarm
from rowfold.gpu.kernels.launch import lookup_reach, operands, submit
from rowfold.gpu.kernels.states import StateArray
from rowfold.gpu.kernels.thread_map import MapConfig, map_config
from rowfold.numerics.accumulators import Accumulator, Element, Merged
from rowfold.planning.bags import BRANCHES
from rowfold.planning.job import Job
from rowfold.planning.work import BagReduction
from rowfold.scalars.tracing import Bound
from rowfold.scalars.values import Value, select


class BagParams(NamedTuple):
    accumulator: Accumulator
    finish: Bound  # from a state, the bag's length and `operands` to the outputs
    table: Table
    bags: KernelBags
    pieces: tuple[tuple[Operand, ...], ...]  # states from earlier launches, for each level
    operands: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    config: MapConfig
    loads: int  # ids or pieces in flight for each vector


def plan(job: Job, work: BagReduction) -> None:
    shape, bags = work.outputs[0].shape, work.bags
    vector_width = lookup_vector_width(
        work.table[0], work.table[0] if bags.makes_pieces else work.outputs[0], work.decoding
    )
    most_loads, loads, coalesced = tuning.bag_loads(bags.total / shape[0], vector_width)
    config = map_config(
        shape,
        vector_width,
        in_blocks=work.decoding is not None,
        most_loads=most_loads,
        axis=None,
        fallback=False,
        coalesced=coalesced,
    )
    params = BagParams(
        accumulator=work.accumulator,
        finish=work.finish,
        table=table_of(job, work.table, work.decoding, work.lookup, vector_width),
        bags=KernelBags.of(bags, lambda view: operands([view], 0, 1)[0]),
        pieces=tuple(operands(views, -1, vector_width) for views in work.pieces),
        operands=operands(work.operands, -1, vector_width),
        outputs=operands(work.outputs, -1, vector_width),
        config=config,
        loads=loads,
    )
    lists = [view for view in (work.lookup.ids, bags.offsets, bags.weights) if view]
    views = [*work.table, *chain(*work.pieces), *work.operands, *work.outputs, *lists]
    blocks, reach = config.blocks(tuning.THREADS), lookup_reach(work.lookup)
    submit(job, combine_bags, blocks, tuning.THREADS, views, params, extra_reach=reach)


def combine_bags(k: GpuEmitter, work: BagParams) -> None:
    table, bags, vector_width = work.table, work.bags, work.config.vector_width
    places = work.config.places(k)
    array, bag = StateArray(work.accumulator, vector_width * len(places)), places[0][0][0]
    span = bags.span(k, bag)
    # `sound` stays true while the bag's offsets and ids are all in range.
    state, sound = k.variable(*array.identity(k)), k.variable(k.splat(span.good))
    assert table.lookup is not None
    all_ids = Cursor.start([table.lookup.ids])

    def rows_of_table(position: Value, live: Value) -> list[Element]:
        ids, found = all_ids.moved(0, position), []
        for place, _ in places:
            cursor, row, good = table.row(k, Cursor.start(table.planes).at(place), ids)
            found += table.read(k, cursor, place[-1], vector_width)
        sound.set([sound.get()[0] & (good | ~live)])
        element = bags.element(k, position, row, live)
        return [element(value) for (value,) in found]

    def rows_of(level: int, piece: Value, live: Value) -> list[Element]:
        if bags.sound:
            flag = Cursor.start([bags.sound[level]]).moved(0, piece)
            sound.set([sound.get()[0] & (k.read_one(*flag.operands, *flag.offsets) | ~live)])
        cursors = (Cursor.start(work.pieces[level]).at([piece, *place[1:]]) for place, _ in places)
        return [
            element
            for cursor in cursors
            for element in cursor.elements(k, -1, live, vector_width=vector_width)
        ]

    longest = k.block_max(span.length)
    for level, items in list(enumerate(span.levels))[-1 if bags.makes_pieces else 0 :]:
        with k.when(longest >= BRANCHES**level):
            read = partial(rows_of, level - 1) if level else rows_of_table
            accumulator = Merged(work.accumulator) if level else work.accumulator
            with k.loop(0, k.block_max(items.length), work.loads) as first:
                numbers = [(first + n, first + n < items.length) for n in range(work.loads)]
                # Idle threads take the first id, whose row stays in cache.
                vectors = [
                    read(select(live, items.at(number), 0), live) for number, live in numbers
                ]
                state.set(
                    array.combine(
                        state.get(), array._replace(accumulator=accumulator).reduce_tile(vectors)
                    )
                )

    (ok,), states = sound.get(), iter(array.split(state.get()))
    fill = [k.filler(output.dtype) for output in work.outputs]
    for place, exists in places:
        extras = Cursor.start(work.operands).at(place).read(k, -1, vector_width=vector_width)
        results = [work.finish(next(states), span.length, *extra) for extra in extras]
        exists = exists & (span.length > 0) if bags.makes_pieces else exists
        outputs = Cursor.start(work.outputs).at(place)
        outputs.write(k, -1, results, exists & ok)
        outputs.write(k, -1, [fill] * vector_width, exists & ~ok)
    if bags.sound and bags.makes_pieces:  # NaN in a state would not survive every `finish`
        flag = Cursor.start(bags.sound[-1:]).moved(0, bag)
        flag.write(k, 0, [[ok & (span.length > 0)]], places[0][1])
    raise_alarm(k, table.alarm, ~ok)
