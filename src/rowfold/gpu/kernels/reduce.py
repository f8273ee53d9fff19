"""The reduce skeleton: a team of threads walks each row, or each run of columns."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from rowfold.codegen.arguments import Number, Operand
from rowfold.codegen.emitter import Cursor, is_fixed
from rowfold.gpu import tuning
from rowfold.gpu.codegen.memory import WIDEST_ACCESS, PrefixMask
from rowfold.gpu.codegen.thread_groups import Gpu
from rowfold.gpu.kernels.blocks import (
    Space,
    StateArray,
    flattened,
    operands,
    picked,
    run_length,
    space,
    submit,
)
from rowfold.gpu.tuning import reduce as walks
from rowfold.numerics.accumulators import Accumulator, Element, State, tree
from rowfold.planning.job import Job
from rowfold.planning.views import ceil_div
from rowfold.planning.work import ChunkTail, Reduction
from rowfold.scalars.tracing import Bound
from rowfold.scalars.values import Scalar, Value, primitive, select
from rowfold.support.dtypes import INT32


class Transposed(NamedTuple):
    """A team's rows are neighbours along this kept axis, as their results are in memory."""

    axis: int
    size: Any


class ReduceParams(NamedTuple):
    accumulator: Accumulator
    finish: Bound
    inputs: tuple[Operand, ...]
    operands: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    kept: Space
    reduced: Space
    walk: walks.ReduceConfig
    turned: Transposed | None
    chunk_tail: Any
    inner: Any  # elements for each index of the first reduced axis
    unaligned: Any  # if rows start anywhere but are read in aligned runs, their length
    dealt: Any  # if elements are read one by one, the length of the runs that members take in turn


def _column_run(work: Reduction) -> int:
    return walks.column_run(work, run_length(work.inputs[0], work.kept - 1))


def chunk_length(work: Reduction) -> int:
    return walks.column_chunk(work, _column_run(work)) if work.by_columns else walks.ROW_CHUNK


def realigns(work: Reduction) -> bool:
    """Whether to read rows in aligned runs, which makes the order of combining follow addresses."""
    lead, *others = work.inputs
    if (
        work.batch_invariant
        or work.by_columns
        or not work.accumulator.commutative
        or lead.strides[-1] != 1
    ):
        return False
    end = work.chunk_tail.end if work.chunk_tail else 0
    edges = (lead.shape[-1], lead.offset, end, *lead.strides[:-1])
    access = math.gcd(lead.alignment, *(edge * lead.dtype.itemsize for edge in edges))
    return all(view.kind != "memory" for view in others) and walks.gains_from_realigning(
        work, access
    )


def _turned(work: Reduction) -> Transposed | None:
    axis = work.result_axis
    if axis is None or not (work.accumulator.commutative and walks.turns(work, axis)):
        return None
    return Transposed(axis, Number(work.shape[axis]))


def plan(job: Job, work: Reduction) -> None:
    kept, reduced, lead = work.shape[: work.kept], work.shape[work.kept :], work.inputs[0]
    turned, unaligned, dealt, across, along = _turned(work), None, None, 1, 1
    if work.by_columns:
        across = 1 if turned else _column_run(work)
        walk = walks.down_columns(work, across)
    elif len(reduced) == 1 and realigns(work):
        along, unaligned = WIDEST_ACCESS // lead.dtype.itemsize, Number(work.count)
        walk = walks.along_rows(work, along, realigned=True)
    elif not work.batch_invariant and tuning.is_tiny(math.prod(kept), work.count):
        walk = walks.TINY
    else:
        along = run_length(
            lead, -1, *[work.chunk_tail.end] if work.chunk_tail and not reduced[1:] else []
        )
        walk = walks.along_rows(work, along, realigned=False)
        if work.batch_invariant and len(work.inputs) == 1 and lead.size <= tuning.FEW_ELEMENTS:
            walk, dealt, along = walks.by_elements(walk, along), Number(along), 1
    lanes = work.kept - 1, across
    inputs = operands(work.inputs, *(lanes if work.by_columns else (-1, along)))
    if unaligned:
        inputs = (inputs[0]._replace(alignment=WIDEST_ACCESS), *inputs[1:])
    if turned:
        axis, lanes, held = turned.axis, (turned.axis, 1), max(walk.loads, walk.bulk_loads) * along
        walk = walk._replace(rows=walks.turned_rows(work, axis, held * walk.teams.size))
        kept = (*kept[:axis], ceil_div(kept[axis], walk.rows), *kept[axis + 1 :])
    arguments = ReduceParams(
        work.accumulator, work.finish, inputs, operands(work.operands, *lanes),
        operands(work.outputs, *lanes), space(kept, across), space(reduced, along), walk, turned,
        work.chunk_tail and ChunkTail(operands([work.chunk_tail.start], work.kept - 1, 1)[0], Number(work.chunk_tail.end)),
        Number(math.prod(reduced[1:])), unaligned, dealt,
    )  # fmt: skip
    blocks = ceil_div(arguments.kept.total.value, walk.teams.count * (1 if turned else walk.rows))
    views, registers = [*work.inputs, *work.operands, *work.outputs], walks.registers(work, across)
    submit(job, reduce, blocks, walk.teams.threads, views, arguments, registers=registers)


class _Row(NamedTuple):
    start: Cursor
    length: Value  # in runs


def _whole_row(work: ReduceParams, place: list[Value]) -> tuple[Cursor, Value]:
    """Its start, and its length in elements."""
    count = work.reduced.total * work.reduced.run if work.unaligned is None else work.unaligned
    if work.chunk_tail is not None:
        (first,) = Cursor.start([work.chunk_tail.start]).at(place).offsets
        count = primitive(
            "minimum", count, primitive("minimum", work.chunk_tail.end - first, count) * work.inner
        )
    return Cursor.start(work.inputs).at(place), count


def _without_edges(k: Gpu, work: ReduceParams, start: Cursor, count: Value) -> tuple[_Row, State]:
    """The aligned runs of a row, and the state of what lies around them: an element to a member."""
    lead, run, (_, rank) = start.operands[0], work.reduced.run, k.place_in(work.walk.teams)
    position = k.index((lead.base // lead.dtype.itemsize).astype(INT32) % run) + start.offsets[0]
    head = primitive("minimum", -position % run, count)
    body, k.run = (count - head) // run, 1
    tail = head + body * run + rank
    edges = start.moved(-1, rank).elements(k, -1, rank < head)
    edges += start.moved(-1, tail).elements(k, -1, tail < count)
    return _Row(start.moved(-1, head), body), work.accumulator.reduce_tile(edges)


def _state(k: Gpu, work: ReduceParams, places: list[list[Value]]) -> State:
    """Of this thread's share of each row."""
    walk, teams, total = work.walk, work.walk.teams, work.reduced.total
    every = StateArray(work.accumulator, work.kept.run * walk.rows)
    whole, initial = [_whole_row(work, place) for place in places], every.identity(k)
    if work.unaligned is None:
        rows = [_Row(start, count // work.reduced.run) for start, count in whole]
    else:
        rows, edges = map(list, zip(*(_without_edges(k, work, *row) for row in whole), strict=True))
        initial = tuple(map(k.splat, flattened(edges)))
    k.run = work.kept.run * work.reduced.run

    def one_round(base: Scalar, loads: int, sure: int) -> State:
        summary = flattened([_summary(k, work, row, base, loads, sure) for row in rows])
        return (
            summary if work.accumulator.commutative else k.team_scan(teams, summary, every.combine)
        )

    if walk.sure is not None:
        state = tuple(map(k.splat, one_round(0, walk.loads, walk.sure)))
        return state if work.unaligned is None else every.combine(initial, state)
    running = k.variable(*initial)

    def absorb(start: Scalar, stop: Value, loads: int, sure: int) -> None:
        with k.loop(start, stop, teams.size * loads) as base:
            running.set(every.combine(running.get(), one_round(base, loads, sure)))

    bulk: Scalar = 0
    if walk.bulk_loads:
        shortest = tree(functools.partial(primitive, "minimum"), [count for _, count in whole])
        if work.chunk_tail and teams.count > 1:
            shortest = -k.largest(k.splat(-shortest))  # a scalar, if there is one chunk
        runs = shortest // work.reduced.run - int(work.unaligned is not None)
        bulk = primitive("maximum", runs, 0) & -(teams.size * walk.bulk_loads)
        absorb(0, bulk, walk.bulk_loads, walk.bulk_loads)
    absorb(bulk, total, walk.loads, 0)
    return running.get()


def _summary(k: Gpu, work: ReduceParams, row: _Row, base: Scalar, loads: int, sure: int) -> State:
    """Of what this thread reads of one row in one round. The first `sure` loads need no mask."""
    teams, in_order, kept = (
        work.walk.teams,
        not work.accumulator.commutative,
        len(work.kept.inner) + 1,
    )
    # Loads coalesce best where neighbours go to neighbouring threads, but that reorders.
    apart = loads if in_order else 1 if work.dealt is None else work.dealt
    first = base + k.index(k.place_in(teams)[1]) * apart
    if in_order and teams.axis and not work.reduced.inner:
        return _summary_of_tile(k, work, row, first, loads, sure)
    runs: list[list[Element]] = []
    for load in range(loads):
        ahead: Scalar = load * (1 if in_order else teams.size)
        if work.dealt is not None:  # load // dealt whole turns of the team, then load % dealt
            ahead -= (load & (work.dealt - 1)) * (teams.size - 1)
        fetched, valid = (None, None) if load < sure else k.both_masks(row.length - first, ahead)
        cursor = row.start.at(work.reduced.indices(k, first + ahead), kept)
        # Unmasked, an operand that is the same all along the row is loaded only once.
        masks = [
            None if all(is_fixed(s, 0) for s in o.strides[kept:]) else fetched for o in work.inputs
        ]
        axis = kept - 1 if teams.axis == 0 else -1
        lanes = (cursor.part(n, n + 1).read(k, axis, mask) for n, mask in enumerate(masks))
        elements = [Element(flattened(values), valid) for values in zip(*lanes, strict=True)]
        runs += [elements] if teams.axis == 0 else [[element] for element in elements]
    several, size = StateArray(work.accumulator, work.kept.run), work.walk.tile * k.run or len(runs)
    tiles = [several.reduce_tile(runs[n : n + size]) for n in range(0, len(runs), size)]
    return functools.reduce(several.combine, tiles)


def _summary_of_tile(
    k: Gpu, work: ReduceParams, row: _Row, first: Value, loads: int, sure: int
) -> State:
    """Of a stretch that the team reads in memory order and then deals out."""
    run, k.run = work.reduced.run, work.reduced.run * loads
    left = row.length - first
    values = row.start.moved(-1, first * run).read(
        k, -1, PrefixMask(k.index(k.run) if sure else left * run, run)
    )
    masks = [None if load < sure else left > load for load in range(loads)]
    return work.accumulator.reduce_tile([Element(v, masks[n // run]) for n, v in enumerate(values)])


def _place(k: Gpu, work: ReduceParams, number: Scalar) -> tuple[list[Value], Value]:
    """Of one of a team's rows; and how many rows exist from there on, if any."""
    teams, rows = work.walk.teams, work.walk.rows
    team = k.place_in(teams)[0] if teams.count > 1 else 0
    flat = (k.block if work.turned else k.block * rows + number) * teams.count + team
    place, left = work.kept.indices(k, work.kept.clamped(flat)), work.kept.total - flat
    if work.turned:
        axis, size = work.turned
        index = place[axis] * rows + number
        place[axis], left = primitive("minimum", index, size - 1), select(left > 0, size - index, 0)
    return place, left


def reduce(k: Gpu, work: ReduceParams) -> None:
    teams, rows = work.walk.teams, work.walk.rows
    state = _state(k, work, [_place(k, work, n)[0] for n in range(rows)])
    if work.accumulator.commutative:
        state = StateArray(work.accumulator, work.kept.run * rows).team_total(k, teams, state)

    def finish(state: State, place: Sequence[Value], axis: int, mask: Value | PrefixMask) -> None:
        states = StateArray(work.accumulator, k.run).split(state)
        extras = Cursor.start(work.operands).at(place)
        runs = extras.read(k, axis, mask if isinstance(mask, PrefixMask) else None)
        results = [work.finish(s, *extra) for s, extra in zip(states, runs, strict=True)]
        Cursor.start(work.outputs).at(place).write(k, axis, results, mask)

    if work.turned and teams.size == 1:
        k.run, (place, left) = rows, _place(k, work, 0)
        return finish(state, place, work.turned.axis, PrefixMask(left, 1))
    # The members share the team's rows out, from the last member down, and finish them side by side.
    totals = StateArray(work.accumulator, rows).split(state)
    k.run, turn = work.kept.run, teams.size - 1 - k.place_in(teams)[1]
    for first in range(0, rows, teams.size):
        shared = totals[first : first + teams.size]
        mine = picked(turn, shared)
        place, left = _place(k, work, first + turn if len(shared) > 1 else first)
        finish(mine, place, len(place) - 1, (turn <= len(shared) - 1) & (left > 0))
