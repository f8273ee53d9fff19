"""The scan skeleton: threads scan neighbouring elements in registers, then teams scan the totals.

A team walks its whole row where there are enough rows. Otherwise each block takes one tile and gets
the state before it through `lookback`. Memory is passed over once either way.
"""

from __future__ import annotations

import math
from itertools import accumulate
from typing import Any, NamedTuple

from rowfold.codegen.arguments import Number, Operand
from rowfold.codegen.emitter import Cursor
from rowfold.gpu import tuning
from rowfold.gpu.codegen.memory import PrefixMask
from rowfold.gpu.codegen.thread_groups import Gpu, ThreadGroups
from rowfold.gpu.kernels.blocks import Space, StateArray, operands, run_length, space, submit
from rowfold.gpu.kernels.lookback import Lookback, plan_lookback
from rowfold.gpu.tuning import scan as tiles
from rowfold.numerics.accumulators import Accumulator, Element, State
from rowfold.planning.job import Job
from rowfold.planning.views import View, as_one_axis, ceil_div, power_of_two_above
from rowfold.planning.work import Scan
from rowfold.scalars.tracing import Bound
from rowfold.scalars.values import Scalar, Value, primitive, select


class ScanParams(NamedTuple):
    accumulator: Accumulator
    finish: Bound
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    exclusive: bool
    kept: Space
    length: Any
    teams: ThreadGroups
    steps: int  # along the axis, for each thread
    interleaved: int  # how many sequences alternate along the axis, each with a step in turn
    grain: int  # what the length is a multiple of, where runs lie along the axis; else 0
    loops: bool
    lookback: Lookback | None
    replays: bool  # threads total their elements first and scan them last, and so hold no states
    period: int  # if a thread's steps are several short rows, their length


def plan(job: Job, work: Scan) -> None:
    views = [*work.inputs, *work.outputs]
    *_, rows, length = views[0].shape
    size = max(view.dtype.itemsize for view in views)
    bundle = 0 if work.by_columns else tiles.bundled_rows(views[0], size)
    if not bundle or as_one_axis(views, -2, -1, length) is None:
        return _plan_lines(job, work, views)
    axis, whole = len(views[0].shape) - 2, rows - rows % bundle
    bundles = [
        view.with_axes(axis, axis + 2, (rows // bundle, bundle * length), (bundle * outer, inner))
        for view in views
        for outer, inner in [view.strides[-2:]]
    ]
    _plan_lines(job, work, bundles, length)
    if whole < rows:
        _plan_lines(job, work, [view.sliced(axis, whole, rows) for view in views])


def _plan_lines(job: Job, work: Scan, views: list[View], period: int = 0) -> None:
    by_columns, interleaved = work.by_columns, 1
    if by_columns and (packed := as_one_axis(views, -1, -2, tiles.NARROW)):
        views, by_columns, interleaved = packed, False, views[0].shape[-2]
    lead, count = views[0], len(work.inputs)
    kept, length = lead.shape[:-1], lead.shape[-1]
    processors = job.backend.driver.processors  # type: ignore[attr-defined]
    state_bytes = sum(
        max(part.itemsize, 4) for part in work.accumulator.identity[: work.accumulator.tuning_size]
    )
    across, run = by_columns and kept[-1] > tiles.NARROW, 1
    tiny = not (by_columns or period) and tuning.is_tiny(math.prod(kept), length)
    words = sum(1 + (view.dtype.kind == "c") for view in work.inputs if view.kind == "memory")
    size = lead.dtype.itemsize
    every = tiles.Lines(math.prod(kept), length, size, state_bytes, words, processors)
    if period:
        teams, steps, walks = ThreadGroups.of_rows(1, tuning.THREADS), length, True
    elif across:
        run = tiles.column_run(every, run_length(lead, -2), work.accumulator.tuning_size)
        teams, steps, walks = tiles.down_columns(every, kept[-1], run)
    elif by_columns:
        teams, steps, walks = tiles.down_few_columns(every, kept[-1])
    else:
        teams, steps, walks = tiles.TINY if tiny else tiles.along_rows(every)
    lines = space(kept, run)
    # Where a state is larger than its element, it pays to hold the elements instead.
    replays = len(work.accumulator.identity) > words
    if interleaved > 1:
        steps = max(steps, 8) // interleaved * interleaved
    blocks, rounds = ceil_div(lines.total.value, teams.count), ceil_div(length, teams.size * steps)
    lookback = None
    if rounds > 1 and not walks:
        lookback = plan_lookback(
            job, StateArray(work.accumulator, run * interleaved), blocks, rounds, teams
        )
        blocks *= rounds
    grain = 0 if across else 1 if tiny else math.gcd(length, steps, power_of_two_above(steps))
    lane = (-2, run) if across else (-1, grain)
    arguments = ScanParams(
        work.accumulator, work.finish, operands(views[:count], *lane), operands(views[count:], *lane),
        work.exclusive, lines, Number(length), teams, steps, interleaved, grain,
        tiny or (rounds > 1 and walks), lookback, replays, period,
    )  # fmt: skip
    submit(job, scan, blocks, teams.threads, views, arguments)


def scan(k: Gpu, work: ScanParams) -> None:
    teams = work.teams
    several, (team, rank) = (
        StateArray(work.accumulator, work.kept.run * work.interleaved),
        k.place_in(teams),
    )
    tile, block = (0, k.block) if work.lookback is None else work.lookback.take_ticket(k)
    own = block * teams.count + team
    exists, count = own < work.kept.total, len(work.inputs)
    line = Cursor.start([*work.inputs, *work.outputs]).at(
        work.kept.indices(k, work.kept.clamped(own))
    )

    def own_steps(left: Value) -> PrefixMask:
        return PrefixMask(
            left if k.run == work.steps else primitive("minimum", left, work.steps), work.grain
        )

    def read(first: Value) -> list[list[Element]]:
        """The thread's elements, step by step."""
        cursor = line.part(0, count).moved(-1, first)
        if work.grain:
            k.run = power_of_two_above(work.steps)
            run = cursor.read(k, -1, own_steps(work.length - first))
            rows = [run[n : n + work.interleaved] for n in range(0, work.steps, work.interleaved)]
        else:
            k.run = work.kept.run
            rows = [
                cursor.moved(-1, n).read(k, -2, first + n < work.length) for n in range(work.steps)
            ]
        # What lies past the end only reaches later results, so it needs no masking.
        return [list(map(Element, row)) for row in rows]

    def write(first: Value, states: list[State]) -> None:
        cursor, left = line.part(count).moved(-1, first), select(exists, work.length - first, 0)
        results = [[work.finish(state) for state in several.split(row)] for row in states]
        if work.grain:
            k.run, run = (
                power_of_two_above(work.steps),
                [result for row in results for result in row],
            )
            cursor.write(k, -1, run + run[: k.run - work.steps], own_steps(left))
            return
        k.run = work.kept.run
        for n, row in enumerate(results):
            cursor.moved(-1, n).write(k, -2, row, left > n)

    def advance(start: Scalar, carry: State | None) -> State:
        """Scan one tile. Returns the state at the end of each thread's share."""
        first = k.index(rank) * work.steps + start
        steps = read(first)
        if work.replays:
            total = several.reduce_tile(steps)
        else:
            states = [several.reduce_tile([step]) for step in steps]
            *_, total = states = list(accumulate(states, several.combine))
        before, through = k.team_prefixes(teams, total, several.combine, several.identity(k))
        if work.lookback is not None:
            carry = work.lookback.exchange(k, several, teams, tile, own, through)
        before = before if carry is None else several.combine(carry, before)
        alone = carry is None and teams.size == 1
        if work.replays:
            head = several.reduce_tile(steps[:1]) if alone else several.advance(before, steps[0])
            states = list(accumulate(steps[1:], several.advance, initial=head))
        elif not alone:
            states = [several.combine(before, state) for state in states]
        if teams.size == 1 and work.loops and not work.grain:
            k.barrier()  # warps that share a sector must write it at the same time
        write(first, [before, *states[:-1]] if work.exclusive else states)
        return several.combine(before, total)

    if work.period:
        start, ends = k.index(0), slice(0, -1) if work.exclusive else slice(1, None)
        states = [several.reduce_tile([step]) for step in read(start)]
        rows = (states[n : n + work.period] for n in range(0, work.steps, work.period))
        scanned = ([several.identity(k), *accumulate(row, several.combine_few)] for row in rows)
        return write(start, [state for row in scanned for state in row[ends]])
    if not work.loops:
        advance(tile * (teams.size * work.steps), None)
        return
    carry = k.variable(*several.identity(k))
    with k.loop(0, work.length, teams.size * work.steps) as start:
        carry.set(k.from_last(teams, advance(start, carry.get())))
