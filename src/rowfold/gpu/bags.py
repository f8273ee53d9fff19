"""The gather skeleton by segment: a thread holds the states of a few runs of one bag's result."""

from __future__ import annotations

from typing import NamedTuple

from rowfold.formulas.statistics import Element, Merged, Statistic, tree
from rowfold.formulas.tracing import Bound
from rowfold.formulas.values import Value, primitive, select
from rowfold.gpu import tuning
from rowfold.gpu.blocks import Several, Space, operands, space, submit
from rowfold.gpu.gather import Table, filler, lookup_reach, place_of, run_for, table_of
from rowfold.gpu.memory import Gpu
from rowfold.planning.arguments import Operand
from rowfold.planning.backend import Bagging
from rowfold.planning.bags import Bags
from rowfold.planning.emitter import Cursor
from rowfold.planning.job import Job
from rowfold.planning.views import ceil_div


class Arguments(NamedTuple):
    statistic: Statistic
    finish: Bound
    table: Table
    bags: Bags
    pieces: tuple[Operand, ...]
    operands: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    runs: Space
    shares: int  # runs for each thread
    loads: int  # ids in flight for each


def plan(job: Job, work: Bagging) -> None:
    run = run_for(
        work.table[0], work.table[0] if work.bags.pieces_first else work.outputs[0], work.decoding
    )
    runs = space(work.outputs[0].shape, run)
    threads, shares, loads = tuning.bag_block(work.bags.total / work.outputs[0].shape[0])
    arguments = Arguments(
        work.statistic, work.finish, table_of(job, work.table, work.decoding, work.lookup, run),
        work.bags.for_kernel(lambda view: operands([view], 0, 1)[0]),
        *(operands(views, -1, run) for views in (work.pieces, work.operands, work.outputs)),
        runs, shares, loads,
    )  # fmt: skip
    lists = [view for view in (work.lookup.ids, work.bags.offsets, work.bags.weights) if view]
    views = [*work.table, *work.pieces, *work.operands, *work.outputs, *lists]
    blocks = ceil_div(runs.total.value, threads * shares)
    submit(
        job, combine_bags, blocks, threads, views, arguments, extra_reach=lookup_reach(work.lookup)
    )


def combine_bags(k: Gpu, work: Arguments) -> None:
    table, bags, k.run = work.table, work.bags, work.runs.run
    several, merged = Several(work.statistic, k.run), Several(Merged(work.statistic), k.run)
    flats = [(k.block * work.shares + n) * k.threads + k.thread for n in range(work.shares)]
    places = [place_of(k, work.runs, flat, table.decoding) for flat in flats]
    spans = [bags.span(k, place[0]) for place in places]
    states = [k.variable(*several.identity(k)) for _ in places]
    sound = [k.variable(k.spread(span.good)) for span in spans]
    assert table.lookup is not None

    def most(counts: list[Value]) -> Value:
        return k.largest(tree(lambda a, b: primitive("maximum", a, b), counts))

    with k.loop(0, most([span.singles for span in spans]), work.loads) as first:
        for place, span, state, good in zip(places, spans, states, sound, strict=True):
            runs = []
            for single in (first + n for n in range(work.loads)):
                live = single < span.singles
                position = select(live, span.position(single), 0)  # idle loads hit the cache
                ids = Cursor.start([table.lookup.ids]).moved(0, position)
                cursor, row, found = table.row(k, Cursor.start(table.planes).at(place), ids)
                good.set([good.get()[0] & (found | ~live)])
                element = bags.element(k, position, row, live)
                runs.append([element(value) for (value,) in table.read(k, cursor, place[-1])])
            state.set(several.combine(state.get(), several.summarize(runs)))
    if work.pieces:
        with k.loop(0, most([span.pieces for span in spans]), work.loads) as first:
            for place, span, state in zip(places, spans, states, strict=True):
                start = Cursor.start(work.pieces).at([span.first_piece, *place[1:]])
                pieces = (first + n for n in range(work.loads))
                tiles: list[list[Element]] = [
                    start.moved(0, n).elements(k, -1, n < span.pieces) for n in pieces
                ]
                state.set(several.combine(state.get(), merged.summarize(tiles)))

    for flat, place, span, state, good in zip(flats, places, spans, states, sound, strict=True):
        extras, (ok,) = Cursor.start(work.operands).at(place).read(k, -1), good.get()
        pairs = zip(several.split(state.get()), extras, strict=True)
        results = [work.finish(own, span.length, *extra) for own, extra in pairs]
        fill = [filler(k, output) for output in work.outputs]
        exists = flat < work.runs.total
        exists = exists & (span.length > 0) if bags.pieces_first else exists
        outputs = Cursor.start(work.outputs).at(place)
        outputs.write(k, -1, results, exists & ok)
        outputs.write(k, -1, [fill] * k.run, exists & ~ok)
        if bags.complete:
            last = place[0] == bags.entries - 2
            ok &= ((place[0] != 0) | (span.start == 0)) & (
                ~last | (span.start + span.length == bags.total)
            )
        table.raise_alarm(k, ~ok)
