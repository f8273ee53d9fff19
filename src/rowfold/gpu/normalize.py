"""The normalize skeleton: a team holds its row in registers, or reads it again from cache."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from rowfold.dtypes import FLOAT64
from rowfold.formulas.norms import MOST_GUESSES, Guess, Pass
from rowfold.formulas.statistics import Element, State
from rowfold.formulas.values import Scalar, Value, select
from rowfold.gpu import tuning
from rowfold.gpu.blocks import Space, operands, run_length, space, submit
from rowfold.gpu.memory import Gpu, Teams
from rowfold.planning.arguments import Number, Operand, Slot
from rowfold.planning.backend import Normalization
from rowfold.planning.emitter import Cursor, Variable, is_fixed, stacked
from rowfold.planning.job import Job
from rowfold.planning.views import View, ceil_div, regroup


class Arguments(NamedTuple):
    formulas: Pass
    eps: Operand
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    factors: tuple[Operand, ...]
    parts: tuple[Operand, ...]  # of the column sums, one row for each team
    stack: tuple[Any, ...]
    rows: Space
    row: Space
    teams: Teams
    loads: int
    whole_loads: int | None  # how many need no mask; None if the row does not fit in registers
    team_count: Any
    ahead: Any  # how many rows on to prefetch


def _by_flat_index(views: Sequence[View], kept: int, run: int) -> tuple[Operand, ...]:
    """For the indices that `_shares` gives. A row that is one stretch needs only the last of them."""

    def restrided(view: View) -> View:
        rank, step = len(view.shape), view.strides[-1]
        if regroup([view], range(kept, rank))[1] == (1,):
            return view.with_axes(kept, rank, (1,) * (rank - kept + 1), (*(0,) * (rank - kept), step))
        return view.with_axes(rank - 1, rank, (1, 1), (-step, step))

    pairs = zip(operands(views, -1, run), operands(map(restrided, views), -1, run), strict=True)
    return tuple(new._replace(alignment=old.alignment) for old, new in pairs)


def plan(job: Job, work: Normalization) -> list[View]:
    shape, run, formulas = work.inputs[0].shape, run_length(work.inputs[0], -1), work.formulas
    rows, runs = math.prod(shape[: work.kept]), math.prod(shape[work.kept :]) // run
    teams, loads = tuning.norm_teams(runs, run, work.inputs[0].dtype.itemsize, formulas.column_sums > 0)
    blocks, threads = ceil_div(rows, teams.rows), teams.rows * teams.columns
    if formulas.column_sums:
        processors = job.backend.driver.processors  # type: ignore[attr-defined]
        blocks = min(ceil_div(blocks, 4), tuning.summing_blocks(threads, processors))
    part_shape = (blocks * teams.rows, *shape[work.kept :])
    parts = [job.scratch(part_shape, formulas.dtype) for _ in range(formulas.column_sums)]
    arguments = Arguments(
        formulas, operands([work.eps], 0, 1)[0], _by_flat_index(work.inputs, work.kept, run),
        _by_flat_index(work.outputs, work.kept, run), operands(work.factors, -1, 1), _by_flat_index(parts, 1, run),
        tuple(map(Slot, work.stack)), space(shape[: work.kept]), space(shape[work.kept :], run),
        teams, loads, runs // teams.columns if runs <= teams.columns * loads else None,
        Number(part_shape[0]) if parts else None,
        Number(part_shape[0]) if parts and tuning.SUMMED_AHEAD else Number(ceil_div(tuning.NORM_AHEAD << 20, runs * run * work.inputs[0].dtype.itemsize)) if tuning.NORM_AHEAD else None,
    )  # fmt: skip
    submit(job, normalize, blocks, threads, [*work.inputs, *work.outputs], arguments)
    return parts


class _Piece(NamedTuple):
    """One run of a thread's share of a row."""

    cursor: Cursor
    mask: Value | None
    measured: list[tuple[Any, ...]]


def _shares(
    k: Gpu, work: Arguments, base: Scalar = 0
) -> Iterator[tuple[list[Value], Value | None]]:
    """Where in a row each of this thread's runs is, and whether it exists.

    The innermost index comes as two flat ones: of the start of its stretch, and of the run.
    """
    _, rank = k.place_in(work.teams)
    for load in range(work.loads):
        flat = k.index(rank) + (base + load * work.teams.columns)
        *outer, inner = work.row.indices(k, flat)
        mask = None if load < (work.whole_loads or 0) else flat < work.row.total
        yield [*outer, flat * k.run - inner, flat * k.run], mask


def normalize(k: Gpu, work: Arguments) -> None:
    k.run = work.row.run
    own = k.block * work.teams.rows + k.place_in(work.teams)[0]
    if not work.parts:
        _normalize_row(k, work, own, None)
        return
    count = work.loads * k.run * len(work.parts)
    totals = k.variable(*[k.spread(k.constant(0, FLOAT64))] * count)
    with k.loop(0, work.rows.total - k.block * work.teams.rows, work.team_count) as first:
        _normalize_row(k, work, first + own, totals)
    sums = iter(totals.get())
    for indices, mask in _shares(k, work):
        results = [[next(sums) for _ in work.parts] for _ in range(k.run)]
        Cursor.start(work.parts).at([own, *indices]).write(k, -1, results, mask)


def _normalize_row(k: Gpu, work: Arguments, own: Value, totals: Variable | None) -> None:
    formulas, teams, exists = work.formulas, work.teams, own < work.rows.total
    sums, place = formulas.sums(long=False), work.rows.indices(k, work.rows.clamped(own))
    row = Cursor.start([*stacked(work.inputs, work.stack, place[0]), *work.outputs]).at(place)

    def read(base: Scalar) -> list[_Piece]:
        cursors = [(row.at(indices, len(place)), mask) for indices, mask in _shares(k, work, base)]
        return [
            _Piece(c, mask, c.part(0, formulas.measured).read(k, -1, mask)) for c, mask in cursors
        ]

    held = None if work.whole_loads is None else read(0)
    if work.ahead is not None and held is not None:
        later = Cursor.start([o for o in work.inputs[: formulas.measured] if not is_fixed(o.strides[len(place) - 1], 0)])
        later = later.at(work.rows.indices(k, own + work.ahead))
        for indices, mask in _shares(k, work):
            coming = own < work.rows.total - work.ahead
            k.prefetch(later.at(indices, len(place)), coming if mask is None else coming & mask)

    def sweep(visit: Callable[[list[_Piece]], None], eviction: str) -> None:
        if held is not None:
            return visit(held)
        with k.loop(0, work.row.total, teams.columns * work.loads) as base:
            k.eviction = eviction
            pieces = read(base)
            k.eviction = ""
            return visit(pieces)

    def measure(guess: Guess) -> tuple[State, Value]:
        mine = guess if guess.scale is None else k.to_members(teams, guess)
        state = k.variable(*k.identity(sums))

        def absorb(pieces: list[_Piece]) -> None:
            tile = [Element((*values, *mine), p.mask) for p in pieces for values in p.measured]
            state.set(sums.combine(state.get(), sums.summarize(tile)))

        sweep(absorb, "evict_last")
        measures = k.team_totals(teams, state.get(), sums.combine)
        settled = formulas.settle(guess, measures, work.row.total * k.run, k.scalar(work.eps))
        values = (*settled.guess, *settled.coefficients)
        each = (k.pure(v.dtype, f"tl.broadcast_to({v.ref}, ({teams.rows},))") for v in values)
        return tuple(each), k.any(settled.again)

    found, unsettled = measure(Guess())
    latest, again, tries = k.variable(*found), k.variable(unsettled), k.variable(k.index(1))
    with k.repeat_while(again):
        found, unsettled = measure(Guess(*latest.get()[:2]))
        latest.set(found)
        tries.set([tries.get()[0] + 1])
        again.set([unsettled & (tries.get()[0] < MOST_GUESSES)])
    coefficients = k.to_members(teams, latest.get()[2:])
    if work.factors:
        leads = exists & (k.place_in(teams)[1] == 0)
        Cursor.start(work.factors).at(place).write(k, -1, [coefficients], leads)

    def apply(pieces: list[_Piece]) -> None:
        inputs, terms = len(work.inputs), []
        others = [p.cursor.part(formulas.measured, inputs).read(k, -1, p.mask) for p in pieces]
        for (cursor, mask, measured), rest in zip(pieces, others, strict=True):
            pairs = zip(measured, rest, strict=True)
            results = [formulas.apply(coefficients, (*first, *second)) for first, second in pairs]
            cursor.part(inputs).write(k, -1, results, exists if mask is None else exists & mask)
            terms += [term for result in results for term in result[len(work.outputs) :]]
        if totals is not None:
            pairs = zip(totals.get(), terms, strict=True)
            totals.set([total + select(exists, term, 0) for total, term in pairs])

    sweep(apply, "evict_first")
