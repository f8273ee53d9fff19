"""The reduce skeleton: a team of threads walks each row, or each run of columns."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from rowfold.formulas.statistics import Element, State, Statistic
from rowfold.formulas.tracing import Bound
from rowfold.formulas.values import Scalar, Value, primitive, select
from rowfold.gpu import tuning
from rowfold.gpu.blocks import Several, Space, flattened, operands, run_length, space, submit
from rowfold.gpu.memory import WIDEST_ACCESS, Gpu, Teams
from rowfold.planning.arguments import Number, Operand
from rowfold.planning.backend import Reduction
from rowfold.planning.emitter import Cursor, is_fixed
from rowfold.planning.job import Job
from rowfold.planning.views import ceil_div


class Arguments(NamedTuple):
    statistic: Statistic
    finish: Bound
    inputs: tuple[Operand, ...]
    operands: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    kept: Space
    reduced: Space
    teams: Teams
    loads: int  # that a thread has in flight for each row
    rows: int  # that a team takes
    ragged: Any
    window: int  # if rows start anywhere, the length of the aligned runs that they are read in
    inner: Any  # elements for each index of the first reduced axis


def _column_run(work: Reduction) -> int:
    return tuning.column_run(work.statistic, run_length(work.inputs[0], work.kept - 1))


def chunk_length(work: Reduction) -> int:
    return tuning.column_chunk(work, _column_run(work)) if work.by_columns else tuning.ROW_CHUNK


def realigns(work: Reduction) -> bool:
    """Whether to read rows in aligned runs, which makes the order of combining follow addresses."""
    lead, *others = work.inputs
    run = WIDEST_ACCESS // lead.dtype.itemsize
    return (
        work.statistic.commutative
        and not (work.steady or work.by_columns or any(view.kind == "memory" for view in others))
        and lead.dtype.itemsize < 4
        and (lead.alignment, lead.strides[-1]) == (WIDEST_ACCESS, 1)
        and lead.reach[0] >= 0
        and lead.shape[-1]
        >= 4 * run * run  # a team then has a member for each element of a last run
        and any(
            n % run
            for n in (
                lead.shape[-1],
                lead.offset,
                *lead.strides[:-1],
                work.ragged.end if work.ragged else 0,
            )
        )
    )


def plan(job: Job, work: Reduction) -> None:
    kept, reduced, across = work.shape[: work.kept], work.shape[work.kept :], work.kept - 1
    window = (
        WIDEST_ACCESS // work.inputs[0].dtype.itemsize
        if len(reduced) == 1 and realigns(work)
        else 0
    )
    if work.by_columns:
        run, rows = _column_run(work), 1
        teams, loads = tuning.column_teams(work, run)
        spaces, inputs = (space(kept, run), space(reduced)), operands(work.inputs, across, run)
    elif not (work.steady or window) and tuning.is_tiny(math.prod(kept), work.count):
        teams, loads, rows = tuning.TINY_TEAMS, tuning.TINY_STEPS, 1
        spaces, inputs = (space(kept), space(reduced)), operands(work.inputs, -1, 1)
    else:
        ends = [work.ragged.end] if work.ragged and len(reduced) == 1 else []
        run = window or run_length(work.inputs[0], -1, *ends)
        teams, loads, rows = tuning.row_teams(
            work.count // run, run * work.inputs[0].dtype.itemsize, len(work.statistic.identity)
        )
        rows = rows if work.statistic.commutative else 1
        spaces, inputs = (space(kept), space(reduced, run)), operands(work.inputs, -1, run)
        if window:
            spaces, inputs = (
                (spaces[0], space(reduced)),
                (inputs[0]._replace(alignment=WIDEST_ACCESS), *inputs[1:]),
            )
    arguments = Arguments(
        work.statistic, work.finish, inputs, operands(work.operands, across, spaces[0].run),
        operands(work.outputs, across, spaces[0].run), *spaces, teams, loads, rows,
        work.ragged and work.ragged.for_kernel(operands([work.ragged.start], across, 1)[0]), window,
        Number(math.prod(reduced[1:])),
    )  # fmt: skip
    blocks = ceil_div(spaces[0].total.value, teams.count * rows)
    views = [*work.inputs, *work.operands, *work.outputs]
    submit(job, reduce, blocks, teams.rows * teams.columns, views, arguments)


def _is_constant(operand: Operand, kept: int) -> bool:
    return all(is_fixed(stride, 0) for stride in operand.strides[kept:])


def _length(work: Arguments, place: list[Value]) -> Value:
    """Of a row, in runs."""
    if work.ragged is None:
        return work.reduced.total
    (first,) = Cursor.start([work.ragged.start]).at(place).offsets
    left = primitive("minimum", work.ragged.end - first, work.reduced.total * work.reduced.run)
    return primitive("minimum", work.reduced.total, left * work.inner // work.reduced.run)


def _realigned_state(k: Gpu, work: Arguments, place: list[Value]) -> State:
    """The first run starts early, inside the array; what follows the last is read singly."""
    statistic, members, (_, rank) = work.statistic, work.teams.size, k.place_in(work.teams)
    row = Cursor.start(work.inputs).at(place)
    skip = k.index(row.offsets[0]) % work.window
    row, end = row.moved(-1, -skip), skip + _length(work, place)
    whole, k.run = end - end % work.window, 1
    tail = row.moved(-1, whole + rank).elements(
        k, -1, (whole + rank < end) & (whole + rank >= skip)
    )
    state, k.run = k.variable(*map(k.spread, statistic.summarize(tail))), work.window
    with k.loop(0, work.reduced.total, members * work.loads * k.run) as base:
        tile = []
        for load in range(work.loads):
            first = base + (rank + load * members) * k.run
            for lane, (values, inside) in enumerate(
                row.moved(-1, first).elements(k, -1, first < whole)
            ):
                tile.append(Element(values, inside if load else inside & (first + lane >= skip)))
        state.set(statistic.combine(state.get(), statistic.summarize(tile)))
    return state.get()


def _state(k: Gpu, work: Arguments, places: list[list[Value]]) -> State:
    """Of this thread's share of each row."""
    if work.window:
        return flattened([_realigned_state(k, work, place) for place in places])
    one, every = (Several(work.statistic, work.kept.run * rows) for rows in (1, work.rows))
    k.run = work.kept.run * work.reduced.run
    state = k.variable(*every.identity(k))
    with k.loop(0, work.reduced.total, work.teams.size * work.loads) as base:
        summary = flattened([_summary(k, work, one, place, base) for place in places])
        if not work.statistic.commutative:
            summary = k.team_scan(work.teams, summary, every.combine)
        state.set(every.combine(state.get(), summary))
    return state.get()


def _summary(k: Gpu, work: Arguments, several: Several, place: list[Value], base: Value) -> State:
    """Of what this thread reads of one row in one round."""
    teams, by_columns, in_order = work.teams, work.teams.axis == 0, not work.statistic.commutative
    (_, rank), length = k.place_in(teams), _length(work, place)
    runs: list[list[Element]] = []
    axis = len(place) - 1 if by_columns else -1
    for load in range(work.loads):
        # Loads coalesce best where neighbours go to neighbouring threads, but that reorders.
        flat = (
            base
            + (rank * work.loads if in_order else rank)
            + load * (1 if in_order else teams.size)
        )
        cursor = Cursor.start(work.inputs).at([*place, *work.reduced.indices(k, flat)])
        # Unmasked, an operand that is the same all along the row is loaded only once.
        masks = [None if _is_constant(o, len(place)) else flat < length for o in work.inputs]
        lanes = zip(
            *(cursor.part(n, n + 1).read(k, axis, mask) for n, mask in enumerate(masks)),
            strict=True,
        )
        elements = [Element(flattened(values), flat < length) for values in lanes]
        runs += [elements] if by_columns else [[element] for element in elements]
    return several.summarize(runs)


def reduce(k: Gpu, work: Arguments) -> None:
    teams, in_order, (team, rank) = (
        work.teams,
        not work.statistic.commutative,
        k.place_in(work.teams),
    )
    one, every = (Several(work.statistic, work.kept.run * rows) for rows in (1, work.rows))

    def row(number: Scalar) -> Value:
        return (k.block * work.rows + number) * teams.count + team

    state = _state(
        k, work, [work.kept.indices(k, work.kept.clamped(row(n))) for n in range(work.rows)]
    )
    totals = Several(work.statistic, work.rows).split(
        state if in_order else every.team_total(k, teams, state)
    )

    # The members share the team's rows out, from the last member down, and finish them side by side.
    k.run, turn = work.kept.run, teams.size - 1 - rank
    for first in range(0, work.rows, teams.size):
        mine, *others = totals[first : first + teams.size]
        for n, other in enumerate(others, 1):
            mine = tuple(select(turn == n, a, b) for a, b in zip(other, mine, strict=True))
        own = row(first + turn) if others else row(first)
        place = work.kept.indices(k, work.kept.clamped(own))
        extras = Cursor.start(work.operands).at(place).read(k, len(place) - 1)
        results = [work.finish(s, *extra) for s, extra in zip(one.split(mine), extras, strict=True)]
        mask = (turn <= len(others)) & (own < work.kept.total)
        Cursor.start(work.outputs).at(place).write(k, len(place) - 1, results, mask)
