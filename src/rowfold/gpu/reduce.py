"""The reduce skeleton: a team of threads walks each row, or each run of columns."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from rowfold.formulas.statistics import Element, Statistic
from rowfold.formulas.tracing import Bound
from rowfold.formulas.values import primitive
from rowfold.gpu import tuning
from rowfold.gpu.blocks import Several, Space, operands, run_length, space, submit
from rowfold.gpu.memory import Gpu, Teams
from rowfold.planning.arguments import Number, Operand
from rowfold.planning.backend import Ragged, Reduction
from rowfold.planning.emitter import Cursor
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
    loads: int  # that a thread has in flight
    ragged: Any
    inner: Any  # elements for each index of the first reduced axis


def plan(job: Job, work: Reduction) -> None:
    kept, reduced, across = work.shape[: work.kept], work.shape[work.kept :], work.kept - 1
    if work.by_columns:
        run = min(run_length(work.inputs[0], across), tuning.most_columns(work.statistic))
        teams, loads = tuning.column_teams(kept[-1] // run, work.count, run, work.steady)
        spaces, inputs = (space(kept, run), space(reduced)), operands(work.inputs, across, run)
    else:
        ends = [work.ragged.end] if work.ragged and len(reduced) == 1 else []
        run = run_length(work.inputs[0], -1, *ends)
        teams, loads = tuning.row_teams(work.count // run, run)
        spaces, inputs = (space(kept), space(reduced, run)), operands(work.inputs, -1, run)
    arguments = Arguments(
        work.statistic, work.finish, inputs, operands(work.operands, across, spaces[0].run),
        operands(work.outputs, across, spaces[0].run), *spaces, teams, loads,
        work.ragged and Ragged(*operands([work.ragged.start], across, 1), Number(work.ragged.end)),  # type: ignore[arg-type]
        Number(math.prod(reduced[1:])),
    )  # fmt: skip
    blocks = ceil_div(spaces[0].total.value, teams.count)
    views = [*work.inputs, *work.operands, *work.outputs]
    submit(job, reduce, blocks, teams.rows * teams.columns, views, arguments)


def reduce(k: Gpu, work: Arguments) -> None:
    teams, by_columns, in_order = work.teams, work.teams.axis == 0, not work.statistic.commutative
    several, (team, rank) = Several(work.statistic, work.kept.run), k.place_in(teams)
    own = k.block * teams.count + team
    place = work.kept.indices(k, work.kept.clamped(own))
    across, start = len(place) - 1, Cursor.start(work.inputs).at(place)
    length = work.reduced.total
    if work.ragged is not None:
        (first,) = Cursor.start([work.ragged.start]).at(place).offsets
        left = primitive("minimum", work.ragged.end - first, length * work.reduced.run)
        length = primitive("minimum", length, left * work.inner // work.reduced.run)

    k.run = work.kept.run * work.reduced.run
    state = k.variable(*several.identity(k))
    with k.loop(0, work.reduced.total, teams.size * work.loads) as base:
        runs: list[list[Element]] = []
        for load in range(work.loads):
            # Loads coalesce best where neighbours go to neighbouring threads, but that reorders.
            flat = base + (rank * work.loads + load if in_order else rank + load * teams.size)
            cursor = start.at(work.reduced.indices(k, flat), across + 1)
            elements = cursor.elements(k, across if by_columns else -1, flat < length)
            runs += [elements] if by_columns else [[element] for element in elements]
        summary = several.summarize(runs)
        summary = k.team_scan(teams, summary, several.combine) if in_order else summary
        state.set(several.combine(state.get(), summary))

    totals = state.get() if in_order else several.team_total(k, teams, state.get())
    k.run = work.kept.run
    extras = Cursor.start(work.operands).at(place).read(k, across)
    results = [
        work.finish(s, *extra) for s, extra in zip(several.split(totals), extras, strict=True)
    ]
    mask = (rank == teams.size - 1) & (own < work.kept.total)
    Cursor.start(work.outputs).at(place).write(k, across, results, mask)
