"""The elementwise skeleton by segment: a thread holds the states of a few runs of one bag's result."""

from __future__ import annotations

from functools import partial
from itertools import chain
from typing import NamedTuple

from rowfold.codegen.arguments import Operand
from rowfold.codegen.bags import KernelBags
from rowfold.codegen.emitter import Cursor
from rowfold.gpu import tuning
from rowfold.gpu.codegen.thread_groups import Gpu
from rowfold.gpu.kernels.blocks import StateArray, operands, submit
from rowfold.gpu.kernels.elementwise import Table, filler, lookup_reach, run_for, table_of
from rowfold.gpu.kernels.sweeps import MapConfig, sweep
from rowfold.numerics.accumulators import Accumulator, Element, Merged
from rowfold.planning.bags import BRANCHES
from rowfold.planning.job import Job
from rowfold.planning.work import BagReduction
from rowfold.scalars.tracing import Bound
from rowfold.scalars.values import Value, select


class BagParams(NamedTuple):
    accumulator: Accumulator
    finish: Bound
    table: Table
    bags: KernelBags
    pieces: tuple[tuple[Operand, ...], ...]
    operands: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    sweep: MapConfig
    loads: int  # ids or pieces in flight for each run


def plan(job: Job, work: BagReduction) -> None:
    shape, bags = work.outputs[0].shape, work.bags
    run = run_for(
        work.table[0], work.table[0] if bags.makes_pieces else work.outputs[0], work.decoding
    )
    most, loads, stretch = tuning.bag_loads(bags.total / shape[0], run)
    runs = sweep(shape, run, work.decoding is not None, most, None, False, stretch)
    arguments = BagParams(
        work.accumulator, work.finish, table_of(job, work.table, work.decoding, work.lookup, run),
        KernelBags.of(bags, lambda view: operands([view], 0, 1)[0]),
        tuple(operands(views, -1, run) for views in work.pieces), operands(work.operands, -1, run),
        operands(work.outputs, -1, run), runs, loads,
    )  # fmt: skip
    lists = [view for view in (work.lookup.ids, bags.offsets, bags.weights) if view]
    views = [*work.table, *chain(*work.pieces), *work.operands, *work.outputs, *lists]
    blocks, reach = runs.blocks(tuning.THREADS), lookup_reach(work.lookup)
    submit(job, combine_bags, blocks, tuning.THREADS, views, arguments, extra_reach=reach)


def combine_bags(k: Gpu, work: BagParams) -> None:
    table, bags, k.run = work.table, work.bags, work.sweep.run
    places = work.sweep.places(k)
    several, bag = StateArray(work.accumulator, k.run * len(places)), places[0][0][0]
    span = bags.span(k, bag)
    state, sound = k.variable(*several.identity(k)), k.variable(k.splat(span.good))
    assert table.lookup is not None
    all_ids = Cursor.start([table.lookup.ids])

    def rows_of_table(position: Value, live: Value) -> list[Element]:
        ids, found = all_ids.moved(0, position), []
        for place, _ in places:
            cursor, row, good = table.row(k, Cursor.start(table.planes).at(place), ids)
            found += table.read(k, cursor, place[-1])
        sound.set([sound.get()[0] & (good | ~live)])
        element = bags.element(k, position, row, live)
        return [element(value) for (value,) in found]

    def rows_of(level: int, piece: Value, live: Value) -> list[Element]:
        if bags.sound:
            flag = Cursor.start([bags.sound[level]]).moved(0, piece)
            sound.set([sound.get()[0] & (k.read_one(*flag.operands, *flag.offsets) | ~live)])
        cursors = (Cursor.start(work.pieces[level]).at([piece, *place[1:]]) for place, _ in places)
        return [element for cursor in cursors for element in cursor.elements(k, -1, live)]

    longest = k.largest(span.length)
    for level, items in list(enumerate(span.levels))[-1 if bags.makes_pieces else 0 :]:
        with k.when(longest >= BRANCHES**level):
            read = partial(rows_of, level - 1) if level else rows_of_table
            accumulator = Merged(work.accumulator) if level else work.accumulator
            with k.loop(0, k.largest(items.length), work.loads) as first:
                numbers = [(first + n, first + n < items.length) for n in range(work.loads)]
                # Idle threads take the first id, whose row stays in cache.
                runs = [read(select(live, items.at(number), 0), live) for number, live in numbers]
                state.set(
                    several.combine(
                        state.get(), several._replace(accumulator=accumulator).reduce_tile(runs)
                    )
                )

    (ok,), states = sound.get(), iter(several.split(state.get()))
    fill = [filler(k, output) for output in work.outputs]
    for place, exists in places:
        extras = Cursor.start(work.operands).at(place).read(k, -1)
        results = [work.finish(next(states), span.length, *extra) for extra in extras]
        exists = exists & (span.length > 0) if bags.makes_pieces else exists
        outputs = Cursor.start(work.outputs).at(place)
        outputs.write(k, -1, results, exists & ok)
        outputs.write(k, -1, [fill] * k.run, exists & ~ok)
    if bags.sound and bags.makes_pieces:  # NaN in a state would not survive every `finish`
        k.run, flag = 1, Cursor.start(bags.sound[-1:]).moved(0, bag)
        flag.write(k, 0, [[ok & (span.length > 0)]], places[0][1])
    if bags.complete:
        ok &= (bag != 0) | (span.start == 0)
        ok &= (bag != bags.number - 1) | (span.start + span.length == bags.total)
    table.raise_alarm(k, ~ok)
